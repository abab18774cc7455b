# Convolution with a sample in each lane. See samples.pyx.

from cnn_ext.conv.epilogue cimport Epilogue
from cnn_ext.conv.sweep cimport Axis
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor
from cnn_ext.vectors.max2x2 cimport halve
from cnn_ext.vectors.simd cimport LANES, real, store, vec

# Some rows of the result, for up to LANES samples from `first` on.
cdef struct Band:
    Index first, samples
    Span rows


cdef class SampleSweep(Op):
    cdef Tensor source, target, argmax
    cdef bint unpools  # the source
    cdef Index height, width  # of the source, after that
    cdef Axis down, across
    cdef Index pixel, line, band, outputs, spare  # the last is where the rest of `scratch` starts

    cdef void fill(self, const Job* job, const Band* band) noexcept nogil
    cdef void unpool(self, const Job* job, const Band* band, Tensor dy, Index row, Span columns,
                     bint first, real* lanes) noexcept nogil
    cdef real* target_row(self, const Job* job, const Band* band, Index row) noexcept nogil
    cdef void visit(self, const Job* job, const Band* band) noexcept nogil


cdef class SampleCorrelate(SampleSweep):
    cdef const real[::1] packed
    cdef Epilogue epilogue
    cdef Index result_line
    cdef bint clipped

    cdef void correlate_rows(self, const real* x, Index row, real* result) noexcept nogil


cdef inline void store_square(SampleCorrelate op, const vec* square, real* result, Index place,
                              Index channel) noexcept nogil:
    """One channel of the 2×2 pixels at that `place` in a pair of rows, or else their maximum."""
    cdef bint pooled = op.epilogue.pooled, rectify = op.epilogue.finish.clamps
    cdef real* y = result + ((place << (not pooled)) * op.outputs + channel) * LANES
    cdef int j
    if not pooled:
        for j in range(4):
            store(y + j % 2 * op.outputs * LANES + j // 2 * op.result_line, square[j])
    elif op.epilogue.argmax is None:
        halve(square[0], square[1], square[2], square[3], y, NULL, rectify, False)
    else:
        halve(square[0], square[1], square[2], square[3], y, y + op.result_line, rectify, True)
