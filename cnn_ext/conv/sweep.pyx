# Walks a kernel over an image, in blocks that fit the cache, and supplies the padding.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div
from cnn_ext.tile.tile cimport PANEL, share_product
from cnn_ext.vectors.copying cimport copy_rows
from cnn_ext.vectors.simd cimport at, real, vectors_in, whole_vectors

import numpy as np

cdef enum:
    BLOCK_REALS = 8192  # of one tensor, in the block of pixels that a Product covers
    SUMS_REALS = 1 << 20  # of all the partial sums of one weight gradient


cdef Axis axis_of(walk):
    cdef Axis axis
    axis.count, axis.step, axis.first, axis.stride = walk.count, walk.step, walk.first, walk.stride
    axis.low = min(walk.offsets, default=0)
    axis.reach = max(walk.offsets, default=0) - axis.low + 1
    return axis


cdef class Sweep(Op):
    """Walks a kernel over `source` a block of positions at a time, and supplies the padding.

    If `pooled`, a 2×2 max-pool follows, and `target` has a pixel for every four positions.
    """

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

    def __init__(self, Tensor source, Tensor target, down, across, Index groups,
                 const real[::1] packed, const real[::1] bias or None, bint rectify,
                 bint pooled=False, Tensor winners=None):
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


cdef Index affordable_sums(Index size, Index pixels, Index pixels_each):
    """How many sets of partial sums repay the cost of writing and adding them."""
    return max(1, min(SUMS_REALS // size, pixels // pixels_each))
