# Losses, of samples that lie flat in CHW order. A sample is cut into bands, which threads share
# out. Each writes its dy, and two `results`: its loss, and how many classes it got right.
# `scale[0]` turns a sum into the reduction that was asked for; Python sets it before each run.

from libc cimport math
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from cnn_ext.engine cimport Index, Job, Op, Port, Span, Tensor, share
from cnn_ext.ops.activations cimport sign
from cnn_ext.ops.softmax cimport exponentials, largest_of
from cnn_ext.vectors.maths cimport exp_of_negative, log, log1p, only_first_or
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, at, claim, equal, fetch, fma_wide, lane, less, load, load_widened, magnitude,
    mask, only_first, real, relu, splat, splat_wide, store, store_wide, sum_lanes, vec, vectors_in,
    vmax, vselect, wide,
)

cpdef enum:
    SQUARED_ERROR, SMOOTH_L1, BINARY_ENTROPY, BINARY_ENTROPY_OF_LOGITS

# One band of one sample.
cdef struct Band:
    Index sample, index, count
    const real* y
    real* dy
    double* results


cdef class LossOp(Op):
    cdef Tensor y, dy
    cdef const double[::1] scale
    cdef double[:, :, ::1] results

    def __init__(self, Tensor y, Tensor dy, const double[::1] scale, double[:, :, ::1] results):
        self.y, self.dy, self.tensors, self.scale, self.results = y, dy, (y, dy), scale, results
        self.cost, self.max_parts = y.count * (200.0 + 30 * y.size / LANES), results.shape[1]

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.results.shape[1], job.part, job.parts)
        cdef Index unit, n
        cdef Band band
        band.count = self.results.shape[1]
        for unit in range(mine.start, mine.stop):
            n, band.index = unit // band.count, unit % band.count
            band.sample = job.first + n
            band.y, band.dy = at(self.y, job) + n * self.y.size, at(self.dy, job) + n * self.y.size
            band.results = &self.results[band.sample, band.index, 0]
            self.visit(job, band)

    cdef void visit(self, const Job* job, Band band) noexcept nogil:
        pass


cdef class CrossEntropy(LossOp):
    """With p = softmax(y), and t the target's probabilities, smoothed and weighted:

    loss = -sum(t * log p)        dy = sum(t) * p - t

    Unless y holds `logits`, it is log p itself and dy = -t. Here the classes are in the lanes.
    """

    cdef const double[::1] weights
    cdef const Index[::1] soft  # whether the port holds probabilities, and not labels
    cdef Index port
    cdef int64_t ignored
    cdef double smoothing
    cdef bint logits

    def __init__(self, Index port, const double[::1] weights, double smoothing, int64_t ignored,
                 const Index[::1] soft, bint logits, *common):
        super().__init__(*common)
        self.port, self.weights, self.smoothing = port, weights, smoothing
        self.ignored, self.soft, self.logits = ignored, soft, logits

    cdef void visit(self, const Job* job, Band band) noexcept nogil:
        cdef const double* weights = &self.weights[0]
        cdef const real* y = band.y
        cdef const real* target = probabilities_of(self, job, band.sample)
        cdef Index classes = self.y.channels, label, c
        cdef double spread = self.smoothing / classes, keep = 1 - self.smoothing, t
        cdef double scale = self.scale[0], total = 0, loss = 0, own = 0, log_sum
        cdef real* dy = band.dy
        cdef real largest, exp_sum, chance
        if target:
            label = first_largest(target, classes)
        else:
            label = label_of(self, &job.ports[self.port], band.sample, 0)
        if label < 0 or not self.logits:
            memset(dy, 0, classes * sizeof(real))
        if label < 0:
            band.results[0], band.results[1] = 0, 0
            return
        band.results[1] = (y[label] == lane(largest_of(y, classes), 0)
                           and first_largest(y, label + 1) == label)
        if not self.logits:
            band.results[0], dy[label] = -weights[label] * y[label], <real>(-weights[label] * scale)
            return
        exp_sum = exponentials(y, dy, classes, &largest)
        log_sum, chance = math.log(exp_sum), dy[label] / exp_sum
        if not target:
            total = own = keep * weights[label]
            loss = own * (<double>largest - y[label] + log_sum)
        if spread or target:
            for c in range(classes):
                t = (spread + keep * target[c] if target else spread) * weights[c]
                loss += t * (<double>largest - y[c] + log_sum)
                total += t
        band.results[0] = loss
        for c in range(classes):  # the compiler vectorises this
            t = (spread + keep * target[c] if target else spread) * weights[c]
            dy[c] = <real>((total * (dy[c] / exp_sum) - t) * scale)
        if not target:
            dy[label] = <real>((total * chance - (spread * weights[label] + own)) * scale)


