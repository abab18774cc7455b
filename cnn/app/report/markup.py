"""The page's building blocks. Text is escaped here; `body` and `parts` are markup already."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from cnn.data.names import printable

BLUE, ORANGE = "#2563b0", "#d9730d"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232b; max-width: 1120px; margin: 24px auto;
  padding: 0 20px; }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 17px; margin: 20px 0 2px; }
p { margin: 2px 0 8px; color: #525c68; overflow-wrap: anywhere; }
.problem { background: #fff4e0; border-left: 4px solid #d9730d; padding: 8px 12px; color: inherit; }
.row, .tiles { display: flex; flex-wrap: wrap; }
.row { gap: 0 32px; } .row > section { flex: 1 1 440px; min-width: 0; overflow-x: auto; }
.row > section:has(pre) { flex-basis: max-content; }
.chart { width: 296px; max-width: 100%; }
.tiles { gap: 10px 16px; }
figure { margin: 0; font-size: 12px; text-align: center; overflow-wrap: anywhere;
  width: min-content; }
figure div { display: flex; gap: 2px; }
figure img { width: var(--side); max-height: var(--side); object-fit: contain; }
figure img.coarse { image-rendering: pixelated; }
small { color: #525c68; display: block; }
.wrong { color: #b3261e; }
.key { display: inline-block; width: 0.9em; height: 0.9em; margin: 0 4px -1px 12px; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
td, th { padding: 3px 7px; text-align: right; }
.upright th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; }
pre { font-size: 12px; overflow: auto; max-height: 480px; }
"""


def text(value: Any) -> str:
    return escape(printable(str(value)))


def document(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{text(title)}</title><style>{STYLE}</style>"
        f"<h1>{text(title)}</h1>{''.join(parts)}</html>\n"
    )


def paragraph(words: str, kind: str = "note") -> str:
    return f'<p class="{kind}">{text(words)}</p>'


def section(title: str, note: str, body: str) -> str:
    return f"<section><h2>{text(title)}</h2>{paragraph(note)}{body}</section>"


def row(parts: Iterable[str]) -> str:
    return f'<div class="row">{"".join(parts)}</div>'


def table(rows: Sequence[Sequence[Any]]) -> str:
    lines = ("<tr>" + "".join(f"<td>{text(cell)}" for cell in cells) for cells in rows)
    return f"<table>{''.join(lines)}</table>"


def listing(lines: str) -> str:
    return f"<pre>{escape(lines)}</pre>"


def tiles(figures: Iterable[str], side: int) -> str:
    """Each picture in them is `side` pixels wide."""
    return f'<div class="tiles" style="--side: {side}px">{"".join(figures)}</div>'


def tile(pictures: Iterable[Image.Image], name: str, caption: str = "") -> str:
    """Pictures side by side, over a `caption` that is markup."""
    images = "".join(_image(picture, text(name)) for picture in pictures)
    caption = caption and f"<figcaption>{caption}</figcaption>"
    return f"<figure><div>{images}</div>{caption}</figure>"


def new_chart(title: str, x_label: str, height: float = 2.5) -> Axes:
    axes = Figure(figsize=(3.6, height), layout="constrained").subplots()
    axes.set_title(printable(title), loc="left", fontweight="bold", parse_math=False)
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def chart(axes: Axes) -> str:
    figure, drawing = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(drawing, format="svg", dpi=150, metadata={"Date": None})
    name = text(axes.get_title("left"))
    return f'<img class="chart" alt="{name}" src="{_embedded("svg+xml", drawing)}">'


def _image(picture: Image.Image, name: str) -> str:
    coarse, content = max(picture.size) <= 64, io.BytesIO()
    picture.save(content, kind := "png" if coarse else "jpeg", quality=85)
    source = _embedded(kind, content)
    return f'<img class="{"coarse" * coarse}" alt="{name}" title="{name}" src="{source}">'


def _embedded(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
