import numpy as np
import pytest
from PIL import Image
from support.datafiles import samples, write_image

from cnn.data import load_dataset, mask_folders

X = samples(6, (16, 24))[0]
INDICES = (samples(6, (2, 3), seed=1)[0] % 3).repeat(8, axis=1).repeat(8, axis=2)
COLOURS = np.array([(0, 0, 0), (0, 128, 0), (200, 0, 30)], np.uint8)


def with_palette(indices, colours=COLOURS):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def own_palette(indices):
    order = np.roll(np.arange(3, dtype=np.uint8), int(indices.sum()) // 64)
    return with_palette(np.argsort(order).astype(np.uint8)[indices], COLOURS[order])


def write_pairs(folder, draw=Image.fromarray, image="images/{}.png", mask="masks/{}.png"):
    for index in range(len(X)):
        write_image(folder / image.format(index), X[index])
        (path := folder / mask.format(index)).parent.mkdir(parents=True, exist_ok=True)
        draw(INDICES[index]).save(path)


HEX = ["#000000", "#008000", "#c8001e"]
KINDS = {
    "indices": (Image.fromarray, [0, 1, 2]),
    "greys": (lambda m: Image.fromarray(np.uint8([0, 128, 255])[m]), [0, 128, 255]),
    "greys as RGB": (lambda m: Image.fromarray(m * 9).convert("RGB"), [0, 9, 18]),
    "16 bits": (lambda m: Image.fromarray(m * np.uint16(500)), [0, 500, 1000]),
    "palette": (with_palette, [0, 1, 2]),
    "a palette each": (own_palette, HEX),
    "colours": (lambda m: Image.fromarray(COLOURS[m]), HEX),
    "colours on nothing": (
        lambda m: Image.fromarray(np.uint8([(9, 9, 9, 0), (0, 128, 0, 255), (200, 0, 30, 255)])[m]),
        HEX,
    ),
}


def test_for_a_classifier_the_folders_of_a_pair_are_classes(tmp_path):
    write_pairs(tmp_path)
    data = load_dataset(tmp_path, task="classification")
    assert (data.classes, data.train.labels.tolist()) == (["images", "masks"], [0] * 6 + [1] * 6)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_become_indices_into_their_own_values(tmp_path, kind):
    draw, classes = KINDS[kind]
    write_pairs(tmp_path, draw)
    data = load_dataset(tmp_path)
    assert (data.task, data.classes, data.picture.mode) == ("segmentation", classes, "native")
    np.testing.assert_array_equal(data.train.labels, INDICES, strict=True)
    np.testing.assert_array_equal(data.train.images, X[:, None], strict=True)
    assert data.palette == (HEX if kind == "palette" else None)


@pytest.mark.parametrize(
    ("draw", "suffix"),
    [
        (lambda m: Image.fromarray(m > 0), "png"),
        (lambda m: Image.fromarray(np.dstack([m * 0, (m > 0) * np.uint8(255)])), "png"),
        (lambda m: Image.fromarray(np.roll(m > 0, 3, 1)).convert("RGB"), "jpg"),
    ],
    ids=["one bit", "black on nothing", "JPEG"],
)
def test_two_classes(tmp_path, draw, suffix):
    write_pairs(tmp_path, draw, mask="masks/{}." + suffix)
    data = load_dataset(tmp_path)
    assert data.classes == [0, 255]
    np.testing.assert_array_equal(data.train.labels, np.roll(INDICES > 0, 3 * (suffix == "jpg"), 2))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("set/Images/{}.tif", "set/Labels/{}.png"),
        ("imgs/a{}.png", "masks/A{}_mask.png"),
        ("images/image_{}.png", "gt/mask_{}.png"),
        ("{}/images/scan.png", "{}/masks/scan.png"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
    ],
)
def test_pairs_are_found_by_name(tmp_path, image, mask):
    write_pairs(tmp_path, image=image, mask=mask)
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.train.labels, INDICES)
    assert data.train.names == [image.format(index) for index in range(6)] and not data.notes


