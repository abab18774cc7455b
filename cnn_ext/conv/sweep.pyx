# Walks a kernel over an image, in blocks that fit the cache, and supplies the padding.

from libc.string cimport memset

from cnn_ext.tile.tile cimport LINE, PANEL, share_product
from cnn_ext.vectors.bfloat16 cimport pair_channels
from cnn_ext.vectors.copying cimport copy_rows
from cnn_ext.vectors.simd cimport LANES, at, load, store, vectors_in, whole_vectors

import numpy as np

cdef enum:
    BLOCK_REALS = 8192  # of one tensor, in the block of pixels that a Product covers
    SUMS_REALS = 1 << 20  # of all the partial sums of one weight gradient


cdef Axis axis_of(walk):
    cdef Axis axis
    axis.count, axis.step, axis.first, axis.stride = walk.count, walk.step, walk.first, walk.stride
    axis.low, axis.skip, axis.spread = min(walk.offsets, default=0), 1, walk.spread
    axis.reach = max(walk.offsets, default=0) - axis.low + 1
    return axis


cdef bint overhangs(const Axis* axis, Index size):
    return axis.low < 0 or axis.low + extent(axis, axis.count) > size


cdef bint is_pointwise(walk, Index inputs, Index outputs):
    whole = walk.count == inputs == outputs
    return whole and (walk.step, walk.stride, list(walk.offsets)) == (1, 1, [0])


cdef void skip_unread(Axis* axis):
    """A copy of what a strided 1×1 kernel reads can leave the other pixels out."""
    if axis.reach == 1:
        axis.skip, axis.step = axis.step, 1


