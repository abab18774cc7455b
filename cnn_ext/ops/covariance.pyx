# A batch norm of z = x W, where x has far fewer channels than z. It never visits z, whose
# statistics follow from those of x over the batch's m pixels:
#
#     mean(z) = mean(x) W          var(z) = the sum down each column of W * (cov(x) W)
#
# So it folds into the weights, as for inference: y = x (W * scale) + shift. That convolution's own
# backward pass gives G = xᵀ dy and dbeta, from which, with Gc = G - mean(x)ᵀ dbeta,
#
#     dgamma = inverse_std * the sum down each column of W * Gc
#     dW = scale * (Gc - inverse_std * dgamma * cov(x) W)
#
# and a dx that lacks the way through the statistics. That is one more, narrow, convolution:
#
#     (x - mean(x)) Q - (scale * dbeta / m) Wᵀ        Q = -(W * scale * inverse_std * dgamma / m) Wᵀ
#
# Cancellation in z would count twice over in var(z), so the covariance is in double precision.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.ops.norm cimport (
    COUNT, DEVIATIONS, MEAN_DY, MEAN_DY_XHAT, MOMENT_ROWS, ORIGIN, SQUARES, Channels, channels_of,
    doubles, normalised,
)
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, at, fma_wide, lane, load, load_wide, load_widened, only_first, real, splat,
    splat_wide, store, store_wide, sum_each, sum_lanes, sums_at, vec, vectors_in, vfma,
    whole_vectors, wide,
)
from cnn_ext.vectors.sums cimport PixelOp

import numpy as np

cdef enum:
    ROWS = 4  # of a register tile, which is a vector of reals wide


