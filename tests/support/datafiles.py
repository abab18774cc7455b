"""Small data sets, and files that hold them."""

import gzip
import struct

import numpy as np
from PIL import Image

from cnn.data.inputs import read_inputs
from cnn.data.rule import InputRule

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def samples(count=12, shape=(6, 6), seed=0):
    """Random pixels, and labels that go 0, 1, 2, 0…"""
    images = np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)
    return images, (np.arange(count) % 3).astype(np.uint8)


def idx_bytes(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write(path, data):
    """Write bytes, packed if the name ends in .gz, and make the folders on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def assert_holds(data, split, images, labels):
    """`split` has exactly these NHW or NCHW images, and these of the user's labels."""
    expected = images[:, None] if images.ndim == 3 else images
    np.testing.assert_array_equal(np.asarray(split.images), expected, strict=True)
    assert [data.classes[index] for index in split.labels] == list(labels)


def seen(rule, inputs):
    """What a network with this input rule gets for anything that `predict` takes, as floats."""
    parts = [part.images for part in read_inputs(rule, inputs)]
    return np.concatenate([part / 255 if part.dtype == np.uint8 else part for part in parts])


def read_picture(source, picture):
    """The CHW pixels that a picture rule makes of one file, or None for a blank page."""
    rule = InputRule(picture.shape, picture)
    [part] = read_inputs(rule, source)
    return None if part.blank[0] else rule.to_pixels(part.images)[0]