cdef inline void copy_lines(const real* source, real* target, Index target_step,
                            Index reals) noexcept nogil:
    """With `copy_rows` in its place, a weight gradient is up to 5% slower."""
    cdef Index _, v
    for _ in range(reals // LINE):
        for v in range(LINE // LANES):
            store(target + v * LANES, load(source + v * LANES))
        source, target = source + LINE, target + target_step
    for v in range(reals % LINE // LANES):
        store(target + v * LANES, load(source + v * LANES))


cdef class Sweep(Op):
    """Walks a kernel over `source` a block of positions at a time.

    A block has about `pixels` positions or more. Its window is the source itself or a copy. In a
    copy, `paired` channels are in bfloat16. A `banded` one has an image for each LINE of channels.
    If `pooled`, a 2×2 max-pool follows, and `target` has a pixel for every four positions.
    """

    def __init__(self, Tensor source, Tensor target, down, across, Index groups, bint pooled,
                 Index pixels=96, bint banded=False, bint paired=False):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.down, self.across, self.groups = axis_of(down), axis_of(across), groups
        self.height, self.width, self.target_width = source.height, source.width, target.width
        if (not pooled and is_pointwise(down, source.height, target.height)
                and is_pointwise(across, source.width, target.width)):
            # As one column, the pixels can be cut into blocks and shared out more evenly.
            self.height, self.width, self.target_width = self.height * self.width, 1, 1
            self.down.count, self.across.count = self.height, 1
        self.inputs, self.outputs = source.channels // groups, target.channels // self.groups
        self.pooled, self.paired, self.pitch = pooled, paired, LINE if banded else source.pitch
        self.bands, self.band_step = ceil_div(source.pitch, self.pitch), LINE
        if paired:
            self.inputs, self.overread = ceil_div(self.inputs, 2), source
            self.pitch = groups * self.inputs

        # A block fits the level-1 cache, unless that leaves too few pixels to reuse the weights.
        reals = max(source.pitch * down.step * across.step, target.pitch * across.stride)
        rows = max(min(max(BLOCK_REALS // reals, pixels), 1024) // self.across.count, 1)
        self.block_samples = min(max(rows // self.down.count, 1), source.count)
        rows = ceil_div(self.down.count, ceil_div(self.down.count, rows))
        multiple = 6 if self.across.count == 1 else 2 if pooled or rows > 1 else 1  # tiles, pairs
        self.block_rows = min(ceil_div(rows, multiple) * multiple, self.down.count)
        self.copied = (banded or paired or overhangs(&self.down, self.height)
                       or overhangs(&self.across, self.width))
        self.line, self.plane = self.width * self.pitch, source.size
        if self.copied:
            skip_unread(&self.down)
            skip_unread(&self.across)
            self.line = extent(&self.across, self.across.count) * self.pitch
            self.plane = extent(&self.down, self.block_rows) * self.line
            size = self.block_samples * self.plane
            if banded:  # an odd number of cache lines, so that the bands do not evict each other
                self.band_step = (size // LINE | 1) * LINE
            self.reserve((self.bands - 1) * self.band_step + size + LANES)

        self.pixels = self.block_offsets(self.plane, self.down.step * self.line,
                                         self.across.step * self.pitch)
        channels = np.arange(groups * self.inputs).reshape(groups, 1, -1)
        channels += channels // LINE * (self.band_step - LINE)
        taps = outer_sum((np.array(down.offsets, np.intp) - self.down.low) * self.line,
                         (np.array(across.offsets, np.intp) - self.across.low) * self.pitch, 0)
        self.lines = outer_sum(np.arange(len(down.offsets)) * len(across.offsets) * self.inputs,
                               np.arange(1), np.arange(self.inputs))
        self.depth, self.taps = len(taps) * self.inputs, np.append(taps[:, None] + channels, 0)
        self.cost = (<double>source.count * down.count * across.count * self.groups
                     * vectors_in(self.outputs) * (0.55 * self.depth + 2))

    cdef Index reserve(self, Index reals):
        """Makes `scratch` longer, and returns where the new room starts."""
        cdef Index start = 0 if self.scratch is None else ceil_div(self.scratch.size, LINE) * LINE
        self.scratch = Tensor(1, start + reals)
        return start

    cdef block_offsets(self, Index sample_step, Index row_step, Index column_step):
        return outer_sum(np.arange(self.block_samples) * sample_step,
                         np.arange(self.block_rows) * row_step,
                         np.arange(self.across.count) * column_step)

    cdef void sweep(self, const Job* job, Span rows, Span chosen) noexcept nogil:
        """`rows` are counted in pairs if `pooled`."""
        cdef Index n = 0, row
        cdef Index line = self.down.step * self.down.skip * self.width * self.source.pitch
        cdef Block block
        rows.start, rows.stop = rows.start << self.pooled, rows.stop << self.pooled
        cdef bint all_rows = rows.stop - rows.start == self.down.count
        block.first = True
        while n < job.count:
            block.samples = min(self.block_samples, job.count - n) if all_rows else 1
            row = rows.start
            while row < rows.stop:
                block.rows = min(self.block_rows, rows.stop - row)
                block.pixels = block.samples * block.rows * self.across.count
                block.window = self.window(job, n, block.samples, row, block.rows)
                block.target = at(self.target, job) + n * self.target.size + self.target.pitch * (
                    (self.down.first + (row >> self.pooled) * self.down.stride) * self.target_width
                    + self.across.first)
                block.upcoming.size = block.samples * block.rows * line
                block.upcoming.start = (at(self.source, job) + n * self.source.size + row * line
                                        + block.upcoming.size)
                if self.source.size < 2 * BLOCK_REALS or block.upcoming.size > 16 * BLOCK_REALS:
                    block.upcoming.size = 0
                elif not all_rows:  # another thread, to write its rows again, must take them back
                    block.upcoming.size = min(block.rows, rows.stop - row - block.rows) * line
                self.visit(job, &block, chosen)
                row, block.first = row + block.rows, False
            n += block.samples

    cdef const real* window(self, const Job* job, Index first, Index samples, Index row,
                            Index rows) noexcept nogil:
        """What a block reads: in place, or copied into a border of zeros."""
        cdef const real* source = at(self.source, job) + first * self.source.size
        cdef Index pitch = self.source.pitch, line = self.width * pitch
        cdef Index top = row * self.down.step * self.down.skip + self.down.low
        if not self.copied:
            return source + top * line + self.across.low * pitch
        cdef Index height = extent(&self.down, rows), _, i, j
        cdef Index width = extent(&self.across, self.across.count)
        cdef Span ys = landing(top, self.down.skip, height, Span(0, self.height))
        cdef Span xs = landing(self.across.low, self.across.skip, width, Span(0, self.width))
        cdef Index tall = ys.stop - ys.start, wide = xs.stop - xs.start
        cdef real* window = at(self.scratch, job)
        cdef real* corner = window + ys.start * self.line + xs.start * self.pitch
        for i in range(self.bands if tall < height or wide < width else 0):
            memset(window + i * self.band_step, 0,
                   ((samples - 1) * self.plane + height * self.line) * sizeof(real))
        source += top * line + self.across.low * pitch
        line, pitch = line * self.down.skip, pitch * self.across.skip
        source += ys.start * line + xs.start * pitch
        for _ in range(samples if tall > 0 and wide > 0 else 0):
            if self.paired:
                for i in range(tall):
                    for j in range(wide):
                        pair_channels(source + i * line + j * pitch,
                                      corner + i * self.line + j * self.pitch, self.source.channels)
            elif self.bands > 1:
                for i in range(tall):
                    for j in range(wide):
                        copy_lines(source + i * line + j * pitch, corner + i * self.line + j * LINE,
                                   self.band_step, self.source.pitch)
            elif self.pitch == pitch:
                copy_rows(source, line, corner, self.line, tall, wide * pitch)
            else:
                for i in range(tall):
                    copy_rows(source + i * line, pitch, corner + i * self.line, self.pitch, wide,
                              self.source.pitch)
            source += self.source.size
            corner += self.plane
        return window

    cdef void visit(self, const Job* job, const Block* block, Span chosen) noexcept nogil:
        pass


cdef outer_sum(a, b, c):
    return (a[:, None, None] + b[:, None] + c).ravel()


cdef class Filter(Sweep):
    """target = the epilogue of the packed weights swept over source."""

    def __init__(self, Tensor source, Tensor target, down, across, Index groups,
                 PackWeights weights, Epilogue epilogue):
        # Weights that come from afar should serve many pixels, and those packed on demand all.
        pixels = 200 if weights.size > 16 * BLOCK_REALS else 96
        super().__init__(source, target, down, across, groups, epilogue.pooled,
                         1024 if weights.on_demand else pixels, False, weights.bfloat16)
        self.weights, self.epilogue = weights, epilogue
        self.tensors += epilogue.tensors
        self.max_parts = max(self.down.count >> self.pooled, ceil_div(self.outputs, PANEL))
        self.cost += 3.0 * weights.size / LINE  # for a few pixels, reading them is most of the work
        if weights.size > BLOCK_REALS:
            self.grain = ceil_div(48, down.count * across.count)
        if weights.on_demand:
            self.grain = source.count

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span rows, columns
        cdef Index height = self.down.count >> self.pooled
        # By rows, each thread reads all the weights. By columns, it trades pixels with the others.
        cdef bint by_rows = ((self.source.size + self.target.size) * job.count > self.weights.size
                             and not self.weights.on_demand)
        cdef Index most = ceil_div(ceil_div(self.outputs, PANEL), job.parts) * PANEL
        cdef bint uneven = 5 * most * job.parts > 6 * self.outputs and height >= 24 * job.parts
        share_product(height, whole_vectors(self.outputs),
                      self.groups > 1 or uneven or (by_rows and height >= job.parts), job, &rows,
                      &columns)
        if columns.start < columns.stop:
            self.sweep(job, rows, columns)

    cdef void run_late(self, const Block* block, Span channels) noexcept nogil:
        """The epilogue's late activation."""
        cdef Index pitch = self.target.pitch, n, row
        if self.down.count * self.across.count * pitch == self.target.size:
            self.epilogue.run_late(block.target, block.pixels, pitch, channels)
            return
        for n in range(block.samples):
            for row in range(block.rows):
                self.epilogue.run_late(
                    block.target + n * self.target.size
                    + row * self.down.stride * self.target_width * pitch,
                    self.across.count, self.across.stride * pitch, channels)


cdef Index affordable_sums(Index size, Index pixels, Index pixels_each):
    """How many sets of partial sums repay the cost of writing and adding them."""
    return max(1, min(SUMS_REALS // size, pixels // pixels_each))


cdef class GradientSweep(Sweep):
    """Sweeps over x for a weight gradient. The target is dy, which it reads."""

    cdef void keep_sums(self, Tensor sums, Index pixels_each):
        cdef Tensor dy = self.target
        if sums.size > 2 * BLOCK_REALS:  # they will have left the cache when they are added up
            pixels_each *= 4
        cdef Index sets = affordable_sums(sums.size, dy.count * dy.height * dy.width, pixels_each)
        self.sums, self.grain = sums, ceil_div(dy.count, sets)
        self.max_parts = max(1, min(self.down.count >> self.pooled, sets // dy.count))
