# Direct convolution: dense or grouped. Each pass is one Product (see tile.pxd).
#
#                  rows m           depth k               columns n
#     y            output pixels    taps × in channels    out channels    Correlate
#     dx           input pixels     taps × out channels   in channels     Correlate, taps mirrored
#     dweight      taps × in ch.    output pixels         out channels    DirectWeightGradient
#
# Weights are [tap][in channel of the group][out channel], and a tap is one kernel position.
# In bfloat16, the depth is paired: neighbouring channels, or the two halves of a block's pixels.

from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue, beside, finish_at
from cnn_ext.conv.sweep cimport Block, Filter, GradientSweep
from cnn_ext.engine cimport Index, Job, Span, Tensor, ceil_div, share
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport empty_product, gathers, offsets, packed_size, panel_step
from cnn_ext.tile.sparse cimport MOST_WIDTH, columns_at_once, multiply_skipping_zeros
from cnn_ext.tile.tile cimport PANEL, RUN_STEPS, Product, Range
from cnn_ext.vectors.bfloat16 cimport pair_rows
from cnn_ext.vectors.copying cimport copy_rows
from cnn_ext.vectors.max2x2 cimport halve_rows
from cnn_ext.vectors.simd cimport LANES, at, real, sums_at, whole_vectors
from cnn_ext.vectors.sums cimport AddSums

import numpy as np

cdef enum:
    NEAR_REALS = 32768  # a tensor or weights this small are likely to be in the level-2 cache