@pytest.mark.parametrize("layout", ["{split}/{role}", "{role}/{split}", "{split}_{role}"])
def test_splits(tmp_path, layout):
    for split in ("train", "val", "test"):
        image, mask = (layout.format(split=split, role=r) + "/{}.png" for r in ("images", "masks"))
        write_pairs(tmp_path, image=image, mask=mask)
    data = load_dataset(tmp_path)
    for split in (data.train, data.validation, data.test):
        np.testing.assert_array_equal(split.labels, INDICES)


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda mask, image: mask.unlink(), "without a mask"),
        (lambda mask, image: image.unlink(), "without an image"),
        (lambda mask, image: mask.write_bytes(b"no"), "not an image"),
        (lambda mask, image: image.write_bytes(b"no"), "not an image"),
        (lambda mask, image: write_image(mask, INDICES[2, :9]), "16×24, but its mask is 9×24"),
    ],
)
def test_a_bad_pair_is_left_out_and_named(tmp_path, spoil, note):
    write_pairs(tmp_path)
    spoil(tmp_path / "masks" / "2.png", tmp_path / "images" / "2.png")
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.train.labels, np.delete(INDICES, 2, 0))
    np.testing.assert_array_equal(data.train.images[:, 0], np.delete(X, 2, 0))
    assert note in data.notes[0] and "2.png" in data.notes[0]


def test_images_of_many_sizes_are_cut_into_tiles_that_cover_them(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_folders, "TILE_SIDE", 8)
    for index, size in enumerate([(5, 20), *[(9, 9)] * 10, (15, 17)]):
        image = np.arange(np.prod(size), dtype=np.uint8).reshape(size)
        write_image(tmp_path / "images" / f"{index}.png", image)
        write_image(tmp_path / "masks" / f"{index}.png", image % 3)
    train = load_dataset(tmp_path).train
    assert train.images.shape == (3 + 40 + 6, 1, 8, 8)
    np.testing.assert_array_equal(train.labels, train.images[:, 0] % 3)
    assert len(np.unique(train.images[train.groups == 11])) == 15 * 17
    assert train.names[-6:] == ["images/11.png"] * 6


def test_blended_masks_are_refused_or_learnt_as_images(tmp_path):
    colours = samples(6, (16, 24, 3))[0]
    write_pairs(tmp_path, lambda _, each=iter(colours): Image.fromarray(next(each)))  # noqa: B008
    with pytest.raises(ValueError, match=r"one value for each class.*--task regression"):
        load_dataset(tmp_path)
    data = load_dataset(tmp_path, task="regression")
    np.testing.assert_array_equal(data.train.labels, colours.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("masks", [INDICES * 100, INDICES[..., None] * 100.0])
def test_masks_in_arrays(tmp_path, masks):
    np.savez(tmp_path / "set.npz", images=X, masks=masks)
    data = load_dataset(tmp_path)
    assert (data.task, data.classes) == ("segmentation", [0, 100, 200])
    np.testing.assert_array_equal(data.train.labels, INDICES, strict=True)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Images/{}.png", "Ground Truth/{}_segmentation.png"),
        ("Original/{}.png", "groundtruth/{}.png"),
        ("train/{}.png", "train_masks/{}_mask.gif"),
        ("lung_images/{}.png", "lung_masks/{}.png"),
        ("photos/{}.png", "masks/{}.png"),
        ("photos/images/{}.png", "photos/masks/{}.png"),
    ],
)
def test_folders_of_pairs_are_not_two_classes(tmp_path, image, mask):
    write_pairs(tmp_path, image=image, mask=mask)
    data = load_dataset(tmp_path)
    assert data.task == "segmentation"
    np.testing.assert_array_equal(data.train.labels, INDICES)


