# Functions of one value, and their derivatives. `p` and `q` are a function's own arguments.
# Both are inlined, so a constant `function` leaves no branch.

from libc.math cimport NAN

from cnn_ext.vectors.maths cimport (
    bell, clamp, exp, exp_of_negative, expm1_of_negative, log, log1p, normal_cdf, over_sigmoid,
    sigmoid, tanh, vmin,
)
from cnn_ext.vectors.simd cimport (
    at_most, less, magnitude, relu, relu_gradient, splat, vec, vfma, vselect, vsqrt,
)

cpdef enum:
    RELU, LEAKY_RELU, HARDTANH, CLAMP, HARDSIGMOID, HARDSWISH, ELU, SIGMOID, TANH, SILU, GELU
    GELU_TANH, MISH, SOFTPLUS, NEG, ABS, SQRT, RSQRT, EXP, LOG, ACTIVATIONS


cdef inline vec activate(int function, vec x, vec p, vec q) noexcept nogil:
    if function == RELU:
        return relu(x)
    elif function == LEAKY_RELU:
        return vselect(less(splat(0), x), x, x * p)
    elif function == HARDTANH or function == CLAMP:
        return clamp(x, p, q)
    elif function == HARDSIGMOID:
        return hard_sigmoid(x)
    elif function == HARDSWISH:
        return x * hard_sigmoid(x)
    elif function == ELU:
        return vselect(less(splat(0), x), x, p * expm1_of_negative(-magnitude(x)))
    elif function == SIGMOID:
        return sigmoid(x)
    elif function == TANH:
        return tanh(x)
    elif function == SILU:
        return x / over_sigmoid(x)
    elif function == GELU:
        return x * normal_cdf(x, bell(x))
    elif function == GELU_TANH:
        return x / over_sigmoid(gelu_argument(x))
    elif function == MISH:
        return x * mish_gate(exp(vmin(splat(20), x)))
    elif function == SOFTPLUS:
        return relu(x) + log1p(exp_of_negative(-magnitude(x)))
    elif function == NEG:
        return -x
    elif function == ABS:
        return magnitude(x)
    elif function == SQRT:
        return vsqrt(x)
    elif function == RSQRT:
        return splat(1) / vsqrt(x)
    elif function == EXP:
        return exp(x)
    elif function == LOG:
        return log(x)
    return splat(NAN)


cdef inline bint keeps_output(int function) noexcept nogil:
    """Whether its slope is found from y, and not from x."""
    return function in (RELU, SIGMOID, TANH, EXP, SQRT, RSQRT)


cdef inline vec differentiate(int function, vec x, vec dy, vec p, vec q) noexcept nogil:
    """dx, for a kernel that has x at hand."""
    if keeps_output(function) and function != RELU:
        x = activate(function, x, p, q)
    return differentiate_kept(function, x, dy, p, q)


cdef inline vec differentiate_kept(int function, vec kept, vec dy, vec p, vec q) noexcept nogil:
    """dx. `kept` is y or x, as `keeps_output` says."""
    cdef vec s, inner, near
    if function == RELU:
        return relu_gradient(kept, dy)
    elif function == LEAKY_RELU:
        return vselect(less(splat(0), kept), dy, dy * p)
    elif function == HARDTANH:
        return vselect(at_most(kept, p) | at_most(q, kept), splat(0), dy)
    elif function == CLAMP:
        return vselect(at_most(p, kept) & at_most(kept, q), dy, splat(0))
    elif function == HARDSIGMOID:
        return vselect(less(magnitude(kept), splat(3)), dy * splat(1.0 / 6), splat(0))
    elif function == HARDSWISH:
        s = vselect(at_most(splat(3), kept), dy, dy * vfma(kept, splat(1.0 / 3), splat(0.5)))
        return vselect(at_most(kept, splat(-3)), splat(0), s)
    elif function == ELU:
        return vselect(less(splat(0), kept), dy, dy * p * exp_of_negative(-magnitude(kept)))
    elif function == SIGMOID:
        return dy * kept * (splat(1) - kept)
    elif function == TANH:
        return dy * vfma(-kept, kept, splat(1))
    elif function == SILU:
        s = splat(1) / over_sigmoid(kept)
        return dy * s * vfma(kept, splat(1) - s, splat(1))
    elif function == GELU:
        s = bell(kept)
        return dy * vfma(kept * splat(0.3989422804014327), s, normal_cdf(kept, s))
    elif function == GELU_TANH:
        s = splat(1) / over_sigmoid(gelu_argument(kept))
        near = vselect(less(magnitude(kept), splat(100)), kept, splat(0))  # else x² could overflow
        inner = vfma(near * near, splat(3 * 0.07135481627260025), splat(1.5957691216057308))
        return dy * vfma(kept * s * (splat(1) - s), inner, s)
    elif function == MISH:
        near = vmin(splat(20), kept)
        s = exp(near)
        inner = splat(2) / vfma(s, s + splat(2), splat(2))
        return dy * vfma(near * (s * inner), (s + splat(1)) * inner, mish_gate(s))
    elif function == SOFTPLUS:
        return dy * sigmoid(kept)
    elif function == NEG:
        return -dy
    elif function == ABS:
        return dy * sign(kept)
    elif function == SQRT:
        return dy / (kept + kept)
    elif function == RSQRT:
        return dy * splat(-0.5) * kept * kept * kept
    elif function == EXP:
        return dy * kept
    elif function == LOG:
        return dy / kept
    return splat(NAN)


cdef inline vec sign(vec x) noexcept nogil:
    return vselect(less(splat(0), x), splat(1), vselect(less(x, splat(0)), splat(-1), splat(0)))


cdef inline vec hard_sigmoid(vec x) noexcept nogil:
    return clamp(x + splat(3), splat(0), splat(6)) * splat(1.0 / 6)


cdef inline vec gelu_argument(vec x) noexcept nogil:
    """GELU's tanh form is x * sigmoid of this."""
    return x * vfma(x * x, splat(0.07135481627260025), splat(1.5957691216057308))


cdef inline vec mish_gate(vec exp_of_x) noexcept nogil:
    """tanh(log(1 + exp(x))), which is 1 to any precision from x = 20 on."""
    cdef vec n = exp_of_x * (exp_of_x + splat(2))
    return n / (n + splat(2))
