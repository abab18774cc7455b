"""Whatever form a picture arrives in, a network sees what it saw in training, or refuses."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageCms
from support.datafiles import samples, seen, write_image

from cnn.data import load_dataset
from cnn.data.inputs import read_inputs
from cnn.data.pictures import Picture
from cnn.data.rule import InputRule

PIXELS, LABELS = samples(24, (3, 12, 14))
GREY = PIXELS[:, :1]
MEAN, STD = np.reshape([0.2, 0.5, 0.7], (3, 1, 1)), np.reshape([0.1, 0.4, 0.2], (3, 1, 1))
IMAGENET = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))


def pillow(images):
    return [Image.fromarray(i[0] if len(i) == 1 else i.transpose(1, 2, 0)) for i in images]


def trained_on(rule, images):
    values = rule.apply(images)
    return values / 255 if values.dtype == np.uint8 else values


def stored(rule):
    return InputRule.from_config(json.loads(json.dumps(rule.to_config())))


def write_set(folder, images, suffix="png", **options):
    return [
        write_image(folder / "ab"[2 * i // len(images)] / f"{i}.{suffix}", image, **options)
        for i, image in enumerate(images)
    ]


ARRAYS = {  # what was saved, and the same pictures as a viewer would show them
    "pixels": (PIXELS, PIXELS),
    "channels last": (PIXELS.transpose(0, 2, 3, 1), PIXELS),
    "zeros and ones": (GREY // 128, GREY // 128 * 255),
    "booleans": (GREY > 127, GREY // 128 * 255),
    "float zeros and ones": (GREY // 128 * 1.0, GREY // 128 * 255),
    "16 levels": (GREY // 16, GREY // 16 * 17),
    "16 levels as floats": (GREY // 16 * 1.0, GREY // 16 * 17),
    "16 levels, in files too": (GREY // 16, GREY // 16),
    "dim photos": (PIXELS // 3 * 2, PIXELS // 3 * 2),
    "int64": (PIXELS.astype(np.int64), PIXELS),
    "whole floats": (PIXELS * np.float32(1), PIXELS),
    "16 bits": (GREY * np.uint16(257), GREY),
    "0 to 1": (PIXELS / np.float32(255), PIXELS),
    "dim 0 to 1": (PIXELS // 4 / 255, PIXELS // 4),
    "-1 to 1": (PIXELS / 127.5 - 1, PIXELS),
    "standardised": (((GREY / 255 - 0.1307) / 0.3081).astype(np.float32), GREY),
    "standardised by channel": (((PIXELS / 255 - MEAN) / STD).astype(np.float32), PIXELS),
    "dim, as for ImageNet": ((PIXELS // 2 / 255 - IMAGENET[0]) / IMAGENET[1], PIXELS // 2),
}


@pytest.mark.parametrize("route", ["fit", "load_dataset", "fit on what was loaded"])
@pytest.mark.parametrize("kind", ARRAYS)
def test_the_saved_array_and_its_pictures_look_as_in_training(tmp_path, kind, route):
    array, pixels = ARRAYS[kind]
    np.savez(tmp_path / "set.npz", x=array, y=LABELS)
    data = load_dataset(tmp_path / "set.npz")
    images = array if route == "fit" else data.train.images
    rule = stored(data.rule if route == "load_dataset" else InputRule.of(images))
    expected = trained_on(rule, images)
    assert expected.shape == pixels.shape
    for form in (array, list(array), images, tmp_path / "set.npz", pillow(pixels)):
        np.testing.assert_allclose(seen(rule, form), expected, atol=2e-5)
    np.testing.assert_allclose(seen(rule, array[0]), expected[:1], atol=2e-5)
    if "files too" not in kind:
        np.testing.assert_array_equal(rule.to_pixels(rule.apply(images)), pixels)
        gain, bias = (np.reshape(values, (-1, 1, 1)) for values in rule.pixel_scaling())
        np.testing.assert_allclose(pixels * gain + bias, expected, atol=2e-5)

    write_set(tmp_path / "files", [np.asarray(image) for image in pillow(pixels)])
    for source in ("set.npz", "files"):
        again = load_dataset(tmp_path / source, rule=rule).train.images
        np.testing.assert_allclose(trained_on(rule, again), expected, atol=2e-5)


@pytest.mark.parametrize("array", [PIXELS, PIXELS // 16, PIXELS * 9.5, PIXELS / 99 - 7])
def test_fit_leaves_pixels_and_floats_as_the_bare_network_takes_them(array):
    assert InputRule.of(array).apply(array) is array


@pytest.mark.parametrize(
    "array",
    [(PIXELS // 2 / 255 - MEAN) / STD, np.random.default_rng(0).normal(size=(9, 3, 12, 14))],
)
def test_files_are_refused_where_white_cannot_be_known(array):
    with pytest.raises(ValueError, match="black and white is unknown: give floats"):
        seen(InputRule.of(array), pillow(PIXELS))


@pytest.mark.parametrize(
    ("trained", "given", "remedy"),
    [
        (PIXELS / 255, PIXELS * 1.0, "divide by 255"),
        (PIXELS / 255, PIXELS.astype(int), "divide by 255"),
        (PIXELS, PIXELS + 0.5, "divide by 255"),
        (PIXELS, PIXELS / 127.5 - 1, "normalisation"),
        (PIXELS, PIXELS * np.uint16(257), "scale it"),
        (PIXELS * 1.0, PIXELS / 255, "multiply by 255"),
        (PIXELS // 16, PIXELS / 255, "scale it"),
        (PIXELS // 16 * 1.0, PIXELS / 255, "multiply by 15"),
        (PIXELS + 29450.0, PIXELS * 1.0, "scale it"),
        (PIXELS, PIXELS * np.nan, "NaN"),
    ],
)
def test_another_scale_is_refused_with_the_remedy(trained, given, remedy):
    with pytest.raises(ValueError, match=remedy):
        InputRule.of(trained).prepare(given)


DEEP = {
    "overshooting floats": (GREY / 255 * np.linspace(0.5, 1.2, 24)[:, None, None, None], "f4"),
    "thermal": (
        29450 + GREY.astype(int) // 2 + np.arange(24, dtype=int)[:, None, None, None],
        "u2",
    ),
    "kelvin": (290 + GREY / 50, "f4"),
    "12 bits": (GREY.astype(int) * 16 + 3, "u2"),
    "counts": (GREY.astype(int) + 40, "u2"),
    "signed": (GREY.astype(int) * 8 - 1000, "i4"),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_files_keep_their_precision_on_one_scale(tmp_path, kind):
    values = DEEP[kind][0].astype(DEEP[kind][1])
    paths = write_set(tmp_path, values[:, 0], "tif")
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.train.images, values)
    expected = trained_on(data.rule, data.train.images)
    assert np.corrcoef(expected.ravel(), values.ravel())[0, 1] > 0.999999
    assert 0.9 < np.ptp(expected) < 1.3
    for rule in map(stored, (data.rule, InputRule.of(data.train.images))):
        for form in (paths, values, pillow(values)):
            np.testing.assert_allclose(seen(rule, form), trained_on(rule, values), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_resized_sets_resize_their_files_and_arrays_alike(tmp_path, dtype):
    values = (samples(6, (70, 90))[0].astype(dtype) + (dtype != np.uint8) * 900).astype(dtype)
    paths = write_set(tmp_path / "files", values, "tif")
    np.savez(tmp_path / "set.npz", x=values, y=LABELS[:6])
    for data in (
        load_dataset(tmp_path / "files"),
        load_dataset(tmp_path / "set.npz", image_size=9),
    ):
        expected = trained_on(data.rule, data.train.images)
        for form in (paths, values):
            np.testing.assert_allclose(seen(stored(data.rule), form), expected, atol=0.004)


def test_a_stray_file_of_another_depth_counts_as_a_viewer_shows_it(tmp_path):
    images = [*GREY[:4, 0], GREY[4, 0] * np.uint16(257), GREY[5, 0] / np.float32(255)]
    paths = write_set(tmp_path, images, "tif")
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.train.images, GREY[:6], strict=True)
    np.testing.assert_allclose(seen(data.rule, paths), GREY[:6] / 255)


@pytest.mark.parametrize("kind", ["12 bits", "kelvin"])
def test_an_8_bit_file_in_a_deep_set_is_read_as_predict_reads_it(tmp_path, kind):
    values = DEEP[kind][0].astype(DEEP[kind][1])
    write_set(tmp_path / "clean", values[:, 0], "tif")
    paths = write_set(tmp_path / "mixed", [*values[:, 0], GREY[0, 0]], "tif")
    clean, mixed = load_dataset(tmp_path / "clean"), load_dataset(tmp_path / "mixed")
    assert (mixed.rule.offset, mixed.rule.scale) == (clean.rule.offset, clean.rule.scale)
    for data in mixed, load_dataset(tmp_path / "mixed", rule=clean.rule):
        if kind == "kelvin":  # which has no black or white
            assert len(data.train) == len(values) and "8-bit" in data.notes[0]
        else:
            expected = trained_on(data.rule, data.train.images)
            np.testing.assert_allclose(seen(data.rule, paths), expected, atol=1e-3)


def test_dark_files_are_not_brightened(tmp_path):
    write_set(tmp_path, GREY[:, 0] // 16)
    np.testing.assert_allclose(seen(load_dataset(tmp_path).rule, pillow(GREY)), GREY / 255)


@pytest.mark.parametrize("side", [16, 100])
@pytest.mark.parametrize("shades", [(255, 0), (255, 128), (90, 0), (255, 128, 0, 64)])
def test_drawings_on_transparency_stay_apart(tmp_path, shades, side):
    disc = np.hypot(*np.indices((side, side)) - side / 2) < side / 3
    paths = [
        write_image(
            tmp_path / str(index) / "a.png", np.dstack([disc * shade, disc * 255]).astype("u1")
        )
        for index, shade in enumerate(shades)
    ]
    data = load_dataset(tmp_path)
    images = data.train.images[:, 0]
    assert images[:, len(images[0]) // 2, len(images[0]) // 2].tolist() == list(shades)
    assert np.ptp(images, axis=(1, 2)).min() > 60
    for rule in (stored(data.rule), InputRule.of(data.train.images)):
        np.testing.assert_allclose(seen(rule, paths), data.train.images / 255)


@pytest.mark.parametrize(("count", "tint", "channels"), [(3, 6, 1), (12, 6, 3), (1, 90, 3)])
def test_a_few_faintly_tinted_files_leave_a_set_grey(tmp_path, count, tint, channels):
    images = np.repeat(GREY // 2, 3, axis=1)
    images[:count, 0] += tint
    paths = write_set(tmp_path, images.transpose(0, 2, 3, 1))
    data = load_dataset(tmp_path)
    assert data.rule.shape == (channels, 12, 14)
    np.testing.assert_allclose(seen(data.rule, paths), data.train.images / 255)


def test_a_colour_profile_is_applied_unless_the_model_learnt_without():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    files = {}
    for name, profile in {"swapped": swapped, "sRGB": srgb, "damaged": srgb[:200]}.items():
        pillow(PIXELS)[0].save(file := io.BytesIO(), "PNG", icc_profile=profile)
        files[name] = file.getvalue()
    rule, released = InputRule.of(PIXELS), InputRule.from_format_1((3, 12, 14), "crop", (0, 1))
    np.testing.assert_allclose(seen(rule, files["swapped"]), PIXELS[:1, ::-1] / 255, atol=0.01)
    np.testing.assert_allclose(seen(stored(released), files["swapped"]), PIXELS[:1] / 255)
    for name in ("sRGB", "damaged"):
        np.testing.assert_allclose(seen(rule, files[name]), PIXELS[:1] / 255, atol=0.005)


def test_orientation_is_read_beside_a_tag_of_the_wrong_type():
    entries = b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0" + b"\x1a\x01\x02\0\x03\0\0\0" + b"72\0\0"
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    upright = np.repeat(np.arange(0, 240, 20, dtype=np.uint8)[:, None], 14, axis=1)
    Image.fromarray(np.rot90(upright)).save(file := io.BytesIO(), "JPEG", exif=exif, quality=99)
    [part] = read_inputs(InputRule.of(GREY), file.getvalue())
    np.testing.assert_allclose(part.images[0, 0].astype(int), upright, atol=3)
    assert part.sizes == [(12, 14)]


def test_heic_photos_load(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    colours = np.array([(200, 40, 90), (20, 140, 190)], np.uint8)
    for name, colour in zip("ab", colours, strict=True):
        (tmp_path / name).mkdir()
        heif.from_pillow(Image.new("RGB", (80, 96), tuple(colour))).save(tmp_path / name / "1.HEIC")
    assert np.abs(load_dataset(tmp_path).train.images[:, :, 9, 9] - colours.astype(int)).max() < 8


def test_the_order_of_colours_in_flat_rows_is_decided_once(tmp_path):
    smooth = samples(24, (3, 1, 1))[0] // 2 + np.arange(25, dtype=np.uint8).reshape(5, 5)
    np.savez(tmp_path / "set.npz", x=smooth.transpose(0, 2, 3, 1).reshape(24, -1), y=LABELS)
    rule, noise = stored(load_dataset(tmp_path).rule), samples(4, (5, 5, 3))[0]
    np.savetxt(tmp_path / "new.csv", noise.reshape(4, -1), "%d", ",")
    for form in (noise.reshape(4, -1), tmp_path / "new.csv"):
        np.testing.assert_allclose(seen(rule, form), noise.transpose(0, 3, 1, 2) / 255)


def test_a_crop_share_cuts_as_imagenet_models_are_scored():
    photo = Image.fromarray(samples(1, (150, 211, 3))[0][0])
    rule = InputRule((3, 56, 56), Picture("crop", filter="bicubic", crop_share=0.875))
    expected = photo.resize((90, 64), Image.Resampling.BICUBIC).crop((17, 4, 73, 60))
    np.testing.assert_allclose(
        seen(rule, photo), np.asarray(expected).transpose(2, 0, 1)[None] / 255, atol=0.005
    )


def test_bad_files_are_listed_and_the_rest_are_read(tmp_path):
    paths = write_set(tmp_path, GREY[:4, 0])
    (bad := tmp_path / "cut\x1b[2J.png").write_bytes(paths[0].read_bytes()[:60])
    given = [bad, *paths[:2], tmp_path / "gone.png", *paths[2:]]
    parts = list(read_inputs(InputRule.of(GREY), given, skip_unreadable=True))
    np.testing.assert_array_equal(np.concatenate([part.images for part in parts]), GREY[:4])
    assert [name for part in parts for name in part.names] == list(map(str, paths))
    cut, gone = (error for part in parts for error in part.errors)
    assert r"cut\x1b[2J.png: the image is cut short" in cut and "gone.png: No such" in gone


@pytest.mark.parametrize(
    "change",
    [{"scale": [0]}, {"offset": None}, {"white": [1, 2]}, {"white": None}, {"shape": 3}, {"x": 1}],
)
def test_a_damaged_rule_is_refused(change):
    with pytest.raises(ValueError, match="input rule is damaged"):
        InputRule.from_config(InputRule.of(PIXELS).to_config() | change)


@pytest.mark.parametrize(
    "shade",
    [lambda x: x // 128, lambda x: x // 16, lambda x: x // 3 * 2, lambda x: 200 - x // 2],
    ids=["two levels", "16 levels", "dim", "grey on grey"],
)
def test_files_of_faint_glyphs_are_not_redrawn_brighter_than_in_training(tmp_path, shade, digits):
    images = shade(digits[:20])
    paths = write_set(tmp_path, images[:, 0])
    for rule in (load_dataset(tmp_path).rule, InputRule.of(images)):
        np.testing.assert_allclose(seen(rule, paths), trained_on(rule, images))
