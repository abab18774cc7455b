# Convolution whose out channels fit one vector, sliding along the rows at stride 1.
#
# There the tile needs a splat for each FMA, and runs at two thirds of its speed. Here one splat
# serves every tap of a line, which is one kernel row of one in channel. Kernels are 3 or 5 wide:
# the sizes must be constants for the sums to stay in registers.

from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue, beside, finish_at
from cnn_ext.conv.sweep cimport Block, Filter, GradientSweep
from cnn_ext.engine cimport Index, Job, Span, Tensor, ceil_div, share
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.tile cimport LINE, Finish, finished
from cnn_ext.vectors.max2x2 cimport halve
from cnn_ext.vectors.simd cimport (
    LANES, claim, load, opaque, real, splat, store, sums_at, vec, vfma_into,
)

import numpy as np

cdef enum:
    LONGEST_STRIP = 10  # the others are 6 and 8: even, for pooling

# Strips one below another. `pixels` runs from the first one's entry in an offset table to `stop`.
cdef struct Strips:
    const real* window
    const Index* pixels
    const Index* stop
    real* target
    real* winners
    Finish finish


cdef class StripCorrelate(Filter):
    cdef const Index[::1] line_pixels, line_weights  # where each line starts
    cdef const Index[::1] edges  # between the strips of a row

    def __init__(self, Tensor source, Tensor target, down, across, PackWeights weights,
                 Epilogue epilogue):
        super().__init__(source, target, down, across, 1, weights, epilogue)
        strips, pairs = ceil_div(self.across.count, LONGEST_STRIP), ceil_div(self.across.count, 2)
        self.edges = np.arange(strips + 1, dtype=np.intp) * pairs // strips * 2
        self.line_pixels = np.take(self.taps, self.lines)
        self.line_weights = np.multiply(self.lines, LANES)

    cdef void visit(self, const Job* job, const Block* block, Span columns) noexcept nogil:
        cdef Index strip, length, left
        cdef Strips s
        s.window, s.stop = block.window, &self.pixels[0] + block.pixels
        for strip in range(self.edges.shape[0] - 1):
            length = self.edges[strip + 1] - self.edges[strip]
            left = min(self.edges[strip], self.across.count - length)  # an odd row overlaps
            s.pixels, s.target = &self.pixels[left], block.target + (left >> self.pooled) * LANES
            s.winners = beside(self.epilogue.argmax, self.target, s.target, job)
            s.finish = finish_at(self.epilogue, self.target, s.target, 0, job)
            if self.across.reach == 3:
                with_length(self, &s, 3, length)
            else:
                with_length(self, &s, 5, length)
        if self.epilogue.late:
            self.run_late(block, columns)


cdef inline void with_length(StripCorrelate op, const Strips* s, int kernel,
                             Index length) noexcept nogil:
    if length == 6:
        with_pitch(op, s, kernel, 6)
    elif length == 8:
        with_pitch(op, s, kernel, 8)
    else:
        with_pitch(op, s, kernel, 10)


cdef inline void with_pitch(StripCorrelate op, const Strips* s, int kernel,
                            int length) noexcept nogil:
    if op.pitch == 1 and op.lines.shape[0] == kernel:
        correlate_strips(op, s[0], kernel, length, True)
    else:
        correlate_strips(op, s[0], kernel, length, False)


