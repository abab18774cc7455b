"""Label images with a saved model."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from cnn.app.cli import Parser, run
from cnn.core.arrays import Array
from cnn.data.decoding import as_pillow
from cnn.models import modelfile
from cnn.models.prediction import Batch, batches, labels_of


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn predict", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a model file, or a run's folder")
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="images, folders, or IDX, CSV, .npz or .npy files"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON object on each line")
    parser.add_argument(
        "--save-inputs", metavar="DIR", help="save what the network saw, as PNG files in DIR"
    )
    arguments = parser.parse_intermixed_args(argv)
    model = modelfile.load(arguments.model)
    if arguments.save_inputs:
        os.makedirs(arguments.save_inputs, exist_ok=True)
    for batch in batches(model, arguments.files):
        for record, image in zip(
            _records(batch, labels_of(model, batch)), batch.images, strict=True
        ):
            if arguments.save_inputs:
                _save(image, record, arguments.save_inputs, model.input_range or (0, 1))
            print(json.dumps(record) if arguments.json else _line(record))


def _records(batch: Batch, labels: Array) -> Iterator[dict[str, Any]]:
    best = batch.probabilities.max(axis=1).tolist()
    for index, label in enumerate(labels.tolist()):
        place = (
            {"file": batch.names[0], "row": index} if batch.rows else {"file": batch.names[index]}
        )
        probability = None if batch.blank[index] else round(best[index], 6)
        yield place | {"label": label, "probability": probability}


def _line(record: dict[str, Any]) -> str:
    place = _printable(record["file"]) + (f"[{record['row']}]" if "row" in record else "")
    if record["probability"] is None:
        return f"{place}\tblank"
    return f"{place}\t{_printable(str(record['label']))}\t{record['probability']:.4f}"


def _printable(text: str) -> str:
    """A name as one line of plain text, whatever it holds."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _save(image: Array, record: dict[str, Any], folder: str, scale: tuple[float, float]) -> None:
    """Write a CHW image under its input's name, never over a file that is there."""
    if image.ndim != 3 or len(image) not in (1, 3):
        raise ValueError(f"--save-inputs cannot draw inputs of shape {image.shape}: leave it out")
    if image.dtype != np.uint8:
        low, high = min(scale[0], 0), max(scale[1], 1)
        image = np.rint(np.clip((image - low) / (high - low), 0, 1) * 255).astype(np.uint8)
    stem = os.path.splitext(os.path.basename(record["file"]))[0]
    stem = os.path.join(folder, stem + (f"-{record['row']}" if "row" in record else ""))
    path, copies = f"{stem}.png", 1
    while os.path.lexists(path):
        path = f"{stem}.{(copies := copies + 1)}.png"
    with open(path, "xb") as file:
        as_pillow(image).save(file, "PNG")


if __name__ == "__main__":
    run(main)
