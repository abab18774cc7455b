"""The suites that time whole networks: train, infer, large, families, avx2 and threads."""

import platform
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence

import cnn.training.profiling
from benchmarks.contenders import CACHE, CONTENDERS, FLOAT32_PEERS, TRAINING_PEERS, Case
from benchmarks.networks import LARGE, NETWORKS, well_known
from benchmarks.report import Table, against_peers, by
from benchmarks.timing import Arena, settle

BATCH = 64
# For large networks. The other peers' forms are never the fastest at these sizes.
LARGE_PEERS = {
    "train": ("torch", "torch-nhwc", "torch-compile", "torch-nhwc-bf16", "torch-compile-bf16"),
    "infer": ("ort", "openvino", "openvino-bf16"),
}
FAMILY_PEERS = {"train": ("torch", "torch-nhwc"), "infer": ("ort", "openvino")}
ONLY_AVX2 = {
    "CNN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # torch.compile would reuse code that it cached for AVX-512, and compute nonsense with it.
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor-avx2"),
}


def lineup(options: Namespace, able: Sequence[str]) -> list[str]:
    """cnn and those of the chosen peers that are able to run this suite."""
    peers = [name for name in able if name in options.peers]
    if not peers:
        raise SystemExit(f"this suite needs one of these in --peers: {', '.join(able)}")
    return ["cnn", *peers]


def progress(names: Sequence[str]) -> Iterator[str]:
    for index, name in enumerate(names, 1):
        print(f"  {index}/{len(names)} {name}", file=sys.stderr)
        yield name


def chosen(options: Namespace, known: Iterable[str]) -> Iterator[str]:
    """Those of a suite's networks that were asked for."""
    return progress([name for name in known if name in options.networks])


def _fma_peak() -> float:
    peak = cnn.training.profiling.fma_peak()
    settle()
    return peak


def train(options: Namespace) -> Iterator[Table]:
    names = lineup(options, TRAINING_PEERS)
    title = f"Training step, batch {BATCH} (ms; Winograd counts as direct convolution in the peak)"
    with Arena(options.threads, options.rounds) as arena:
        for network in chosen(options, NETWORKS):
            times = arena.compare(Case("train", NETWORKS[network], BATCH), names)
            peak = 1e9 * arena.worker("cnn").submit(_fma_peak).result()
            share = BATCH * NETWORKS[network].step_flops() / times["cnn"] / peak
            row = {"network": network, **against_peers(times), "of peak": share}
            yield Table("train", title, [row])


def infer(options: Namespace) -> Iterator[Table]:
    names = lineup(options, FLOAT32_PEERS)
    with Arena(options.threads, options.rounds) as arena:
        for batch, seconds in (1, 0.03), (256, 0.06):
            for network in chosen(options, NETWORKS):
                times = arena.compare(Case("infer", NETWORKS[network], batch), names, seconds)
                row = {"network": network, **against_peers(times)}
                yield Table(f"infer-{batch}", f"Inference, batch {batch} (ms)", [row])


def large(options: Namespace) -> Iterator[Table]:
    """In the bfloat16 rows, each peer has the faster of its two precisions."""
    titles = {"train": "Training step at 224×224 (ms)", "infer": "One image at 224×224 (ms)"}
    for task in options.tasks:
        names = [*lineup(options, LARGE_PEERS[task]), "cnn-bf16"]
        with Arena(options.threads, options.rounds) as arena:
            for network in chosen(options, LARGE):
                batch = LARGE[network] if task == "train" else 1
                times = arena.compare(Case(task, well_known(224)[network], batch), names, 0.2)
                single = {name: t for name, t in times.items() if not CONTENDERS[name].bfloat16}
                times["cnn"] = times.pop("cnn-bf16")
                rows = [
                    {"network": network, "precision": precision, **against_peers(some)}
                    for precision, some in {"float32": single, "bfloat16": times}.items()
                ]
                yield Table(f"large-{task}", titles[task], rows, keys=2)


def families(options: Namespace) -> Iterator[Table]:
    networks = {name: n for name, n in well_known(options.side).items() if name not in LARGE}
    titles = {"train": "training step", "infer": "inference"}
    for task in options.tasks:
        names = lineup(options, FAMILY_PEERS[task])
        for name in chosen(options, networks):
            # Fresh processes: each keeps the most memory that it ever took.
            with Arena(options.threads, options.rounds) as arena:
                for batch in options.batches:
                    times = arena.compare(Case(task, networks[name], batch), names)
                    shape = by((batch, *networks[name].input_shape))
                    row = {"network": name, "input": shape, **against_peers(times)}
                    title = f"Other families in float32, {titles[task]} (ms)"
                    yield Table(f"families-{task}", title, [row], keys=2)


def avx2(options: Namespace) -> Iterator[Table]:
    if platform.machine() != "x86_64":
        print("  skipped: this is not an x86-64 machine", file=sys.stderr)
        return
    names = lineup(options, [name for name in TRAINING_PEERS if name.startswith("torch")])
    title = f"Training step, batch {BATCH}, with everyone held to AVX2 (ms)"
    with Arena(options.threads, options.rounds, **ONLY_AVX2) as arena:
        for network in chosen(options, NETWORKS):
            times = arena.compare(Case("train", NETWORKS[network], BATCH), names)
            yield Table("avx2", title, [{"network": network, **against_peers(times)}])


def threads(options: Namespace) -> Iterator[Table]:
    with Arena(2, options.rounds) as arena:
        for network in chosen(options, NETWORKS):
            times = arena.compare(Case("train", NETWORKS[network], BATCH), ["cnn-1", "cnn"])
            one, two = 1e3 * times["cnn-1"], 1e3 * times["cnn"]
            row = {"network": network, "ratio": one / two, "one": one, "two": two}
            yield Table("threads", "cnn's training step, two threads against one (ms)", [row])
