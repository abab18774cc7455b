# The four passes of batch normalisation (see norm.pyx) over arrays that lie as NCHW does.
#
# A lone layer then needs no transposing, which would take as long as the passes themselves. Each
# channel's plane is one row of an unpadded tensor, and the vectors run along it.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.ops.norm cimport (
    COUNT, DEVIATIONS, MOMENT_ROWS, ORIGIN, SQUARES, Channels, Moments, Sums, add_pixel,
    channels_of, less_means, normalised, sums_of,
)
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, at, load, real, splat_wide, store, store_wide, sums_at, vec, vector_start,
    vectors_in, wide,
)


cdef class PlaneOp(Op):
    """Visits runs of a plane that are at least one vector long. `x` is the first tensor.

    A run is `first` if the job's sums hold nothing of its channel yet.
    """

    cdef Tensor x, second, third
    cdef const real[:, ::1] table
    cdef Index pitch  # of the table and of the sums

    def __init__(self, tuple tensors, const real[:, ::1] table):
        self.x, self.second, self.third = (tensors * 3)[:3]
        self.tensors, self.table, self.pitch = tensors, table, table.shape[1]
        self.cost = 2.5 * self.x.count * self.x.size / LANES
        self.max_parts = max(1, self.x.width // 256)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.x.width, job.part, job.parts)
        cdef Index n, c
        if job.fresh and self.sums is not None:
            memset(sums_at(self.sums, job), 0, self.sums.size * sizeof(real))
        for n in range(job.count):
            for c in range(self.x.height):
                self.visit(job, c, n * self.x.size + c * self.x.width + mine.start,
                           mine.stop - mine.start, job.fresh and n == 0)

    cdef void visit(self, const Job* job, Index c, Index offset, Index length,
                    bint first) noexcept nogil:
        pass

    cdef inline Channels column(self, Index c) noexcept nogil:
        return channels_of(&self.table[0, c], self.pitch, True)


cdef class PlaneMoments(PlaneOp):
    """tensors: x"""

    def __init__(self, tuple tensors, table):
        super().__init__(tensors, table)
        self.sums = Tensor(0, MOMENT_ROWS * self.pitch * sizeof(double) // sizeof(real))

    cdef void visit(self, const Job* job, Index c, Index offset, Index length,
                    bint first) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef double* sums = <double*>sums_at(self.sums, job) + c
        cdef double deviation, deviations = 0, squares = 0
        cdef wide origin[2]
        cdef Moments halves[2]
        cdef Index i
        if first:
            sums[ORIGIN * self.pitch] = x[0]
        for i in range(2):
            origin[i] = splat_wide(sums[ORIGIN * self.pitch])
            halves[i].deviations = halves[i].squares = splat_wide(0)
        for i in range(length // LANES):
            add_pixel(halves, x + i * LANES, origin)
        for i in range(length - length % LANES, length):
            deviation = x[i] - sums[ORIGIN * self.pitch]
            deviations, squares = deviations + deviation, squares + deviation * deviation
        sums[DEVIATIONS * self.pitch] += deviations + sum_wide(halves[0].deviations
                                                               + halves[1].deviations)
        sums[SQUARES * self.pitch] += squares + sum_wide(halves[0].squares + halves[1].squares)
        sums[COUNT * self.pitch] += length


cdef inline double sum_wide(wide values) noexcept nogil:
    cdef double each[WIDE_LANES]
    cdef double total = 0
    cdef int i
    store_wide(each, values)
    for i in range(WIDE_LANES):
        total += each[i]
    return total


cdef class PlaneForward(PlaneOp):
    """tensors: x, y"""

    cdef void visit(self, const Job* job, Index c, Index offset, Index length,
                    bint first) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef real* y = at(self.second, job) + offset
        cdef Channels channel = self.column(c)
        cdef Index v, i
        for v in range(vectors_in(length)):
            i = vector_start(v, length)
            store(y + i, normalised(channel, load(x + i)))


cdef class PlaneGradientSums(PlaneOp):
    """tensors: x, dy"""

    def __init__(self, tuple tensors, table):
        super().__init__(tensors, table)
        self.sums = Tensor(0, self.x.height, 2, 1, self.pitch)

    cdef void visit(self, const Job* job, Index c, Index offset, Index length,
                    bint first) noexcept nogil:
        cdef Sums sums = sums_of(at(self.x, job) + offset, at(self.second, job) + offset, length,
                                 self.column(c))
        sums_at(self.sums, job)[c] += <real>sums.plain
        sums_at(self.sums, job)[c + self.pitch] += <real>sums.weighted


cdef class PlaneBackward(PlaneOp):
    """tensors: x, dy, dx. Unless `from_batch`, the statistics are constants."""

    cdef bint from_batch

    def __init__(self, tuple tensors, table, bint from_batch):
        super().__init__(tensors, table)
        self.from_batch = from_batch

    cdef void visit(self, const Job* job, Index c, Index offset, Index length,
                    bint first) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef const real* dy = at(self.second, job) + offset
        cdef real* dx = at(self.third, job) + offset
        cdef Channels channel = self.column(c)
        cdef Index v, i
        cdef vec gradient
        for v in range(vectors_in(length)):
            i = vector_start(v, length)
            gradient = load(dy + i)
            if self.from_batch:
                gradient = less_means(channel, load(x + i), gradient)
            store(dx + i, gradient * channel.scale)
