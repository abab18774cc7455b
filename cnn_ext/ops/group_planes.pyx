# Group normalisation (see group_norm.pyx) of arrays that lie as NCHW does, where a group is one run
# of memory. As in planes.pyx, each channel is a row of an unpadded tensor.

from libc.math cimport sqrt

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.ops.norm cimport Channels, Sums, less_means, normalised, sums_of
from cnn_ext.vectors.simd cimport (
    LANES, at, fetch, load, real, splat, store, vector_start, vectors_in,
)


cdef class GroupOp(Op):
    """tensors: x, and the mean and inverse_std of each group, before the others."""

    cdef Tensor x, statistics
    cdef const real[::1] gamma
    cdef Index members

    def __init__(self, tuple tensors, const real[::1] gamma):
        self.tensors, self.x, self.statistics, self.gamma = tensors, tensors[0], tensors[1], gamma
        self.max_parts, self.cost = self.statistics.height, 8.0 * self.x.count * self.x.size / LANES
        self.members = self.x.height // self.max_parts

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.max_parts, job.part, job.parts)
        cdef Index i
        for i in range(mine.start, mine.stop):
            self.visit(job, i * self.members, i % self.max_parts * self.members,
                       at(self.statistics, job) + 2 * i)

    cdef void visit(self, const Job* job, Index row, Index channel,
                    real* statistics) noexcept nogil:
        """One group, from its first channel, which is that `row` of the job's samples."""
        pass


cdef class GroupNormForward(GroupOp):
    cdef Tensor y
    cdef const real[::1] beta
    cdef double eps

    def __init__(self, Tensor x, Tensor statistics, Tensor y, gamma, const real[::1] beta,
                 double eps):
        super().__init__((x, statistics, y), gamma)
        self.y, self.beta, self.eps = y, beta, eps

    cdef void visit(self, const Job* job, Index row, Index channel,
                    real* statistics) noexcept nogil:
        cdef Index width = self.x.width, size = self.members * width, member, v, i
        cdef const real* x = at(self.x, job) + row * width
        cdef real* y = at(self.y, job) + row * width
        cdef Channels c
        c.mean, c.inverse_std = splat(x[0]), splat(1)  # so that a constant group sums to exactly 0
        statistics[0] = <real>(x[0] + sums_of(x, NULL, size, c).plain / size)
        c.mean = splat(statistics[0])
        statistics[1] = <real>(1 / sqrt(sums_of(x, NULL, size, c).weighted / size + self.eps))
        for member in range(self.members):
            c.scale = splat(statistics[1] * self.gamma[channel + member])
            c.shift = splat(self.beta[channel + member])
            for v in range(vectors_in(width)):
                i = member * width + vector_start(v, width)
                fetch(x + i + size)
                store(y + i, normalised(c, load(x + i)))


cdef class GroupNormBackward(GroupOp):
    """Also gives each sample's share of dgamma and dbeta."""

    cdef Tensor dy, dx, dgamma, dbeta

    def __init__(self, Tensor x, Tensor statistics, Tensor dy, Tensor dx, Tensor dgamma,
                 Tensor dbeta, gamma):
        super().__init__((x, statistics, dy, dx, dgamma, dbeta), gamma)
        self.dy, self.dx, self.dgamma, self.dbeta = dy, dx, dgamma, dbeta

    cdef void visit(self, const Job* job, Index row, Index channel,
                    real* statistics) noexcept nogil:
        cdef Index width = self.x.width, size = self.members * width, member, v, i
        cdef const real* x = at(self.x, job) + row * width
        cdef const real* dy = at(self.dy, job) + row * width
        cdef real* dx = at(self.dx, job) + row * width
        cdef Sums sums, total = Sums(0, 0)
        cdef Channels c
        c.mean, c.inverse_std = splat(statistics[0]), splat(statistics[1])
        for member in range(self.members):
            sums = sums_of(x + member * width, dy + member * width, width, c)
            i = row // self.x.height * self.dbeta.size + channel + member
            at(self.dbeta, job)[i], at(self.dgamma, job)[i] = <real>sums.plain, <real>sums.weighted
            total.plain += self.gamma[channel + member] * sums.plain
            total.weighted += self.gamma[channel + member] * sums.weighted
        c.mean_dy = splat(<real>(total.plain / size))
        c.mean_dy_xhat = splat(<real>(total.weighted / size))
        for member in range(self.members):
            c.scale = splat(self.gamma[channel + member])
            for v in range(vectors_in(width)):
                i = member * width + vector_start(v, width)
                fetch(x + i + size)
                fetch(dy + i + size)
                store(dx + i, less_means(c, load(x + i), load(dy + i) * c.scale) * c.inverse_std)
