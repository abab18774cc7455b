# A lone activation with only two slopes. Its backward pass needs one bit of each value,
# which spares a copy of x. Each lane gathers the bits of a run of vectors.

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.ops.activations cimport (
    HARDSIGMOID, HARDTANH, LEAKY_RELU, RELU, activate, differentiate,
)
from cnn_ext.vectors.simd cimport (
    LANES, at, equal, load, load_bits, mask, real, real_bits, splat, store, store_bits, vec,
    vector_start, vectors_in, vselect,
)

cpdef enum:
    SLOPE_RUN = 30  # vectors whose bits fit a lane


cdef class Slopes(Op):
    """y and `sides` from x or, `backward`, dx from dy and `sides`. A bit marks an outer slope."""

    cdef Tensor source, sides, target
    cdef int function
    cdef real p, q
    cdef bint backward

    def __init__(self, Tensor source, Tensor sides, Tensor target, int function, real p, real q,
                 bint backward):
        self.source, self.sides, self.target = self.tensors = source, sides, target
        self.function, self.p, self.q, self.backward = function, p, q, backward
        self.max_parts = ceil_div(vectors_in(source.size), SLOPE_RUN)
        self.cost = 6.0 * source.count * source.size / LANES

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.max_parts, job.part, job.parts)
        cdef Index n = mine.start // self.max_parts, run = mine.start % self.max_parts, _
        for _ in range(mine.start, mine.stop):
            if self.backward:
                visit(self, job, n, run, self.function, True)
            elif self.function == LEAKY_RELU:
                visit(self, job, n, run, LEAKY_RELU, False)
            elif self.function == RELU:
                visit(self, job, n, run, RELU, False)
            elif self.function == HARDTANH:
                visit(self, job, n, run, HARDTANH, False)
            else:
                visit(self, job, n, run, HARDSIGMOID, False)
            run += 1
            if run == self.max_parts:
                n, run = n + 1, 0


cdef inline void visit(Slopes op, const Job* job, Index n, Index run, int function,
                       bint backward) noexcept nogil:
    cdef Index size = op.source.size, v, i
    cdef const real* source = at(op.source, job) + n * size
    cdef real* target = at(op.target, job) + n * size
    cdef real_bits* sides = <real_bits*>at(op.sides, job) + n * op.sides.size + run * LANES
    cdef vec p = splat(op.p), q = splat(op.q), zero = splat(0), value, outer
    cdef vec slope = splat(1.0 / 6 if function == HARDSIGMOID else 1)
    cdef Span vectors = Span(run * SLOPE_RUN, min((run + 1) * SLOPE_RUN, vectors_in(size)))
    cdef int lane_bits = 8 * sizeof(real)
    cdef mask bits = <mask>zero
    if backward:  # the first vector's bit goes to the top
        bits = load_bits(sides) << <int>(lane_bits - (vectors.stop - vectors.start))
    for v in range(vectors.start, vectors.stop):
        i = vector_start(v, size)
        value = load(source + i)
        if backward:
            outer = value * p if function == LEAKY_RELU else zero
            store(target + i, vselect(bits >> lane_bits - 1, outer, value * slope))
            bits = bits << 1
        else:
            store(target + i, activate(function, value, p, q))
            outer = p if function == LEAKY_RELU else zero
            bits = (bits << 1) - equal(differentiate(function, value, splat(1), p, q), outer)
    if not backward:
        store_bits(sides, bits)
