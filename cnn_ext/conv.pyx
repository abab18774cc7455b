# Direct convolution: dense or grouped. Each pass is one Product (see tile.pxd).
#
#                  rows m           depth k               columns n
#     y            output pixels    taps × in channels    out channels    Correlate
#     dx           input pixels     taps × out channels   in channels     Correlate, taps mirrored
#     dweight      taps × in ch.    output pixels         out channels    ConvWeightGradient
#
# Weights are [tap][in channel of the group][out channel], and a tap is one kernel position.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.simd cimport at, real, sums_at, vectors_in, whole_vectors
from cnn_ext.tile cimport PANEL, RUN_STEPS, Product, share_product

import numpy as np

cdef enum:
    BLOCK_REALS = 8192  # of one tensor, in the block of pixels that a Product covers
    SUMS_REALS = 1 << 20  # of all the partial sums of one weight gradient

# Position i of `count` reads the source at i * step + low + (0 .. reach - 1), and writes the
# target at first + i * stride.
cdef struct Axis:
    Index count, step, low, reach, first, stride


cdef Axis axis_of(walk):
    cdef Axis axis
    axis.count, axis.step, axis.first, axis.stride = walk.count, walk.step, walk.first, walk.stride
    axis.low = min(walk.offsets, default=0)
    axis.reach = max(walk.offsets, default=0) - axis.low + 1
    return axis


cdef inline Index extent(const Axis* axis, Index count) noexcept nogil:
    """How much of the source `count` neighbouring positions read."""
    return (count - 1) * axis.step + axis.reach


cdef inline Index panel_step(Index columns) noexcept nogil:
    return min(whole_vectors(columns), <Index>PANEL)


cdef inline Index packed_size(Index depth, Index columns) noexcept nogil:
    return ceil_div(columns, PANEL) * depth * panel_step(columns)


cdef class PackWeights(Op):
    """Lays the chosen taps out as the B of a Product: [group][panel][tap][channel][column].

    `transposed` swaps in and out channels, for dx. `scale` folds a batch norm in.
    """

    cdef const real[:, :, ::1] weight
    cdef const Index[::1] taps
    cdef const real[::1] scale
    cdef real[::1] target
    cdef Index groups, outputs, depth, columns
    cdef bint transposed, scaled
    cdef readonly object packed

    def __init__(self, const real[:, :, ::1] weight, Index outputs, Index groups,
                 const Index[::1] taps, bint transposed, const real[::1] scale, allocate):
        self.weight, self.taps = weight, taps
        self.scale, self.scaled = scale, scale is not None
        self.groups, self.outputs, self.transposed = groups, outputs // groups, transposed
        self.depth = self.outputs if transposed else weight.shape[1]
        self.columns = weight.shape[1] if transposed else self.outputs
        self.target = self.packed = allocate(self.packed_reals() + PANEL)
        self.whole, self.cost = True, 0.5 * self.target.shape[0]
        self.max_parts = groups * ceil_div(self.columns, PANEL)

    cdef Index packed_reals(self):
        return self.groups * packed_size(self.taps.shape[0] * self.depth, self.columns)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts)
        cdef Index size = self.taps.shape[0] * self.depth * panel_step(self.columns), panel
        for panel in range(mine.start, mine.stop):
            self.pack_panel(panel, &self.target[panel * size])

    cdef void pack_panel(self, Index panel, real* target) noexcept nogil:
        cdef Index panels = ceil_div(self.columns, PANEL), pitch = self.weight.shape[2]
        cdef Index output = panel // panels * self.outputs, column = panel % panels * PANEL
        cdef Index width = min(self.columns - column, <Index>PANEL), step = panel_step(self.columns)
        cdef Index tap, k, n
        cdef Grid source
        for tap in range(self.taps.shape[0]):
            if self.transposed:
                source = grid(&self.weight[self.taps[tap], column, output], 1, pitch)
            else:
                source = grid(&self.weight[self.taps[tap], 0, output + column], pitch, 1)
            move(source, grid(target + tap * self.depth * step, step, 1), self.depth, width)
        if self.scaled:
            for k in range(self.taps.shape[0] * self.depth):
                for n in range(width):
                    target[k * step + n] *= self.scale[output + column + n]


