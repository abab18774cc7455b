# Convolution at stride 1 with a sample in each lane, so that no lane idles however few the
# channels. A band of the images is transposed to [row][column][channel][sample], and then
#
#     y[pixel][o]      = sum over taps of weight[tap][o] * x[pixel + tap]     a splat times a vector
#     dweight[tap][o]  = sum over pixels of dy[pixel][o] * x[pixel + tap]     two vectors
#
# Both hold a few out channels in registers: for a 2×2 square of pixels, or for a few taps.

from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue, beside
from cnn_ext.conv.sweep cimport Axis, axis_of
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport panel_step
from cnn_ext.vectors.copying cimport swap_runs
from cnn_ext.vectors.simd cimport (
    LANES, at, equal, lane, load, opaque, real, splat, store, sum_each, sums_at, vec, vfma_into,
    vselect, whole_vectors,
)

import numpy as np


cdef extern from *:
    enum:
        FEW "TILE_VECTORS"  # out channels in registers,
        MANY "(TILE_VECTORS * 3 / 2)"  # or as many as fit

cdef enum:
    BAND_REALS = 65536  # of the transposed source, which should stay in the level-2 cache
    SUMMED_PIXELS = 96  # between two additions across the lanes


cdef inline void transpose(real* rows, Index step, Index samples, real* lanes, Index count,
                           bint inward, int most) noexcept nogil:
    """Between `count` neighbouring values of each sample, and a vector for each of those values."""
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        if inward:
            square[i] = load(rows) if i < samples else splat(0)
            rows = opaque(rows + step)
        else:
            square[i] = load(lanes + i % most * LANES)
    # In this order, the compiler can leave out what lies beyond the `most` values.
    swap_runs(square, 8 if inward else 1)
    swap_runs(square, 4 if inward else 2)
    swap_runs(square, 2 if inward else 4)
    swap_runs(square, 1 if inward else 8)
    for i in range(most if inward else LANES):
        if inward and i < count:
            store(lanes + i * LANES, square[i])
        elif not inward and i < samples:
            store(rows, square[i])
            rows = opaque(rows + step)


