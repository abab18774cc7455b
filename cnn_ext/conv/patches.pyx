# The weight gradient one out channel at a time, with vectors along each kernel row of x:
#
#     dweight[o] = sum over pixels of dy[o] * (the patch of x under the pixel)
#
# That fills the lanes however few the out channels. There is no dilation. Where x fills half of
# a vector at most, each pixel is first given a copy of the next as its other half.

from libc.string cimport memset

from cnn_ext.conv.sweep cimport Block, GradientSweep, outer_sum
from cnn_ext.engine cimport Index, Job, Span, Tensor, ceil_div, share
from cnn_ext.tile.product cimport offsets
from cnn_ext.vectors.copying cimport grid, move
from cnn_ext.vectors.maths cimport load_halves
from cnn_ext.vectors.simd cimport LANES, at, real, real_bits, store, sums_at, whole_vectors
from cnn_ext.vectors.sums cimport AddSums

import numpy as np


cdef int vectors_held(Index vectors):
    """How many sums to keep in registers, so that few are wasted in the last round."""
    return min([(ceil_div(vectors, held) * (held + 3), held) for held in (3, 5, 8, 9)])[1]


cdef padded_to_rounds(table, Index held):
    return np.pad(table, (0, ceil_div(len(table), held) * held - len(table)), "edge")


cdef class PatchSweep(GradientSweep):
    """Partial sums, as [out channel][kernel row][the row's pixels, in whole vectors]."""

    def __init__(self, Tensor x, Tensor dy, down, across, bint pooled):
        super().__init__(x, dy, down, across, 1, pooled)
        self.overread = None if self.copied else x
        doubled = 2 * x.channels <= x.pitch == LANES
        if doubled and not self.copied:
            self.reserve(np.max(self.pixels) + np.max(self.taps) + 2 * LANES)
        self.sums_pitch = x.pitch >> doubled
        row = whole_vectors(len(across.taps) * self.sums_pitch)
        vectors = outer_sum(np.arange(len(down.taps)) * self.line, np.arange(1),
                            np.arange(0, row, LANES) << doubled)
        self.held = vectors_held(len(vectors))
        self.vectors = padded_to_rounds(vectors, self.held)
        self.spots = offsets(len(vectors), LANES)
        self.keep_sums(Tensor(0, row, dy.channels, len(down.taps)), 192)
        self.max_blocks = dy.pitch // LANES
        self.cost = 0.7 * dy.count * dy.height * dy.width * dy.channels * len(self.vectors)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span outputs = self.outputs_of(job)
        cdef Index size = self.sums.width * self.sums.pitch
        if job.fresh:
            memset(sums_at(self.sums, job) + outputs.start * size, 0,
                   (outputs.stop - outputs.start) * size * sizeof(real))
        self.sweep(job, share(self.down.count >> self.pooled, job.part, job.parts), outputs)

    cdef Span outputs_of(self, const Job* job) noexcept nogil:
        cdef Span outputs = share(self.max_blocks, job.block, job.blocks)
        outputs.start, outputs.stop = outputs.start * LANES, min(outputs.stop * LANES, self.outputs)
        return outputs

    cdef const real* patches_of(self, const Job* job, const Block* block) noexcept nogil:
        if self.sums_pitch == self.pitch:
            return block.window
        cdef Index last = self.pixels[block.pixels - 1] + self.taps[self.depth - self.inputs], v
        cdef const real* x = block.window
        cdef real* doubled = at(self.scratch, job)
        for v in range(last // LANES + 1):
            store(doubled + v * LANES, load_halves(x + v * LANES, x + (v + 1) * LANES))
        return doubled

    cdef void add(self, const Job* job, const Picks* p, Index step, Index o) noexcept nogil:
        add_picks(p, step, &self.vectors[0], &self.spots[0], self.spots.shape[0],
                  sums_at(self.sums, job) + o * self.sums.width * self.sums.pitch, self.held,
                  False)


cdef class PatchWeightGradient(PatchSweep):
    cdef const real_bits[::1] places  # of each pixel's patch, as far apart as the pixels of dy

    def __init__(self, Tensor x, Tensor dy, down, across):
        super().__init__(x, dy, down, across, False)
        self.places = np.repeat(self.pixels, dy.pitch).astype(f"i{sizeof(real)}")

    cdef void visit(self, const Job* job, const Block* block, Span outputs) noexcept nogil:
        cdef Picks p
        cdef Index o
        p.source, p.places, p.count = self.patches_of(job, block), &self.places[0], block.pixels
        for o in range(outputs.start, outputs.stop):
            p.amounts = block.target + o
            self.add(job, &p, self.target.pitch, o)


cdef class AddPatchSums(AddSums):
    """Turns those sums into the weights' own order, [kernel row][kernel column][in][out]."""

    cdef Index inputs, pitch

    def __init__(self, Tensor partial, real[:, ::1] gradient, PatchSweep sweep):
        super().__init__(partial, gradient)
        self.inputs, self.pitch = sweep.inputs, sweep.sums_pitch
        self.max_parts = ceil_div(partial.height, 16)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts)
        cdef Index taps = self.gradient.shape[0] // self.inputs, across = taps // self.partial.width
        cdef Index size = self.partial.width * self.partial.pitch, tap
        cdef const real* total = <real*>self.partial.data
        mine.start, mine.stop = mine.start * 16, min(mine.stop * 16, self.partial.height)
        self.add_rows(mine)
        for tap in range(taps if mine.start < mine.stop else 0):
            move(grid(total + mine.start * size + tap // across * self.partial.pitch
                      + tap % across * self.pitch, size, 1),
                 grid(&self.gradient[tap * self.inputs, mine.start], 1, self.gradient.shape[1]),
                 mine.stop - mine.start, self.inputs)
