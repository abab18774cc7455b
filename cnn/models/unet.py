"""A U-Net (Ronneberger, Fischer and Brox, 2015), which gives an output for every pixel."""

from collections.abc import Sequence

from cnn import functional as F
from cnn import nn
from cnn.core.arguments import whole_number
from cnn.graph.tensor import Tensor
from cnn.models.module import Module
from cnn.models.sequential import Sequential
from cnn.nn.functions.tensors import cat


def _block(channels: int) -> Sequential:
    layers: list[nn.Layer] = []
    for _ in range(2):
        convolution = nn.Conv2d(None, channels, 3, padding=1, bias=False, init="torch")
        layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU()]
    return Sequential(*layers)


class UNet(Module):
    """Each level has its number of `channels`, at half the size of the last. Any size fits."""

    def __init__(self, out_channels: int, channels: Sequence[int] = (16, 32, 64, 128)) -> None:
        super().__init__()
        if not isinstance(channels, list | tuple) or not channels:
            raise ValueError(f"channels must list each level's, as [16, 32, 64], not {channels!r}")
        widths = [whole_number("channels", width) for width in channels]
        self.down = nn.ModuleList([_block(width) for width in widths])
        # Narrowed before it is enlarged, a level costs the one above it less.
        self.narrow = nn.ModuleList([nn.Conv2d(None, w, 1, init="torch") for w in widths[-2::-1]])
        self.up = nn.ModuleList([_block(width) for width in widths[-2::-1]])
        self.head = nn.Conv2d(widths[0], out_channels, 1, init="torch")

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2, ceil_mode=True) if skips else x)
            skips.append(x)
        for narrow, block, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            x = F.interpolate(narrow(x), scale_factor=2)
            x = block(cat([skip, x[:, :, : skip.shape[2], : skip.shape[3]]], dim=1))
        scores: Tensor = self.head(x)
        return scores
