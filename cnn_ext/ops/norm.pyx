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

from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.ops.activations cimport HARDSWISH, HARDTANH, RELU, SILU, activate, differentiate
from cnn_ext.vectors.bfloat16 cimport load_pairs, store_pairs
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, at, claim, fetch, load, load_wide, load_widened, real, splat, splat_wide,
    store, store_wide, sums_at, unshared, vec, vector_start, vectors_in, vfma, whole_vectors, wide,
)
from cnn_ext.vectors.sums cimport PixelOp, next_run, sum_strided

cdef enum:
    FORWARD, KEEP, SUMS, BACKWARD

cdef enum:
    FAR_REALS = 1 << 20  # a batch this large has left the cache when the next stage reads it
    FETCHED_AHEAD = 512

cdef struct Run:
    const real* x
    real* dy
    real* last  # y, dx, or the dy to be kept
    vec p, q
    bint from_batch, halved_x, halved_dy


cdef inline vec load_kept(const real* values, Index i, bint halved) noexcept nogil:
    return load_pairs(values + (i >> 1)) if halved else load(values + i)


cdef class NormMoments(PixelOp):
    """Partial sums of x - origin and of its square, in doubles. The origin is the first pixel."""

    def __init__(self, Tensor x, Index shortest=48):
        super().__init__((x,), 2.5)
        self.longest = max(self.longest, shortest)  # each run ends in four additions to memory
        self.sums = doubles(MOMENT_ROWS * x.pitch)

    cdef void begin(self, const Job* job, Index offset) noexcept nogil:
        cdef double* sums = <double*>sums_at(self.sums, job)
        cdef Index c
        memset(sums, 0, self.sums.size * sizeof(real))
        for c in range(self.x.pitch):
            sums[ORIGIN * self.x.pitch + c] = at(self.x, job)[offset + c]

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef double* sums = <double*>sums_at(self.sums, job)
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
        cdef double* sums = <double*>sums_at(self.sums, job)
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
            self.fill(c, self.running_mean[c], self.running_var[c])
            if self.folded:
                self.table[SHIFT, c] += self.table[SCALE, c] * (
                    self.folded_bias[c] - self.running_mean[c])

    cdef void fill(self, Index c, double mean, double variance) noexcept nogil:
        cdef double inverse_std = 1 / sqrt(variance + self.eps)
        self.table[MEAN, c], self.table[INVERSE_STD, c] = <real>mean, <real>inverse_std
        self.table[SCALE, c] = <real>(inverse_std * (self.gamma[c] if self.affine else 1))
        # The second term makes up for rounding the mean, which matters where x barely varies.
        self.table[SHIFT, c] = <real>((self.beta[c] if self.affine else 0)
                                      + (<real>mean - mean) * self.table[SCALE, c])
        self.table[XHAT_ERROR, c] = <real>((mean - <real>mean) * inverse_std)


cdef inline void merge_moments(double* total, const double* other, Index pitch,
                               double count) noexcept nogil:
    """Add a column of sums over `count` values to another, moving it to that one's origin."""
    cdef double moved = other[ORIGIN * pitch] - total[ORIGIN * pitch]
    total[SQUARES * pitch] += other[SQUARES * pitch] + moved * (
        2 * other[DEVIATIONS * pitch] + count * moved)
    total[DEVIATIONS * pitch] += other[DEVIATIONS * pitch] + count * moved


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
        cdef Index pitch = self.moments.size * sizeof(real) // sizeof(double) // MOMENT_ROWS, c, i
        cdef double* total = <double*>self.moments.data
        cdef const double* other
        cdef double count, moved, mean, variance, rate = self.momentum
        if job.part:
            return
        for i in range(1, self.moments.count):
            other = total + i * MOMENT_ROWS * pitch
            count = other[COUNT * pitch]
            total[COUNT * pitch] += count
            for c in range(pitch):
                merge_moments(total + c, other + c, pitch, count)
        count = total[COUNT * pitch]
        self.batches[0] += 1
        if rate < 0:
            rate = 1.0 / self.batches[0]
        for c in range(self.channels):
            moved = total[DEVIATIONS * pitch + c] / count
            variance = total[SQUARES * pitch + c] / count - moved * moved
            if variance < 0:
                variance = 0
            mean = total[ORIGIN * pitch + c] + moved
            self.fill(c, mean, variance)
            self.running_mean[c] = <real>((1 - rate) * self.running_mean[c] + rate * mean)
            self.running_var[c] = <real>((1 - rate) * self.running_var[c]
                                         + rate * variance * count / (count - 1))


