# Losses. Each writes dy and, for every sample, its loss and whether it was classified right.
# `scale[0]` turns a sum into the reduction that was asked for; Python sets it before each run.

from libc.math cimport exp, fabs, log, log1p
from libc.stdint cimport int64_t

from cnn_ext.engine cimport Index, Job, Op, Port, Tensor
from cnn_ext.ops.activation cimport softmax_row
from cnn_ext.vectors.simd cimport at, real

cpdef enum:
    SQUARED_ERROR, BINARY_ENTROPY, BINARY_ENTROPY_OF_LOGITS


cdef class LossOp(Op):
    cdef Tensor y, dy
    cdef const double[::1] scale, weights
    cdef double[:, ::1] results

    def __init__(self, Tensor y, Tensor dy, const double[::1] scale or None, double[:, ::1] results,
                 const double[::1] weights):
        self.y, self.dy, self.tensors = y, dy, (y, dy)
        self.scale, self.results, self.weights = scale, results, weights
        self.cost = y.count * (100.0 + 10 * y.size)


cdef class CrossEntropy(LossOp):
    """With p = softmax(y) and t the smoothed, weighted one-hot target:

    loss = -sum(t * log p)        dy = sum(t) * p - t
    """

    cdef Index port
    cdef int64_t ignored
    cdef double smoothing

    def __init__(self, Index port, double smoothing, int64_t ignored, *common):
        super().__init__(*common)
        self.port, self.smoothing, self.ignored = port, smoothing, ignored

    cdef void run(self, const Job* job) noexcept nogil:
        cdef const Port* port = &job.ports[self.port]
        cdef Index n
        for n in range(job.count if job.part == 0 else 0):
            self.sample(at(self.y, job) + n * self.y.size, at(self.dy, job) + n * self.y.size,
                        (<int64_t*>port.data)[(job.first + n) * port.steps[0]],
                        &self.results[job.first + n, 0])

    cdef void sample(self, const real* y, real* dy, int64_t label, double* result) noexcept nogil:
        cdef Index classes = self.y.channels, c, first_largest = 0
        cdef double spread = self.smoothing / classes, total = 0, loss = 0, target, log_sum
        cdef real largest
        if label == self.ignored or not 0 <= label < classes:
            result[0], result[1] = 0, 0
            for c in range(classes):
                dy[c] = 0
            return
        log_sum = log(softmax_row(y, dy, classes, &largest))
        cdef double own = (1 - self.smoothing) * self.weights[label]
        loss, total = own * (<double>largest - y[label] + log_sum), own
        if spread:
            for c in range(classes):
                loss += spread * self.weights[c] * (<double>largest - y[c] + log_sum)
                total += spread * self.weights[c]
        for c in range(classes - 1, -1, -1):
            target = spread * self.weights[c] + (own if c == label else 0)
            dy[c] = <real>((total * dy[c] - target) * self.scale[0])
            if y[c] == largest:
                first_largest = c
        result[0], result[1] = loss, first_largest == label


cdef class PointwiseLoss(LossOp):
    """Compares each output with its own target. Weights are per channel."""

    cdef Tensor target
    cdef const double[::1] positive_weights
    cdef int kind

    def __init__(self, int kind, Tensor target, const double[::1] positive_weights, *common):
        super().__init__(*common)
        self.kind, self.target, self.positive_weights = kind, target, positive_weights
        self.tensors += (target,)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef const real* y = at(self.y, job)
        cdef const real* target = at(self.target, job)
        cdef real* dy = at(self.dy, job)
        cdef Index n, pixel, c, i
        cdef double total, slope
        for n in range(job.count if job.part == 0 else 0):
            total = 0
            for pixel in range(self.y.height * self.y.width):
                for c in range(self.y.channels):
                    i = n * self.y.size + pixel * self.y.pitch + c
                    total += self.weights[c] * compare(self.kind, y[i], target[i],
                                                       self.positive_weights[c], &slope)
                    dy[i] = <real>(slope * self.weights[c] * self.scale[0])
            self.results[job.first + n, 0] = total


cdef inline double compare(int kind, double y, double t, double positive,
                           double* slope) noexcept nogil:
    cdef double small, weight
    if kind == SQUARED_ERROR:
        slope[0] = 2 * (y - t)
        return (y - t) * (y - t)
    if kind == BINARY_ENTROPY:  # PyTorch's floors keep both finite at y = 0 and y = 1
        slope[0] = (y - t) / at_least(y * (1 - y), 1e-12)
        return -t * at_least(log(y), -100) - (1 - t) * at_least(log1p(-y), -100)
    small, weight = exp(-fabs(y)), 1 + (positive - 1) * t
    slope[0] = weight * (small if y < 0 else 1) / (1 + small) - positive * t
    return (1 - t) * y + weight * (log1p(small) + at_least(-y, 0))


cdef inline double at_least(double value, double floor) noexcept nogil:
    return floor if value < floor else value  # keeps NaN


cdef class LossTotal(Op):
    """totals = (the reduced loss, the number of samples classified right)"""

    cdef const double[::1] scale
    cdef const double[:, ::1] results
    cdef double[::1] totals

    def __init__(self, const double[::1] scale or None, const double[:, ::1] results,
                 double[::1] totals):
        self.scale, self.results, self.totals, self.whole = scale, results, totals, True

    cdef void run(self, const Job* job) noexcept nogil:
        cdef double loss = 0, right = 0
        cdef Index n
        if job.part == 0:
            for n in range(job.count):
                loss += self.results[n, 0]
                right += self.results[n, 1]
            self.totals[0], self.totals[1] = loss * self.scale[0], right
