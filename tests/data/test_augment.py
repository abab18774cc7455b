import numpy as np
import pytest
from PIL import Image, ImageEnhance

from cnn.data.augment import (
    AUGMENTATIONS,
    Affine,
    Crop,
    Erase,
    Flip,
    Jitter,
    Noise,
    RandomCrop,
    Shift,
    Turn,
    augment,
)
from cnn.data.handwriting import Upstroke


def rng(seed=0):
    return np.random.default_rng(seed)


def batch(count=200, shape=(3, 7, 9), dtype=np.uint8):
    return rng(1).integers(1, 256, (count, *shape)).astype(dtype)


def ramps(count, height, width):
    """Each pixel holds its own row and column, so a resampled image shows where it was read."""
    return np.tile(np.indices((height, width), np.float32) + 1, (count, 1, 1, 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(
    "kind", [k for k in AUGMENTATIONS.values() if k not in (RandomCrop, Upstroke)], ids=repr
)
def test_a_batch_keeps_its_shape_and_type_and_the_seed_decides(kind, dtype):
    images = batch(1500, dtype=dtype)
    images.flags.writeable = False
    result = kind()(images, rng())
    assert (result.shape, result.dtype) == (images.shape, images.dtype)
    assert not np.shares_memory(result, images)
    np.testing.assert_array_equal(result, kind()(np.asfortranarray(images), rng()))
    assert (result[-50:] != kind()(images, rng(1))[-50:]).any()
    assert kind()(images[:0], rng()).shape == (0, 3, 7, 9)


@pytest.mark.parametrize(
    "idle", [Shift(0), Flip(0), Crop(1), Affine(degrees=0, scale=0), Erase(0)], ids=repr
)
def test_at_zero_strength_nothing_changes(idle):
    np.testing.assert_array_equal(idle(batch(), rng()), batch())


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_shift_draws_every_offset_and_fills_with_zeros(dtype):
    images, seen = batch(300, dtype=dtype), set()
    for image, result in zip(images, Shift(2)(images, rng()), strict=True):
        padded = np.pad(image, ((0, 0), (2, 2), (2, 2)))
        [offset] = [
            (y, x) for y, x in np.ndindex(5, 5) if (padded[:, y : y + 7, x : x + 9] == result).all()
        ]
        seen.add(offset)
    assert len(seen) == 25


@pytest.mark.parametrize(("vertical", "axis"), [(False, 3), (True, 2)])
def test_flip_mirrors_its_share_of_the_images(vertical, axis):
    images = batch(1000)
    result = Flip(0.3, vertical)(images, rng())
    flipped = (result == np.flip(images, axis)).all(axis=(1, 2, 3))
    assert 250 < flipped.sum() < 350
    np.testing.assert_array_equal(result[~flipped], images[~flipped])


def test_erase_zeroes_one_rectangle_within_its_area():
    images = batch(300, (2, 20, 30))
    result = Erase(1, area=0.2)(images, rng())
    holes = result == 0
    np.testing.assert_array_equal(holes, holes.any(3, keepdims=True) & holes.any(2, keepdims=True))
    np.testing.assert_array_equal(result[~holes], images[~holes])
    shares = holes.mean(axis=(1, 2, 3))
    assert 0 < shares.min() < 0.03 and 0.17 < shares.max() <= 0.2
    assert holes.any(axis=0)[:, [0, -1]].any(axis=2).all()


def test_crop_enlarges_a_window_inside_the_image():
    result = Crop(0.5)(ramps(200, 10, 14), rng())
    down, across = np.diff(result[:, 0], axis=1), np.diff(result[:, 1], axis=2)
    scales = down[:, :1, :1]
    np.testing.assert_allclose(down / scales, 1, atol=1e-4)
    np.testing.assert_allclose(across / scales, 1, atol=1e-4)
    assert 0.5 <= scales.min() < 0.52 and 0.98 < scales.max() <= 1
    assert np.ptp(result[:, 0, 0, 0]) > 3


def test_affine_turns_as_pillow_does_and_stays_within_its_limits():
    images = np.concatenate([ramps(50, 21, 31), batch(50, (1, 21, 31), np.float32)], axis=1)
    result = Affine(degrees=30, scale=0)(images, rng())
    angles = np.degrees(np.arcsin(result[:, 0, 10, 16] - result[:, 0, 10, 15]))
    assert -30 <= angles.min() < -25 and 25 < angles.max() <= 30
    for image, turned, angle in zip(images[:, 2], result[:, 2], angles, strict=True):
        expected = Image.fromarray(np.pad(image, 9)).rotate(angle, Image.Resampling.BILINEAR)
        np.testing.assert_allclose(turned, np.asarray(expected)[9:-9, 9:-9], atol=0.1)


def test_affine_scales_shears_and_moves_by_the_amounts_given():
    rows, columns = Affine(0, 0.2, 0, 3)(ramps(300, 21, 21), rng()).swapaxes(0, 1)
    zoom = 1 / (rows[:, 11, 10] - rows[:, 10, 10])
    np.testing.assert_allclose([zoom.min(), zoom.max()], [0.8, 1.2], atol=0.01)
    np.testing.assert_allclose(np.abs(columns[:, 10, 10] - 11).max(), 3, atol=0.1)
    columns = Affine(0, 0, 45)(ramps(300, 21, 21), rng())[:, 1]
    np.testing.assert_allclose(np.abs(columns[:, 11, 10] - 11).max(), 1, atol=0.05)


@pytest.mark.parametrize("resampling", [Crop(), Affine()], ids=repr)
def test_pixels_are_rounded_to_nearest(resampling):
    expected = np.rint(resampling(batch(dtype=np.float32), rng()))
    np.testing.assert_array_equal(resampling(batch(), rng()), expected)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: Shift(-1), ValueError, "pixels.*-1"),
        (lambda: Shift(1.5), TypeError, "whole number"),
        (lambda: Flip(2), ValueError, "probability"),
        (lambda: Flip(vertical="no"), TypeError, "vertical"),
        (lambda: Affine(degrees=float("nan")), ValueError, "degrees"),
        (lambda: Erase(area=10**400), ValueError, "area"),
        (lambda: Shift(9)(batch(), rng()), ValueError, "out of sight"),
        (lambda: Shift(1)(batch()[0], rng()), ValueError, r"\(N, C, H, W\)"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


MOVEMENTS = [
    Shift(3),
    Flip(),
    Flip(1, True),
    Turn(),
    Crop(0.5, 1.3),
    RandomCrop(9),
    Affine(40, 0.3, 9, 2),
]


@pytest.mark.parametrize("movement", MOVEMENTS, ids=repr)
def test_targets_move_with_their_images_and_classes_are_not_blended(movement):
    images = ramps(40, 16, 16)
    masks = (images[:, 0] * 1000 + images[:, 1] * 10).astype(np.int64)  # each pixel its own class
    moved, classes = augment([movement], images, masks, rng())
    assert classes.dtype == masks.dtype and np.isin(classes, masks).all()
    assert moved.shape[2:] != (16, 16) or (moved != images).any()
    np.testing.assert_allclose(
        moved, np.stack([classes // 1000, classes % 1000 // 10], 1), atol=0.501
    )
    again, values = augment([movement], images, images * 3, rng())
    np.testing.assert_array_equal(again, moved)
    np.testing.assert_allclose(values, moved * 3, rtol=1e-5)
    plain = movement(images, rng())
    inside = (plain > 1).all(axis=1) & (np.abs(plain - moved) < 1e-3).all(axis=1)
    assert inside.mean() > 0.5  # the same draws, but for the gaps


@pytest.mark.parametrize("movement", MOVEMENTS, ids=repr)
def test_finer_targets_stay_aligned(movement):
    moved, fine = augment([movement], ramps(40, 16, 16), ramps(40, 32, 32) / 2 + 0.25, rng())
    coarse = fine.reshape(40, 2, moved.shape[2], 2, moved.shape[3], 2).mean(axis=(3, 5))
    inner = (moved > 2) & (moved < 15)
    np.testing.assert_allclose(coarse[inner], moved[inner], atol=1e-3)


def test_targets_of_an_unrelated_size_are_refused_and_labels_pass():
    with pytest.raises(ValueError, match="only Flip and Turn"):
        augment([Shift()], ramps(4, 16, 16), ramps(4, 12, 12), rng())
    for labels in (np.arange(4), np.ones((4, 16)), np.ones((4, 3, 1, 1))):
        assert augment([Shift(), Flip()], ramps(4, 16, 16), labels, rng())[1] is labels


def test_random_crop_reaches_every_window():
    result = RandomCrop(5)(ramps(300, 7, 4), rng())
    assert set(result[:, 0, 0, 0]) == {1, 2, 3} and result.shape == (300, 2, 5, 4)
    np.testing.assert_array_equal(np.diff(result[:, 0], axis=1), 1)


def test_turn_draws_each_quarter_turn():
    image = batch(1, (2, 5, 5))
    turns = {turned.tobytes() for turned in Turn()(image.repeat(50, axis=0), rng())}
    assert turns == {np.rot90(image, quarters, (2, 3)).tobytes() for quarters in range(4)}


@pytest.mark.parametrize("name", ["Brightness", "Contrast", "Color"])
def test_jitter_is_pillows_enhancement_by_a_random_factor(name):
    images = batch(20) // 3 + 80
    strengths = [0.3 * (name == kind) for kind in ("Brightness", "Contrast", "Color")]
    factors = 1 + 0.3 * rng().uniform(-1, 1, (3, 20))[np.argmax(strengths)]
    for image, result, factor in zip(
        images, Jitter(*strengths)(images, rng()), factors, strict=True
    ):
        expected = getattr(ImageEnhance, name)(Image.fromarray(image.transpose(1, 2, 0)))
        np.testing.assert_allclose(
            result.transpose(1, 2, 0).astype(int), expected.enhance(factor), atol=1
        )


def test_noise_is_normal():
    noise = Noise(1)(np.zeros((99, 3, 31, 31)), np.random.Generator(np.random.MT19937(0)))
    shares = [np.mean(noise < bound) for bound in (-2, -1, 0, 1, 3)]
    assert shares == pytest.approx([0.0228, 0.1587, 0.5, 0.8413, 0.9987], abs=0.003)


def test_noise_is_on_the_networks_scale():
    assert Noise(0.1)(np.zeros((99, 1, 9, 9)), rng()).std() == pytest.approx(0.1, rel=0.03)
    assert Noise(0.1)(np.full((99, 1, 9, 9), 128, np.uint8), rng()).std() == pytest.approx(
        25.5, rel=0.03
    )


@pytest.mark.parametrize("change", [Shift(4), Crop(), Affine(), RandomCrop(20), Flip()], ids=repr)
def test_signals_move_along_their_length(change):
    signals = ramps(50, 1, 30)[:, :, 0]
    moved, steps = augment([change], signals, signals[:, 1].astype(int), rng())
    np.testing.assert_allclose(moved[:, 0], 1, atol=1e-6)
    np.testing.assert_allclose(moved[:, 1], steps, atol=0.501)
    assert len(np.unique(steps[:, 3])) > 1
    assert (augment([change], signals, None, rng())[0][:, 0, 10] > 0.999).all()


def test_upstroke_draws_down_to_the_left_from_the_top_of_its_share_of_the_ones():
    images, labels = np.zeros((600, 1, 28, 28), np.uint8), np.arange(600) % 3
    images[3:, :, 4:24, 13:16] = 255
    result, same = augment([Upstroke(0.5)], images, labels, rng())
    changed = (result != images).any(axis=(1, 2, 3))
    assert same is labels and set(labels[changed]) == {1} and 80 < changed.sum() < 120
    for ink in result[changed, 0]:
        stem, top = ink.sum(axis=0).argmax(), np.flatnonzero(ink.max(axis=1) == 255)[0]
        assert ink[top + 2 : top + 7, : stem - 1].any() and not ink[: top + 15, stem + 4 :].any()
        assert (
            np.abs((np.indices(ink.shape) * ink).sum(axis=(1, 2)) / ink.sum() - 13.75).max() < 0.8
        )
