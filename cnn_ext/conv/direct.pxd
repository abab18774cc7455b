from cnn_ext.conv.sweep cimport Sweep
from cnn_ext.engine cimport Index, Job, Span
from cnn_ext.vectors.simd cimport real


cdef class ConvWeightGradient(Sweep):
    cdef const Index[::1] sums_rows

    cdef void run(self, const Job* job) noexcept nogil
    cdef void visit(self, const Job* job, const real* window, real* dy, Index pixels,
                    Span taps, bint first) noexcept nogil
