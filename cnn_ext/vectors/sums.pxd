# What sums over pixels and over the batch share. See sums.pyx.

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor
from cnn_ext.vectors.simd cimport LANES, if_any_winner, load, real, splat, vec


cdef inline vec term(const real* source, const real* winners, Index offset) noexcept nogil:
    if winners:
        return if_any_winner(load(winners + offset), load(source + offset))
    return load(source + offset)


cdef inline vec sum_strided(const real* source, Index count, Index step,
                            const real* winners=NULL) noexcept nogil:
    cdef vec sums[4]
    cdef Index i, j
    for j in range(4):
        sums[j] = splat(0)
    for i in range(count // 4):
        for j in range(4):
            sums[j] = sums[j] + term(source, winners, (4 * i + j) * step)
    for i in range(count - count % 4, count):
        sums[0] = sums[0] + term(source, winners, i * step)
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline Index next_run(Index pitch, Index pixels, Index v, Index i) noexcept nogil:
    """Goes through the next run in order, while vector v of pixel i goes through this one.

    The processor's own prefetching does not follow a loop down the channels.
    """
    return pixels * pitch + (v * pixels + i) * LANES


cdef class PixelOp(Op):
    cdef Tensor x
    cdef Index longest  # run
    cdef Index bands  # of a sample, if it has sums or a table of its own
    cdef Tensor band_sums

    cdef void run(self, const Job* job) noexcept nogil
    cdef void visit_all(self, const Job* job, Span pixels, bint fresh) noexcept nogil
    cdef real* sums_for(self, const Job* job, Index offset) noexcept nogil
    cdef void begin(self, const Job* job, Index offset) noexcept nogil
    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil


cdef class AddSums(Op):
    cdef Tensor partial
    cdef real[:, ::1] gradient

    cdef void run(self, const Job* job) noexcept nogil
    cdef void copy_row(self, Index source, Index target) noexcept nogil
    cdef void add_rows(self, Span rows) noexcept nogil
