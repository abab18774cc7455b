# Elementary functions of a vector, to within a few units of rounding.

from libc.math cimport M_LN2, M_LOG2E, M_SQRT1_2, erfc

from cnn_ext.vectors.simd cimport (
    LANES, less, load, magnitude, power_of_two, real, splat, store, vec, vfma, vselect,
)


cdef inline vec exp_parts(vec x, vec* scale) noexcept nogil:
    """For x <= 0, returns p such that exp(x) = scale * (1 + p), with scale a power of two."""
    cdef bint single = sizeof(real) == 4
    cdef vec lowest = splat(-87.3 if single else -708.3)
    cdef vec rounder = splat(12582912.0 if single else 6755399441055744.0)  # 1.5 * 2^mantissa bits
    cdef vec k = vfma(x, splat(M_LOG2E), rounder) - rounder
    # x - k ln 2, with ln 2 in two parts so that the first product is exact.
    cdef vec r = vfma(k, splat(0.693359375 - M_LN2), vfma(k, splat(-0.693359375), x))
    cdef vec series = splat(0)
    cdef double coefficient = 1.0 / (5040.0 if single else 6227020800.0)
    cdef int power
    for power in range(7 if single else 13, 0, -1):  # Taylor's series, by Horner's rule
        series = vfma(series, r, splat(coefficient))
        coefficient *= power
    scale[0] = vselect(less(x, lowest), splat(0), power_of_two(k))
    return vselect(less(x, lowest), splat(0), series * r)


cdef inline vec exp_of_negative(vec x) noexcept nogil:
    cdef vec scale
    cdef vec p = exp_parts(x, &scale)
    return vfma(scale, p, scale)


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef vec small = exp_of_negative(-magnitude(x))
    return vselect(less(x, splat(0)), small, splat(1)) / (splat(1) + small)


cdef inline vec tanh(vec x) noexcept nogil:
    cdef vec scale
    cdef vec p = exp_parts(magnitude(x) * splat(-2), &scale)
    cdef vec below_one = vfma(scale, p, scale - splat(1))  # exp(-2|x|) - 1, without cancelling
    cdef vec negative = below_one / (below_one + splat(2))
    return vselect(less(x, splat(0)), negative, -negative)


cdef inline vec bell(vec x) noexcept nogil:
    return exp_of_negative(x * x * splat(-0.5))


cdef inline vec normal_cdf(vec x, vec bell_of_x) noexcept nogil:
    cdef real lanes[LANES]
    cdef vec t, tail
    cdef int i
    if sizeof(real) == 8:
        store(lanes, x)
        for i in range(LANES):
            lanes[i] = 0.5 * erfc(-M_SQRT1_2 * lanes[i])
        return load(lanes)
    # Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
    t = splat(1) / vfma(magnitude(x), splat(0.3275911 * M_SQRT1_2), splat(1))
    tail = vfma(t, splat(1.061405429), splat(-1.453152027))
    tail = vfma(t, vfma(t, vfma(t, tail, splat(1.421413741)), splat(-0.284496736)),
                splat(0.254829592))
    tail = tail * t * splat(0.5) * bell_of_x
    return vselect(less(x, splat(0)), tail, splat(1) - tail)
