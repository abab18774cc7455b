# The transforms that go into Winograd's products: of images, tile by tile, and of weights.

from libc.string cimport memset

from cnn_ext.conv.sweep cimport axis_of
from cnn_ext.conv.transforms cimport RUN, tall, transform
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport panel_step
from cnn_ext.vectors.bfloat16 cimport pair_up
from cnn_ext.vectors.simd cimport LANES, at, load, store

import numpy as np

cdef enum:
    BAND = 64  # rows of a panel whose points fit the level-2 cache


cdef class Tiled(Op):
    """Cuts the outputs into square tiles, each over a square of `source` whose side is `patch`.

    A kernel that is larger than 3×3, or strided, is a sum of 3×3 pieces. Each has patches of its
    own, and their products add up. Only a patch of 4 is exact enough for `bfloat16`.

    A kernel of one row or column has an `only_axis`, and flat tiles with a patch of 6. If that
    axis is the height, the images are `turned`, so that it becomes their width.
    """

    def __init__(self, Tensor source, Tensor target, down, across, int patch, only_axis,
                 bint bfloat16, allocate):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.flat, self.turned = only_axis is not None, only_axis == 0
        if self.turned:
            down, across = across, down
        self.down, self.across = axis_of(down), axis_of(across)
        self.patch, self.points, self.side = patch, tall(patch, self.flat) * patch, patch - 2
        pieces = [(y, x) for y in down.pieces() for x in across.pieces()]
        self.origins = np.array([(y.offset, x.offset) for y, x in pieces], np.intp)
        used = np.full((len(pieces), self.points + 1), self.points, np.intp)
        for row, (y, x) in zip(used, pieces):
            points = np.arange(self.points).reshape(-1, patch)[:y.points(patch), :x.points(patch)]
            row[:points.size] = points.ravel()
        self.used = used
        self.ys = np.array(down.tiles(tall(self.side, self.flat)), np.intp)
        self.xs = np.array(across.tiles(self.side), np.intp)
        self.tiles_across, self.bfloat16 = len(self.xs), bfloat16
        self.tiles = len(self.ys) * self.tiles_across
        line = max(source.width * source.pitch, target.width * target.pitch)
        self.zeros = allocate(1 if self.flat else line)  # for rows above and below the image
        self.cost = <double>source.count * self.tiles * self.points / LANES * (
            len(self.origins) * source.pitch * (0.55 * target.pitch + 3) + 3 * target.pitch)

    cdef void transform_source(self, const Job* job, Span tiles, Slots slots, Index piece,
                               Span channels, Planes planes, bint paired) noexcept nogil:
        """Bᵀ d B"""
        cdef const Index* origin = &self.origins[piece, 0]
        if self.flat:
            transform_tiles(self, origin, 6, 6, True, job, tiles, slots, channels, planes, False)
        elif self.patch == 6:
            transform_tiles(self, origin, 6, 6, False, job, tiles, slots, channels, planes, False)
        elif paired:
            transform_tiles(self, origin, 4, 4, False, job, tiles, slots, channels, planes, True)
        else:
            transform_tiles(self, origin, 4, 4, False, job, tiles, slots, channels, planes, False)

    cdef void transform_target(self, const Job* job, Span tiles, Slots slots, Span channels,
                               Planes planes) noexcept nogil:
        """A dy Aᵀ"""
        if self.flat:
            transform_tiles(self, NULL, 4, 6, True, job, tiles, slots, channels, planes, False)
        elif self.patch == 4:
            transform_tiles(self, NULL, 2, 4, False, job, tiles, slots, channels, planes, False)
        else:
            transform_tiles(self, NULL, 4, 6, False, job, tiles, slots, channels, planes, False)


