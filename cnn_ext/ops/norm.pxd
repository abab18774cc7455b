# The formulas that the normalisations share.

from libc.math cimport sqrt

from cnn_ext.engine cimport Index, Span, Tensor, ceil_div, share
from cnn_ext.vectors.simd cimport (
    LANES, WIDE_LANES, fma_wide, lane, load, load_widened, real, splat, splat_wide, sum_each,
    unshared, vec, vectors_in, vfma, wide,
)

cpdef enum:
    MEAN, INVERSE_STD, SCALE, SHIFT, MEAN_DY, MEAN_DY_XHAT, XHAT_ERROR, NORM_TABLE_ROWS

cdef enum:
    ORIGIN, DEVIATIONS, SQUARES, COUNT, MOMENT_ROWS

cdef enum:
    PLANE_RUN = 2048  # a longer sum in single precision would lose accuracy
    CHAINS = 4  # of sums, so that none waits for its last addition

cdef struct Sums:
    double plain, weighted

cdef struct Spread:
    double mean, variance, inverse_std

cdef struct Moments:
    wide deviations, squares


# One vector's worth of columns of the table.
cdef struct Channels:
    vec mean, inverse_std, scale, shift, mean_dy, mean_dy_xhat


cdef inline Tensor doubles(Index count):
    return Tensor(1, count * sizeof(double) // sizeof(real))


cdef inline void add_pixel(Moments* sums, const real* x, const wide* origin) noexcept nogil:
    cdef wide deviation
    cdef int half
    for half in range(LANES // WIDE_LANES):
        # A subtraction, but on the FMA units: the adders are the busier.
        deviation = fma_wide(origin[half], splat_wide(-1), load_widened(x + half * WIDE_LANES))
        sums[half].deviations = sums[half].deviations + deviation
        sums[half].squares = fma_wide(deviation, deviation, sums[half].squares)


cdef inline void merge_moments(double* total, const double* other, Index pitch,
                               double count) noexcept nogil:
    """Add a column of sums over `count` values to another, moving it to that one's origin."""
    cdef double moved = other[ORIGIN * pitch] - total[ORIGIN * pitch]
    total[SQUARES * pitch] += other[SQUARES * pitch] + moved * (
        2 * other[DEVIATIONS * pitch] + count * moved)
    total[DEVIATIONS * pitch] += other[DEVIATIONS * pitch] + count * moved


cdef inline double merge_sets(double* total, Index sets, Index pitch) noexcept nogil:
    """Into the first. Returns how many values a column then has."""
    cdef const double* other
    cdef double count = total[COUNT * pitch]
    cdef Index i, c
    for i in range(1, sets):
        other = total + i * MOMENT_ROWS * pitch
        count += other[COUNT * pitch]
        for c in range(pitch):
            merge_moments(total + c, other + c, pitch, other[COUNT * pitch])
    return count


cdef inline Spread spread_of(const double* sums, Index pitch, double count,
                             double eps) noexcept nogil:
    cdef double moved = sums[DEVIATIONS * pitch] / count
    cdef double variance = sums[SQUARES * pitch] / count - moved * moved
    return spread_with(sums[ORIGIN * pitch] + moved, 0 if variance < 0 else variance, eps)


cdef inline Spread spread_with(double mean, double variance, double eps) noexcept nogil:
    return Spread(mean, variance, 1 / sqrt(variance + eps))


cdef inline void fill_column(real* table, Index pitch, Spread spread, real gamma,
                             real beta) noexcept nogil:
    cdef real mean = <real>spread.mean, scale = <real>(spread.inverse_std * gamma)
    table[MEAN * pitch], table[INVERSE_STD * pitch] = mean, <real>spread.inverse_std
    # The second term makes up for rounding the mean, which matters where x barely varies.
    table[SCALE * pitch], table[SHIFT * pitch] = scale, <real>(beta + (mean - spread.mean) * scale)
    table[XHAT_ERROR * pitch] = <real>((spread.mean - mean) * spread.inverse_std)


cdef inline Channels channels_of(const real* table, Index pitch, bint single=False) noexcept nogil:
    """The columns from `table` on or, if `single`, that one in every lane."""
    cdef vec rows[NORM_TABLE_ROWS]
    cdef Channels c
    cdef int row
    for row in range(NORM_TABLE_ROWS):
        if single:
            rows[row] = splat(table[row * pitch])
        else:
            rows[row] = load(table + row * pitch)
    c.mean, c.inverse_std = rows[<int>MEAN], rows[<int>INVERSE_STD]
    c.scale, c.shift = rows[<int>SCALE], rows[<int>SHIFT]
    c.mean_dy, c.mean_dy_xhat = rows[<int>MEAN_DY], rows[<int>MEAN_DY_XHAT]
    return c


cdef inline vec xhat(Channels c, vec x) noexcept nogil:
    return (x - c.mean) * c.inverse_std


cdef inline vec normalised(Channels c, vec x) noexcept nogil:
    return vfma(x - c.mean, c.scale, c.shift)


cdef inline vec less_means(Channels c, vec x, vec dy) noexcept nogil:
    """dy - dbeta / m - xhat * dgamma / m"""
    return vfma(xhat(c, x), -c.mean_dy_xhat, dy - c.mean_dy)


cdef inline void add_terms(vec* sums, const real* x, const real* dy, Index i,
                           Channels c) noexcept nogil:
    cdef vec standard = xhat(c, load(x + i)), term = load(dy + i) if dy else standard
    sums[0], sums[1] = sums[0] + term, vfma(term, standard, sums[1])


cdef inline Sums sums_of(const real* x, const real* dy, Index length, Channels c) noexcept nogil:
    """Of dy and of dy * xhat or, without dy, of xhat and of its square."""
    cdef Index runs = ceil_div(length, PLANE_RUN), size, whole, i, v
    cdef Sums sums = Sums(0, 0)
    cdef Span run
    cdef vec chains[CHAINS][2]
    cdef vec total
    cdef int k
    for i in range(runs):
        run = share(length, i, runs)
        size = run.stop - run.start
        whole = vectors_in(size) - 1
        for k in range(CHAINS):
            chains[k][0] = chains[k][1] = splat(0)
        add_terms(chains[0], x, dy, run.stop - LANES, c)
        for k in range(2):
            chains[0][k] = unshared(whole, size, chains[0][k])
        for v in range(whole // CHAINS):
            for k in range(CHAINS):
                add_terms(chains[k], x, dy, run.start + (v * CHAINS + k) * LANES, c)
        for v in range(whole - whole % CHAINS, whole):
            add_terms(chains[0], x, dy, run.start + v * LANES, c)
        for k in range(1, CHAINS):
            chains[0][0], chains[0][1] = chains[0][0] + chains[k][0], chains[0][1] + chains[k][1]
        total = sum_each(chains[0][0], chains[0][1], chains[0][0], chains[0][1])
        sums.plain, sums.weighted = sums.plain + lane(total, 0), sums.weighted + lane(total, 1)
    return sums
