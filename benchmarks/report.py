"""Prints the results that the suites have appended to a file, as Markdown and as a chart."""

import argparse
import json
import math
import os
import platform
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
PACKAGES = ("cnn", "numpy", "torch", "jax", "onnxruntime", "openvino")
RESULTS = Path("build/benchmarks.jsonl")


@dataclass
class Table:
    name: str
    title: str
    rows: list[Row] = field(default_factory=list)
    keys: int = 1  # the leading columns that name a row
    worst: int | None = None  # Markdown gives only so many rows, and a summary

    def markdown(self) -> str:
        rows, title = self.rows, self.title
        if self.worst:
            rows = sorted(rows, key=lambda row: row["ratio"])[: self.worst]
            median = cell("ratio", statistics.median(row["ratio"] for row in self.rows))
            title += f": the worst of {len(self.rows)}, whose median is {median}"
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [columns, *([cell(column, row.get(column)) for column in columns] for row in rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = (f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        return "\n".join([f"### {title}", "", *body, ""])

    def key(self, row: Row) -> str:
        return ", ".join(map(str, list(row.values())[: self.keys]))


def by(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape))


def cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if column == "ratio":
        return f"{math.floor(100 * value + 1e-9) / 100:.2f}×"  # no loss is rounded to a tie
    if column in ("of peak", "accuracy"):
        return f"{value:.0%}" if column == "of peak" else f"{value:.2%}"
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def against_peers(times: dict[str, float]) -> Row:
    """Everyone's milliseconds, and how many times as fast as the fastest peer cnn is."""
    fastest = min((name for name in times if name != "cnn"), key=times.__getitem__)
    row = {"ratio": times[fastest] / times["cnn"], "fastest peer": fastest}
    return row | {name: 1e3 * time for name, time in times.items()}


def losses(tables: list[Table]) -> Table:
    """Every case in which a peer is faster."""
    rows = [
        {"table": table.title.partition(" (")[0], "case": table.key(row), "ratio": row["ratio"]}
        | {"fastest peer": row["fastest peer"]}
        for table in tables
        for row in table.rows
        if "fastest peer" in row and row["ratio"] < 1
    ]
    return Table("losses", "Where cnn is slower", rows or [{"table": "nowhere"}])


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    name, flags = cpu.get("model name", platform.machine()), cpu.get("flags", "").split()
    if "cpu family" in cpu:  # a virtual machine gives several generations one name
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    vectors = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]
    machine = {
        "CPU": f"{name}, with {', '.join(vectors) or 'no AVX'}",
        "logical cores": str(os.cpu_count()),
        "system": platform.system(),
        "Python": platform.python_version(),
    }
    return machine | {p.name: p.version for n in PACKAGES for p in metadata.distributions(name=n)}


def append(path: Path, machine: dict[str, str], table: Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps({"machine": machine, "table": asdict(table)}), file=file)


def merged(pieces: Iterable[Table]) -> list[Table]:
    """Whole tables, in which a later row replaces an earlier one of the same case."""
    tables: dict[str, Table] = {}
    for piece in pieces:
        earlier = tables[piece.name].rows if piece.name in tables else []
        rows = {piece.key(row): row for row in earlier + piece.rows}
        tables[piece.name] = replace(piece, rows=list(rows.values()))
    return list(tables.values())


def load(path: Path) -> tuple[dict[str, str], list[Table]]:
    """The results from the machine that wrote last."""
    pieces = [json.loads(line) for line in path.read_text().splitlines()]
    machine = pieces[-1]["machine"]
    return machine, merged(Table(**p["table"]) for p in pieces if p["machine"] == machine)


def publish(page: Path, machine: dict[str, str], tables: list[Table]) -> None:
    """Rewrites or adds the page's section on this CPU, ahead of the others'."""
    heading = f"{machine['CPU']}\n"
    sections = [s for s in page.read_text().split("\n## ") if not s.startswith(heading)]
    parts = [heading, caption(machine), *(t.markdown() for t in (losses(tables), *tables))]
    sections.insert(sum("\nCPU: " not in section for section in sections), "\n".join(parts))
    page.write_text("\n## ".join(sections))


def draw_chart(path: Path, tables: list[Table]) -> None:
    """Bars from 1× on a log scale, so that a loss is as long as a win of the same factor."""
    from matplotlib.figure import Figure

    panels = [table for table in tables if table.name.startswith(("train", "infer", "large"))]
    if not panels:
        raise SystemExit("the chart needs results of the train, infer or large suite")
    ratios = [row["ratio"] for table in panels for row in table.rows]
    lines = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(12, 3.6 * lines), layout="constrained")
    for index, table in enumerate(panels, 1):
        axes = figure.add_subplot(lines, 3, index)
        for row in table.rows:
            name: Any
            name, ratio = table.key(row), row["ratio"]
            axes.barh(name, ratio - 1, 0.6, left=1, color="#2b6cb0" if ratio >= 1 else "#c53030")
            axes.text(1.08 * max(ratio, 1), name, cell("ratio", ratio), va="center")
        axes.axvline(1, color="grey", linewidth=1, zorder=1)
        axes.set_xscale("log")
        axes.set_xticks(ticks := [0.1, 0.2, 0.5, 1, 2, 5, 10, 20], [f"{t}×" for t in ticks])
        axes.set_xlim(min(0.5, min(ratios) / 1.2), 2.2 * max(ratios))
        axes.set_title(table.title.partition(" (")[0], loc="left", fontsize=11)
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    legend = "cnn's speed over the fastest peer's. Red is slower."
    figure.supxlabel(legend, fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def caption(machine: dict[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in machine.items()) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS, help="(%(default)s)")
    parser.add_argument("--publish", type=Path, metavar="PAGE", help="Markdown to put them in")
    parser.add_argument("--chart", type=Path, metavar="PATH", help="a .png or .svg to draw")
    arguments = parser.parse_args()
    try:
        machine, tables = load(arguments.results)
    except OSError as error:
        raise SystemExit(error) from None
    print(caption(machine), *(table.markdown() for table in (*tables, losses(tables))), sep="\n")
    if arguments.publish:
        publish(arguments.publish, machine, tables)
    if arguments.chart:
        draw_chart(arguments.chart, tables)


if __name__ == "__main__":
    main()
