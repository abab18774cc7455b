# Convolution whose out channels fit one vector, sliding along the rows at stride 1.
#
# There the tile needs a splat for each FMA, and runs at two thirds of its speed. Here one splat
# serves every tap of a line, which is one kernel row of one in channel. Kernels are 3 or 5 wide:
# the sizes must be constants for the sums to stay in registers.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Span, ceil_div
from cnn_ext.simd cimport LANES, load, opaque, real, relu, splat, store, sums_at, vec, vfma


cpdef int strip_length(Index pixels):
    """The length that covers a row with the least overlap, or 0 for a row that is too short."""
    lengths = [n for n in (9, 8, 7) if n <= pixels]
    covered = [ceil_div(pixels, n) * n for n in lengths]
    return lengths[covered.index(min(covered))] if lengths else 0


cdef class StripCorrelate(Correlate):
    cdef int length

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.length = strip_length(self.across.count)

    cdef void visit(self, const Job* job, const real* window, real* target, Index pixels,
                    Span columns, bint first) noexcept nogil:
        if columns.start == columns.stop:
            return
        if self.across.reach == 3:
            with_length(self, window, target, pixels, 3)
        else:
            with_length(self, window, target, pixels, 5)


cdef inline void with_length(StripCorrelate op, const real* window, real* target, Index pixels,
                             int kernel) noexcept nogil:
    if op.length == 7:
        correlate_strips(op, window, target, pixels, kernel, 7)
    elif op.length == 8:
        correlate_strips(op, window, target, pixels, kernel, 8)
    else:
        correlate_strips(op, window, target, pixels, kernel, 9)


cdef inline void correlate_strips(StripCorrelate op, const real* window, real* target,
                                  Index pixels, int kernel, int length) noexcept nogil:
    cdef vec sums[9]
    cdef vec bias = splat(0)
    cdef Index width = op.across.count, pitch = op.pitch, tap_step = op.inputs * LANES
    cdef Index row, strip, left, line
    cdef const real* x
    cdef int i
    if op.biased:
        bias = load(&op.bias[0])
    for row in range(pixels // width):
        for strip in range(ceil_div(width, length)):
            left = row * width + min(strip * length, width - length)  # the last one overlaps
            x = window + op.pixels[left]
            for i in range(length):
                sums[i] = bias
            for line in range(op.lines.shape[0]):
                slide(x + op.taps[op.lines[line]], pitch, &op.packed[op.lines[line] * LANES],
                      tap_step, sums, kernel, length)
            if op.rectify:
                for i in range(length):
                    sums[i] = relu(sums[i])
            for i in range(length):
                store(target + (left + i) * LANES, sums[i])


cdef inline void slide(const real* x, Index pitch, const real* weights, Index tap_step, vec* sums,
                       int kernel, int length) noexcept nogil:
    """sums[i] += x[i + j] * weights[j]"""
    cdef vec taps[5]
    cdef vec value
    cdef int column, j
    for j in range(kernel):
        taps[j] = load(weights + j * tap_step)
    for column in range(length + kernel - 1):
        value = splat(x[0])
        x = opaque(x + pitch)
        for j in range(kernel):
            if 0 <= column - j < length:
                sums[column - j] = vfma(value, taps[j], sums[column - j])


cdef class StripWeightGradient(ConvWeightGradient):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.max_blocks = 1

    cdef void visit(self, const Job* job, const real* window, real* dy, Index pixels,
                    Span taps, bint first) noexcept nogil:
        cdef real* sums = sums_at(self.sums, job)
        if first and job.fresh:
            memset(sums, 0, self.sums.size * sizeof(real))
        if self.across.reach == 3:
            accumulate_lines(self, window, dy, pixels, sums, 3, 3)
        else:
            accumulate_lines(self, window, dy, pixels, sums, 5, 2)


cdef inline void accumulate_lines(StripWeightGradient op, const real* window, const real* dy,
                                  Index pixels, real* sums, int kernel,
                                  int together) noexcept nogil:
    """sums[j] += x[i + j] * dy[i] over every row, for a few lines `together`."""
    cdef vec totals[3][5]
    cdef vec recent[5]  # dy[i], dy[i - 1], ..., and zero before the row begins
    cdef Index offsets[3]
    cdef Index lines = op.lines.shape[0], width = op.across.count, first, row, i
    cdef const real* x
    cdef real* target
    cdef int n, j
    for first in range(ceil_div(lines, together)):
        for n in range(together):
            offsets[n] = op.taps[op.lines[min(first * together + n, lines - 1)]]
            for j in range(kernel):
                totals[n][j] = splat(0)
        for row in range(pixels // width):
            x = window + op.pixels[row * width]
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
        for j in range(first_tap, kernel):
            totals[n][j] = vfma(value, recent[j], totals[n][j])