cdef inline Range part_of(Range whole, Index part, Index parts) noexcept nogil:
    return Range(whole.start + part * (whole.size // parts), whole.size // parts)


cdef class Correlate(Filter):
    """The Filter for any shape. It pools a band of rows at a time, from `scratch`."""

    cdef const Index[::1] target_pixels
    cdef Index band, band_start  # the rows that are pooled at once, and their place in `scratch`
    cdef Index panel_start

    def __init__(self, Tensor source, Tensor target, down, across, Index groups,
                 PackWeights weights, Epilogue epilogue):
        super().__init__(source, target, down, across, groups, weights, epilogue)
        self.panel_start = self.reserve(weights.on_demand * (weights.band_size + weights.room))
        if self.pooled:
            self.band = 2 * max(ceil_div(48, across.count), 1024 // (across.count * target.pitch))
            self.band_start = self.reserve(self.band * across.count * target.pitch)
            self.target_pixels = offsets(self.band * across.count, target.pitch)
        else:
            self.target_pixels = self.block_offsets(
                target.size, down.stride * self.target_width * target.pitch,
                across.stride * target.pitch)

    cdef void visit(self, const Job* job, const Block* block, Span columns) noexcept nogil:
        cdef Product p = empty_product()
        cdef real* room = at(self.scratch, job) + self.panel_start
        cdef Span some = Span(0, columns.start)
        p.a_steps, p.depth, p.c_rows = &self.taps[0], self.depth, &self.target_pixels[0]
        p.b_step = panel_step(self.outputs)
        p.b_panel = self.weights.panel_size
        p.bfloat16, p.in_runs = self.paired, self.inputs % RUN_STEPS == 0
        while some.stop < columns.stop:
            some = self.weights.next_columns(some, columns)
            p.a, p.columns = block.window, some.stop - some.start
            p.b = self.weights.ready(some.start // PANEL, 0, room)
            if self.pooled:
                self.pool_bands(job, block, some, &p)
            else:
                self.store_groups(job, block, some, &p)

    cdef void store_groups(self, const Job* job, const Block* block, Span columns,
                           Product* p) noexcept nogil:
        """A group's last vector runs on into the next group, which then overwrites it."""
        cdef Index group, channel, size = packed_size(self.depth, self.outputs)
        p.a_rows, p.rows = &self.pixels[0], block.pixels
        p.far = self.target.size > NEAR_REALS
        p.far_b = ((block.first or self.weights.size > NEAR_REALS)
                   and self.weights.size > block.upcoming.size and not self.weights.on_demand)
        for group in range(self.groups):
            channel = group * self.outputs + columns.start
            p.c, p.columns = block.target + channel, min(p.columns, self.target.pitch - channel)
            p.finish = finish_at(self.epilogue, self.target, p.c, channel, job)
            if p.far_b:
                p.wanted = Range(p.b + ceil_div(p.columns, PANEL) * p.b_panel, p.b_panel)
            else:
                p.wanted = part_of(block.upcoming, group, self.groups)
            multiply_skipping_zeros(p)
            p.a, p.b = p.a + self.inputs, p.b + size
        if self.epilogue.late:
            self.run_late(block, columns if self.groups == 1 else Span(0, self.target.pitch))

    cdef void pool_bands(self, const Job* job, const Block* block, Span columns,
                         Product* p) noexcept nogil:
        cdef real* band = at(self.scratch, job) + self.band_start
        cdef real* y = block.target
        cdef Index width = self.across.count, left = block.samples * block.rows, rows
        p.a_rows, p.c = &self.pixels[0], band + columns.start
        p.finish.bias = finish_at(self.epilogue, self.target, y, columns.start, job).bias
        while left:
            rows = min(self.band, left)
            p.rows = rows * width
            multiply_skipping_zeros(p)
            halve_rows(band, width * self.target.pitch, self.target, rows // 2, columns, y,
                       beside(self.epilogue.argmax, self.target, y, job),
                       self.epilogue.finish.clamps)
            y += rows * width // 4 * self.target.pitch
            p.a_rows, left = p.a_rows + p.rows, left - rows


cdef class DirectWeightGradient(GradientSweep):
    """Partial sums of x * dy, as [tap][in channel][group][out channel]."""

    cdef const Index[::1] sums_rows
    cdef Index panel_start  # in `scratch`
    cdef bint bfloat16

    def __init__(self, Tensor x, Tensor dy, down, across, Index groups, bint bfloat16=False):
        # This Product steps from pixel to pixel. Far apart, they are slow to fetch, and in powers
        # of two they share a cache set. A banded copy pays if each is then read often enough.
        taps, steps = len(down.offsets) * len(across.offsets), down.step * across.step
        often = dy.pitch * taps >= 64 * min(taps, steps)
        apart = x.pitch % 64 == 0 or x.pitch > (64 if dy.pitch >= 192 else 256)
        banded = often and apart and x.pitch % LANES == 0
        # Each block passes over all the sums, which matters once they come from afar.
        near = taps * x.channels // groups * dy.pitch <= 4 * NEAR_REALS
        super().__init__(x, dy, down, across, groups, False,
                         288 if bfloat16 else 96 if near and not banded else 200, banded)
        self.bfloat16, self.overread = bfloat16, dy if groups > 1 else x if bfloat16 else None
        if bfloat16 and not self.copied:
            self.reserve(np.max(self.pixels) + np.max(self.taps) + LANES)
        widest = min(self.outputs, MOST_WIDTH * LANES)
        self.panel_start = self.reserve(packed_size(self.pixels.shape[0], widest))
        sums = Tensor(0, self.outputs, self.depth, groups, whole_vectors(self.outputs))
        self.keep_sums(sums, 192)
        self.sums_rows = offsets(self.depth, groups * self.sums.pitch)
        self.max_blocks = max(self.depth // 72, groups * ceil_div(self.outputs, PANEL))
        self.cost /= 1 + bfloat16

    cdef void run(self, const Job* job) noexcept nogil:
        self.sweep(job, share(self.down.count, job.part, job.parts), Span(0, 0))

    cdef void visit(self, const Job* job, const Block* block, Span _) noexcept nogil:
        """Jobs share out the panels of dy if those come out even, and else the rows of the sums."""
        cdef Index across = ceil_div(self.outputs, PANEL), count = self.groups * across
        cdef bint by_panels = count % job.blocks == 0
        cdef Span panels = share(count, job.block, job.blocks if by_panels else 1)
        cdef Span taps = share(self.depth, job.block, 1 if by_panels else job.blocks)
        cdef Index panel, group, column, pieces, taken
        cdef Range wanted = Range(NULL, block.pixels * self.target.pitch)
        cdef Product p = empty_product()
        p.a, p.a_steps = block.window, &self.pixels[0]
        p.c_rows, p.rows = &self.sums_rows[taps.start], taps.stop - taps.start
        p.depth, p.bfloat16, p.far = block.pixels, self.bfloat16, self.sums.size > NEAR_REALS
        wanted.start = block.target + wanted.size  # the next block of dy, or of x if that is larger
        if not block.upcoming.size < wanted.size <= 4 * NEAR_REALS:
            wanted = block.upcoming
        if self.bfloat16:
            pieces = block.samples if block.samples > 1 else block.rows
            p.depth = ceil_div(pieces, 2) * (block.pixels // pieces)
            p.a = self.pair_window(job, block, p.depth)
        panel = panels.start
        while panel < panels.stop:
            group, column = panel // across, panel % across * PANEL
            p.columns = min(self.sums.pitch - column, (panels.stop - panel) * PANEL)
            p.columns = columns_at_once(p.columns)
            taken = ceil_div(p.columns, PANEL)
            p.a_rows = &self.taps[group * self.depth + taps.start]
            p.c = sums_at(self.sums, job) + group * self.sums.pitch + column
            p.finish.addend = NULL if block.first and job.fresh else p.c
            p.wanted = part_of(wanted, panel - panels.start, panels.stop - panels.start)
            p.wanted.size *= taken
            self.pack_dy(job, block, block.target + group * self.outputs + column, &p)
            multiply_skipping_zeros(&p)
            panel += taken

    cdef const real* pair_window(self, const Job* job, const Block* block,
                                 Index half) noexcept nogil:
        """Pairs what pixel k reads with what pixel k + `half` reads."""
        cdef Index apart = self.pixels[half] if half < block.pixels else 0, band
        cdef Index last_tap = self.taps[self.depth - self.inputs]
        cdef Index reach = last_tap + min(self.groups * self.inputs, self.pitch)
        cdef const real* x
        for band in range(self.bands):
            x = block.window + band * self.band_step
            pair_rows(x, x + apart, at(self.scratch, job) + band * self.band_step,
                      self.pixels[half - 1] + reach,
                      self.pixels[block.pixels - 1] + reach - apart if apart else 0)
        return at(self.scratch, job)

    cdef void pack_dy(self, const Job* job, const Block* block, const real* dy,
                      Product* p) noexcept nogil:
        """Sets B to dy or its panels. If the product gathered them, its order would differ."""
        cdef real* panel = at(self.scratch, job) + self.panel_start
        cdef Index pitch = self.target.pitch, left = p.columns, width, k
        p.b, p.b_step, p.b_panel = dy, pitch, PANEL
        if not (self.bfloat16 or gathers(p)):
            return
        p.b, p.b_step = panel, panel_step(p.columns)
        p.b_panel = p.depth * p.b_step
        while left > 0:
            width = min(left, <Index>PANEL)
            for k in range(p.depth if self.bfloat16 else 0):
                pair_rows(dy + k * pitch, dy + (k + p.depth) * pitch, panel + k * p.b_step, width,
                          width if k + p.depth < block.pixels else 0)
            if not self.bfloat16 and width == PANEL:  # a constant width unrolls
                copy_rows(dy, pitch, panel, PANEL, p.depth, PANEL)
            elif not self.bfloat16:
                copy_rows(dy, pitch, panel, p.b_step, p.depth, width)
            dy, panel, left = dy + PANEL, panel + p.b_panel, left - PANEL


cdef class AddTapSums(AddSums):
    """For sums of only the chosen `taps`, of `count`. The others' gradient is zero."""

    cdef const Index[::1] places  # of each row of the gradient among the sums, or -1

    def __init__(self, Tensor partial, real[:, ::1] gradient, taps, Index count):
        super().__init__(partial, gradient)
        places = np.full((count, len(gradient) // count), -1, np.intp)
        places[taps] = np.arange(partial.height).reshape(len(taps), -1)
        self.places, self.max_parts = places.ravel(), len(gradient)
        self.cost += <double>gradient.size / LANES

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span rows = share(self.places.shape[0], job.part, job.parts)
        cdef Index row
        for row in range(rows.start, rows.stop):
            if self.places[row] < 0:
                memset(&self.gradient[row, 0], 0, self.gradient.shape[1] * sizeof(real))
            else:
                self.add_rows(Span(self.places[row], self.places[row] + 1))
                self.copy_row(self.places[row], row)
