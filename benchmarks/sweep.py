"""No cliffs: seeded draws of single layers and small networks that nobody tuned for."""

import itertools
import math
import random
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.contenders import EAGER_PEERS, TRAINING_PEERS, Case
from benchmarks.networks import Layer, Network, Shape
from benchmarks.report import Table, against_peers, by
from benchmarks.speed import lineup, progress
from benchmarks.timing import Arena, DisagreementError, HungError, check_agreement

CHANNELS = (1, 2, 3, 5, 7, 8, 12, 13, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96, 127, 128)
BATCHES = (1, 2, 3, 7, 8, 16, 17, 32, 50, 64, 100, 128, 256, 512)
OTHER_KINDS = (
    "depthwise", "linear", "MaxPool2d", "norm", "AvgPool2d", "activation", "transposed",
    "nearest", "bilinear", "PixelShuffle", "ChannelShuffle", "conv 1d", "transposed 1d",
    "MaxPool1d", "AvgPool1d", "norm 1d", "AdaptiveMaxPool2d", "GroupNorm", "InstanceNorm2d",
    "LayerNorm", "last axis", "reflect", "replicate", "Hardswish", "Hardsigmoid", "Hardtanh",
    "ELU", "PReLU", "Mish", "CrossEntropyLoss", "L1Loss", "SmoothL1Loss",
)  # fmt: skip
KINDS = tuple(
    kind for pair in zip(*[iter(OTHER_KINDS)] * 2, strict=True) for kind in ("conv", *pair)
)
WEIGHTED = ("conv", "depthwise", "transposed", "reflect", "replicate", "linear", "last")
# Bounds on one batch, which keep a call under about a tenth of a second.
MAX_FLOPS, MAX_VALUES = 1e9, 8e6
LAYERS_PER_NETWORK = 12
WORST = 10