cdef class NormPass(PixelOp):
    """An `activation` may follow, as in activations.pxd. The backward passes find its slope from x.

    Unless `from_batch`, the statistics are constants. The last tensor is whole, and gives the
    sizes. One before it with a smaller pitch is halved.
    """

    cdef const real[:, ::1] table
    cdef Tensor kept_x, kept_dy, last
    cdef int activation
    cdef real p, q
    cdef bint from_batch

    def __init__(self, tuple tensors, const real[:, ::1] table, bint from_batch=False,
                 int activation=-1, real p=0, real q=0):
        self.kept_x, self.kept_dy, self.last = tensors[0], tensors[1], tensors[len(tensors) - 1]
        super().__init__((self.last,), len(set(tensors)) + 6 * (activation == SILU))
        self.tensors = tensors
        self.table, self.from_batch = table, from_batch
        self.activation, self.p, self.q = activation, p, q


cdef class NormForward(NormPass):
    """tensors: x, y"""

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        with_activation(self, job, offset, pixels, FORWARD)


cdef class NormGradientSums(NormPass):
    """Partial sums of dy and of dy * xhat.

    tensors: x, dy as it is kept, dy. A dy that is kept apart is the one behind the activation.
    """

    def __init__(self, tuple tensors, *arguments):
        super().__init__(tensors, *arguments)
        self.sums = Tensor(0, self.x.channels, 2, 1, whole_vectors(self.x.pitch))

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        if self.kept_dy is self.last:
            with_activation(self, job, offset, pixels, SUMS)
        else:  # in one loop, each vector's chain of steps would be too long to overlap the next
            with_activation(self, job, offset, pixels, KEEP)
            visit_pixels(self, job, offset, pixels, SUMS, -1)


cdef class NormBackward(NormPass):
    """tensors: x, dy, dx"""

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        with_activation(self, job, offset, pixels, BACKWARD)


cdef inline void with_activation(NormPass op, const Job* job, Index offset, Index pixels,
                                 int kind) noexcept nogil:
    if op.activation == RELU:
        visit_pixels(op, job, offset, pixels, kind, RELU)
    elif op.activation == HARDTANH:
        visit_pixels(op, job, offset, pixels, kind, HARDTANH)
    elif op.activation == SILU:
        visit_pixels(op, job, offset, pixels, kind, SILU)
    elif op.activation == HARDSWISH:
        visit_pixels(op, job, offset, pixels, kind, HARDSWISH)
    else:
        visit_pixels(op, job, offset, pixels, kind, -1)


cdef inline void visit_pixels(NormPass op, const Job* job, Index offset, Index pixels, int kind,
                              int function) noexcept nogil:
    """Asking in the loop what is halved would take twice as long."""
    if op.kept_x.pitch == op.last.pitch:
        visit_run(op, job, offset, pixels, kind, function, False, False)
    elif kind == FORWARD or op.kept_dy.pitch == op.last.pitch:
        visit_run(op, job, offset, pixels, kind, function, True, False)
    else:
        visit_run(op, job, offset, pixels, kind, function, True, True)