cdef inline void transpose_pixels(Tensor tensor, real* pixel, Index pixels, Index samples,
                                  real* lanes, bint inward) noexcept nogil:
    cdef Index pitch = tensor.pitch, step = tensor.size, length = tensor.channels, _, v, start
    if pitch == length:
        pixels, length = 1, pixels * length
    for _ in range(pixels):
        if length <= LANES // 2:
            transpose(pixel, step, samples, lanes, length, inward, LANES // 2)
        else:
            for v in range(ceil_div(length, LANES)):
                start = max(min(v * LANES, length - LANES), 0)
                transpose(pixel + start, step, samples, lanes + start * LANES, length, inward,
                          LANES)
        pixel, lanes = pixel + pitch, lanes + length * LANES


cdef void to_lanes(Tensor tensor, real* pixel, Index pixels, Index samples,
                   real* lanes) noexcept nogil:
    transpose_pixels(tensor, pixel, pixels, samples, lanes, True)


cdef void from_lanes(Tensor tensor, real* pixel, Index pixels, Index samples,
                     real* lanes) noexcept nogil:
    transpose_pixels(tensor, pixel, pixels, samples, lanes, False)


cdef inline bint takes_few(Index left) noexcept nogil:
    """Whether the next round holds FEW of the out channels that are left, and not MANY."""
    return left <= FEW or MANY < left <= 2 * FEW


cdef inline void advance(vec[4]* sums, const real* a, const real* x, const Index* places,
                         int channels, int count, bint splats) noexcept nogil:
    """sums[o][i] += a[o] * x[places[i]]"""
    cdef vec factors[MANY]
    cdef vec value
    cdef int o, i
    for o in range(channels):
        factors[o] = splat(a[o]) if splats else load(a + o * LANES)
    for i in range(count):
        value = load(x + places[i])
        for o in range(channels):
            sums[o][i] = vfma_into(factors[o], value, sums[o][i])


cdef class SampleSweep(Op):
    """`scratch` starts with a band of the source in its padding. `pixel` and `line` step in it.

    With `argmax`, dy is that of the 2×2 max-pool that follows. It is the source if it `unpools`.
    """

    def __init__(self, Tensor source, Tensor target, down, across, Tensor argmax or None,
                 bint unpools, Index spare_vectors):
        self.source, self.target, self.tensors = source, target, (source, target, argmax or target)
        self.argmax, self.unpools = argmax, unpools
        self.height, self.width = source.height << unpools, source.width << unpools
        self.down, self.across, self.outputs = axis_of(down), axis_of(across), target.channels
        self.pixel = source.channels * LANES
        self.line = (across.count + across.count % 2 + self.across.reach - 1) * self.pixel
        pairs = max((BAND_REALS // self.line - self.down.reach + 1) // 2, 1)
        if source.count < 2 * LANES:  # threads then have only rows to share
            pairs = min(pairs, ceil_div(down.count, 4))
        self.max_parts = ceil_div(down.count, 2 * pairs)
        self.band = 2 * ceil_div(down.count, 2 * self.max_parts)
        self.spare = (self.band + self.down.reach - 1) * self.line
        if argmax is not None:  # a row of it and one of dy follow the band
            self.spare += 2 * argmax.width * argmax.channels * LANES
        self.scratch = Tensor(1, self.spare + (spare_vectors + LANES) * LANES)
        self.overread, self.grain = source if source.width * source.pitch < LANES else None, LANES
        self.cost = (0.55 * source.count / LANES * down.count * across.count * self.outputs
                     * (len(down.taps) * len(across.taps) * source.channels + 8))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts)
        cdef Index turn, i
        cdef Band band
        if job.fresh and self.sums is not None:
            memset(sums_at(self.sums, job), 0, self.sums.size * sizeof(real))
        for turn in range(ceil_div(job.count, LANES)):
            band.first, band.samples = turn * LANES, job.count - turn * LANES
            for i in range(mine.start, mine.stop):
                band.rows = Span(i * self.band, min((i + 1) * self.band, self.down.count))
                self.fill(job, &band)
                self.visit(job, &band)

    cdef void fill(self, const Job* job, const Band* band) noexcept nogil:
        cdef Index width = self.width, pitch = self.source.pitch
        cdef Index before = min(max(-self.across.low, 0) * self.pixel, self.line), after, i, y
        cdef Index left = max(self.across.low, 0)
        cdef Index wide = max(min(width - left, (self.line - before) // self.pixel), 0)
        cdef real* x = at(self.source, job) + band.first * self.source.size + left * pitch
        cdef real* row = at(self.scratch, job)
        for i in range(self.band + self.down.reach - 1):
            y, after = band.rows.start + self.down.low + i, 0
            if wide and 0 <= y < self.height:
                memset(row, 0, before * sizeof(real))
                if self.unpools:
                    self.unpool(job, band, self.source, y, Span(left, left + wide), i == 0,
                                row + before)
                else:
                    to_lanes(self.source, x + y * width * pitch, wide, band.samples, row + before)
                after = before + wide * self.pixel
            memset(row + after, 0, (self.line - after) * sizeof(real))
            row += self.line

    cdef void unpool(self, const Job* job, const Band* band, Tensor dy, Index row, Span columns,
                     bint first, real* lanes) noexcept nogil:
        """Part of a row of what the pool passes back. But for the `first`, they come in order."""
        cdef Index pixel = dy.channels * LANES, line = dy.width * pixel, column, v
        cdef real* pooled = at(self.scratch, job) + self.spare - 2 * line
        cdef real* source = at(dy, job) + band.first * dy.size + row // 2 * dy.width * dy.pitch
        cdef vec place
        if first or row % 2 == 0:
            to_lanes(dy, source, dy.width, band.samples, pooled)
            to_lanes(dy, beside(self.argmax, dy, source, job), dy.width, band.samples,
                     pooled + line)
        for column in range(columns.start, columns.stop):
            place, source = splat(2 * (row & 1) + (column & 1)), pooled + (column >> 1) * pixel
            for v in range(pixel // LANES):
                store(lanes + v * LANES, vselect(equal(load(source + line + v * LANES), place),
                                                 load(source + v * LANES), splat(0)))
            lanes += pixel

    cdef real* target_row(self, const Job* job, const Band* band, Index row) noexcept nogil:
        return (at(self.target, job) + band.first * self.target.size
                + row * self.target.width * self.target.pitch)

    cdef void visit(self, const Job* job, const Band* band) noexcept nogil:
        pass


cdef class SampleCorrelate(SampleSweep):
    """With `clipped`, it skips the taps that meet only padding, of which dx has many."""

    def __init__(self, Tensor source, Tensor target, down, across, Tensor argmax or None,
                 PackWeights weights, Epilogue epilogue, bint clipped):
        vectors = (across.count + 1) * target.channels
        super().__init__(source, target, down, across, argmax, argmax is not None, 2 * vectors)
        self.packed, self.epilogue, self.clipped = weights.packed, epilogue, clipped
        self.result_line = vectors * LANES
        self.tensors += epilogue.tensors

    cdef void visit(self, const Job* job, const Band* band) noexcept nogil:
        """The result has two lines: two rows or, with a pool, one row and its argmax."""
        cdef real* result = at(self.scratch, job) + self.spare
        cdef Index width = self.target.width, pair, row, i, n
        cdef real* y
        for pair in range(ceil_div(band.rows.stop - band.rows.start, 2)):
            row = band.rows.start + 2 * pair
            self.correlate_rows(at(self.scratch, job) + 2 * pair * self.line, row, result)
            if self.epilogue.pooled:
                y = self.target_row(job, band, row // 2)
                from_lanes(self.target, y, width, band.samples, result)
                if self.epilogue.argmax is not None:
                    from_lanes(self.target, beside(self.epilogue.argmax, self.target, y, job),
                               width, band.samples, result + self.result_line)
                continue
            for i in range(min(band.rows.stop - row, 2)):
                y = self.target_row(job, band, row + i)
                from_lanes(self.target, y, width, band.samples, result + i * self.result_line)
                for n in range(min(band.samples, <Index>LANES)):
                    self.epilogue.apply(self.target, y + n * self.target.size, width, job)

    cdef void correlate_rows(self, const real* x, Index row, real* result) noexcept nogil:
        cdef Index o = 0
        while o < self.outputs:
            if takes_few(self.outputs - o):
                correlate_squares(self, x, row, result, o, FEW)
                o += FEW
            else:
                correlate_squares(self, x, row, result, o, MANY)
                o += MANY


cdef inline Span useful_taps(const Axis* axis, Index place, Index size,
                             bint clipped) noexcept nogil:
    """Those that meet the image from `place` or the next."""
    if not clipped:
        return Span(0, axis.reach)
    return Span(max(-1 - place - axis.low, 0), min(size - place - axis.low, axis.reach))


cdef inline void correlate_squares(SampleCorrelate op, const real* x, Index row, real* result,
                                   Index first, int channels) noexcept nogil:
    cdef vec sums[MANY][4]
    cdef Index[4] corners = [0, op.pixel, op.line, op.line + op.pixel]
    cdef Span rows = useful_taps(&op.down, row, op.height, op.clipped), columns
    cdef Index inputs = op.source.channels, step = panel_step(op.outputs), square, i, _
    cdef const real* bias = op.epilogue.finish.bias if op.epilogue.pooled else NULL
    cdef const real* weights
    cdef const real* tap
    cdef int o, j
    for square in range(ceil_div(op.across.count, 2)):
        columns = useful_taps(&op.across, 2 * square, op.width, op.clipped)
        for o in range(channels):
            for j in range(4):
                sums[o][j] = splat(bias[first + o] if bias else 0)
        for i in range(rows.start, rows.stop):
            weights = &op.packed[0] + (i * op.across.reach + columns.start) * inputs * step + first
            tap = x + i * op.line + (2 * square + columns.start) * op.pixel
            for _ in range((columns.stop - columns.start) * inputs):
                advance(sums, weights, tap, corners, channels, 4, True)
                weights, tap = weights + step, opaque(tap + LANES)
        for o in range(channels):
            if first + o == op.outputs:
                break
            store_square(op, sums[o], result, square, first + o)


cdef class SampleWeightGradient(SampleSweep):
    cdef const Index[::1] taps  # offsets into the band
    cdef Index depth, rows  # the second of dy, transposed at once

    def __init__(self, Tensor x, Tensor dy, down, across, Tensor argmax or None):
        self.rows = 2 * ceil_div(SUMMED_PIXELS, 2 * across.count)
        super().__init__(x, dy, down, across, argmax, False, self.rows * across.count * dy.channels)
        row = np.arange(self.across.reach * x.channels) * LANES
        self.depth = self.down.reach * len(row)
        self.taps = np.append(np.arange(self.down.reach)[:, None] * self.line + row, [0, 0])
        self.sums = Tensor(0, self.outputs, self.depth, 1, whole_vectors(self.outputs))

    cdef void visit(self, const Job* job, const Band* band) noexcept nogil:
        cdef real* dy = at(self.scratch, job) + self.spare
        cdef Index line = self.across.count * self.outputs * LANES, row = band.rows.start, rows, i
        while row < band.rows.stop:
            rows = min(self.rows, band.rows.stop - row)
            if self.argmax is None:
                to_lanes(self.target, self.target_row(job, band, row), rows * self.target.width,
                         band.samples, dy)
            for i in range(0 if self.argmax is None else rows):
                self.unpool(job, band, self.target, row + i, Span(0, self.across.count), False,
                            dy + i * line)
            self.add_rows(at(self.scratch, job) + (row - band.rows.start) * self.line, dy, rows,
                          sums_at(self.sums, job))
            row += rows

    cdef void add_rows(self, const real* x, const real* dy, Index rows, real* sums) noexcept nogil:
        cdef Index rounds = ceil_div(self.depth, 4), o = 0, i
        cdef Span taps
        cdef bint few
        while o < self.outputs:
            few = takes_few(self.outputs - o)
            for i in range(rounds):
                taps = share(self.depth, i, rounds)
                if few and taps.stop - taps.start == 4:
                    add_products(self, x, dy, rows, sums, o, taps, FEW, 4)
                elif few:
                    add_products(self, x, dy, rows, sums, o, taps, FEW, 3)
                elif taps.stop - taps.start == 4:
                    add_products(self, x, dy, rows, sums, o, taps, MANY, 4)
                else:
                    add_products(self, x, dy, rows, sums, o, taps, MANY, 3)
            o += FEW if few else MANY


cdef inline void add_products(SampleWeightGradient op, const real* x, const real* dy, Index rows,
                              real* totals, Index first, Span taps, int channels,
                              int count) noexcept nogil:
    cdef vec sums[MANY][4]
    cdef Index places[4]
    cdef Index pixel = op.pixel, step = op.outputs * LANES, pitch = op.sums.pitch, row, _
    cdef const real* corner
    cdef vec each
    cdef int o, i
    for i in range(4):
        places[i] = op.taps[taps.start + i] if i < count else 0
        for o in range(channels):
            sums[o][i] = splat(0)
    dy += first * LANES
    for row in range(rows):
        corner = x + row * op.line
        for _ in range(op.across.count):
            advance(sums, dy, corner, places, channels, count, False)
            dy, corner = dy + step, opaque(corner + pixel)
    for o in range(channels):
        if first + o == op.outputs:
            break
        each = sum_each(sums[o][0], sums[o][1], sums[o][2], sums[o][3])
        for i in range(count):
            if i < taps.stop - taps.start:
                totals[(taps.start + i) * pitch + first + o] += lane(each, i)
