"""Answer images or signals with a saved model."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from cnn.app.cli import Parser
from cnn.data.names import printable
from cnn.data.rendering import as_pillow
from cnn.formats.foreign import load_for_files
from cnn.models.module import Module
from cnn.models.prediction import Batch, batches
from cnn.tasks import TASKS


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn predict", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, or a run's folder")
    add("files", metavar="FILE", nargs="+", help="images, folders, or IDX, CSV, .npz or .npy files")
    add("--json", action="store_true", help="print a JSON object on each line")
    add("--out", metavar="DIR", help="save each mask as a PNG file in DIR, under its input's name")
    add("--save-inputs", metavar="DIR", help="save what the network saw, as PNG files in DIR")
    add("--task", metavar="NAME", help=f"of a model that stores none: {', '.join(TASKS)}")
    arguments = parser.parse_intermixed_args(argv)
    model, unreadable = load_for_files(arguments.model), 0
    if arguments.task:
        model.task = arguments.task
    for batch in batches(model, arguments.files, skip_unreadable=True):
        unreadable += len(batch.errors)
        for error in batch.errors:
            print(f"error: {printable(error)}", file=sys.stderr)
        if len(batch.blank):
            _show(model, batch, arguments)
    if unreadable:
        sys.stdout.flush()
        sys.exit(1)


def _show(model: Module, batch: Batch, arguments: argparse.Namespace) -> None:
    answers: Any = batch.answers if arguments.out else None
    for index, (place, record) in enumerate(zip(_places(batch), batch.records, strict=True)):
        saved = {}
        if arguments.out:
            if (picture := batch.task.saved_picture(answers[index])) is None:
                raise ValueError("--out is for masks and images, which this model does not give")
            saved["out"] = _save(picture, place, arguments.out, arguments.files)
        if arguments.save_inputs:
            _save(_as_seen(model, batch, index), place, arguments.save_inputs, [])
        if arguments.json:
            print(json.dumps(place | record | saved))
        else:
            name = place["file"] + (f"[{place['row']}]" if "row" in place else "")
            answer = ["blank"] if batch.blank[index] else batch.task.line(record).split("\t")
            print(printable(name), *map(printable, [*answer, *saved.values()]), sep="\t")


def _places(batch: Batch) -> Iterator[dict[str, Any]]:
    for index in range(len(batch.blank)):
        if batch.rows:
            yield {"file": batch.names[0], "row": batch.first_row + index}
        else:
            yield {"file": batch.names[index]}


def _as_seen(model: Module, batch: Batch, index: int) -> Any:
    shape = batch.images.shape[1:]
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(f"--save-inputs cannot draw inputs of shape {shape}: leave it out")
    return as_pillow(model.get_input_rule().to_pixels(batch.images[index : index + 1])[0])


def _save(picture: Any, place: dict[str, Any], folder: str, roots: list[str]) -> str:
    """Write an image file under the input's name, in its subfolders below any of `roots`.

    A file that is there, which may be an input or a true mask, is never replaced.
    """
    file, inside = place["file"], [os.path.join(os.path.expanduser(root), "") for root in roots]
    name = next((file[len(root) :] for root in inside if file.startswith(root)), None)
    stem = os.path.splitext(name or os.path.basename(file))[0]
    stem = os.path.join(os.path.expanduser(folder), stem)
    stem += f"-{place['row']}" if "row" in place else ""
    os.makedirs(os.path.dirname(stem), exist_ok=True)
    suffix = "tif" if picture.mode == "F" else "png"
    path, copies = f"{stem}.{suffix}", 1
    while os.path.lexists(path):
        path = f"{stem}.{(copies := copies + 1)}.{suffix}"
    with open(path, "xb") as out:
        picture.save(out)
    return path
