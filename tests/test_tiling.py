import tracemalloc

import numpy as np
import pytest

import cnn
import cnn.functional as F
from cnn.models import tiling


class UNet(cnn.Module):
    """It takes only sides that are multiples of 4."""

    def __init__(self, zoom=1):
        super().__init__(input_shape=(1, 16, 16), seed=0)
        self.down, self.middle = cnn.Conv2d(1, 4, 3, padding=1), cnn.Conv2d(4, 4, 3, padding=1)
        self.last, self.zoom = cnn.Conv2d(8, 3, 3, padding=1), zoom

    def forward(self, x):
        skip = F.relu(self.down(x))
        low = self.middle(F.max_pool2d(skip, 4))
        y = self.last(cnn.cat([skip, F.interpolate(low, scale_factor=4, mode="bilinear")], 1))
        return F.interpolate(y, scale_factor=self.zoom)


@pytest.mark.parametrize("zoom", [1, 2])
@pytest.mark.parametrize("size", [(132, 200), (20, 400), (131, 97)])
def test_tiles_give_what_the_whole_image_gives(size, zoom, monkeypatch):
    monkeypatch.setattr(tiling, "WINDOW", 48)
    model, x = UNet(zoom), np.random.default_rng(0).integers(0, 256, (2, 1, *size), np.uint8)
    model.task = "regression"
    padded = np.pad(x, [(0, 0), (0, 0), *((0, -side % 4) for side in size)], "symmetric")
    expected = model(padded)[..., : size[0] * zoom, : size[1] * zoom]
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-4)


def test_a_large_image_takes_little_more_memory_than_its_mask(monkeypatch):
    monkeypatch.setattr(tiling, "WINDOW", 128)
    model, x = UNet(), np.zeros((1, 1, 1500, 1500), np.uint8)
    model.task = "segmentation"
    tracemalloc.start()
    assert model.predict(x).shape == (1, 1500, 1500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * x.nbytes  # the scores alone would take 12 times as much