cdef inline const real* probabilities_of(CrossEntropy loss, const Job* job,
                                         Index sample) noexcept nogil:
    if not loss.soft[0]:
        return NULL
    return <real*>job.ports[loss.port].data + sample * loss.y.channels


cdef inline Index label_of(CrossEntropy loss, const Port* port, Index sample,
                           Index pixel) noexcept nogil:
    """-1 for one that does not count."""
    cdef int64_t label = (<int64_t*>port.data)[sample * port.steps[0] + pixel * port.steps[1]]
    return label if label != loss.ignored and 0 <= label < loss.weights.shape[0] else -1


cdef inline Index first_largest(const real* values, Index count) noexcept nogil:
    cdef Index place = 0, c
    cdef real largest = values[0]
    for c in range(1, count):
        if values[c] > largest:
            largest, place = values[c], c
    return place


cdef inline vec load_some(const real* source, Index count) noexcept nogil:
    cdef real lanes[LANES]
    if count >= LANES:
        return load(source)
    store(lanes, splat(0))
    memcpy(lanes, source, count * sizeof(real))
    return load(lanes)


cdef inline void store_some(real* target, Index count, vec values) noexcept nogil:
    cdef real lanes[LANES]
    if count >= LANES:
        store(target, values)
    else:
        store(lanes, values)
        memcpy(target, lanes, count * sizeof(real))


