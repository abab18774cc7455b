# Group normalisation, by batch norm's passes (norm_passes.pyx) with a table for each sample.
# These fill it in, from the sums over each band of the sample's pixels. With means over a group,
#
#     xhat = (x - mean) * inverse_std          y = gamma * xhat + beta
#     g = gamma * dy          dx = inverse_std * (g - mean(g) - xhat * mean(g * xhat))

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.ops.norm cimport (
    INVERSE_STD, MEAN_DY, MEAN_DY_XHAT, MOMENT_ROWS, XHAT_ERROR, Spread, fill_column, merge_moments,
    merge_sets, spread_of,
)
from cnn_ext.vectors.simd cimport LANES, at, real, store
from cnn_ext.vectors.sums cimport sum_strided


cdef class GroupTable(Op):
    """tensors: the sums of each band, and the table, before any others."""

    cdef Tensor bands, table
    cdef const real[::1] gamma
    cdef Index groups, members

    def __init__(self, tuple tensors, Index groups, const real[::1] gamma):
        self.tensors, self.bands, self.table, self.gamma = tensors, tensors[0], tensors[1], gamma
        self.groups, self.members = groups, self.table.channels // groups
        self.cost = <double>self.table.count * (12 * self.table.channels + self.bands.size // 2)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count, job.part, job.parts)
        cdef Index n
        for n in range(mine.start, mine.stop):
            self.fill(job, n, at(self.bands, job) + n * self.bands.size,
                      at(self.table, job) + n * self.table.size)

    cdef void fill(self, const Job* job, Index n, real* sums, real* table) noexcept nogil:
        pass


cdef class GroupStatistics(GroupTable):
    cdef const real[::1] beta
    cdef double eps

    def __init__(self, tuple tensors, Index groups, gamma, const real[::1] beta, double eps):
        super().__init__(tensors, groups, gamma)
        self.beta, self.eps = beta, eps

    cdef void fill(self, const Job* job, Index n, real* sums, real* table) noexcept nogil:
        cdef Index pitch = self.bands.pitch * sizeof(real) // sizeof(double) // MOMENT_ROWS
        cdef double* moments = <double*>sums
        cdef double count = merge_sets(moments, self.bands.height, pitch)
        cdef Index group, first, c
        cdef Spread spread
        for group in range(self.groups):
            first = group * self.members
            for c in range(first + 1, first + self.members):
                merge_moments(moments + first, moments + c, pitch, count)
            spread = spread_of(moments + first, pitch, count * self.members, self.eps)
            for c in range(first, first + self.members):
                fill_column(table + c, self.table.pitch, spread, self.gamma[c], self.beta[c])


cdef class GroupGradients(GroupTable):
    """The means that it fills in are times inverse_std. Its last tensors get dgamma and dbeta."""

    cdef Tensor dgamma, dbeta
    cdef double values  # of a group

    def __init__(self, tuple tensors, Index groups, gamma, Index pixels):
        super().__init__(tensors, groups, gamma)
        self.dgamma, self.dbeta, self.values = tensors[2], tensors[3], pixels * self.members

    cdef void fill(self, const Job* job, Index n, real* sums, real* table) noexcept nogil:
        cdef real* dgamma = at(self.dgamma, job) + n * self.dgamma.size
        cdef real* dbeta = at(self.dbeta, job) + n * self.dbeta.size
        cdef Index pitch = self.table.pitch, bands = self.bands.height, group, first, v, c
        cdef double plain, weighted, factor
        cdef real error
        for v in range(pitch // LANES):
            store(dbeta + v * LANES, sum_strided(sums + v * LANES, bands, 2 * pitch))
            store(dgamma + v * LANES, sum_strided(sums + pitch + v * LANES, bands, 2 * pitch))
        for group in range(self.groups):
            first, plain, weighted = group * self.members, 0, 0
            factor = table[INVERSE_STD * pitch + first] / self.values
            error = table[XHAT_ERROR * pitch + first]
            for c in range(first, first + self.members):
                dgamma[c] -= error * dbeta[c]
                plain += self.gamma[c] * dbeta[c]
                weighted += self.gamma[c] * dgamma[c]
            for c in range(first, first + self.members):
                table[MEAN_DY * pitch + c] = <real>(factor * (plain - error * weighted))
                table[MEAN_DY_XHAT * pitch + c] = <real>(factor * weighted)
