"""Finding images that are in a data set more than once."""

from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.data.rows import blocks


def fingerprints(images: Any) -> Array:
    """64 bits for each image, which are the same for equal images, at about memory speed."""
    found, weights = [np.empty(0, np.uint64)], None
    for block in blocks(images):
        data = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
        if data.shape[1] % 8:
            data = np.pad(data, ((0, 0), (0, -data.shape[1] % 8)))
        words = data.view(np.uint64)
        if weights is None:
            weights = np.random.PCG64(0).random_raw((2, words.shape[1])) | np.uint64(1)
        # A product carries changes only upwards, so the upper halves are also weighed alone.
        found.append(words @ weights[0] + data.view(np.uint32)[:, 1::2] @ weights[1])
    return np.concatenate(found)


def find_copies(prints: Array, groups: Array | None = None) -> Array:
    """For each fingerprint, the index of the first that equals it or is linked by `groups`."""
    keys = [prints] + ([] if groups is None else [groups])
    firsts = np.arange(len(keys[0]))
    if groups is None and np.diff(np.sort(keys[0])).all():
        return firsts
    families = [np.unique(key, return_inverse=True)[1] for key in keys]
    while True:
        before = firsts
        for family in families:
            least = np.full(len(firsts), len(firsts))
            np.minimum.at(least, family, firsts)
            firsts = least[family]
        if (firsts == before).all():
            return firsts