cdef inline wide add_products(wide total, vec a, vec b) noexcept nogil:
    """In doubles, so that a loss neither overflows nor drifts."""
    cdef real lanes[2][LANES]
    cdef int half
    store(lanes[0], a)
    store(lanes[1], b)
    for half in range(LANES // WIDE_LANES):
        total = fma_wide(load_widened(&lanes[0][half * WIDE_LANES]),
                         load_widened(&lanes[1][half * WIDE_LANES]), total)
    return total


cdef inline double sum_wide(wide values) noexcept nogil:
    cdef double lanes[WIDE_LANES]
    cdef double total = 0
    cdef int i
    store_wide(lanes, values)
    for i in range(WIDE_LANES):
        total += lanes[i]
    return total


cdef inline void track_largest(vec values, Index c, vec* largest, vec* place) noexcept nogil:
    place[0] = vselect(less(largest[0], values), splat(<real>c), place[0])
    largest[0] = vmax(largest[0], values)


cdef class PixelCrossEntropy(CrossEntropy):
    """The same for each pixel, with the pixels in the lanes: masks have few classes."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scratch = Tensor(3, self.weights.shape[0] * LANES)

    cdef void visit(self, const Job* job, Band band) noexcept nogil:
        cdef Index classes = self.weights.shape[0], pixels = self.y.channels // classes
        cdef Span mine = share(vectors_in(pixels), band.index, band.count)
        cdef const real* target = probabilities_of(self, job, band.sample)
        # Copies of one vector from each plane, which might all fall in one set of the cache.
        cdef real* y = at(self.scratch, job)
        cdef real* powers = y + classes * LANES
        cdef real* shares = powers + classes * LANES
        cdef vec keep = splat(<real>(1 - self.smoothing)), scale = splat(<real>self.scale[0])
        cdef vec spread = splat(<real>(self.smoothing / classes)), right = splat(0)
        cdef vec top, predicted, label, likeliest, exp_sum, log_sum, total, value
        cdef mask counted, matters
        cdef wide loss = splat_wide(0)
        cdef real labels[LANES]
        cdef Index v, first, count, c, i
        for v in range(mine.start, mine.stop):
            first, count = v * LANES, min(<Index>LANES, pixels - v * LANES)
            store(labels, only_first_or(count, splat(0), splat(-1)))
            for i in range(0 if target else count):
                labels[i] = <real>label_of(self, &job.ports[self.port], band.sample, first + i)
            label, top, predicted = load(labels), splat(-math.INFINITY), splat(0)
            counted, likeliest, total = less(splat(-1), label), top, splat(0)
            for c in range(classes):
                fetch(band.y + c * pixels + first + 64)
                claim(band.dy + c * pixels + first + 64)
                store(y + c * LANES, load_some(band.y + c * pixels + first, count))
                track_largest(load(y + c * LANES), c, &top, &predicted)
                if target:
                    value = load_some(target + c * pixels + first, count)
                    track_largest(value, c, &likeliest, &label)
                else:
                    value = vselect(equal(label, splat(<real>c)), splat(1), splat(0))
                value = (keep * value + spread) * splat(<real>self.weights[c])
                store(shares + c * LANES, value)
                total = total + value
            right = right + vselect(counted & equal(label, predicted), splat(1), splat(0))
            if self.logits:
                exp_sum = splat(0)
                for c in range(classes):
                    store(powers + c * LANES, exp_of_negative(load(y + c * LANES) - top))
                    exp_sum = exp_sum + load(powers + c * LANES)
                log_sum, total = log(exp_sum), total / exp_sum
            else:
                top = log_sum = splat(0)
            for c in range(classes):
                # A class that is not the label may have no chance at all, and 0 * inf is NaN.
                matters = counted
                if not target and not self.smoothing:
                    matters = equal(label, splat(<real>c))
                value = load(shares + c * LANES)
                loss = add_products(loss, vselect(matters, value, splat(0)),
                                    vselect(matters, top - load(y + c * LANES) + log_sum, splat(0)))
                value = total * load(powers + c * LANES) - value if self.logits else -value
                store_some(band.dy + c * pixels + first, count,
                           vselect(counted, value * scale, splat(0)))
        band.results[0], band.results[1] = sum_wide(loss), sum_lanes(right)


cdef class PointwiseLoss(LossOp):
    """Compares each output with its own target.

    `weights` has one vector for all outputs, or an entry for each. So has `settings`, which holds
    smooth L1's beta, or the weights of the positive targets.
    """

    cdef Tensor target
    cdef const real[::1] weights, settings
    cdef int kind

    def __init__(self, int kind, Tensor target, const real[::1] weights, const real[::1] settings,
                 *common):
        super().__init__(*common)
        self.kind, self.target, self.weights, self.settings = kind, target, weights, settings
        self.tensors += (target,)

    cdef void visit(self, const Job* job, Band band) noexcept nogil:
        cdef Span mine = share(self.y.size // LANES, band.index, band.count)
        cdef Index weight_step = LANES if self.weights.shape[0] > LANES else 0
        cdef Index setting_step = LANES if self.settings.shape[0] > LANES else 0
        cdef Index channels = self.y.channels, v
        cdef const real* target = at(self.target, job) + (band.sample - job.first) * self.y.size
        cdef const real* weights = &self.weights[0]
        cdef const real* settings = &self.settings[0]
        cdef vec scale = splat(<real>self.scale[0]), y, t, factor, loss, slope
        cdef wide total = splat_wide(0)
        cdef int kind = self.kind
        for v in range(mine.start, mine.stop):
            y, t = load(band.y + v * LANES), load(target + v * LANES)
            if kind == SQUARED_ERROR:
                loss = factor = y - t
                slope = loss + loss
            else:
                factor = load(weights + v * weight_step)
                loss = compare(kind, y, t, load(settings + v * setting_step), &slope)
                slope = slope * factor
            store(band.dy + v * LANES, slope * scale)
            if channels - v * LANES < LANES:
                loss = only_first(channels - v * LANES, loss)
                factor = only_first(channels - v * LANES, factor)
            total = add_products(total, loss, factor)
        band.results[0] = sum_wide(total)


cdef inline vec compare(int kind, vec y, vec t, vec setting, vec* slope) noexcept nogil:
    cdef vec one = splat(1), floor = splat(-100), error = y - t, small, yes, no
    cdef mask near = less(magnitude(error), setting)
    if kind == SMOOTH_L1:  # with a beta of 0, plain L1
        slope[0] = vselect(near, error / setting, sign(error))
        return vselect(near, splat(0.5) * error * slope[0], magnitude(error) - splat(0.5) * setting)
    if kind == BINARY_ENTROPY:  # PyTorch's floors keep both finite at y = 0 and y = 1
        slope[0] = error / vmax(splat(1e-12), y * (one - y))
        return -t * vmax(floor, log(y)) - (one - t) * vmax(floor, log1p(-y))
    small, yes, no = exp_of_negative(-magnitude(y)), setting * t, one - t
    slope[0] = vselect(less(y, splat(0)), no * small - yes, no - yes * small) / (one + small)
    return (no * y + (yes + no) * relu(-y)) + (yes + no) * log1p(small)


cdef class LossTotal(Op):
    """totals = (the reduced loss, the number of classes that were right)"""

    cdef const double[::1] scale
    cdef const double[:, :, ::1] results
    cdef double[::1] totals

    def __init__(self, const double[::1] scale, const double[:, :, ::1] results,
                 double[::1] totals):
        self.scale, self.results, self.totals, self.whole = scale, results, totals, True

    cdef void run(self, const Job* job) noexcept nogil:
        cdef double loss = 0, right = 0
        cdef Index n, band
        if job.part == 0:
            for n in range(job.count):
                for band in range(self.results.shape[1]):
                    loss += self.results[n, band, 0]
                    right += self.results[n, band, 1]
            self.totals[0], self.totals[1] = loss * self.scale[0], right
