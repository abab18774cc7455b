"""Results as JSON, Markdown and a chart: `python -m benchmarks.report FILE... [--chart PATH]`."""

import argparse
import json
import math
import os
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
PACKAGES = ("cnn", "numpy", "torch", "jax", "onnxruntime", "openvino")
MET, MISSED, LOST = "met", "missed", "slower"


@dataclass
class Table:
    name: str
    title: str
    rows: list[Row] = field(default_factory=list)
    shown: int | None = None  # how many rows Markdown gives; JSON has them all

    def markdown(self) -> str:
        rows = self.rows[: self.shown]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [columns, *([cell(column, row.get(column)) for column in columns] for row in rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = (f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        return "\n".join([f"### {self.title}", "", *body, ""])


def cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if column in ("ratio", "target"):
        return f"{math.floor(100 * value + 1e-9) / 100:.2f}×"  # no miss is rounded to a hit
    if column in ("of peak", "accuracy"):
        return f"{value:.0%}" if column == "of peak" else f"{value:.2%}"
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def against(ratio: float, target: float) -> Row:
    """The columns that set a ratio, where more is better, beside its target."""
    return {"ratio": ratio, "target": float(target), "result": MET if ratio >= target else MISSED}


def against_peers(times: dict[str, float], target: float) -> Row:
    """Everyone's milliseconds, and how many times as fast as the fastest peer cnn is."""
    fastest = min((name for name in times if name != "cnn"), key=times.__getitem__)
    row = against(times[fastest] / times["cnn"], target)
    if row["ratio"] < 1:
        row["result"] = LOST
    return row | {"fastest peer": fastest} | {name: 1e3 * time for name, time in times.items()}


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    machine = {
        "CPU": f"{next(names, platform.machine())}, {os.cpu_count()} logical cores",
        "system": platform.system(),
        "Python": platform.python_version(),
    }
    return machine | {p.name: p.version for n in PACKAGES for p in metadata.distributions(name=n)}


def save(path: Path, machine: dict[str, str], tables: list[Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "tables": list(map(asdict, tables))}, indent=1))


def load(paths: list[Path]) -> tuple[dict[str, str], list[Table]]:
    """Several runs' results as one. A later file's table replaces an earlier one of its name."""
    runs = [json.loads(path.read_text()) for path in paths]
    tables = {table["name"]: Table(**table) for run in runs for table in run["tables"]}
    return runs[-1]["machine"], list(tables.values())


def draw_chart(path: Path, tables: list[Table]) -> None:
    """Bars from 1× on a log scale, so that a loss is as long as a win of the same factor."""
    from matplotlib.figure import Figure

    panels = [table for table in tables if table.name.startswith(("train", "infer"))]
    if not panels:
        raise SystemExit("the chart needs results of the train or infer suite")
    ratios = [row[key] for table in panels for row in table.rows for key in ("ratio", "target")]
    figure = Figure(figsize=(3.8 * len(panels), 3.9), layout="constrained")
    for axes, table in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for row in table.rows:
            name, ratio = row["network"], row["ratio"]
            axes.barh(name, ratio - 1, 0.6, left=1, color="#2b6cb0" if ratio >= 1 else "#c53030")
            axes.plot(row["target"], name, "k|", markersize=17)
            axes.text(1.08 * max(ratio, row["target"]), name, cell("ratio", ratio), va="center")
        axes.axvline(1, color="grey", linewidth=1, zorder=1)
        axes.set_xscale("log")
        axes.set_xticks(ticks := [0.1, 0.2, 0.5, 1, 2, 5, 10, 20], [f"{t}×" for t in ticks])
        axes.set_xlim(min(0.5, min(ratios) / 1.2), 2.2 * max(ratios))
        axes.set_title(table.title.partition(" (")[0], loc="left", fontsize=11)
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    legend = "cnn's speed over the fastest peer's. Red is slower; a black mark is the target."
    figure.supxlabel(legend, fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def caption(machine: dict[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in machine.items()) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="results, as JSON")
    parser.add_argument("--chart", type=Path, metavar="PATH", help="a .png or .svg to draw")
    arguments = parser.parse_args()
    try:
        machine, tables = load(arguments.files)
    except OSError as error:
        raise SystemExit(error) from None
    print(caption(machine), *(table.markdown() for table in tables), sep="\n")
    if arguments.chart:
        draw_chart(arguments.chart, tables)


if __name__ == "__main__":
    main()
