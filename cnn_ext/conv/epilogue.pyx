# What a convolution does to its sums while they are in registers, or at least in cache.

from libc.math cimport INFINITY

from cnn_ext.ops.activations cimport CLAMP, GELU, HARDSWISH, HARDTANH, RELU, SILU, activate
from cnn_ext.tile.tile cimport finished
from cnn_ext.vectors.simd cimport LANES, load, splat, store, vec


cdef class Epilogue:
    """y = activation(sums + bias + residual), with `activation`, p and q as in activations.pxd.

    If `pooled`, a 2×2 max-pool comes before the activation, which is then ReLU or none, and there
    is no residual. `argmax` gets each maximum's place in its window, as in MaxPoolForward.
    """

    def __init__(self, const real[::1] bias=None, Tensor residual=None, int activation=-1,
                 real p=0, real q=0, bint pooled=False, Tensor argmax=None):
        self.bias, self.residual, self.pooled, self.argmax = bias, residual, pooled, argmax
        self.activation, self.p, self.q = activation, p, q
        self.tensors = tuple([tensor for tensor in (residual, argmax) if tensor is not None])
        if bias is not None:
            self.finish.bias = &bias[0]
        self.finish.clamps = activation in (RELU, HARDTANH, CLAMP)
        self.finish.low = 0 if activation == RELU else p
        self.finish.high = INFINITY if activation == RELU else q
        self.late = activation >= 0 and not self.finish.clamps

    cdef void run_late(self, real* y, Index pixels, Index step, Span channels) noexcept nogil:
        """In place, on pixels that are `step` apart. The commonest have loops with no branch."""
        cdef Index _, length = channels.stop - channels.start
        if length == step:
            pixels, length = 1, pixels * length
        y += channels.start
        for _ in range(pixels):
            if self.activation == SILU:
                activate_row(SILU, y, length, self.p, self.q)
            elif self.activation == HARDSWISH:
                activate_row(HARDSWISH, y, length, self.p, self.q)
            elif self.activation == GELU:
                activate_row(GELU, y, length, self.p, self.q)
            else:
                activate_row(self.activation, y, length, self.p, self.q)
            y += step

    cdef void apply(self, Tensor target, real* y, Index pixels, const Job* job) noexcept nogil:
        """All of it but a pool, for neighbouring pixels whose bare sums are stored."""
        cdef Finish finish = finish_at(self, target, y, 0, job)
        cdef Index pixel, v, i
        cdef vec value
        for pixel in range(pixels if finish.bias or finish.addend or finish.clamps else 0):
            for v in range(target.pitch // LANES):
                i = pixel * target.pitch + v * LANES
                value = load(y + i) + load(finish.bias + v * LANES) if finish.bias else load(y + i)
                store(y + i, finished(&finish, value, i))
        if self.late:
            self.run_late(y, pixels, target.pitch, Span(0, target.pitch))


cdef inline void activate_row(int function, real* y, Index length, real p, real q) noexcept nogil:
    cdef Index v
    for v in range(length // LANES):
        store(y + v * LANES, activate(function, load(y + v * LANES), splat(p), splat(q)))
