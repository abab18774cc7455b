# Batch normalisation, over the m values that a channel has in the batch:
#
#     xhat = (x - mean) * inverse_std          y = gamma * xhat + beta
#     dbeta = sum(dy)     dgamma = sum(dy * xhat)
#     dx = gamma * inverse_std * (dy - dbeta / m - xhat * dgamma / m)
#
# The operations of one layer meet in `table`, which has a column for each channel and these rows.
#
# x and dy must wait for the whole batch's sums, and the passes are bound by main memory. So the
# passes that sum them may keep a `halved` copy, in bfloat16, which the later ones read instead.
# dy is also copied where that spares working out an activation's slope twice.

from libc.stdint cimport int64_t

from cnn_ext.engine cimport Index, Job, Op, Tensor
from cnn_ext.vectors.bfloat16 cimport load_pairs, store_pairs
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, at, claim, fetch, load, load_wide, load_widened, real, splat, splat_wide,
    store, store_wide, vec, vector_start, vectors_in, vfma, wide,
)
from cnn_ext.vectors.sums cimport PixelOp, next_run, sum_strided


cdef class NormMoments(PixelOp):
    """Partial sums of x - origin and of its square, in doubles. The origin is the first pixel."""

    def __init__(self, Tensor x, Index shortest=48):
        super().__init__((x,), 2.5)
        self.longest = max(self.longest, shortest)  # each run ends in four additions to memory
        self.sums = doubles(MOMENT_ROWS * x.pitch)

    cdef void begin(self, const Job* job, Index offset) noexcept nogil:
        cdef double* sums = <double*>self.sums_for(job, offset)
        cdef Index c
        PixelOp.begin(self, job, offset)
        for c in range(self.x.pitch):
            sums[ORIGIN * self.x.pitch + c] = at(self.x, job)[offset + c]

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef double* sums = <double*>self.sums_for(job, offset)
        cdef Index pitch = self.x.pitch, v, start, i, c
        cdef wide origin[2]
        cdef Moments even[2]  # two sets of sums, so that neither waits for its last addition
        cdef Moments odd[2]
        cdef int half
        for v in range(vectors_in(pitch)):
            start = vector_start(v, pitch)
            for half in range(LANES // WIDE_LANES):
                origin[half] = load_wide(sums + ORIGIN * pitch + start + half * WIDE_LANES)
                even[half].deviations = even[half].squares = splat_wide(0)
                odd[half] = even[half]
            for i in range(0, pixels - 1, 2):
                fetch(x + next_run(pitch, pixels, v, i))
                add_pixel(even, x + i * pitch + start, origin)
                add_pixel(odd, x + (i + 1) * pitch + start, origin)
            if pixels % 2:
                add_pixel(even, x + (pixels - 1) * pitch + start, origin)
            for half in range(LANES // WIDE_LANES):
                c = start + half * WIDE_LANES
                add_to(sums + DEVIATIONS * pitch + c, even[half].deviations + odd[half].deviations,
                       v * LANES - c)
                add_to(sums + SQUARES * pitch + c, even[half].squares + odd[half].squares,
                       v * LANES - c)
        sums[COUNT * pitch] += pixels


cdef class HalvedMoments(NormMoments):
    """Fills `halved`, and sums that. Beside its rounding, a run needs no double precision."""

    cdef Tensor halved

    def __init__(self, Tensor x, Tensor halved):
        super().__init__(x, 0)
        self.halved, self.tensors = halved, (x, halved)

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef real* kept = at(self.halved, job) + offset // 2
        cdef double* sums = <double*>self.sums_for(job, offset)
        cdef Index pitch = self.x.pitch, v, i, c
        cdef real lanes[MOMENT_ROWS * LANES]
        cdef vec origin, deviation, deviations, squares
        for v in range(pitch // LANES):
            for c in range(LANES):
                lanes[c] = <real>sums[ORIGIN * pitch + v * LANES + c]
            origin, deviations, squares = load(lanes), splat(0), splat(0)
            for i in range(pixels):
                fetch(x + next_run(pitch, pixels, v, i))
                claim(kept + next_run(pitch, pixels, v, i) // 2)
                c = i * pitch + v * LANES
                store_pairs(kept + (c >> 1), load(x + c))
                deviation = load_pairs(kept + (c >> 1)) - origin
                deviations, squares = deviations + deviation, vfma(deviation, deviation, squares)
            store(lanes + DEVIATIONS * LANES, deviations)
            store(lanes + SQUARES * LANES, squares)
            for i in range(DEVIATIONS, SQUARES + 1):
                for c in range(LANES // WIDE_LANES):
                    add_to(sums + i * pitch + v * LANES + c * WIDE_LANES,
                           load_widened(lanes + i * LANES + c * WIDE_LANES), 0)
        sums[COUNT * pitch] += pixels


cdef inline void add_to(double* total, wide amount, Index overlap) noexcept nogil:
    """The first `overlap` lanes were added with the vector before."""
    cdef double each[WIDE_LANES]
    cdef Index i
    if overlap <= 0:
        store_wide(total, load_wide(total) + amount)
        return
    store_wide(each, amount)
    for i in range(overlap, WIDE_LANES):
        total[i] += each[i]


cdef class NormTable(Op):
    """Fills the table from the running statistics, which is all that inference needs.

    `folded_bias` is that of a convolution which will do the scaling in its weights. SHIFT then
    becomes its new bias.
    """

    cdef real[:, ::1] table
    cdef real[::1] running_mean, running_var
    cdef const real[::1] gamma, beta, folded_bias
    cdef Index channels
    cdef double eps
    cdef bint affine, folded

    def __init__(self, real[:, ::1] table, Index channels, double eps,
                 const real[::1] gamma or None, const real[::1] beta or None,
                 real[::1] running_mean or None, real[::1] running_var or None,
                 const real[::1] folded_bias=None):
        self.table, self.channels, self.eps, self.whole = table, channels, eps, True
        self.gamma, self.beta, self.affine = gamma, beta, gamma is not None
        self.running_mean, self.running_var = running_mean, running_var
        self.folded_bias, self.folded = folded_bias, folded_bias is not None
        self.cost = 30.0 * channels

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index c
        for c in range(self.channels if job.part == 0 else 0):
            self.fill(c, spread_with(self.running_mean[c], self.running_var[c], self.eps))
            if self.folded:
                self.table[SHIFT, c] += self.table[SCALE, c] * (
                    self.folded_bias[c] - self.running_mean[c])

    cdef void fill(self, Index c, Spread spread) noexcept nogil:
        fill_column(&self.table[0, c], self.table.shape[1], spread,
                    self.gamma[c] if self.affine else 1, self.beta[c] if self.affine else 0)


cdef class NormStatistics(NormTable):
    """Fills the table from the batch's moments, and moves the running statistics towards them."""

    cdef Tensor moments
    cdef int64_t[::1] batches
    cdef double momentum  # negative for a plain average of all batches

    def __init__(self, Tensor moments, double momentum, int64_t[::1] batches, *table_arguments):
        super().__init__(*table_arguments)
        self.moments, self.tensors = moments, (moments,)
        self.momentum, self.batches = momentum, batches

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index pitch = self.moments.size * sizeof(real) // sizeof(double) // MOMENT_ROWS, c
        cdef double* total = <double*>self.moments.data
        cdef double count, rate = self.momentum
        cdef Spread spread
        if job.part:
            return
        count = merge_sets(total, self.moments.count, pitch)
        self.batches[0] += 1
        if rate < 0:
            rate = 1.0 / self.batches[0]
        for c in range(self.channels):
            spread = spread_of(total + c, pitch, count, self.eps)
            self.fill(c, spread)
            self.running_mean[c] = <real>((1 - rate) * self.running_mean[c] + rate * spread.mean)
            self.running_var[c] = <real>((1 - rate) * self.running_var[c]
                                         + rate * spread.variance * count / (count - 1))


cdef class NormGradients(Op):
    """Adds the partial sums into dbeta and dgamma, and their shares of `values` into the table."""

    cdef Tensor partial
    cdef real[:, ::1] table
    cdef real[::1] dgamma, dbeta
    cdef real share
    cdef bint learning

    def __init__(self, Tensor partial, real[:, ::1] table, double values, real[::1] dgamma or None,
                 real[::1] dbeta or None):
        self.partial, self.tensors, self.table, self.whole = partial, (partial,), table, True
        self.dgamma, self.dbeta, self.learning = dgamma, dbeta, dgamma is not None
        self.share, self.cost = <real>(1 / values), 8.0 * partial.size

    cdef void run(self, const Job* job) noexcept nogil:
        cdef const real* sums = <real*>self.partial.data
        cdef Index pitch = self.partial.pitch, sets = self.partial.count, v, c
        if job.part:
            return
        for v in range(pitch // LANES):
            store(&self.table[MEAN_DY, v * LANES], sum_strided(sums + v * LANES, sets, 2 * pitch))
            store(&self.table[MEAN_DY_XHAT, v * LANES],
                  sum_strided(sums + pitch + v * LANES, sets, 2 * pitch))
        for c in range(self.partial.channels):
            # The passes work xhat out from the rounded mean, so it is too large by XHAT_ERROR.
            self.table[MEAN_DY_XHAT, c] -= self.table[XHAT_ERROR, c] * self.table[MEAN_DY, c]
            if self.learning:
                self.dbeta[c], self.dgamma[c] = self.table[MEAN_DY, c], self.table[MEAN_DY_XHAT, c]
            self.table[MEAN_DY, c] *= self.share
            self.table[MEAN_DY_XHAT, c] *= self.share
            self.table[MEAN_DY, c] -= self.table[XHAT_ERROR, c] * self.table[MEAN_DY_XHAT, c]
