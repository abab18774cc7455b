# Layer normalisation, over the m channels of each pixel:
#
#     xhat = (x - mean) * inverse_std          y = gamma * xhat + beta
#     g = gamma * dy          dx = inverse_std * (g - mean(g) - xhat * mean(g * xhat))
#
# Four pixels go together, since their sums across the lanes then share the shuffles.

from cnn_ext.engine cimport Index, Job, Tensor
from cnn_ext.vectors.simd cimport (
    LANES, at, claim, fetch, lane, load, only_first, real, splat, store, sum_each, sums_at,
    unshared, vec, vector_start, vectors_in, vfma, vsqrt, whole_vectors,
)
from cnn_ext.vectors.sums cimport PixelOp

cdef enum:
    AHEAD = 2048  # reals

cdef struct FourPixels:
    Index offsets[4]  # the last repeats, where fewer are left
    vec mean[4]
    vec inverse_std[4]


cdef inline vec counted(Index v, Index channels, Index pitch, vec values) noexcept nogil:
    """Zero in the lanes of vector v that are padding, or that the one before has too."""
    if (v + 1) * LANES <= channels:
        return values
    return only_first(channels - vector_start(v, pitch), unshared(v, pitch, values))


cdef inline Index later(Index first, Index pitch, Index v, int i) noexcept nogil:
    """What to prefetch. The processor's own prefetching does not follow four pixels at once."""
    return first * pitch + AHEAD + (4 * v + i) * LANES


cdef inline void find_means(vec* sums, Index channels) noexcept nogil:
    """Turns each of four vectors into the sum of its lanes over `channels`."""
    cdef vec means = sum_each(sums[0], sums[1], sums[2], sums[3]) / splat(<real>channels)
    cdef int i
    for i in range(4):
        sums[i] = splat(lane(means, i))


cdef inline FourPixels measure(const real* x, Index first, Index pixels, Index channels,
                               Index pitch, real eps) noexcept nogil:
    cdef FourPixels four
    cdef vec squares[4]
    cdef vec deviation, inverse_std
    cdef Index v, c
    cdef int i
    for i in range(4):
        four.offsets[i] = min(first + i, pixels - 1) * pitch
        four.mean[i] = squares[i] = splat(0)
    for v in range(vectors_in(pitch)):
        c = vector_start(v, pitch)
        for i in range(4):
            four.mean[i] = four.mean[i] + counted(v, channels, pitch, load(x + four.offsets[i] + c))
    find_means(four.mean, channels)
    for v in range(vectors_in(pitch)):
        c = vector_start(v, pitch)
        for i in range(4):
            deviation = counted(v, channels, pitch, load(x + four.offsets[i] + c) - four.mean[i])
            squares[i] = vfma(deviation, deviation, squares[i])
    inverse_std = splat(1) / vsqrt(sum_each(squares[0], squares[1], squares[2], squares[3])
                                   / splat(<real>channels) + splat(eps))
    for i in range(4):
        four.inverse_std[i] = splat(lane(inverse_std, i))
    return four


cdef inline vec standardised(const FourPixels* four, int i, const real* x) noexcept nogil:
    return (load(x + four.offsets[i]) - four.mean[i]) * four.inverse_std[i]


cdef class LayerNormForward(PixelOp):
    cdef Tensor y
    cdef const real[::1] gamma, beta
    cdef real eps

    def __init__(self, Tensor x, Tensor y, const real[::1] gamma, const real[::1] beta, real eps):
        super().__init__((x, y), 8)
        self.y, self.gamma, self.beta, self.eps = y, gamma, beta, eps

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef real* y = at(self.y, job) + offset
        cdef Index first, v, c
        cdef FourPixels four
        cdef int i
        for first in range(0, pixels, 4):
            four = measure(x, first, pixels, self.x.channels, self.x.pitch, self.eps)
            for v in range(vectors_in(self.x.pitch)):
                c = vector_start(v, self.x.pitch)
                for i in range(4):
                    fetch(x + later(first, self.x.pitch, v, i))
                    claim(y + later(first, self.x.pitch, v, i))
                    store(y + four.offsets[i] + c, vfma(standardised(&four, i, x + c),
                                                        load(&self.gamma[c]), load(&self.beta[c])))


cdef class LayerNormBackward(PixelOp):
    """dx, and partial sums of dgamma."""

    cdef Tensor dy, dx
    cdef const real[::1] gamma
    cdef real eps

    def __init__(self, Tensor x, Tensor dy, Tensor dx, const real[::1] gamma, real eps):
        super().__init__((x, dy, dx), 16)
        self.dy, self.dx, self.gamma, self.eps = dy, dx, gamma, eps
        self.sums = Tensor(0, x.channels, pitch=whole_vectors(x.pitch))

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* x = at(self.x, job) + offset
        cdef const real* dy = at(self.dy, job) + offset
        cdef real* dx = at(self.dx, job) + offset
        cdef real* sums = sums_at(self.sums, job)
        cdef Index channels = self.x.channels, pitch = self.x.pitch, first, v, c
        cdef vec mean_g[4]
        cdef vec mean_g_xhat[4]
        cdef vec g, standard, dgamma
        cdef FourPixels four
        cdef int i
        for first in range(0, pixels, 4):
            four = measure(x, first, pixels, channels, pitch, self.eps)
            for i in range(4):
                mean_g[i] = mean_g_xhat[i] = splat(0)
            for v in range(vectors_in(pitch)):
                c = vector_start(v, pitch)
                dgamma = splat(0)
                for i in range(4):
                    fetch(x + later(first, pitch, v, i))
                    fetch(dy + later(first, pitch, v, i))
                    g, standard = load(dy + four.offsets[i] + c), standardised(&four, i, x + c)
                    if first + i < pixels:
                        dgamma = vfma(g, standard, dgamma)
                    g = g * load(&self.gamma[c])
                    mean_g[i] = mean_g[i] + counted(v, channels, pitch, g)
                    mean_g_xhat[i] = mean_g_xhat[i] + counted(v, channels, pitch, g * standard)
                store(sums + c, load(sums + c) + counted(v, channels, pitch, dgamma))
            find_means(mean_g, channels)
            find_means(mean_g_xhat, channels)
            for v in range(vectors_in(pitch)):
                c = vector_start(v, pitch)
                for i in range(4):
                    claim(dx + later(first, pitch, v, i))
                    g = load(dy + four.offsets[i] + c) * load(&self.gamma[c]) - mean_g[i]
                    g = vfma(standardised(&four, i, x + c), -mean_g_xhat[i], g)
                    store(dx + four.offsets[i] + c, g * four.inverse_std[i])
