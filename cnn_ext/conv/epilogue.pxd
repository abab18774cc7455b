from cnn_ext.engine cimport Index, Job, Span, Tensor
from cnn_ext.tile.tile cimport Finish
from cnn_ext.vectors.simd cimport at, real


cdef class Epilogue:
    cdef const real[::1] bias
    cdef Tensor residual, argmax
    cdef Finish finish
    cdef int activation
    cdef real p, q
    cdef bint pooled
    cdef bint late  # the activation is too long for a tile, and needs a call of `run_late`
    cdef tuple tensors

    cdef void run_late(self, real* y, Index pixels, Index step, Span channels) noexcept nogil
    cdef void apply(self, Tensor target, real* y, Index pixels, const Job* job) noexcept nogil


cdef inline real* beside(Tensor other, Tensor target, const real* y, const Job* job) noexcept nogil:
    """The place in `other`, if there is one, that y has in `target`."""
    if other is None:
        return NULL
    return at(other, job) + (y - at(target, job))


cdef inline Finish finish_at(Epilogue epilogue, Tensor target, const real* y, Index channel,
                             const Job* job) noexcept nogil:
    """For sums that go to y, which is that `channel` of a pixel of `target`."""
    cdef Finish finish = epilogue.finish
    finish.addend = beside(epilogue.residual, target, y, job)
    if finish.bias:
        finish.bias += channel
    return finish
