from libc.stdint cimport int64_t

from cnn_ext.engine cimport Job, Op, Span
from cnn_ext.vectors.simd cimport real


cdef class Update(Op):
    cdef real[::1] weights, first, second
    cdef const real[::1] gradient
    cdef const double[::1] settings
    cdef const int64_t[::1] steps

    cdef void run(self, const Job* job) noexcept nogil
    cdef void update(self, Span vectors, const real* gradient) noexcept nogil