cdef inline void transform_tiles(Tiled op, const Index* origin, int size, int patch, bint flat,
                                 const Job* job, Span tiles, Slots slots, Span channels,
                                 Planes planes, bint paired) noexcept nogil:
    """The target's tiles or, if `size` is that of a patch, the source's patches from `origin`."""
    cdef const real* rows[6]
    cdef Place place = place_of(op, tiles.start), before
    cdef const real* first = at(op.target, job)
    cdef Image image = image_of(op, op.target)
    cdef Index top = 0, left = 0, down = 1, across = 1, remaining = tiles.stop - tiles.start
    cdef Index sample_step = op.target.size, run, start, last, width, height, x, y, v
    cdef const Index* end
    cdef Index vectors = (channels.stop - channels.start) // LANES, ahead
    cdef bint far = is_far(op.source) if size == patch else is_far(op.target)
    cdef real* target
    cdef int i
    if size == patch:
        first, image, sample_step = at(op.source, job), image_of(op, op.source), op.source.size
        top, left, down, across = origin[0], origin[1], op.down.step, op.across.step
    while remaining:
        # Only the last of a run may be narrow, and no run leaves its grid.
        x, run = op.xs[place.column, 0], 1
        while (run < min(remaining, <Index>RUN, op.tiles_across - place.column)
               and op.xs[place.column + run, 0] == x + run * (patch - 2) * op.across.spread):
            run += 1
        start = take(&slots, kind_of(op, place.row, place.column), run - 1)
        last = take(&slots, kind_of(op, place.row, place.column + run - 1), 1)
        target, width, height = planes.data + start * planes.tile_step, image.width, size
        if size < patch:  # what lies beyond a short tile of dy belongs to the next
            end = &op.xs[place.column + run - 1, 0]
            width, height = end[0] + (end[1] - 1) * op.across.spread + 1, op.ys[place.row, 1]
        for i in range(tall(size, flat)):
            y, rows[i] = top + (op.ys[place.row, 0] + i * op.down.spread) * down, &op.zeros[0]
            if 0 <= y < image.height and i < height:
                rows[i] = first + place.sample * sample_step + y * image.line + channels.start
        before = place
        move_on(op, &place, run)
        ahead = ((place.sample - before.sample) * sample_step
                 + (op.ys[place.row, 0] - op.ys[before.row, 0]) * down * image.line
                 + (op.xs[place.column, 0] - x) * across * image.pitch)
        for v in range(vectors):
            transform(rows, left + x * across, op.across.spread * across, width, image.pitch, size,
                      patch, flat, run, target + (v * LANES >> paired), planes.tile_step,
                      (last - start) * planes.tile_step, planes.plane, paired,
                      far * (LANES if v + 1 < vectors else ahead - v * LANES))
            for i in range(tall(size, flat)):
                rows[i] += LANES
        remaining -= run


cdef class WinogradWeights(PackWeights):
    """G g Gᵀ, as [panel][piece][point][channel][column]. `bfloat16` needs even channels.

    Each piece has nine of the taps, or three if it is `flat`, of which -1 stands for a zero.
    """

    cdef int patch, piece_taps
    cdef bint flat

    def __init__(self, int patch, bint flat, *arguments):
        self.patch, self.flat, self.piece_taps = patch, flat, 3 * tall(3, flat)
        super().__init__(*arguments)

    cdef void measure(self):
        cdef Index step = panel_step(self.columns)
        self.band = min(self.rows, <Index>BAND) if self.on_demand else self.rows
        self.bands = self.taps.shape[0] // self.piece_taps * ceil_div(self.rows, self.band)
        self.band_size = tall(self.patch, self.flat) * self.patch * plane_size(self.band * step)
        self.room = 9 * plane_size((BAND * step) << self.bfloat16)

    cdef void pack(self, Index panel, Index band, real* target, real* room) noexcept nogil:
        cdef Index step = panel_step(self.columns), each = ceil_div(self.rows, self.band)
        cdef Index first = band // each * self.piece_taps, row = band % each * self.band, rows, tap
        cdef Index stop = min(row + self.band, self.rows), tap_step = self.room // 9
        cdef Span channels
        while row < stop:
            rows = min(stop - row, <Index>BAND)
            channels = Span(row << self.bfloat16, (row + rows) << self.bfloat16)
            for tap in range(self.piece_taps):
                if self.taps[first + tap] < 0:
                    memset(room + tap * tap_step, 0,
                           ((rows * step) << self.bfloat16) * sizeof(real))
                else:
                    self.copy_tap(panel, first + tap, channels, room + tap * tap_step)
            self.transform_rows(room, rows, target)
            row, target = row + rows, target + rows * step

    cdef void transform_rows(self, const real* room, Index rows, real* target) noexcept nogil:
        cdef Index step = panel_step(self.columns), tap_step = self.room // 9, k, v
        cdef Index plane = plane_size(self.band * step)
        cdef const real* taps
        for k in range(rows):
            for v in range(step // LANES):
                taps = room + (k << self.bfloat16) * step + v * LANES
                if self.bfloat16:
                    transform_pairs(taps, tap_step, step, target, plane)
                elif self.flat:
                    transform_kernel(taps, tap_step, 6, True, target, plane)
                elif self.patch == 4:
                    transform_kernel(taps, tap_step, 4, False, target, plane)
                else:
                    transform_kernel(taps, tap_step, 6, False, target, plane)
                target += LANES


cdef inline void transform_kernel(const real* taps, Index tap_step, int patch, bint flat,
                                  real* planes, Index plane) noexcept nogil:
    cdef const real* rows[3]
    cdef int i
    for i in range(3):
        rows[i] = taps + 3 * i * tap_step
    transform(rows, 0, 1, 3, tap_step, 3, patch, flat, 1, planes, 0, 0, plane, False, 0)


cdef inline void transform_pairs(const real* taps, Index tap_step, Index channel_step,
                                 real* planes, Index plane) noexcept nogil:
    cdef real points[2][16 * LANES]
    cdef int i
    for i in range(2):
        transform_kernel(taps + i * channel_step, tap_step, 4, False, points[i], LANES)
    for i in range(16):
        store(planes + i * plane, pair_up(load(points[0] + i * LANES), load(points[1] + i * LANES)))
