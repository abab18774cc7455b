# dx of a convolution the other way round: each output pixel works out what it owes to every tap
# of its window, in one Product, and adds that to the inputs there. The Product's columns are
# taps × in channels, so they fill the vectors however few the channels, and skip the padding.
#
# At stride 1, y is the dx of a mirrored kernel with in and out exchanged, and so can be done alike.

from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue
from cnn_ext.conv.sweep cimport Axis, axis_of, landing
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.product cimport empty_product, multiply, offsets, packed_size, panel_step
from cnn_ext.tile.tile cimport PANEL, Product
from cnn_ext.vectors.simd cimport LANES, at, load, real, store, vectors_in, whole_vectors

import numpy as np


cdef class OutputsByTap(Op):
    """The B for y: a row for each in channel, and a column for each out channel of each tap.

    The taps come last first, as a backward walk meets them.
    """

    cdef readonly object packed
    cdef const real[:, :, ::1] weight
    cdef const real[::1] scale
    cdef real[::1] target
    cdef Index outputs
    cdef bint scaled

    def __init__(self, const real[:, :, ::1] weight, Index outputs, const real[::1] scale or None,
                 allocate):
        self.weight, self.outputs = weight, outputs
        self.scale, self.scaled = scale, scale is not None
        self.target = self.packed = allocate(packed_size(weight.shape[1], len(weight) * outputs))
        self.whole, self.cost = True, 2.0 * len(self.packed)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index depth = self.weight.shape[1], columns = self.weight.shape[0] * self.outputs, n, k
        cdef Index step = panel_step(columns), last_tap = self.weight.shape[0] - 1
        cdef Span mine = share(depth, job.part, job.parts)
        cdef real factor
        for n in range(columns):
            factor = self.scale[n % self.outputs] if self.scaled else 1
            for k in range(mine.start, mine.stop):
                self.target[(n // PANEL * depth + k) * step + n % PANEL] = (
                    self.weight[last_tap - n // self.outputs, k, n % self.outputs] * factor)


cdef class Scatter(Op):
    """Jobs share out the rows of dx, since windows overlap."""

    cdef Tensor dy, dx
    cdef Epilogue epilogue
    cdef Axis down, across
    cdef const real[::1] packed
    cdef const Index[::1] row_offsets, column_offsets, dy_rows, dy_steps, owed_rows
    cdef Index block_rows

    def __init__(self, Tensor dy, Tensor dx, down, across, const real[::1] packed,
                 Epilogue epilogue):
        self.dy, self.dx, self.tensors, self.packed = dy, dx, (dy, dx), packed
        self.epilogue = epilogue
        self.tensors += epilogue.tensors
        self.down, self.across = axis_of(down), axis_of(across)
        self.row_offsets = np.array(down.offsets, np.intp)
        self.column_offsets = np.array(across.offsets, np.intp)
        taps = len(down.offsets) * len(across.offsets)
        columns = whole_vectors(taps * dx.channels)
        self.block_rows = min(ceil_div(max(4096 // columns, 24), dy.width), dy.height)
        self.scratch = Tensor(1, columns, self.block_rows, dy.width)
        self.dy_rows = offsets(self.block_rows * dy.width, dy.pitch)
        self.owed_rows = offsets(self.block_rows * dy.width, columns)
        self.dy_steps, self.max_parts = offsets(dy.channels, 1), max(1, dy.height // 4)
        self.cost = <double>dy.count * dy.height * dy.width * (
            vectors_in(columns) * 0.55 * dy.channels + 2 * taps * dx.pitch // LANES)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.dx.height, job.part, job.parts)
        cdef Index line = self.dx.width * self.dx.pitch, step = self.down.step, n, row, i
        cdef Index first = ceil_div(max(mine.start - self.down.low - self.down.reach + 1, 0), step)
        cdef Index stop = min(ceil_div(mine.stop - self.down.low, step), self.dy.height), height
        cdef real* dx
        cdef Product p = empty_product()
        p.a_rows, p.a_steps, p.depth = &self.dy_rows[0], &self.dy_steps[0], self.dy.channels
        p.b, p.b_step = &self.packed[0], panel_step(self.scratch.pitch)
        p.b_panel, p.columns = p.depth * p.b_step, self.scratch.pitch
        p.c, p.c_rows = at(self.scratch, job), &self.owed_rows[0]
        for n in range(job.count):
            dx, row = at(self.dx, job) + n * self.dx.size, first
            memset(dx + mine.start * line, 0, (mine.stop - mine.start) * line * sizeof(real))
            while row < stop:
                height = min(self.block_rows, stop - row)
                p.a = at(self.dy, job) + n * self.dy.size + row * self.dy.width * self.dy.pitch
                p.rows = height * self.dy.width
                multiply(&p)
                # Upwards, so that a pixel takes the rows of dy in order however they are cut.
                for i in range(self.row_offsets.shape[0] - 1, -1, -1):
                    self.add_kernel_row(i, p.c, row * step, height, mine, dx)
                row += height
            self.epilogue.apply(self.dx, dx + mine.start * line,
                                (mine.stop - mine.start) * self.dx.width, job)

    cdef void add_kernel_row(self, Index i, const real* owed, Index top, Index height, Span mine,
                             real* dx) noexcept nogil:
        """A tap's last vector runs on into the next tap, but only in the padding lanes."""
        cdef Index pitch = self.dx.pitch, wide = self.column_offsets.shape[0], j, row, v
        cdef Index owed_step = self.scratch.pitch, owed_line = self.dy.width * owed_step
        cdef Index step = self.across.step * pitch, line = self.down.step * self.dx.width * pitch
        cdef Index y = top + self.row_offsets[i]
        cdef Span rows = landing(y, self.down.step, height, mine), columns
        cdef const real* source
        cdef real* target
        for j in range(wide):
            columns = landing(self.column_offsets[j], self.across.step, self.dy.width,
                              Span(0, self.dx.width))
            for v in range(pitch // LANES):
                source = owed + (i * wide + j) * self.dx.channels + v * LANES
                target = dx + (y * self.dx.width + self.column_offsets[j]) * pitch + v * LANES
                if self.dy.width == 1 and columns.start < columns.stop:  # a signal
                    add_vectors(source, owed_line, target, line, rows)
                    continue
                for row in range(rows.start, rows.stop):
                    add_vectors(source + row * owed_line, owed_step, target + row * line, step,
                                columns)


cdef inline void add_vectors(const real* source, Index source_step, real* target, Index target_step,
                             Span chosen) noexcept nogil:
    cdef Index k
    for k in range(chosen.start, chosen.stop):
        store(target + k * target_step,
              load(target + k * target_step) + load(source + k * source_step))
