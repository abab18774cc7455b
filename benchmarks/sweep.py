"""No cliffs: seeded draws of single layers and small networks that nobody tuned for."""

import itertools
import math
import random
import statistics
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.contenders import EAGER_PEERS, TRAINING_PEERS, Case
from benchmarks.networks import Layer, Network
from benchmarks.report import MET, Row, Table, against_peers
from benchmarks.speed import lineup, progress
from benchmarks.timing import Arena, HungError

CHANNELS = (1, 2, 3, 5, 7, 8, 12, 13, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96, 127, 128)
BATCHES = (1, 2, 3, 7, 8, 16, 17, 32, 50, 64, 100, 128, 256, 512)
OTHER_KINDS = ("depthwise", "linear", "MaxPool2d", "norm", "AvgPool2d", "activation")
KINDS = ("conv", *(kind for other in OTHER_KINDS for kind in ("conv", other)))
# Bounds on one batch, which keep a call under about a tenth of a second.
MAX_FLOPS, MAX_VALUES = 1e9, 8e6
LAYERS_PER_NETWORK = 6
WORST = 12


def _between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform: as many draws from 8 to 16 as from 112 to 224."""
    return round(low * math.pow(high / low, rng.random()))


def _image(rng: random.Random, channels: tuple[int, ...]) -> Network:
    return Network(rng.choice(channels), _between(rng, 8, 224), _between(rng, 8, 224))


def _conv(rng: random.Random, network: Network, channels: int, groups: int = 1) -> str:
    kernel = rng.choice((3, 3, 5, 7) if groups > 1 else (1, 2, 3, 3, 3, 4, 5, 6, 7))
    stride, padding = rng.choice((1, 1, 1, 2, 2, 3)), rng.choice((0, kernel // 2))
    network.conv(channels, kernel, stride=stride, padding=padding, groups=groups)
    return f"{'dw' if groups > 1 else 'c'}{channels}(k{kernel} s{stride} p{padding})"


def _layer(rng: random.Random, kind: str) -> tuple[str, Network]:
    network = _image(rng, CHANNELS)
    match kind:
        case "conv":
            text = _conv(rng, network, rng.choice(CHANNELS))
        case "depthwise":
            text = _conv(rng, network, network.shape[0], groups=network.shape[0])
        case "linear":
            network = Network(_between(rng, 8, 4096)).linear(_between(rng, 2, 1024))
            text = f"f{network.shape[0]}"
        case "MaxPool2d" | "AvgPool2d":
            kernel, stride = rng.choice(((2, 2), (3, 2), (3, 1), (3, 3)))
            network.pool(kernel, stride, kind)
            text = f"{kind}(k{kernel} s{stride})"
        case "norm":
            text = network.norm().layers[0].kind
        case _:
            text = rng.choice(("ReLU", "GELU", "SiLU", "Tanh"))
            network.add(Layer(text))
    return text, network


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
            case = Case("train" if kind == "network" else "passes", network, batch)
            return f"{'×'.join(map(str, (batch, *network.input_shape)))} {text}", case


def _worst_first(name: str, title: str, rows: list[Row], remark: str = "") -> Table:
    rows.sort(key=lambda row: row["ratio"] / row["target"])
    met = sum(row["result"] == MET for row in rows)
    median = statistics.median(row["ratio"] for row in rows)
    note = f"ms; {met} of {len(rows)} meet the target, the median is {median:.2f}×; worst first"
    return Table(name, f"{title} ({note}{remark})", rows, shown=WORST)


def _layers(options: Namespace, arena: Arena) -> Table:
    kinds = itertools.islice(itertools.cycle(KINDS), options.draws)
    cases = dict(draw(kind, f"{options.seed} layer {i}") for i, kind in enumerate(kinds))
    rows, left_out = [], ""
    for text in progress(list(cases)):
        for peer in lineup(options, EAGER_PEERS)[1:]:
            case = replace(cases[text], channels_last=peer == "torch-nhwc")
            if case.channels_last and len(case.network.input_shape) == 1:
                continue
            try:
                times = arena.compare(case, ["cnn", peer], seconds=0.02, patience=60)
            except HungError as error:  # oneDNN does on a rare shape
                left_out += f"; left out {text}, where {error}"
                continue
            row = against_peers({"cnn": times["cnn"], "torch": times[peer]}, 1)
            del row["fastest peer"]
            rows.append({"layer": text, "memory": "NHWC" if case.channels_last else "NCHW", **row})
    return _worst_first("sweep-layers", "Single layers, forward and backward", rows, left_out)


def _networks(options: Namespace, arena: Arena) -> Table:
    count = math.ceil(options.draws / LAYERS_PER_NETWORK)
    cases = dict(draw("network", f"{options.seed} network {i}") for i in range(count))
    rows = []
    for text in progress(list(cases)):
        times = arena.compare(cases[text], lineup(options, TRAINING_PEERS), seconds=0.05)
        target = 3 if cases[text].network.flops("Conv2d") < 1e6 else 1.5
        rows.append({"network": text, **against_peers(times, target)})
    return _worst_first("sweep-networks", "Small networks, training step", rows)


def sweep(options: Namespace) -> Iterator[Table]:
    with Arena(options.threads, options.rounds) as arena:
        yield _layers(options, arena)
        yield _networks(options, arena)
