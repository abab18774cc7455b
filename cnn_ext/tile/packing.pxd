from cnn_ext.engine cimport Index, Job, Op, Span
from cnn_ext.vectors.simd cimport real


cdef class PackWeights(Op):
    cdef const real[:, :, ::1] weight
    cdef const Index[::1] taps
    cdef const real[::1] scale
    cdef real[::1] target
    cdef Index groups, outputs, depth, columns
    cdef Index rows  # of one tap, once packed
    cdef Index band, bands  # the rows that are packed at once, and how many such a panel has
    cdef Index band_size, panel_size, size
    cdef Index room  # for the temporaries of `pack`
    cdef bint transposed, scaled, bfloat16, on_demand
    cdef readonly object packed

    cdef void measure(self)
    cdef void run(self, const Job* job) noexcept nogil
    cdef Span next_columns(self, Span last, Span columns) noexcept nogil
    cdef const real* ready(self, Index panel, Index band, real* room) noexcept nogil
    cdef void pack(self, Index panel, Index band, real* target, real* room) noexcept nogil
    cdef void copy_tap(self, Index panel, Index tap, Span channels, real* target) noexcept nogil