def _between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform: as many draws from 8 to 16 as from 112 to 224."""
    return round(low * math.pow(high / low, rng.random()))


def _image(rng: random.Random, channels: tuple[int, ...]) -> Network:
    return Network(rng.choice(channels), _between(rng, 8, 224), _between(rng, 8, 224))


def _conv(rng: random.Random, network: Network, channels: int, groups: int = 1, **more: Any) -> str:
    kernel = rng.choice((3, 3, 5, 7) if groups > 1 else (1, 2, 3, 3, 3, 4, 5, 6, 7))
    stride, padding = rng.choice((1, 1, 1, 2, 2, 3)), rng.choice((0, kernel // 2))
    if "padding_mode" in more:
        padding = max(1, kernel // 2)
    network.conv(channels, kernel, stride=stride, padding=padding, groups=groups, **more)
    return f"{'dw' if groups > 1 else 'c'}{channels}(k{kernel} s{stride} p{padding})"


def _weighted(rng: random.Random, kind: str, network: Network) -> str:
    """Adds a convolution or a linear layer."""
    match kind:
        case "depthwise":
            return _conv(rng, network, network.shape[0], groups=network.shape[0])
        case "transposed" | "transposed 1d":
            return "transposed " + _conv(rng, network, rng.choice(CHANNELS), transposed=True)
        case "reflect" | "replicate":
            return f"{kind} " + _conv(rng, network, rng.choice(CHANNELS), padding_mode=kind)
        case "linear" | "last axis":
            *rest, inputs = network.shape
            outputs = _between(rng, 2, 1024)
            network.shape = (*rest, outputs)
            options = {"in_features": inputs, "out_features": outputs}
            weights = {"weight": (outputs, inputs), "bias": (outputs,)}
            network.add(
                Layer("Linear", options, dict(weights), 2 * inputs * math.prod(network.shape))
            )
            return f"f{outputs}"
    return _conv(rng, network, rng.choice(CHANNELS))


def _other(rng: random.Random, kind: str, network: Network) -> str:
    channels, *sides = network.shape
    options: dict[str, Any] = {}
    affine: dict[str, Shape] = {}
    match kind:
        case "MaxPool1d" | "MaxPool2d" | "AvgPool1d" | "AvgPool2d":
            kernel, stride = rng.choice(((2, 2), (3, 2), (3, 1), (3, 3)))
            network.pool(kernel, stride, kind)
            return f"{kind}(k{kernel} s{stride})"
        case "norm" | "norm 1d":
            return network.norm().layers[0].kind
        case "activation":
            kind = rng.choice(("ReLU", "GELU", "SiLU", "Tanh"))
        case "nearest" | "bilinear":
            kind, options = "Upsample", {"scale_factor": (scale := rng.randint(2, 4)), "mode": kind}
            network.shape = (channels, *(scale * side for side in sides))
        case "PixelShuffle":
            options = {"upscale_factor": 2}
            network.shape = (channels // 4, *(2 * side for side in sides))
        case "ChannelShuffle":
            options = {"groups": rng.choice((2, 4))}
        case "AdaptiveMaxPool2d":
            options = {"output_size": (side := rng.choice((1, 2, 7)))}
            network.shape = (channels, side, side)
        case "GroupNorm":
            options = {"num_groups": rng.choice((1, 2, 4)), "num_channels": channels}
            affine = dict.fromkeys(("weight", "bias"), (channels,))
        case "InstanceNorm2d":
            options = {"num_features": channels}
        case "LayerNorm":
            options = {"normalized_shape": sides[-1]}
            affine = dict.fromkeys(("weight", "bias"), (sides[-1],))
        case "PReLU":
            options, affine = {"num_parameters": channels}, {"weight": (channels,)}
    network.add(Layer(kind, options, affine))
    return kind + f"({' '.join(map(str, options.values()))})" * bool(options)


def _layer(rng: random.Random, kind: str) -> tuple[str, Network]:
    if kind == "linear":
        network = Network(_between(rng, 8, 4096))
    elif kind.endswith("1d"):
        network = Network(rng.choice(CHANNELS), _between(rng, 32, 8192))
    elif kind in ("PixelShuffle", "ChannelShuffle", "GroupNorm", "CrossEntropyLoss"):
        network = _image(rng, tuple(n for n in CHANNELS if n % 4 == 0))
    else:
        network = _image(rng, CHANNELS)
    weighted = kind.split()[0] in WEIGHTED
    return (_weighted if weighted else _other)(rng, kind, network), network


def _network(rng: random.Random) -> tuple[str, Network]:
    network, words, normed = _image(rng, (1, 3)), [], rng.random() < 0.5
    for channels in sorted(rng.choices(CHANNELS[2:-4], k=rng.randint(1, 3))):
        words.append(_conv(rng, network, channels))
        if normed and min(network.shape[1:]) > 1:
            network.norm()
            words.append("BN")
        network.relu()
        if min(network.shape[1:]) >= 4 and rng.random() < 0.6:
            network.pool()
            words.append("P")
        if min(network.shape[1:]) < 7:  # the largest kernel might not fit
            break
    if math.prod(network.shape) > 10_000:
        network.mean()
        words.append("mean")
    network.linear(rng.randint(2, 47))
    return " ".join([*words, f"f{network.shape[0]}"]), network


def draw(kind: str, seed: str) -> tuple[str, Case]:
    """A case within the bounds. The batch is drawn once, or they would favour small batches."""
    rng = random.Random(seed)
    batch = rng.choice(BATCHES)
    while True:
        text, network = _network(rng) if kind == "network" else _layer(rng, kind)
        if batch * network.flops() <= MAX_FLOPS and batch * network.values <= MAX_VALUES:
            task: Any = "train" if kind == "network" else "loss" if "Loss" in kind else "passes"
            return f"{by((batch, *network.input_shape))} {text}", Case(task, network, batch)


def _layers(options: Namespace, arena: Arena) -> Iterator[Table]:
    kinds = itertools.islice(itertools.cycle(KINDS), options.draws)
    cases = dict(draw(kind, f"{options.seed} layer {i}") for i, kind in enumerate(kinds))
    for text in progress(list(cases)):
        for peer in lineup(options, EAGER_PEERS)[1:]:
            case = replace(cases[text], channels_last=peer == "torch-nhwc")
            if case.channels_last and len(case.network.input_shape) < 3:
                continue
            try:
                times = arena.compare(case, ["cnn", peer], seconds=0.02, patience=60)
            except HungError as error:  # oneDNN does on a rare shape
                print(f"  left out: {error}", file=sys.stderr)
                continue
            except DisagreementError:  # in NHWC, PyTorch's InstanceNorm2d can be wrong at batch 1
                ours = arena.answers(case, ["cnn"], 60)
                check_agreement(ours | arena.answers(cases[text], ["torch"], 60))
                print("  left out: PyTorch's two memory formats disagree", file=sys.stderr)
                continue
            row = {"layer": text, "memory": "NHWC" if case.channels_last else "NCHW"}
            row |= against_peers({"cnn": times["cnn"], "torch": times[peer]})
            title = "Single layers, forward and backward (ms)"
            yield Table("sweep-layers", title, [row], keys=2, worst=WORST)


def _networks(options: Namespace, arena: Arena) -> Iterator[Table]:
    count = math.ceil(options.draws / LAYERS_PER_NETWORK)
    cases = dict(draw("network", f"{options.seed} network {i}") for i in range(count))
    for text in progress(list(cases)):
        times = arena.compare(cases[text], lineup(options, TRAINING_PEERS), seconds=0.05)
        row = {"network": text, **against_peers(times)}
        yield Table("sweep-networks", "Drawn networks, training step (ms)", [row], worst=WORST)


def sweep(options: Namespace) -> Iterator[Table]:
    with Arena(options.threads, options.rounds) as arena:
        yield from _layers(options, arena)
        yield from _networks(options, arena)
