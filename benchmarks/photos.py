"""`python -m benchmarks.photos MODEL`: accuracy on MNIST test digits rendered as phone photos."""

import argparse
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import cnn
from cnn.data.morphology import Plane

INKS = [(20, 20, 25), (25, 35, 120), (150, 30, 35), (105, 105, 110)]  # black, blue, red, pencil
FRAMES = [(640, 480), (480, 640), (1024, 768), (768, 1024), (1280, 720), (600, 600)]


def photograph(
    digit: Plane | None, rng: np.random.Generator, frame: tuple[int, int] | None = None
) -> bytes:
    """JPEG bytes of a 28×28 digit on paper under uneven light. None gives the paper alone."""
    width, height = frame or FRAMES[rng.integers(len(FRAMES))]
    short = min(width, height)
    y, x = np.indices((height, width), np.float32) / short
    page = np.full((height, width, 3), rng.uniform(215, 250) - rng.uniform(0, 18, 3), np.float32)
    if rng.random() < 0.2:  # ruled paper
        phase = (y + rng.uniform(-0.05, 0.05) * x) / rng.uniform(0.08, 0.25) % 1
        page *= 1 - (phase < 0.02)[..., None] * np.array([0.17, 0.12, 0.03], np.float32)
    for _ in range(rng.integers(4)):  # specks of dirt
        row, column, size = rng.integers(height), rng.integers(width), short // 250 + 1
        page[row : row + size, column : column + size] *= 0.5
    on_table = rng.random() < 0.25
    if digit is not None:
        _write(page, digit, rng, margin=0.14 if on_table else 0.02)
    if on_table:
        _lay_on_table(page, rng)
    page *= _light(x, y, rng)[..., None]
    image = Image.fromarray(page.clip(0, 255).astype(np.uint8))
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.4) * short / 700))
    noise = rng.standard_normal((height, width, 1), np.float32) * rng.uniform(1, 7)
    file = io.BytesIO()
    Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8)).save(
        file, "JPEG", quality=int(rng.integers(55, 95))
    )
    return file.getvalue()


def _write(page: Plane, digit: Plane, rng: np.random.Generator, margin: float) -> None:
    height, width = page.shape[:2]
    size = int(rng.uniform(0.15, 0.7) * min(height, width))
    pen = Image.fromarray(digit).resize((140, 140), Image.Resampling.BICUBIC)
    mask = np.asarray(pen) > 110
    style = rng.integers(3)
    if style == 0:  # a ballpoint
        pen = Image.fromarray(_skeleton(mask).astype(np.uint8) * 255).filter(
            ImageFilter.MaxFilter(3)
        )
    else:  # a felt pen as in the data, or a broad marker
        pen = Image.fromarray(mask.astype(np.uint8) * 255)
        pen = pen.filter(ImageFilter.MaxFilter(5)) if style == 2 else pen
    pen = pen.resize((size, size), Image.Resampling.BILINEAR)
    pen = pen.rotate(rng.uniform(-6, 6), Image.Resampling.BILINEAR)
    pressure = Image.fromarray(rng.uniform(0.7, 1, (5, 5)).astype(np.float32)).resize(pen.size)
    cover = (np.asarray(pen, np.float32) / 255 * np.asarray(pressure).clip(0, 1))[..., None]
    top, left = (int(rng.uniform(margin * n, (1 - margin) * n - size)) for n in (height, width))
    patch = page[top : top + size, left : left + size]
    patch += cover * (np.array(INKS[rng.integers(len(INKS))]) - patch)


def _skeleton(mask: Plane) -> Plane:
    """Zhang and Suen's thinning."""
    mask = np.pad(mask, 1)
    ring = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]
    for step in range(30):
        near = np.array([np.roll(mask, (-dy, -dx), (0, 1)) for dy, dx in ring])
        count, turns = near.sum(axis=0), (~near & np.roll(near, -1, axis=0)).sum(axis=0)
        north, east, south, west = near[::2]
        inner = north & west & (east | south) if step % 2 else east & south & (north | west)
        mask &= ~((count >= 2) & (count <= 6) & (turns == 1) & ~inner)
    return mask[1:-1, 1:-1]


def _lay_on_table(page: Plane, rng: np.random.Generator) -> None:
    height, width = page.shape[:2]
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    corners = (corners + (1 - 2 * corners) * rng.uniform(-0.05, 0.12, (4, 2))) * (width, height)
    table = Image.new("1", (width, height), 1)
    ImageDraw.Draw(table).polygon(corners.ravel().tolist(), fill=0)
    grain = Image.fromarray(rng.uniform(0.85, 1.1, (60, 4)).astype(np.float32)).resize(table.size)
    wood = np.array([120, 85, 55]) * rng.uniform(0.4, 1.3)
    page[np.asarray(table)] = np.asarray(grain)[np.asarray(table)][:, None] * wood


def _light(x: Plane, y: Plane, rng: np.random.Generator) -> Plane:
    """A lamp to one side, dark corners, and often the shadow of a hand or the phone."""
    lamp = np.hypot(x - rng.uniform(-0.3, 1.5), y - rng.uniform(-0.3, 1.5))
    light: Plane = rng.uniform(0.6, 1.05) * (1 - rng.uniform(0.15, 0.55) * (lamp / lamp.max()) ** 2)
    if rng.random() < 0.6:
        angle = rng.uniform(0, 2 * np.pi)
        across = (x - rng.random()) * np.float32(np.cos(angle))
        across += (y - rng.random()) * np.float32(np.sin(angle))
        if rng.random() < 0.4:
            across = rng.uniform(0.08, 0.25) - np.abs(across)
        light *= 1 - rng.uniform(0.15, 0.45) * (1 + np.tanh(across / rng.uniform(0.01, 0.1))) / 2
    return light


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file, trained on MNIST")
    parser.add_argument("--count", type=int, default=1000, help="of digits (default: 1000)")
    arguments = parser.parse_args()
    model, test = cnn.load(arguments.model), cnn.load_dataset("mnist").test
    assert test is not None
    images, labels = test.images[: arguments.count], test.labels[: arguments.count]
    rng = np.random.default_rng(2)
    answers = model.predict(photograph(digit[0], rng) for digit in images)
    blanks = model.predict(photograph(None, rng) for _ in images[::5])
    print(f"digits right, as arrays: {np.mean(model.predict(images) == labels):.1%}")
    print(f"digits right, as photos: {np.mean(answers == labels):.1%}")
    print(f"digits taken for blank:  {answers.tolist().count(None)} of {len(answers)}")
    print(f"blank pages recognised:  {blanks.tolist().count(None)} of {len(blanks)}")


if __name__ == "__main__":
    main()