cdef class Sweep(Op):
    """Walks a kernel over `source` a block of positions at a time, and supplies the padding.

    If `pooled`, a 2×2 max-pool follows, and `target` has a pixel for every four positions.
    """

    cdef Tensor source, target
    cdef Axis down, across
    cdef Index groups, inputs, outputs  # channels of one group
    cdef Index block_samples, block_rows
    cdef Index pitch, line, plane  # steps in a window: to the next pixel, row and sample
    cdef bint padded, pooled
    cdef const Index[::1] pixels, taps  # offsets into a window
    cdef const Index[::1] lines  # where in `taps` each in channel starts each kernel row
    cdef Index depth

    def __init__(self, Tensor source, Tensor target, down, across, Index groups, Index gap=0,
                 bint pooled=False):
        """`gap` reals are left between the pixels of a window."""
        self.source, self.target, self.tensors = source, target, (source, target)
        self.down, self.across, self.groups = axis_of(down), axis_of(across), groups
        self.inputs, self.outputs = source.channels // groups, target.channels // self.groups
        self.pooled = pooled

        # A block fits the level-1 cache, unless that leaves too few pixels to reuse the weights.
        reals = max(source.pitch * down.step * across.step, target.pitch * across.stride)
        rows = min(max(BLOCK_REALS // reals, 96), 1024) // across.count
        self.block_rows = ceil_div(down.count, ceil_div(down.count, max(rows, 1)))
        self.block_rows += pooled and self.block_rows % 2
        self.block_samples = min(max(rows // down.count, 1), source.count)
        self.padded = (gap or min(self.down.low, self.across.low) < 0
                       or self.down.low + extent(&self.down, down.count) > source.height
                       or self.across.low + extent(&self.across, across.count) > source.width)
        self.pitch = source.pitch + gap
        self.line, self.plane = source.width * self.pitch, source.size
        if self.padded:
            self.line = extent(&self.across, across.count) * self.pitch
            self.plane = extent(&self.down, self.block_rows) * self.line
            self.scratch = Tensor(self.block_samples, self.plane)

        self.pixels = self.block_offsets(self.plane, down.step * self.line,
                                         across.step * self.pitch)
        taps = outer_sum((np.array(down.offsets, np.intp) - self.down.low) * self.line,
                         (np.array(across.offsets, np.intp) - self.across.low) * self.pitch,
                         np.arange(self.inputs))
        self.lines = outer_sum(np.arange(len(down.offsets)) * len(across.offsets) * self.inputs,
                               np.arange(1), np.arange(self.inputs))
        self.depth, self.taps = len(taps), np.append(taps, 0)
        self.cost = (<double>source.count * down.count * across.count * self.groups
                     * vectors_in(self.outputs) * (0.55 * self.depth + 2))

    cdef block_offsets(self, Index sample_step, Index row_step, Index column_step):
        return outer_sum(np.arange(self.block_samples) * sample_step,
                         np.arange(self.block_rows) * row_step,
                         np.arange(self.across.count) * column_step)

    cdef void sweep(self, const Job* job, Span rows, Span chosen) noexcept nogil:
        """`rows` are counted in pairs if `pooled`."""
        cdef Index n = 0, row, samples, height
        rows.start, rows.stop = rows.start << self.pooled, rows.stop << self.pooled
        cdef bint all_rows = rows.stop - rows.start == self.down.count
        while n < job.count:
            samples = min(self.block_samples, job.count - n) if all_rows else 1
            row = rows.start
            while row < rows.stop:
                height = min(self.block_rows, rows.stop - row)
                self.visit(
                    job, self.window(job, n, samples, row, height),
                    at(self.target, job) + n * self.target.size + self.target.pitch * (
                        (self.down.first + (row >> self.pooled) * self.down.stride)
                        * self.target.width + self.across.first),
                    samples * height * self.across.count, chosen, n == 0 and row == rows.start)
                row += height
            n += samples

    cdef const real* window(self, const Job* job, Index first, Index samples, Index row,
                            Index rows) noexcept nogil:
        """What a block reads: in place, or copied into a border of zeros."""
        cdef const real* source = at(self.source, job) + first * self.source.size
        cdef Index pitch = self.source.pitch, width = self.source.width
        cdef Index top = row * self.down.step + self.down.low, left = self.across.low
        if not self.padded:
            return source + (top * width + left) * pitch
        cdef real* window = at(self.scratch, job)
        cdef Index height = extent(&self.down, rows), y = max(top, 0), x = max(left, 0), _, i
        cdef Index tall = min(top + height, self.source.height) - y
        cdef Index span = extent(&self.across, self.across.count)
        cdef Index wide = min(left + span, width) - x
        cdef real* corner = window + (y - top) * self.line + (x - left) * self.pitch
        if tall < height or wide < span:
            memset(window, 0, ((samples - 1) * self.plane + height * self.line) * sizeof(real))
        source += (y * width + x) * pitch
        for _ in range(samples if tall > 0 and wide > 0 else 0):
            if self.pitch == pitch:
                copy_rows(source, width * pitch, corner, self.line, tall, wide * pitch)
            else:
                for i in range(tall):
                    copy_rows(source + i * width * pitch, pitch, corner + i * self.line,
                              self.pitch, wide, pitch)
            source += self.source.size
            corner += self.plane
        return window

    cdef void visit(self, const Job* job, const real* window, real* target, Index pixels,
                    Span chosen, bint first) noexcept nogil:
        pass


cdef outer_sum(a, b, c):
    return (a[:, None, None] + b[:, None] + c).ravel()


cdef class Filter(Sweep):
    """target = bias + the packed weights swept over source, then ReLU if `rectify`.

    If `pooled`, the sums are max-pooled before the ReLU, with `winners` as in MaxPoolForward.
    """

    cdef const real[::1] packed, bias
    cdef bint biased, rectify
    cdef Tensor winners

    def __init__(self, Tensor source, Tensor target, down, across, Index groups,
                 const real[::1] packed, const real[::1] bias, bint rectify, bint pooled=False,
                 Tensor winners=None):
        super().__init__(source, target, down, across, groups, 0, pooled)
        self.packed, self.bias, self.biased, self.rectify = packed, bias, bias is not None, rectify
        self.winners, self.tensors = winners, (source, target, winners or target)
        self.max_parts = max(down.count >> pooled, ceil_div(self.outputs, PANEL))
        if packed.shape[0] > BLOCK_REALS:  # weights that come from afar should serve many pixels
            self.grain = ceil_div(48, down.count * across.count)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span rows, columns
        cdef Index height = self.down.count >> self.pooled
        # Each thread reads all that is not shared out, so share out the larger of the two.
        cdef bint by_rows = self.source.size * job.count > self.packed.shape[0]
        share_product(height, self.outputs if self.groups > 1 else whole_vectors(self.outputs),
                      by_rows and height >= job.parts, job, &rows, &columns)
        if columns.start < columns.stop:
            self.sweep(job, rows, columns)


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


cdef inline real* beside(Tensor winners, Tensor pooled, const real* pixel,
                         const Job* job) noexcept nogil:
    """The winners of a pixel of `pooled`, if they are kept."""
    if winners is None:
        return NULL
    return at(winners, job) + (pixel - at(pooled, job))


cdef Index affordable_sums(Index size, Index pixels, Index pixels_each):
    """How many sets of partial sums repay the cost of writing and adding them."""
    return max(1, min(SUMS_REALS // size, pixels // pixels_each))


cdef class ConvWeightGradient(Sweep):
    """Partial sums of x * dy, as [tap][in channel][group][out channel]."""

    cdef const Index[::1] sums_rows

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
