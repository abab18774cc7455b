"""Small drawn data sets, laid out as yours might be, so that the examples need no files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ("disc", "square", "triangle")


def draw(rng, shapes, size):
    """A picture of these shapes side by side, its mask, and the last one's width in pixels."""
    width, height = size
    picture = Image.fromarray(rng.integers(0, 110, (height, width, 3), np.uint8))
    mask, room, side = Image.new("L", size), width // max(len(shapes), 1), 0
    for place, shape in enumerate(shapes):
        side = int(rng.uniform(0.4, 0.9) * min(room, height))
        x, y = place * room + int(rng.integers(room - side)), int(rng.integers(height - side))
        colour = tuple(rng.integers(150, 256, 3).tolist())
        for image, fill in (picture, colour), (mask, 1 + SHAPES.index(shape)):
            pen = ImageDraw.Draw(image)
            if shape == "triangle":
                pen.polygon([(x, y + side), (x + side, y + side), (x + side // 2, y)], fill)
            else:
                (pen.ellipse if shape == "disc" else pen.rectangle)(
                    (x, y, x + side, y + side), fill
                )
    return picture, mask, side


def save(picture, *parts):
    Path(*parts).parent.mkdir(parents=True, exist_ok=True)
    picture.save(Path(*parts))


def class_folders(root, count, size=(160, 120), seed=0):
    """root/disc/0.jpg, root/square/1.jpg, ..."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        shape = SHAPES[number % 3]
        save(draw(rng, [shape], size)[0], root, shape, f"{number}.jpg")


def table_of_labels(root, count, size=(48, 24), seed=0):
    """root/0.png, ... and root/labels.csv, with a column of 0 and 1 for each shape."""
    rng, rows = np.random.default_rng(seed), [f"file,{','.join(SHAPES)}"]
    for number in range(count):
        shapes = rng.choice(SHAPES, 2).tolist()
        save(draw(rng, shapes, size)[0], root, f"{number}.png")
        rows.append(f"{number}.png," + ",".join(str(int(shape in shapes)) for shape in SHAPES))
    Path(root, "labels.csv").write_text("\n".join(rows) + "\n")


def table_of_sizes(root, count, size=(32, 32), seed=0):
    """root/0.png, ... and root/labels.csv, with each one's shape and its width in millimetres."""
    rng, rows = np.random.default_rng(seed), ["file,shape,width"]
    for number in range(count):
        picture, _, side = draw(rng, [shape := SHAPES[number % 3]], size)
        save(picture, root, f"{number}.png")
        rows.append(f"{number}.png,{shape},{side * 2.5}")
    Path(root, "labels.csv").write_text("\n".join(rows) + "\n")


def images_and_masks(root, count, size=(48, 32), seed=0):
    """root/images/0.png and root/masks/0.png, ... in which the shapes are 255."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        picture, mask, _ = draw(rng, rng.choice(SHAPES, 2).tolist(), size)
        save(picture, root, "images", f"{number}.png")
        save(mask.point(lambda value: 255 * (value > 0)), root, "masks", f"{number}.png")


def waves(path, count, length=60, seed=0):
    """A row for each noisy wave: 1 for a sine or 2 for a sawtooth, and then its points."""
    rng, labels = np.random.default_rng(seed), 1 + np.arange(count) % 2
    turns = rng.random((count, 1)) + rng.uniform(2, 5, (count, 1)) * np.linspace(0, 1, length)
    points = np.where(labels[:, None] == 1, np.sin(2 * np.pi * turns), 2 * (turns % 1) - 1)
    points += rng.normal(0, 0.1, points.shape)
    Path(path).parent.mkdir(exist_ok=True)
    np.savetxt(path, np.column_stack([labels, points]), "%.4g", ",")