cdef inline void widen(const real* source, Index step, Index count, double* target,
                       double* total) noexcept nogil:
    """Copies `count` vectors that are `step` apart, and adds them to `total`."""
    cdef wide sums[2]
    cdef wide value
    cdef Index k
    cdef int half
    for half in range(LANES // WIDE_LANES):
        sums[half] = load_wide(total + half * WIDE_LANES)
    for k in range(count):
        for half in range(LANES // WIDE_LANES):
            value = load_widened(source + k * step + half * WIDE_LANES)
            store_wide(target + k * LANES + half * WIDE_LANES, value)
            sums[half] = sums[half] + value
    for half in range(LANES // WIDE_LANES):
        store_wide(total + half * WIDE_LANES, sums[half])


cdef inline void add_products(const double* a, Index a_step, const double* b, Index depth,
                              double* c, Index c_step) noexcept nogil:
    """c[i][j] += the sum over k of a[k][i] * b[k][j], for one tile."""
    cdef wide sums[ROWS][2]
    cdef Index k
    cdef int i, half
    for i in range(ROWS):
        for half in range(LANES // WIDE_LANES):
            sums[i][half] = load_wide(c + i * c_step + half * WIDE_LANES)
    for k in range(depth):
        for i in range(ROWS):
            for half in range(LANES // WIDE_LANES):
                sums[i][half] = fma_wide(splat_wide(a[k * a_step + i]),
                                         load_wide(b + k * LANES + half * WIDE_LANES),
                                         sums[i][half])
    for i in range(ROWS):
        for half in range(LANES // WIDE_LANES):
            store_wide(c + i * c_step + half * WIDE_LANES, sums[i][half])


cdef class OuterProducts(PixelOp):
    """Partial sums of the lower triangle of xᵀ x and then, as one more row, of x."""

    def __init__(self, Tensor x):
        super().__init__((x,), 2 + 0.6 * x.pitch)
        self.longest = max(self.longest, 32)
        self.sums = doubles((x.pitch + 1) * x.pitch)
        self.scratch = doubles(self.longest * x.pitch)

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef double* sums = <double*>sums_at(self.sums, job)
        cdef double* x = <double*>at(self.scratch, job)
        cdef Index pitch = self.x.pitch, v, tile, i
        for v in range(pitch // LANES):
            widen(at(self.x, job) + offset + v * LANES, pitch, pixels, x + v * LANES * pixels,
                  sums + pitch * pitch + v * LANES)
        for tile in range(ceil_div(self.x.channels, ROWS)):
            i = tile * ROWS
            for v in range(i // LANES + 1):
                add_products(x + i // LANES * LANES * pixels + i % LANES, LANES,
                             x + v * LANES * pixels, pixels, sums + i * pitch + v * LANES, pitch)


cdef class Covariance(Op):
    """Turns the sums of OuterProducts over `count` pixels into x's mean and covariance."""

    cdef Tensor partial
    cdef Index channels
    cdef double count
    cdef double[::1] mean
    cdef double[:, ::1] matrix

    def __init__(self, Tensor partial, Tensor x):
        self.partial, self.tensors, self.whole = partial, (partial,), True
        self.channels, self.count = x.channels, x.count * x.height * x.width
        self.mean, self.matrix = np.zeros(x.pitch), np.zeros((x.pitch, x.pitch))
        self.cost = 4.0 * partial.size

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index pitch = self.matrix.shape[1], n, i, j
        cdef double* total = <double*>self.partial.data
        cdef const double* other
        if job.part:
            return
        for n in range(1, self.partial.count):
            other = total + n * (pitch + 1) * pitch
            for i in range(pitch + 1):
                for j in range(min(i + 1, pitch)):
                    total[i * pitch + j] += other[i * pitch + j]
        for i in range(self.channels):
            self.mean[i] = total[pitch * pitch + i] / self.count
            for j in range(i + 1):
                self.matrix[i, j] = self.matrix[j, i] = (total[i * pitch + j] / self.count
                                                         - self.mean[i] * self.mean[j])


cdef class ProjectedMoments(Op):
    """The `moments` that NormMoments would find for z. It keeps cov(x) W, as `spread`."""

    cdef readonly Tensor moments
    cdef Covariance x
    cdef const real[:, ::1] weight
    cdef double[:, ::1] spread
    cdef Index channels, outputs  # of z, and with its padding

    def __init__(self, Covariance x, const real[:, ::1] weight, Index channels):
        self.x, self.weight, self.whole = x, weight, True
        self.channels, self.outputs = channels, whole_vectors(channels)
        self.spread = np.zeros((len(x.mean), self.outputs))
        self.moments, = self.tensors = (doubles(MOMENT_ROWS * self.outputs),)
        self.scratch = doubles((x.channels + 1) * LANES)
        self.cost = (x.channels + 8.0) * x.channels * self.outputs / LANES

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.outputs // LANES, job.part, job.parts)
        cdef Index inputs = self.x.channels, v, k, n
        cdef double* moments = <double*>self.moments.data
        cdef double* w = <double*>at(self.scratch, job)
        cdef double* spread
        cdef double mean[LANES]
        cdef double variance[LANES]
        if job.part == 0:
            moments[COUNT * self.outputs] = self.x.count
        for v in range(mine.start, mine.stop):
            spread = &self.spread[0, v * LANES]
            widen(&self.weight[0, v * LANES], self.weight.shape[1], inputs, w, w + inputs * LANES)
            for k in range(self.spread.shape[0]):
                memset(spread + k * self.outputs, 0, sizeof(mean))
            for k in range(ceil_div(inputs, ROWS)):
                add_products(&self.x.matrix[0, k * ROWS], self.x.matrix.shape[1], w, inputs,
                             spread + k * ROWS * self.outputs, self.outputs)
            for n in range(LANES):
                mean[n] = variance[n] = 0
            for k in range(inputs):
                for n in range(LANES):
                    mean[n] += w[k * LANES + n] * self.x.mean[k]
                    variance[n] += w[k * LANES + n] * spread[k * self.outputs + n]
            for n in range(LANES):
                moments[ORIGIN * self.outputs + v * LANES + n] = mean[n]
                moments[DEVIATIONS * self.outputs + v * LANES + n] = 0
                moments[SQUARES * self.outputs + v * LANES + n] = variance[n] * self.x.count


cdef class Folded(Op):
    """What the operations on the weights share. `table` is the batch norm's (see norm.pyx)."""

    cdef ProjectedMoments z
    cdef real[:, ::1] table, matrix
    cdef real[::1] shift

    def __init__(self, ProjectedMoments z, real[:, ::1] table, real[:, ::1] matrix,
                 real[::1] shift):
        self.z, self.table, self.matrix, self.shift = z, table, matrix, shift
        self.whole, self.cost = True, 4.0 * z.x.channels * z.outputs / LANES


cdef class FoldWeights(Folded):
    """`matrix` and `shift` become the weight and bias of the convolution that gives y."""

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.z.outputs // LANES, job.part, job.parts)
        cdef Channels c
        cdef Index v, k
        for v in range(mine.start, mine.stop):
            c = channels_of(&self.table[0, v * LANES], self.table.shape[1])
            store(&self.shift[v * LANES], normalised(c, splat(0)))
            for k in range(self.z.x.channels):
                store(&self.matrix[k, v * LANES], load(&self.z.weight[k, v * LANES]) * c.scale)


cdef class UnfoldGradients(Folded):
    """From that convolution's gradients, which are `matrix` and `shift`."""

    cdef real[:, ::1] dweight
    cdef real[::1] dgamma, dbeta

    def __init__(self, real[:, ::1] dweight, real[::1] dgamma, real[::1] dbeta, *arguments):
        super().__init__(*arguments)
        self.dweight, self.dgamma, self.dbeta = dweight, dgamma, dbeta
        self.cost *= 8

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.z.outputs // LANES, job.part, job.parts)
        cdef vec each = splat(<real>(1 / self.z.x.count)), dbeta, dgamma, centred
        cdef real spread[LANES]
        cdef Channels c
        cdef Index v, k, n, i, left
        for v in range(mine.start, mine.stop):
            n, left = v * LANES, self.z.channels - v * LANES
            c = channels_of(&self.table[0, n], self.table.shape[1])
            dbeta, dgamma = load(&self.shift[n]), splat(0)
            for k in range(self.z.x.channels):
                centred = vfma(splat(<real>-self.z.x.mean[k]), dbeta, load(&self.matrix[k, n]))
                store(&self.dweight[k, n], centred)
                dgamma = vfma(load(&self.z.weight[k, n]), centred, dgamma)
            dgamma = dgamma * c.inverse_std
            for k in range(self.z.x.channels):
                for i in range(LANES):
                    spread[i] = <real>(self.z.spread[k, n + i] * lane(c.inverse_std, i))
                centred = vfma(load(spread), -dgamma, load(&self.dweight[k, n]))
                store(&self.dweight[k, n], only_first(left, c.scale * centred))
            store(&self.dbeta[n], only_first(left, dbeta))
            store(&self.dgamma[n], only_first(left, dgamma))
            store(&self.table[MEAN_DY, n], dbeta * each)
            store(&self.table[MEAN_DY_XHAT, n], dgamma * each)


cdef class StatisticsWeights(Folded):
    """`matrix` and `shift` become the weight and bias of the convolution that completes dx."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scratch, self.cost = Tensor(1, self.z.outputs), self.cost * self.z.x.channels / 4

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index inputs = self.z.x.channels, last = self.z.outputs - LANES, i, tile, v
        cdef Span mine = share(inputs, job.part, job.parts)
        cdef real* row = at(self.scratch, job)
        cdef const real* others[ROWS]
        cdef vec sums[ROWS]
        cdef vec scaled, offset
        cdef Channels c
        cdef double shift
        cdef int j
        for i in range(mine.start, mine.stop):
            offset = splat(0)
            for v in range(vectors_in(self.z.outputs)):
                c = channels_of(&self.table[0, v * LANES], self.table.shape[1])
                scaled = -c.scale * load(&self.z.weight[i, v * LANES])
                offset = offset + only_first(self.z.channels - v * LANES, scaled * c.mean_dy)
                store(row + v * LANES, scaled * c.inverse_std * c.mean_dy_xhat)
            shift = sum_lanes(offset)
            for tile in range(ceil_div(inputs, ROWS)):
                for j in range(ROWS):
                    others[j] = &self.z.weight[min(tile * ROWS + j, inputs - 1), 0]
                    sums[j] = only_first(self.z.channels - last,
                                         load(row + last) * load(others[j] + last))
                for v in range(last // LANES):
                    for j in range(ROWS):
                        sums[j] = vfma(load(row + v * LANES), load(others[j] + v * LANES), sums[j])
                scaled = sum_each(sums[0], sums[1], sums[2], sums[3])
                for j in range(min(inputs - tile * ROWS, <Index>ROWS)):
                    self.matrix[tile * ROWS + j, i] = lane(scaled, j)
                    shift -= self.z.x.mean[tile * ROWS + j] * lane(scaled, j)
            self.shift[i] = <real>shift