cdef inline void visit_run(NormPass op, const Job* job, Index offset, Index pixels, int kind,
                           int function, bint halved_x, bint halved_dy) noexcept nogil:
    """Main memory is quickest in order. Else a vector of channels keeps its columns at hand."""
    cdef Run run = Run(at(op.kept_x, job) + (offset >> halved_x),
                       at(op.kept_dy, job) + (offset >> halved_dy), at(op.last, job) + offset,
                       splat(op.p), splat(op.q), op.from_batch, halved_x, halved_dy)
    cdef const real* table = &op.table[0, 0]
    cdef real* sums
    cdef Index pitch = op.last.pitch, columns = op.table.shape[1], v, start, ahead, i
    cdef Channels c
    cdef vec gradient, dbeta, dgamma
    cdef bint far = op.last.size * op.last.count > FAR_REALS and pitch == columns
    if kind == KEEP or (kind != SUMS and far):
        for i in range(0, pixels, 2):  # two pixels share the loads from the table
            for v in range(pitch // LANES):
                c, start = channels_of(table + v * LANES, columns), i * pitch + v * LANES
                ahead = start + v * LANES + max(2 * pitch, <Index>FETCHED_AHEAD)
                visit_vector(&run, c, start, ahead, kind, function)
                if i + 1 < pixels:
                    visit_vector(&run, c, start + pitch, ahead + LANES, kind, function)
        return
    for v in range(vectors_in(pitch)):
        start = vector_start(v, pitch)
        c = channels_of(table + start, columns)
        dbeta, dgamma = splat(0), splat(0)
        for i in range(pixels):
            gradient = visit_vector(&run, c, i * pitch + start, next_run(pitch, pixels, v, i), kind,
                                    function)
            if kind == SUMS:
                dbeta = dbeta + gradient
                dgamma = dgamma + gradient * xhat(c, load_kept(run.x, i * pitch + start, halved_x))
            else:
                claim(run.last + next_run(pitch, pixels, v, i))
        if kind == SUMS:
            sums = sums_at(op.sums, job) + start
            store(sums, load(sums) + unshared(v, pitch, dbeta))
            store(sums + op.sums.pitch, load(sums + op.sums.pitch) + unshared(v, pitch, dgamma))


cdef inline vec visit_vector(const Run* run, Channels c, Index here, Index ahead, int kind,
                             int function) noexcept nogil:
    """Stores y or dx. For the sums, it returns the gradient behind the activation."""
    cdef vec x = load_kept(run.x, here, run.halved_x), y = normalised(c, x), dy
    fetch(run.x + (ahead >> run.halved_x))
    if kind == FORWARD:
        store(run.last + here, y if function < 0 else activate(function, y, run.p, run.q))
        return y
    fetch(run.dy + (ahead >> run.halved_dy))
    dy = load(run.last + here) if kind == KEEP else load_kept(run.dy, here, run.halved_dy)
    if function >= 0:
        dy = differentiate(function, y, dy, run.p, run.q)
    if kind == BACKWARD:
        store(run.last + here, (less_means(c, x, dy) if run.from_batch else dy) * c.scale)
    elif kind == KEEP and run.halved_dy:
        store_pairs(run.dy + (here >> 1), dy)
    elif kind == KEEP:
        store(run.dy + here, dy)
    return dy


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


cdef class Standardize(Op):
    """y = (x - mean) * scale, on a tensor with any pitch. The table's rows repeat a pixel's."""

    cdef Tensor x, y
    cdef const real[::1] mean, scale

    def __init__(self, Tensor x, Tensor y, const real[::1] mean, const real[::1] scale):
        self.x, self.y, self.tensors, self.mean, self.scale = x, y, (x, y), mean, scale
        self.cost, self.max_parts = 2.0 * x.count * x.size / LANES, x.height

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.x.height * self.x.width, job.part, job.parts)
        cdef const real* x = at(self.x, job)
        cdef real* y = at(self.y, job)
        cdef const real* mean = &self.mean[0]
        cdef const real* scale = &self.scale[0]
        cdef Index start = mine.start * self.x.pitch, stop = mine.stop * self.x.pitch, i
        while start < stop:
            for i in range(min(self.mean.shape[0], stop - start)):  # the compiler vectorises it
                y[start + i] = (x[start + i] - mean[i]) * scale[i]
            start += self.mean.shape[0]
