# Functions of one value at a time, the sum of two tensors, and softmax.

from libc.math cimport INFINITY

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.vectors.maths cimport bell, exp_of_negative, normal_cdf, sigmoid, tanh
from cnn_ext.vectors.simd cimport (
    LANES, at, at_most, less, load, magnitude, only_first, real, relu, relu_gradient, splat, store,
    sum_lanes, vec, vectors_in, vfma, vselect,
)
from cnn_ext.vectors.sums cimport PixelOp

cpdef enum:
    RELU, LEAKY_RELU, RELU6, SIGMOID, TANH, SILU, GELU, GELU_TANH, ADD, ADD_RELU


cdef inline vec gelu_argument(vec x) noexcept nogil:
    """GELU's tanh form is x * sigmoid of this."""
    return x * vfma(x * x, splat(0.07135481627260025), splat(1.5957691216057308))


cdef inline vec activate(int kind, vec x, vec other, vec slope) noexcept nogil:
    if kind == RELU:
        return relu(x)
    if kind == LEAKY_RELU:
        return vselect(less(splat(0), x), x, x * slope)
    if kind == RELU6:
        return vselect(less(splat(6), x), splat(6), relu(x))
    if kind == SIGMOID:
        return sigmoid(x)
    if kind == TANH:
        return tanh(x)
    if kind == SILU:
        return x * sigmoid(x)
    if kind == GELU:
        return x * normal_cdf(x, bell(x))
    if kind == GELU_TANH:
        return x * sigmoid(gelu_argument(x))
    if kind == ADD:
        return x + other
    return relu(x + other)


cdef inline vec differentiate(int kind, vec kept, vec dy, vec slope) noexcept nogil:
    """dx. `kept` is y for ReLU, sigmoid and tanh, and x for the others."""
    cdef vec s, inner, near
    if kind == RELU:
        return relu_gradient(kept, dy)
    if kind == LEAKY_RELU:
        return vselect(less(splat(0), kept), dy, dy * slope)
    if kind == RELU6:
        return vselect(at_most(splat(6), kept), splat(0), relu_gradient(kept, dy))
    if kind == SIGMOID:
        return dy * kept * (splat(1) - kept)
    if kind == TANH:
        return dy * vfma(-kept, kept, splat(1))
    if kind == SILU:
        s = sigmoid(kept)
        return dy * s * vfma(kept, splat(1) - s, splat(1))
    if kind == GELU:
        s = bell(kept)
        return dy * vfma(kept * splat(0.3989422804014327), s, normal_cdf(kept, s))
    s = sigmoid(gelu_argument(kept))
    near = vselect(less(magnitude(kept), splat(100)), kept, splat(0))  # else x² could overflow
    inner = vfma(near * near, splat(3 * 0.07135481627260025), splat(1.5957691216057308))
    return dy * vfma(kept * s * (splat(1) - s), inner, s)


cdef inline void map_vectors(int kind, bint backward, const real* a, const real* b, real* out,
                             Span vectors, real slope) noexcept nogil:
    cdef Index v
    if backward:
        for v in range(vectors.start, vectors.stop):
            store(out + v * LANES,
                  differentiate(kind, load(a + v * LANES), load(b + v * LANES), splat(slope)))
    else:
        for v in range(vectors.start, vectors.stop):
            store(out + v * LANES,
                  activate(kind, load(a + v * LANES), load(b + v * LANES), splat(slope)))


cdef class Pointwise(Op):
    """out = activate(a, b) or, `backward`, out = differentiate(kept=a, dy=b)."""

    cdef Tensor a, b, out
    cdef int kind
    cdef bint backward
    cdef real slope

    def __init__(self, int kind, bint backward, Tensor a, Tensor b, Tensor out, real slope=0):
        self.kind, self.backward, self.slope = kind, backward, slope
        self.a, self.b, self.out, self.tensors = a, b, out, (a, b, out)
        self.cost = (15.0 if SIGMOID <= kind <= GELU_TANH else 2.0) * a.count * a.size / LANES
        self.max_parts = max(1, a.size // 1024)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.a.size // LANES, job.part, job.parts)
        cdef const real* a = at(self.a, job)
        cdef const real* b = at(self.b, job)
        cdef real* out = at(self.out, job)
        # A constant kind gives each function a loop with no branch in it.
        if self.kind == RELU:
            map_vectors(RELU, self.backward, a, b, out, mine, 0)
        elif self.kind == LEAKY_RELU:
            map_vectors(LEAKY_RELU, self.backward, a, b, out, mine, self.slope)
        elif self.kind == RELU6:
            map_vectors(RELU6, self.backward, a, b, out, mine, 0)
        elif self.kind == SIGMOID:
            map_vectors(SIGMOID, self.backward, a, b, out, mine, 0)
        elif self.kind == TANH:
            map_vectors(TANH, self.backward, a, b, out, mine, 0)
        elif self.kind == SILU:
            map_vectors(SILU, self.backward, a, b, out, mine, 0)
        elif self.kind == GELU:
            map_vectors(GELU, self.backward, a, b, out, mine, 0)
        elif self.kind == GELU_TANH:
            map_vectors(GELU_TANH, self.backward, a, b, out, mine, 0)
        elif self.kind == ADD:
            map_vectors(ADD, False, a, b, out, mine, 0)
        else:
            map_vectors(ADD_RELU, False, a, b, out, mine, 0)


cdef real softmax_row(const real* x, real* y, Index count, real* largest) noexcept nogil:
    """y = softmax(x). Returns the sum of exp(x - largest)."""
    cdef vec total = splat(0), value
    cdef real top = -INFINITY, result
    cdef Index v
    for v in range(count):
        top = max(top, x[v])
    for v in range(vectors_in(count)):
        value = only_first(count - v * LANES, exp_of_negative(load(x + v * LANES) - splat(top)))
        store(y + v * LANES, value)
        total = total + value
    result, largest[0] = sum_lanes(total), top
    for v in range(vectors_in(count)):
        store(y + v * LANES, load(y + v * LANES) / splat(result))
    return result


cdef class SoftmaxForward(PixelOp):
    cdef Tensor y

    def __init__(self, Tensor x, Tensor y):
        super().__init__((x, y), 40)
        self.y = y

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef Index i
        cdef real largest
        for i in range(pixels):
            softmax_row(at(self.x, job) + offset + i * self.x.pitch,
                        at(self.y, job) + offset + i * self.x.pitch, self.x.channels, &largest)


cdef class SoftmaxBackward(PixelOp):
    """dx = y * (dy - sum(dy * y))"""

    cdef Tensor dy, dx

    def __init__(self, Tensor y, Tensor dy, Tensor dx):
        super().__init__((y, dy, dx), 8)
        self.dy, self.dx = dy, dx

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* y = at(self.x, job) + offset
        cdef const real* dy = at(self.dy, job) + offset
        cdef real* dx = at(self.dx, job) + offset
        cdef Index channels = self.x.channels, i, v, c
        cdef vec total
        for i in range(pixels):
            total = splat(0)
            for v in range(vectors_in(channels)):
                c = i * self.x.pitch + v * LANES
                total = total + only_first(channels - v * LANES, load(y + c) * load(dy + c))
            total = splat(sum_lanes(total))
            for v in range(vectors_in(channels)):
                c = i * self.x.pitch + v * LANES
                store(dx + c, load(y + c) * (load(dy + c) - total))
