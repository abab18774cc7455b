# Depthwise convolution: each channel has a kernel of its own, so a vector of channels is simply
# multiplied by a vector of weights. There is too little arithmetic to repay a padded copy.
# Instead the output is cut into regions, each with a list of the taps that fall on the image.
# The channels need no padding if they fill a vector.

from libc.string cimport memset

from cnn_ext.conv.sweep cimport Axis, axis_of
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.vectors.simd cimport (
    LANES, at, claim, load, real, relu, splat, store, sums_at, unshared, vec, vector_start,
    vectors_in, vfma, whole_vectors,
)

import itertools

import numpy as np

cdef enum:
    HELD_TAPS = 9  # in registers at once

# Output positions that share a list of taps, of at most HELD_TAPS. A longer list is continued
# by further regions.
cdef struct Region:
    Index top, bottom, left, right, first_tap, taps, begins, ends

cdef struct Tap:
    Index source, weight  # offsets

# Some rows of a region in one sample.
cdef struct Patch:
    const real* source
    real* target
    const Tap* taps
    Index count, rows, columns, source_row, source_column, target_row, target_column
    Index ahead  # in the target, to the next block
    bint begins, ends


cdef list runs_of(walk, Index size):
    """(start, stop, [(tap, offset)]) for each run of positions whose taps on the image agree."""
    runs, start = [], 0
    taps = list(zip(walk.taps, walk.offsets))
    live = [[t for t in taps if 0 <= i * walk.step + t[1] < size] for i in range(walk.count)]
    for inside, same in itertools.groupby(live):
        runs.append((start, start + len(list(same)), inside))
        start = runs[len(runs) - 1][1]
    return runs


cdef class DepthwiseSweep(Op):
    cdef Tensor source, target
    cdef Axis down, across
    cdef const Index[:, ::1] regions, taps
    cdef Index block_rows

    def __init__(self, Tensor source, Tensor target, down, across, Index kernel_width,
                 Index tap_step):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.down, self.across = axis_of(down), axis_of(across)
        regions, taps = [], []
        for (top, bottom, rows), (left, right, columns) in itertools.product(
            runs_of(down, source.height), runs_of(across, source.width)
        ):
            live = [((y * source.width + x) * source.pitch, (i * kernel_width + j) * tap_step)
                    for i, y in rows for j, x in columns]
            for start in range(0, max(len(live), 1), HELD_TAPS):
                held = live[start : start + HELD_TAPS]
                regions.append((top, bottom, left, right, len(taps), len(held), start == 0,
                                start + HELD_TAPS >= len(live)))
                taps += held
        self.regions, self.taps = np.array(regions, np.intp), np.array(taps + [(0, 0)], np.intp)
        self.block_rows = max(1, 3072 // (source.width * source.pitch * down.step))
        self.max_parts = down.count
        self.cost = (<double>source.count * down.count * across.count * source.pitch / LANES
                     * (len(down.taps) * len(across.taps) + 2))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.down.count, job.part, job.parts)
        cdef Index pitch = self.source.pitch, n, block, i, top, start, stop
        cdef const Region* region
        cdef Patch patch
        if job.fresh and self.sums is not None:
            memset(sums_at(self.sums, job), 0, self.sums.size * sizeof(real))
        patch.source_row = self.down.step * self.source.width * pitch
        patch.target_row = self.down.stride * self.target.width * pitch
        patch.source_column = self.across.step * pitch
        patch.target_column = self.across.stride * pitch
        for n in range(job.count):
            for block in range(ceil_div(mine.stop - mine.start, self.block_rows)):
                start = mine.start + block * self.block_rows
                stop = min(start + self.block_rows, mine.stop)
                # Past this job's rows, the lines belong to another thread.
                patch.ahead = self.block_rows * patch.target_row
                if job.parts > 1 and stop + self.block_rows > mine.stop:
                    patch.ahead = 0
                for i in range(self.regions.shape[0]):
                    region = <const Region*>&self.regions[i, 0]
                    top = max(region.top, start)
                    patch.rows = min(region.bottom, stop) - top
                    if patch.rows <= 0:
                        continue
                    patch.columns = region.right - region.left
                    patch.begins, patch.ends = region.begins, region.ends
                    patch.taps = <const Tap*>&self.taps[region.first_tap, 0]
                    patch.count = region.taps
                    patch.source = (at(self.source, job) + n * self.source.size
                                    + top * patch.source_row + region.left * patch.source_column)
                    patch.target = (
                        at(self.target, job) + n * self.target.size
                        + (self.down.first * self.target.width + self.across.first) * pitch
                        + top * patch.target_row + region.left * patch.target_column)
                    self.visit(job, patch)

    cdef void visit(self, const Job* job, Patch patch) noexcept nogil:
        pass