cdef inline void correlate_strips(StripCorrelate op, Strips s, int kernel, int length,
                                  bint grey) noexcept nogil:
    """`grey` is for a square kernel on one channel, where every offset is a constant."""
    cdef vec sums[LONGEST_STRIP]
    cdef vec room[LONGEST_STRIP]
    cdef real* upper = opaque(<real*>room)  # the first row of a pair to be pooled
    cdef Index width = op.across.count, lines = kernel if grey else op.lines.shape[0], line
    cdef bint pooled = op.pooled, rectify = s.finish.clamps, lower = False
    cdef const real* packed = &op.weights.target[0]
    cdef const real* x
    cdef int i
    while s.pixels < s.stop:
        x, sums[0] = s.window + s.pixels[0], splat(0)
        if s.finish.bias:
            sums[0] = load(s.finish.bias)
        for i in range(length):
            sums[i] = sums[0]
        for line in range(lines):
            if grey:
                slide(x, 1, packed + line * kernel * LANES, LANES, sums, kernel, length, True)
                x = opaque(x + op.line)
            else:
                slide(x + op.line_pixels[line], op.pitch, packed + op.line_weights[line],
                      op.inputs * LANES, sums, kernel, length, False)
        if not pooled:
            for i in range(length):
                store(s.target + i * LANES, finished(&s.finish, sums[i], i * LANES))
            if s.finish.addend:
                s.finish.addend += width * LANES
            s.target += width * LANES
        elif not lower:
            for i in range(length):
                store(upper + i * LANES, sums[i])
            for i in range(ceil_div(length // 2 * LANES, LINE) if s.winners else 0):
                claim(s.target + i * LINE + 2 * width * LANES)  # a dweight may have shared it out
        else:
            if s.winners:
                halve_strip(upper, sums, length, s, rectify, True)
                s.winners += width // 2 * LANES
            else:
                halve_strip(upper, sums, length, s, rectify, False)
            s.target += width // 2 * LANES
        s.pixels, lower = s.pixels + width, not lower


cdef inline void halve_strip(const real* upper, const vec* lower, int length, Strips s,
                             bint rectify, bint training) noexcept nogil:
    cdef int i
    for i in range(length // 2):
        halve(load(upper + 2 * i * LANES), load(upper + (2 * i + 1) * LANES), lower[2 * i],
              lower[2 * i + 1], s.target + i * LANES, s.winners + i * LANES if training else NULL,
              rectify, training)


cdef inline void slide(const real* x, Index pitch, const real* weights, Index tap_step, vec* sums,
                       int kernel, int length, bint grey) noexcept nogil:
    """sums[i] += x[i + j] * weights[j]"""
    cdef vec taps[5]
    cdef vec value
    cdef int column, j
    for j in range(kernel):
        taps[j] = load(weights + j * tap_step)
    for column in range(length + kernel - 1):
        value = splat(x[0])
        x = x + 1 if grey else opaque(x + pitch)
        for j in range(kernel):
            if 0 <= column - j < length:
                sums[column - j] = vfma_into(value, taps[j], sums[column - j])


cdef class StripWeightGradient(GradientSweep):
    def __init__(self, Tensor x, Tensor dy, down, across):
        super().__init__(x, dy, down, across, 1, False)
        self.keep_sums(Tensor(0, self.outputs, self.depth, 1, LANES), 192)

    cdef void run(self, const Job* job) noexcept nogil:
        self.sweep(job, share(self.target.height, job.part, job.parts), Span(0, 0))

    cdef void visit(self, const Job* job, const Block* block, Span _) noexcept nogil:
        cdef real* sums = sums_at(self.sums, job)
        if block.first and job.fresh:
            memset(sums, 0, self.sums.size * sizeof(real))
        if self.across.reach == 3:
            accumulate_lines(self, block, sums, 3, 3)
        else:
            accumulate_lines(self, block, sums, 5, 2)


cdef inline void accumulate_lines(StripWeightGradient op, const Block* block, real* sums,
                                  int kernel, int together) noexcept nogil:
    """sums[j] += x[i + j] * dy[i] over every row, for a few lines `together`."""
    cdef vec totals[3][5]
    cdef vec recent[5]  # dy[i], dy[i - 1], ..., and zero before the row begins
    cdef Index offsets[3]
    cdef Index lines = op.lines.shape[0], width = op.across.count, first, row, i
    cdef const real* dy = block.target
    cdef const real* x
    cdef real* target
    cdef int n, j
    for first in range(ceil_div(lines, together)):
        for n in range(together):
            offsets[n] = op.taps[op.lines[min(first * together + n, lines - 1)]]
            for j in range(kernel):
                totals[n][j] = splat(0)
        for row in range(block.pixels // width):
            x = block.window + op.pixels[row * width]
            for j in range(kernel):
                recent[j] = splat(0)
            for i in range(row * width, (row + 1) * width):
                advance(x, offsets, load(dy + i * LANES), recent, totals, kernel, together, 0)
                x += op.pitch
            for j in range(1, kernel):
                advance(x, offsets, splat(0), recent, totals, kernel, together, j)
                x += op.pitch
        for n in range(together):
            if first * together + n < lines:
                for j in range(kernel):
                    target = sums + (op.lines[first * together + n] + j * op.inputs) * LANES
                    store(target, load(target) + totals[n][j])


cdef inline void advance(const real* x, const Index* offsets, vec dy, vec* recent, vec[5]* totals,
                         int kernel, int together, int first_tap) noexcept nogil:
    cdef vec value
    cdef int n, j
    for j in range(kernel - 1, 0, -1):
        recent[j] = recent[j - 1]
    recent[0] = dy
    for n in range(together):
        value = splat(x[offsets[n]])
        for j in range(kernel):
            if j >= first_tap:
                totals[n][j] = vfma_into(value, recent[j], totals[n][j])
