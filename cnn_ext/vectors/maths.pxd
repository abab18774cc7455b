# Elementary functions of a vector, to within a few units of rounding.

from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_SQRT1_2, erfc

from cnn_ext.engine cimport Index
from cnn_ext.vectors.simd cimport (
    LANES, count_from, either_nan, equal, interleave, less, load, magnitude, mask, nan_where,
    power_of_two, real, splat, store, to_reals, vec, vfma, vmax, vselect,
)


cdef extern from "cnn_ext/vectors/lanes.h" nogil:
    vec vmin(vec a, vec b)
    vec load_each(const real* source, const Py_ssize_t* places)
    vec permute(vec value, mask lanes)
    vec permute_halves(vec value, mask lanes)
    vec load_halves(const real* low, const real* high)
    mask to_whole_numbers(vec value)


cdef inline vec exp_parts(vec x, vec* scale) noexcept nogil:
    """For x <= 0, returns p such that exp(x) = scale * (1 + p), with scale a power of two."""
    cdef bint single = sizeof(real) == 4
    cdef vec lowest = splat(-87.3 if single else -708.3)
    cdef vec rounder = splat(12582912.0 if single else 6755399441055744.0)  # 1.5 * 2^mantissa bits
    cdef vec k = vfma(x, splat(M_LOG2E), rounder) - rounder
    # x - k ln 2, with ln 2 in two parts so that the first product is exact.
    cdef vec r = vfma(k, splat(0.693359375 - M_LN2), vfma(k, splat(-0.693359375), x))
    cdef double coefficient = 1.0 / (5040.0 if single else 6227020800.0)
    cdef vec series = splat(coefficient)
    cdef int power
    for power in range(7 if single else 13, 1, -1):  # Taylor's series, by Horner's rule
        coefficient *= power
        series = vfma(series, r, splat(coefficient))
    scale[0] = vselect(less(x, lowest), splat(0), power_of_two(k))
    return vselect(less(x, lowest), splat(0), series * r)


cdef inline vec exp_of_negative(vec x) noexcept nogil:
    cdef vec scale
    cdef vec p = exp_parts(x, &scale)
    return vfma(scale, p, scale)


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef vec small = exp_of_negative(-magnitude(x))
    return vselect(less(x, splat(0)), small, splat(1)) / (splat(1) + small)


cdef inline vec expm1_of_negative(vec x) noexcept nogil:
    """exp(x) - 1, without cancelling."""
    cdef vec scale
    cdef vec p = exp_parts(x, &scale)
    return vfma(scale, p, scale - splat(1))


cdef inline vec tanh(vec x) noexcept nogil:
    cdef vec below_one = expm1_of_negative(magnitude(x) * splat(-2))
    cdef vec negative = below_one / (below_one + splat(2))
    return vselect(less(x, splat(0)), negative, -negative)


cdef inline vec bell(vec x) noexcept nogil:
    return exp(x * x, -0.5)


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


cdef inline vec exp_factors(vec x, double rate, vec* scale) noexcept nogil:
    """exp(rate * x) is the result times `scale`, for any x, in half the steps of `exp_parts`.

    That is 2^f * 2^k, with k whole. It is within 2e-7 + |rate * x| * 2e-8 of itself, and infinite
    from 88.4 on, which is 0.3 sooner than it need be.
    """
    if sizeof(real) == 8:
        scale[0] = exp_of_negative(vmin(splat(700), x * splat(0.5 * rate)))
        return scale[0]
    x = clamp(x, splat(min(-88 / rate, 89 / rate)), splat(max(-88 / rate, 89 / rate)))
    cdef vec rounder = splat(12582912.0 + 127)  # the sum's low bits are then the exponent's field
    cdef vec rounded = vfma(x, splat(rate * M_LOG2E), rounder)
    cdef vec f = vfma(x, splat(rate * M_LOG2E), rounder - rounded)
    scale[0] = <vec>(<mask>rounded << 23)
    # The polynomial with the least relative error from -1/2 to 1/2.
    cdef vec power = vfma(f, vfma(f, splat(0.001326472721), splat(0.009671512812)),
                          splat(0.05550733745))
    return vfma(f, vfma(f, vfma(f, power, splat(0.2402224208)), splat(0.6931469776)), splat(1))


cdef inline vec exp(vec x, double rate=1) noexcept nogil:
    cdef vec scale
    cdef vec power = exp_factors(x, rate, &scale)
    return power * scale


cdef inline vec over_sigmoid(vec x) noexcept nogil:
    """1 + exp(-x)"""
    cdef vec scale
    cdef vec power = exp_factors(x, -1, &scale)
    return vfma(power, scale, splat(1))


cdef inline vec log(vec x) noexcept nogil:
    """With x = 2^k m, m near 1 and s = (m - 1) / (m + 1): k ln 2 + 2 (s + s³/3 + s⁵/5 + ...)."""
    cdef bint single = sizeof(real) == 4
    cdef int mantissa_bits = 23 if single else 52, term
    cdef vec rounder = splat(12582912.0 if single else 6755399441055744.0)
    cdef mask whole = (<mask>magnitude(x) - <mask>splat(M_SQRT1_2)) >> mantissa_bits
    cdef vec k = <vec>(<mask>rounder + whole) - rounder
    cdef vec m = <vec>(<mask>magnitude(x) - (whole << mantissa_bits))
    cdef vec s = (m - splat(1)) / (m + splat(1)), series = splat(0)
    for term in range(4 if single else 10, -1, -1):
        series = vfma(series, s * s, splat(2.0 / (2 * term + 1)))
    series = vselect(less(x, splat(INFINITY)), vfma(k, splat(M_LN2), series * s), x)
    return nan_where(less(x, splat(0)), vselect(equal(x, splat(0)), splat(-INFINITY), series))


cdef inline vec log1p(vec x) noexcept nogil:
    """log(1 + x) for a finite x. The second term makes up for rounding 1 + x."""
    cdef vec total = splat(1) + x
    return log(total) + (x - (total - splat(1))) / vmax(splat(0.5), total)


cdef inline vec clamp(vec x, vec low, vec high) noexcept nogil:
    return vmin(high, vmax(low, x))  # keeps NaN


cdef inline vec maximum(vec a, vec b) noexcept nogil:
    return nan_where(either_nan(a, b), vmax(a, b))


cdef inline vec only_first_or(Index count, vec values, vec other) noexcept nogil:
    """`other` from lane `count` on."""
    return vselect(less(to_reals(count_from(0)), splat(<real>count)), values, other)


cdef inline vec larger_neighbour(vec values, int run) noexcept nogil:
    if run >= LANES:
        return values
    return vmax(interleave(values, values, run, 0), interleave(values, values, run, 1))


cdef inline vec largest_lane(vec values) noexcept nogil:
    """In every lane. A NaN may be passed over."""
    values = larger_neighbour(larger_neighbour(values, 1), 2)
    return larger_neighbour(larger_neighbour(values, 4), 8)