@pytest.mark.parametrize("classes", [["mask", "no_mask"], ["cat_images", "dog_images"]])
def test_class_folders_may_be_named_after_masks_or_images(tmp_path, classes):
    write_pairs(tmp_path, Image.fromarray, *(f"train/{name}/{{}}.png" for name in classes))
    write_image(tmp_path / "test/0.png", X[0])
    assert load_dataset(tmp_path).classes == classes


def test_pairs_beside_the_training_set_are_not_trained_on(tmp_path):
    for split in "train", "holdout":
        write_pairs(tmp_path / split)
    data = load_dataset(tmp_path)
    assert len(data.train) == 6 and "6 seem held out" in data.notes[0]


@pytest.mark.parametrize(("image", "mask"), [("ct", "masks"), ("images", "masks_png"),
                                             ("train", "trainannot")])  # fmt: skip
def test_masks_in_folders_of_other_names_are_not_a_class(tmp_path, image, mask):
    write_pairs(tmp_path, image=image + "/{}.png", mask=mask + "/{}.png")
    with pytest.raises(ValueError, match=f"{mask} seems to hold the masks of .*{image}: name"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, target="folder").task == "classification"


def test_a_stack_of_masks_is_refused(tmp_path):
    write_pairs(tmp_path, mask="masks/{}.tif")
    first, *others = map(Image.fromarray, INDICES)
    for path in (tmp_path / "masks").iterdir():
        first.save(path, save_all=True, append_images=others)
    with pytest.raises(ValueError, match="stack of 6 pages"):
        load_dataset(tmp_path)


def halved_disc(colour, resampling):
    ys, xs = np.mgrid[:32, :48]
    disc = np.multiply.outer(np.hypot(ys - 15.3, xs - 22.6) < 13, colour).astype(np.uint8)
    return Image.fromarray(disc).resize((24, 16), resampling)


def test_a_mask_that_was_halved_is_cut_at_mid_grey(tmp_path):
    write_pairs(tmp_path, lambda _: halved_disc(255, Image.Resampling.BOX))
    data = load_dataset(tmp_path)
    assert data.classes == [0, 255]
    assert (data.train.labels == (np.array(halved_disc(255, Image.Resampling.BOX)) > 127)).all()


def test_blurred_edges_between_colours_are_no_classes(tmp_path):
    write_pairs(tmp_path, lambda _: halved_disc([255, 0, 0], Image.Resampling.BILINEAR))
    with pytest.raises(ValueError, match="without smoothing"):
        load_dataset(tmp_path)


def test_masks_of_ones_beside_masks_of_255_are_refused(tmp_path):
    tops = iter(np.uint8([1, 255] * 3))
    write_pairs(tmp_path, lambda indices: Image.fromarray((indices > 0) * next(tops)))
    with pytest.raises(ValueError, match=r"0.png marks with 1, and .*1.png with 255"):
        load_dataset(tmp_path)


def test_a_class_may_be_painted_translucent(tmp_path):
    colours = np.uint8([(0, 0, 0, 0), (0, 128, 0, 100), (200, 0, 30, 255)])
    write_pairs(tmp_path, lambda indices: Image.fromarray(colours[indices]))
    np.testing.assert_array_equal(load_dataset(tmp_path).train.labels, INDICES)


def test_a_tiled_picture_in_two_splits_is_named_but_a_plain_tile_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_folders, "TILE_SIDE", 8)
    for split, indices in ("train", (0, 1, 2)), ("test", (2, 3)):
        for index in indices:
            image = np.pad(X[index], ((10, 0), (0, index)))
            write_image(tmp_path / split / "images" / f"{index}.png", image)
            write_image(tmp_path / split / "masks" / f"{index}.png", image % 2)
    [note] = load_dataset(tmp_path).copy_notes()
    assert note.startswith("1 of the test") and "test/images/2.png = train/images/2.png" in note
