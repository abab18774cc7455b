"""Time cnn against its peers. Tables go to stdout as Markdown, and to a results file."""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks import finetune, memory, race, report, speed, startup, sweep
from benchmarks.contenders import PEERS
from benchmarks.networks import NETWORKS, well_known

SUITES = {
    "train": speed.train,
    "infer": speed.infer,
    "large": speed.large,
    "families": speed.families,
    "sweep": sweep.sweep,
    "avx2": speed.avx2,
    "threads": speed.threads,
    "race": race.race,
    "finetune": finetune.finetune,
    "memory": memory.memory,
    "startup": startup.startup,
    "accuracy": race.accuracy,
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    suites = ", ".join(SUITES).replace("accuracy", "or last of all: accuracy PRESET...")
    add("suites", nargs="*", metavar="SUITE", help=f"{suites} (default: train infer)")
    choices = {"--networks": [*NETWORKS, *well_known(224)], "--peers": list(PEERS)}
    for option, known in (choices | {"--tasks": ["train", "infer"]}).items():
        add(option, nargs="+", choices=known, default=known, metavar="NAME", help=" ".join(known))
    add("--batches", type=_count, nargs="+", default=[1, 32], help="for families (default: 1 32)")
    add("--side", type=_count, default=224, help="for families (default: %(default)s)")
    add("--threads", type=_count, default=2, help="for everyone (default: %(default)s)")
    add("--rounds", type=_count, default=7, help="turns each contender has (default: %(default)s)")
    add("--draws", type=_count, default=96, help="layers in the sweep (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the sweep's draws (default: %(default)s)")
    add("--seeds", type=_count, default=3, help="runs of each preset (default: %(default)s)")
    add("--data", metavar="PATH", help="for accuracy and finetune, in place of their own")
    add("--results", type=Path, default=report.RESULTS, help="(default: %(default)s)")
    options = parser.parse_intermixed_args(argv)

    words = options.suites or ["train", "infer"]
    end = words.index("accuracy") + 1 if "accuracy" in words else len(words)
    options.suites, options.presets = words[:end], words[end:] or ["default"]
    for suite in options.suites:
        if suite not in SUITES:
            parser.error(f"no suite {suite!r}: choose from {', '.join(SUITES)}")
    return options


def confine(threads: int) -> None:
    """Keep all our processes to `threads` cores. JAX has no other limit on its threads."""
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        if threads > len(cores):
            raise SystemExit(f"--threads is {threads}, but only {len(cores)} cores are available")
        os.sched_setaffinity(0, cores[:threads])
    os.environ["OMP_NUM_THREADS"] = str(threads)


def main() -> None:
    options = parse()
    confine(options.threads)
    machine = report.describe_machine() | {"threads": str(options.threads)}
    print(report.caption(machine), flush=True)
    for suite in options.suites:
        print(suite, file=sys.stderr)
        start = time.perf_counter()
        pieces = []
        for piece in SUITES[suite](options):
            report.append(options.results, machine, piece)
            pieces.append(piece)
        print(*(table.markdown() for table in report.merged(pieces)), sep="\n", flush=True)
        print(f"{suite} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
