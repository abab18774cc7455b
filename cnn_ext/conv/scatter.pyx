# dx of a convolution the other way round: each output pixel works out what it owes to every tap
# of its window, in one Product, and adds that to the inputs there. The Product's columns are
# taps × in channels, so they fill the vectors however few the channels, and skip the padding.
#
# At stride 1, y is the dx of a mirrored kernel with in and out exchanged, and so can be done alike.

from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue
from cnn_ext.conv.sweep cimport Axis, axis_of
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.product cimport empty_product, multiply, offsets, packed_size, panel_step
from cnn_ext.tile.tile cimport PANEL, Product
from cnn_ext.vectors.simd cimport LANES, at, load, real, store, vectors_in, whole_vectors

import numpy as np


cdef class OutputsByTap(Op):
    """The B for y: a row for each in channel, and a column for each out channel of each tap."""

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
        cdef Index step = panel_step(columns)
        cdef Span mine = share(depth, job.part, job.parts)
        cdef real factor
        for n in range(columns):
            factor = self.scale[n % self.outputs] if self.scaled else 1
            for k in range(mine.start, mine.stop):
                self.target[(n // PANEL * depth + k) * step + n % PANEL] = (
                    self.weight[n // self.outputs, k, n % self.outputs] * factor)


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
                for i in range(height):
                    self.add_row(p.c + i * self.dy.width * p.columns, (row + i) * step, mine, dx)
                row += height
            self.epilogue.apply(self.dx, dx + mine.start * line,
                                (mine.stop - mine.start) * self.dx.width, job)

    cdef void add_row(self, const real* owed, Index top, Span mine, real* dx) noexcept nogil:
        """A tap's last vector runs on into the next tap, but only in the padding lanes."""
        cdef Index pitch = self.dx.pitch, step = self.across.step, owed_step = self.scratch.pitch
        cdef Index wide = self.column_offsets.shape[0], i, j, y, left, first, stop, v, _
        cdef const real* source
        cdef real* target
        for j in range(wide):
            left = self.column_offsets[j]
            first = ceil_div(max(-left, 0), step)
            stop = min(ceil_div(self.dx.width - left, step), self.dy.width)
            for i in range(self.row_offsets.shape[0]):
                y = top + self.row_offsets[i]
                if not mine.start <= y < mine.stop:
                    continue
                for v in range(pitch // LANES):
                    source = (owed + first * owed_step + (i * wide + j) * self.dx.channels
                              + v * LANES)
                    target = dx + (y * self.dx.width + first * step + left) * pitch + v * LANES
                    for _ in range(stop - first):
                        store(target, load(target) + load(source))
                        source += owed_step
                        target += step * pitch
