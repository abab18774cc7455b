# The transforms that go into Winograd's products: of images, tile by tile, and of weights.

from cnn_ext.conv.transforms cimport RUN, transform
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport panel_step
from cnn_ext.vectors.bfloat16 cimport pair_up
from cnn_ext.vectors.simd cimport LANES, at, load, store

import numpy as np

cdef enum:
    BAND = 64  # rows of a panel whose points fit the level-2 cache


cdef class Tiled(Op):
    """Cuts the outputs into square tiles, each over a square of `source` whose side is `patch`.

    The pixels of both are `dilation` apart. Only a patch of 4 is exact enough for `bfloat16`.
    """

    def __init__(self, Tensor source, Tensor target, down, across, int patch, bint bfloat16,
                 allocate):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.width, self.dilation = across.count, down.offsets[1] - down.offsets[0]
        self.top, self.left = -down.offsets[0], -across.offsets[0]
        self.patch, self.points, self.side = patch, patch * patch, patch + 1 - len(down.taps)
        self.ys = np.array(down.tile_starts(self.side), np.intp)
        self.xs = np.array(across.tile_starts(self.side), np.intp)
        self.tiles_across, self.bfloat16 = len(self.xs), bfloat16
        self.tiles = len(self.ys) * self.tiles_across
        self.zeros = allocate(max(source.width * source.pitch, target.width * target.pitch))
        self.cost = <double>source.count * self.tiles * self.points / LANES * (
            0.55 * source.channels * target.pitch + 3 * (source.pitch + target.pitch))

    cdef void transform_source(self, const Job* job, Span tiles, Span channels, Planes planes,
                               bint paired) noexcept nogil:
        """Bᵀ d B"""
        if self.patch == 6:
            transform_tiles(self, self.source, 6, 6, job, tiles, channels, planes, False)
        elif paired:
            transform_tiles(self, self.source, 4, 4, job, tiles, channels, planes, True)
        else:
            transform_tiles(self, self.source, 4, 4, job, tiles, channels, planes, False)

    cdef void transform_target(self, const Job* job, Span tiles, Span channels,
                               Planes planes) noexcept nogil:
        """A dy Aᵀ"""
        if self.patch == 4:
            transform_tiles(self, self.target, 2, 4, job, tiles, channels, planes, False)
        elif self.side == 4:
            transform_tiles(self, self.target, 4, 6, job, tiles, channels, planes, False)
        else:
            transform_tiles(self, self.target, 2, 6, job, tiles, channels, planes, False)


cdef inline void transform_tiles(Tiled op, Tensor tensor, int size, int patch, const Job* job,
                                 Span tiles, Span channels, Planes planes,
                                 bint paired) noexcept nogil:
    """The tiles themselves or, if `size` is that of a patch, their patches."""
    cdef const real* rows[6]
    cdef Place place = place_of(op, tiles.start)
    cdef Index top = op.top if size == patch else 0, left = op.left if size == patch else 0
    cdef Index line = tensor.width * tensor.pitch, remaining = tiles.stop - tiles.start
    cdef Index run, x, y, v
    cdef int i
    while remaining:
        x = op.xs[place.column]
        run = min(remaining, <Index>RUN, (reached(op, op.width - x) + op.side - 1) >> op.side // 2)
        for i in range(size):
            y, rows[i] = op.ys[place.row] - top + i * op.dilation, &op.zeros[0]
            if 0 <= y < tensor.height:
                rows[i] = at(tensor, job) + place.sample * tensor.size + y * line + channels.start
        for v in range((channels.stop - channels.start) // LANES):
            transform(rows, x - left, op.dilation, tensor.width, tensor.pitch, size, op.side, patch,
                      run, planes.data + (v * LANES >> paired), planes.tile_step, planes.plane,
                      paired)
            for i in range(size):
                rows[i] += LANES
        planes.data += run * planes.tile_step
        remaining -= run
        move_on(op, &place, run)


cdef class WinogradWeights(PackWeights):
    """G g Gᵀ, as [panel][point][channel][column]. `bfloat16` needs an even number of channels."""

    cdef int patch

    def __init__(self, int patch, *arguments):
        self.patch = patch
        super().__init__(*arguments)

    cdef void measure(self):
        cdef Index step = panel_step(self.columns)
        if self.on_demand:
            self.band = min(self.rows, <Index>BAND)
        self.panel_size = self.patch * self.patch * plane_size(self.band * step)
        self.room = self.taps.shape[0] * plane_size(step * self.band << self.bfloat16)

    cdef void pack(self, Index panel, Index row, real* target, real* room) noexcept nogil:
        cdef Index step = panel_step(self.columns), rows = min(self.band, self.rows - row)
        cdef Index tap_step = self.room // self.taps.shape[0]
        cdef Index plane = plane_size(self.band * step), tap, k, v
        cdef Span channels = Span(row << self.bfloat16, row + rows << self.bfloat16)
        cdef real* taps
        for tap in range(self.taps.shape[0]):
            self.copy_tap(panel, tap, channels, room + tap * tap_step)
        for k in range(rows):
            for v in range(step // LANES):
                taps = room + (k << self.bfloat16) * step + v * LANES
                if self.bfloat16:
                    transform_pairs(taps, tap_step, step, target, plane)
                elif self.patch == 4:
                    transform_kernel(taps, tap_step, 3, 4, target, plane)
                elif self.taps.shape[0] == 9:
                    transform_kernel(taps, tap_step, 3, 6, target, plane)
                else:
                    transform_kernel(taps, tap_step, 5, 6, target, plane)
                target += LANES


cdef inline void transform_kernel(const real* taps, Index tap_step, int kernel, int patch,
                                  real* planes, Index plane) noexcept nogil:
    cdef const real* rows[5]
    cdef int i
    for i in range(kernel):
        rows[i] = taps + i * kernel * tap_step
    transform(rows, 0, 1, kernel, tap_step, kernel, 0, patch, 1, planes, 0, plane, False)


cdef inline void transform_pairs(const real* taps, Index tap_step, Index channel_step,
                                 real* planes, Index plane) noexcept nogil:
    cdef real points[2][16 * LANES]
    cdef int i
    for i in range(2):
        transform_kernel(taps + i * channel_step, tap_step, 3, 4, points[i], LANES)
    for i in range(16):
        store(planes + i * plane, pair_up(load(points[0] + i * LANES), load(points[1] + i * LANES)))