cdef class DepthwiseCorrelate(DepthwiseSweep):
    """target = bias + (weight * scale) swept over source, then ReLU if `rectify`."""

    cdef const real[:, :, ::1] weight
    cdef const real[::1] scale, bias
    cdef bint scaled, biased, rectify

    def __init__(self, Tensor source, Tensor target, down, across, Index kernel_width,
                 const real[:, :, ::1] weight, const real[::1] scale or None,
                 const real[::1] bias or None, bint rectify):
        super().__init__(source, target, down, across, kernel_width, weight.shape[2])
        self.weight, self.scale, self.bias, self.rectify = weight, scale, bias, rectify
        self.scaled, self.biased = scale is not None, bias is not None

    cdef void visit(self, const Job* job, Patch patch) noexcept nogil:
        if patch.count > 6:
            correlate_patch(self, patch, HELD_TAPS)
        elif patch.count > 4:
            correlate_patch(self, patch, 6)
        elif patch.count > 2:
            correlate_patch(self, patch, 4)
        elif patch.count:
            correlate_patch(self, patch, 2)
        else:
            correlate_patch(self, patch, 0)


cdef inline void correlate_patch(DepthwiseCorrelate op, Patch patch, int held) noexcept nogil:
    """Spare registers repeat the last tap with a weight of zero."""
    cdef vec weights[HELD_TAPS]
    cdef Index offsets[HELD_TAPS]
    cdef vec bias = splat(0), total
    cdef bint rectify = op.rectify and patch.ends
    cdef const real* source
    cdef real* target
    cdef Index pitch = op.source.pitch, v, c, row, _
    cdef int t
    for t in range(held):
        offsets[t] = patch.taps[min(t, patch.count - 1)].source
    for v in range(vectors_in(pitch)):
        c = vector_start(v, pitch)
        for t in range(held):
            weights[t] = splat(0)
            if t < patch.count:
                weights[t] = load(&op.weight[0, 0, c] + patch.taps[t].weight)
            if op.scaled:
                weights[t] = weights[t] * load(&op.scale[c])
            if not patch.begins:
                weights[t] = unshared(v, pitch, weights[t])
        if op.biased:
            bias = load(&op.bias[c])
        for row in range(patch.rows):
            source = patch.source + row * patch.source_row + c
            target = patch.target + row * patch.target_row + c
            for _ in range(patch.columns):
                total = bias
                if not patch.begins:
                    total = load(target)
                for t in range(held):
                    total = vfma(load(source + offsets[t]), weights[t], total)
                if rectify:
                    total = relu(total)
                store(target, total)
                claim(target + patch.ahead)
                source += patch.source_column
                target += patch.target_column


cdef class DepthwiseWeightGradient(DepthwiseSweep):
    """Partial sums of x * dy, as [tap][channel]."""

    def __init__(self, Tensor x, Tensor dy, down, across):
        super().__init__(x, dy, down, across, len(across.taps), whole_vectors(x.pitch))
        self.sums = Tensor(0, x.channels, len(down.taps) * len(across.taps), 1,
                           whole_vectors(x.pitch))

    cdef void visit(self, const Job* job, Patch patch) noexcept nogil:
        if patch.count > 6:
            accumulate_patch(patch, self.source.pitch, sums_at(self.sums, job), HELD_TAPS)
        elif patch.count:
            accumulate_patch(patch, self.source.pitch, sums_at(self.sums, job), 6)


cdef inline void accumulate_patch(Patch patch, Index pitch, real* sums, int held) noexcept nogil:
    cdef vec totals[HELD_TAPS]
    cdef Index offsets[HELD_TAPS]
    cdef const real* x
    cdef const real* dy
    cdef real* target
    cdef Index v, c, row, _
    cdef int t
    for t in range(held):
        offsets[t] = patch.taps[min(t, patch.count - 1)].source
    for v in range(vectors_in(pitch)):
        c = vector_start(v, pitch)
        for t in range(held):
            totals[t] = splat(0)
        for row in range(patch.rows):
            x = patch.source + row * patch.source_row + c
            dy = patch.target + row * patch.target_row + c
            for _ in range(patch.columns):
                for t in range(held):
                    totals[t] = vfma(load(x + offsets[t]), load(dy), totals[t])
                x += patch.source_column
                dy += patch.target_column
        for t in range(held):
            if t < patch.count:
                target = sums + patch.taps[t].weight + c
                store(target, load(target) + unshared(v, pitch, totals[t]))
