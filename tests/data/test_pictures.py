import io
import json

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageOps
from support.datafiles import read_picture, samples

from benchmarks.photos import photograph
from cnn.data.morphology import regions, spread
from cnn.data.pictures import Picture, infer_picture

GREY = samples(1, (6, 8))[0][0]
AS_IS = Picture("crop", (1, 6, 8), "dark")
MNIST = Picture()


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def read(source, picture=AS_IS):
    return read_picture(source, picture)


def likeness(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def enlarged(digit):
    return Image.fromarray(digit[0]).resize((200, 200), Image.Resampling.BICUBIC)


def test_the_default_rule_is_what_mnist_gives(digits):
    found = infer_picture(digits)
    assert (found.mode, found.ink, found.centre, found.box) == ("glyph", "light", "mass", MNIST.box)
    assert found.stroke == pytest.approx(MNIST.stroke, abs=0.011)
    assert infer_picture(digits / 127.5 - 1) == found
    assert infer_picture(255 - digits).ink == "dark"


def test_other_images_are_not_taken_for_glyphs(digits):
    moved = np.concatenate([np.roll(digits[:100], shift, 3) for shift in (-4, 4)])
    solid = np.pad(np.full((9, 1, 20, 20), 200), ((0, 0), (0, 0), (4, 4), (4, 4)))
    shaded = digits * np.linspace(0.4, 1, 2000)[:, None, None, None]
    for images in (moved, solid, shaded, samples(shape=(3, 8, 8))[0], np.zeros((4, 1, 8, 8))):
        assert infer_picture(images).mode == "stretch"
    assert infer_picture(np.ones((4, 5, 8, 8))) is None


@pytest.mark.parametrize("picture", [MNIST, AS_IS, Picture(box=0.9, centre="box")])
def test_a_rule_survives_json(picture):
    assert Picture.from_config(json.loads(json.dumps(picture.to_config()))) == picture


@pytest.mark.parametrize(
    "value",
    [7, "zoom", {"size": 3}, {"shape": [2, 8, 8]}, {"box": "big"}, {"mode": "crop", "box": 0.5}],
)
def test_a_wrong_rule_is_refused(value):
    with pytest.raises(ValueError, match=r"(?i)picture"):
        Picture.from_config(value)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_shows_the_same_picture(mode):
    grey = np.where(GREY > 127, 255, 0).astype(np.uint8) if mode == "1" else GREY
    if mode.startswith("I;16"):
        deep = (grey * np.uint16(257)).astype({"B": ">u2", "N": "=u2"}.get(mode[-1], "<u2"))
        image = Image.frombytes(mode, (8, 6), deep.tobytes())
    else:
        route = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB", "HSV": "RGB"}.get(mode, "L")
        image = Image.fromarray(grey).convert(route).convert(mode)
    np.testing.assert_allclose(read(image)[0].astype(int), grey, atol=2)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (GREY * np.uint16(257), "PNG"),
        (GREY * np.int32(257), "TIFF"),
        (GREY / np.float32(255), "TIFF"),
    ],
)
def test_deep_files_are_scaled_not_clipped(values, format):
    np.testing.assert_array_equal(read(encoded(Image.fromarray(values), format))[0], GREY)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_orientation_is_applied(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it a quarter clockwise
    file = encoded(Image.fromarray(np.rot90(GREY)), format, exif=exif, lossless=True)
    np.testing.assert_array_equal(read(file)[0], GREY)


def test_transparency_shows_white_paper():
    hidden = np.arange(48).reshape(6, 8) < 20
    image = Image.fromarray(np.dstack([GREY, np.where(hidden, 0, 255).astype(np.uint8)]))
    np.testing.assert_array_equal(read(encoded(image))[0], np.where(hidden, 255, GREY))


@pytest.mark.parametrize("colour", ["black", "white", "yellow", "gray"])
def test_a_drawing_on_transparency_is_ink(digits, colour):
    drawing = Image.new("RGB", (200, 200), colour)
    drawing.putalpha(enlarged(digits[0]))
    assert likeness(read(encoded(drawing), MNIST), digits[0]) > 0.9
    for channels in (1, 3):
        rule = Picture("crop", (channels, 28, 28), "dark", backdrop="ink")
        assert likeness(read(drawing, rule).min(axis=0), digits[0]) < -0.95


def test_an_image_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(ValueError, match="limit of 20 pixels"):
        read(encoded(Image.fromarray(GREY)))


def test_an_image_like_the_training_set_is_left_alone(digits):
    for digit in digits[:20]:
        np.testing.assert_array_equal(read(encoded(Image.fromarray(digit[0])), MNIST), digit)


@pytest.mark.parametrize(
    "render",
    [
        lambda digit: Image.fromarray(255 - digit[0]),
        lambda digit: Image.fromarray(digit[0] // 12),
        lambda digit: enlarged(digit).point(lambda value: 50 + value * 2 // 3),
        lambda digit: ImageOps.invert(enlarged(digit).crop(enlarged(digit).getbbox())),
        lambda digit: ImageOps.invert(ImageOps.expand(enlarged(digit), (500, 10, 20, 300))),
        lambda digit: ImageOps.expand(enlarged(digit), (0, 0, 70, 70)).resize((28, 28)),
    ],
    ids=["inverted", "dark", "chalk", "cropped close", "off centre", "28 pixels, in a corner"],
)
def test_a_glyph_is_redrawn_as_mnist_was(digits, render):
    scores = [likeness(read(render(digit), MNIST), digit) for digit in digits[:12]]
    assert min(scores) > 0.6 and np.mean(scores) > 0.85  # a pixel's shift alone gives 0.75


def test_a_glyph_is_found_in_a_photo_and_a_blank_page_is_not(digits):
    rng = np.random.default_rng(0)
    seen = [read(photograph(digit[0], rng, (400, 300)), MNIST) for digit in digits[:20]]
    assert np.median([likeness(*pair) for pair in zip(seen, digits, strict=False)]) > 0.8
    blank = [read(photograph(None, rng, (400, 300)), MNIST) is None for _ in range(10)]
    assert sum(blank) >= 8


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("shade", [120, 160, 190])
def test_the_lines_of_a_notebook_are_not_ink(digits, squared, shade):
    paper = Image.new("L", (500, 400), 240)
    for start in range(7, 500, 55):
        ImageDraw.Draw(paper).line((0, start, 500, start + 9), shade, 2)
        if squared:
            ImageDraw.Draw(paper).line((start, 0, start - 7, 400), shade, 2)
    assert read(paper, MNIST) is None
    for digit in digits[:4]:
        pen = ImageOps.invert(ImageOps.expand(enlarged(digit), (220, 60, 80, 140)))
        assert likeness(read(ImageChops.darker(paper, pen), MNIST), digit) > 0.6


@pytest.mark.parametrize("size", [(1, 1), (28, 28), (3, 900), (300, 200)])
@pytest.mark.parametrize("colour", ["white", "black", "gray", (0, 0, 0, 0)])
def test_a_plain_page_is_blank(size, colour):
    assert read(Image.new("RGBA", size, colour), MNIST) is None


def test_spread_matches_a_sliding_window():
    plane = samples(1, (9, 13))[0][0]
    for window in (1, 3, 7, 21):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(plane, window // 2, "edge"), (window, window)
        )
        np.testing.assert_array_equal(spread(plane, window, np.maximum), windows.max(axis=(2, 3)))


def test_regions_join_at_corners_but_not_round_the_edge():
    drawn = np.array([list(row) for row in ("a.a..b", "a.a...", ".a..cc", "......", "dd...e")])
    found = regions(drawn != ".")
    assert len(set(zip(drawn.flat, found.flat, strict=True))) == len(set(found.flat)) == 6


@pytest.mark.parametrize(
    ("margin", "gap", "pen", "shades"),
    [(99, 105, 9, (20, 20)), (3, 40, 5, (20, 20)), (60, 40, 9, (170, 180)), (30, 50, 9, (9, 130))],
    ids=["far off", "at the rim", "in pencil", "lighter"],
)
def test_a_five_keeps_its_detached_bar(margin, gap, pen, shades):
    page = Image.new("L", (220 + gap + 2 * margin, 200 + 2 * margin), 240)
    body = [(25, 20), (15, 90), (75, 85), (110, 120), (105, 170), (55, 200), (0, 185)]
    for stroke, shade in zip((body, [(110 + gap, 12), (220 + gap, 0)]), shades, strict=True):
        ImageDraw.Draw(page).line([(x + margin, y + margin) for x, y in stroke], shade, pen)
    assert regions(read(page, MNIST)[0] > 127).max() == 1
