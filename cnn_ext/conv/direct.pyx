# Direct convolution: dense or grouped. Each pass is one Product (see tile.pxd).
#
#                  rows m           depth k               columns n
#     y            output pixels    taps × in channels    out channels    Correlate
#     dx           input pixels     taps × out channels   in channels     Correlate, taps mirrored
#     dweight      taps × in ch.    output pixels         out channels    ConvWeightGradient
#
# Weights are [tap][in channel of the group][out channel], and a tap is one kernel position.

from cnn_ext.conv.sweep cimport Filter, Sweep, affordable_sums
from cnn_ext.engine cimport Index, Job, Span, Tensor, ceil_div, share
from cnn_ext.tile.product cimport empty_product, multiply, offsets, packed_size, panel_step
from cnn_ext.tile.tile cimport PANEL, RUN_STEPS, Product
from cnn_ext.vectors.max2x2 cimport beside, halve_rows
from cnn_ext.vectors.simd cimport at, real, sums_at, whole_vectors


cdef class Correlate(Filter):
    """The Filter for any shape. It pools a band of rows at a time, from `scratch`."""

    cdef const Index[::1] target_pixels
    cdef Index band, band_start  # the rows that are pooled at once, and their place in `scratch`

    def __init__(self, Tensor source, Tensor target, down, across, *arguments):
        super().__init__(source, target, down, across, *arguments)
        if self.pooled:
            self.band = 2 * max(ceil_div(48, across.count), 1024 // (across.count * target.pitch))
            self.band_start = ceil_div(self.padded * self.block_samples * self.plane, 16) * 16
            self.scratch = Tensor(1, self.band_start + self.band * across.count * target.pitch)
            self.target_pixels = offsets(self.band * across.count, target.pitch)
        else:
            self.target_pixels = self.block_offsets(
                target.size, down.stride * target.width * target.pitch,
                across.stride * target.pitch)

    cdef void visit(self, const Job* job, const real* window, real* target, Index pixels,
                    Span columns, bint first) noexcept nogil:
        if not self.pooled:
            self.correlate(window, &self.pixels[0], pixels, target, columns, self.rectify)
            return
        cdef real* band = at(self.scratch, job) + self.band_start
        cdef Index width = self.across.count, done = 0, left = pixels // width, rows
        while left:
            rows = min(self.band, left)
            self.correlate(window, &self.pixels[done], rows * width, band, columns, False)
            halve_rows(band, width * self.target.pitch, self.target, rows // 2, columns, target,
                       beside(self.winners, self.target, target, job), self.rectify)
            target += rows * width // 4 * self.target.pitch
            done, left = done + rows * width, left - rows

    cdef void correlate(self, const real* window, const Index* pixels, Index count, real* target,
                        Span columns, bint rectify) noexcept nogil:
        cdef Product p = empty_product()
        cdef Index group, channel
        p.a_rows, p.a_steps, p.c_rows = pixels, &self.taps[0], &self.target_pixels[0]
        p.rows, p.depth, p.columns = count, self.depth, columns.stop - columns.start
        p.b_step = panel_step(self.outputs)
        p.b_panel = self.depth * p.b_step
        p.rectify, p.in_runs = rectify, self.inputs % RUN_STEPS == 0
        for group in range(self.groups):
            channel = group * self.outputs + columns.start
            p.a = window + group * self.inputs
            p.b = (&self.packed[0] + group * packed_size(self.depth, self.outputs)
                   + columns.start // PANEL * p.b_panel)
            p.c = target + channel
            if self.biased:
                p.bias = &self.bias[0] + channel
            multiply(&p)


cdef class ConvWeightGradient(Sweep):
    """Partial sums of x * dy, as [tap][in channel][group][out channel]."""

    def __init__(self, Tensor x, Tensor dy, down, across, Index groups, bint pooled=False):
        # This Product steps from pixel to pixel, and in powers of two they share a cache set.
        # A gap takes a copy, which pays if each pixel is then read often enough.
        often = dy.pitch * len(down.offsets) * len(across.offsets) >= 64 * down.step * across.step
        gap = 16 if x.pitch % 64 == 0 and often and dy.count >= 16 else 0
        super().__init__(x, dy, down, across, groups, gap, pooled)
        self.sums = Tensor(0, self.outputs, self.depth, self.groups, whole_vectors(self.outputs))
        self.overread = dy if groups > 1 else None
        self.sums_rows = offsets(self.depth, self.groups * self.sums.pitch)
        sets = affordable_sums(self.sums.size, dy.count * down.count * across.count, 192)
        self.grain = ceil_div(dy.count, sets)
        self.max_parts = max(1, min(dy.height, sets // dy.count))
        rows = 72  # in a block; more if each block must first copy the window
        if self.padded:
            rows = max(rows, 64 * down.step * across.step * x.pitch // dy.pitch)
        self.max_blocks = max(1, self.depth // rows)

    cdef void run(self, const Job* job) noexcept nogil:
        self.sweep(job, share(self.down.count >> self.pooled, job.part, job.parts),
                   share(self.depth, job.block, job.blocks))

    cdef void visit(self, const Job* job, const real* window, real* dy, Index pixels,
                    Span taps, bint first) noexcept nogil:
        cdef Product p = empty_product()
        cdef Index group
        p.a_rows, p.a_steps = &self.taps[taps.start], &self.pixels[0]
        p.c_rows, p.b_step = &self.sums_rows[taps.start], self.target.pitch
        p.rows, p.depth, p.columns = taps.stop - taps.start, pixels, self.sums.pitch
        p.accumulate = not (first and job.fresh)
        for group in range(self.groups):
            p.a = window + group * self.inputs
            p.b = dy + group * self.outputs
            p.c = sums_at(self.sums, job) + group * self.sums.pitch
            multiply(&p)
