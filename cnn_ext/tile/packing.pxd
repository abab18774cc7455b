from cnn_ext.engine cimport Index, Job, Op
from cnn_ext.vectors.simd cimport real


cdef class PackWeights(Op):
    cdef const real[:, :, ::1] weight
    cdef const Index[::1] taps
    cdef const real[::1] scale
    cdef real[::1] target
    cdef Index groups, outputs, depth, columns
    cdef Index rows  # of one tap, once packed
    cdef bint transposed, scaled, bfloat16
    cdef readonly object packed

    cdef Index packed_reals(self) except -1
    cdef void run(self, const Job* job) noexcept nogil
    cdef void copy_tap(self, Index panel, Index tap, real* target) noexcept nogil
