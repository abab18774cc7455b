# Parameter updates, each in one pass over memory.

from libc.math cimport pow, sqrt
from libc.stdint cimport int64_t

from cnn_ext.engine cimport Index, Job, Op, Span, share
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, claim, load, load_widened, real, splat, splat_wide, store, store_wide, vec,
    vfma, vsqrt, wide,
)

# The entries of `settings`, which Python may change between two updates. SGD keeps its momentum
# and dampening in FIRST and SECOND; Adam, its betas.
cpdef enum:
    RATE, DECAY, FIRST, SECOND, EPSILON, VARIANT, CLIP_NORM, CLIP_SCALE, SETTING_COUNT

cdef enum:
    CLAIM_AHEAD = 512  # every core has just read the weights


cdef class CountStep(Op):
    cdef int64_t[::1] steps

    def __init__(self, int64_t[::1] steps):
        self.steps, self.whole = steps, True

    cdef void run(self, const Job* job) noexcept nogil:
        if job.part == 0:
            self.steps[0] += 1


cdef class SumSquares(Op):
    """Sums of a gradient's squares: one for each entry of `totals`, over a fixed share."""

    cdef const real[::1] gradient
    cdef double[::1] totals

    def __init__(self, const real[::1] gradient, double[::1] totals):
        self.gradient, self.totals, self.whole = gradient, totals, True
        self.cost, self.max_parts = 0.7 * gradient.shape[0], totals.shape[0]

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts), vectors
        cdef double lanes[WIDE_LANES]
        cdef wide total, value
        cdef Index i, v
        for i in range(mine.start, mine.stop):
            vectors = share(self.gradient.shape[0] // WIDE_LANES, i, self.max_parts)
            total = splat_wide(0)
            for v in range(vectors.start, vectors.stop):
                value = load_widened(&self.gradient[v * WIDE_LANES])
                total = total + value * value
            store_wide(lanes, total)
            self.totals[i] = 0
            for v in range(WIDE_LANES):
                self.totals[i] += lanes[v]


cdef class ClipScale(Op):
    """The factor that brings the norm of all gradients together down to CLIP_NORM."""

    cdef const double[::1] squares
    cdef double[::1] settings

    def __init__(self, const double[::1] squares, double[::1] settings):
        self.squares, self.settings, self.whole = squares, settings, True

    cdef void run(self, const Job* job) noexcept nogil:
        cdef double total = 0, scale
        cdef Index i
        if job.part == 0:
            for i in range(self.squares.shape[0]):
                total += self.squares[i]
            scale = self.settings[CLIP_NORM] / (sqrt(total) + 1e-6)
            self.settings[CLIP_SCALE] = 1 if scale > 1 else scale


cdef class Update(Op):
    def __init__(self, const double[::1] settings, const int64_t[::1] steps, real[::1] weights,
                 const real[::1] gradient, real[::1] first, real[::1] second=None):
        self.settings, self.steps, self.weights, self.gradient = settings, steps, weights, gradient
        self.first, self.second, self.whole = first, second, True
        self.cost, self.max_parts = weights.shape[0], max(1, weights.shape[0] // 1024)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.weights.shape[0] // LANES, job.part, job.parts)
        self.update(mine, &self.gradient[0] + mine.start * LANES)

    cdef void update(self, Span vectors, const real* gradient) noexcept nogil:
        """Those vectors of the weights. `gradient` is the first one's."""
        pass


cdef class SgdUpdate(Update):
    """velocity = momentum * velocity + g, where g includes L2; then weights -= rate * velocity."""

    cdef void update(self, Span vectors, const real* gradient) noexcept nogil:
        cdef const double* s = &self.settings[0]
        cdef real* weights = &self.weights[0]
        cdef real* velocities = &self.first[0]
        cdef bint plain = s[FIRST] == 0, nesterov = s[VARIANT] != 0
        cdef vec clip = splat(s[CLIP_SCALE]), decay = splat(s[DECAY]), step = splat(-s[RATE])
        cdef vec momentum = splat(s[FIRST]), w, g, velocity
        cdef vec undamped = splat(1 if self.steps[0] == 1 else 1 - s[SECOND])
        cdef Index v
        for v in range(vectors.start, vectors.stop):
            claim(weights + v * LANES + CLAIM_AHEAD)
            w = load(weights + v * LANES)
            g = vfma(decay, w, load(gradient + (v - vectors.start) * LANES) * clip)
            if not plain:
                velocity = vfma(momentum, load(velocities + v * LANES), g * undamped)
                store(velocities + v * LANES, velocity)
                if nesterov:
                    g = vfma(momentum, velocity, g)
                else:
                    g = velocity
            store(weights + v * LANES, vfma(step, g, w))


cdef class AdamUpdate(Update):
    """weights -= rate * mean(g) / sqrt(mean(g²)). With VARIANT, decay is decoupled (AdamW)."""

    cdef void update(self, Span vectors, const real* gradient) noexcept nogil:
        cdef const double* s = &self.settings[0]
        cdef real* weights = &self.weights[0]
        cdef real* means = &self.first[0]
        cdef real* squares = &self.second[0]
        cdef double steps = <double>self.steps[0], unbias = sqrt(1 - pow(s[SECOND], steps))
        cdef vec step = splat(-s[RATE] * unbias / (1 - pow(s[FIRST], steps)))
        cdef vec epsilon = splat(s[EPSILON] * unbias), clip = splat(s[CLIP_SCALE])
        cdef vec l2 = splat(0 if s[VARIANT] else s[DECAY])
        cdef vec shrink = splat(1 - s[RATE] * s[DECAY] if s[VARIANT] else 1)
        cdef vec beta1 = splat(s[FIRST]), new1 = splat(1 - s[FIRST])
        cdef vec beta2 = splat(s[SECOND]), new2 = splat(1 - s[SECOND]), w, g, mean, square
        cdef Index v
        for v in range(vectors.start, vectors.stop):
            claim(weights + v * LANES + CLAIM_AHEAD)
            w = load(weights + v * LANES)
            g = vfma(l2, w, load(gradient + (v - vectors.start) * LANES) * clip)
            mean = vfma(beta1, load(means + v * LANES), new1 * g)
            square = vfma(beta2, load(squares + v * LANES), new2 * g * g)
            store(means + v * LANES, mean)
            store(squares + v * LANES, square)
            store(weights + v * LANES, vfma(step, mean / (vsqrt(square) + epsilon), w * shrink))
