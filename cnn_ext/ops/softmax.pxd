from libc.math cimport INFINITY

from cnn_ext.engine cimport Index
from cnn_ext.vectors.maths cimport exp_of_negative, largest_lane, only_first_or
from cnn_ext.vectors.simd cimport (
    LANES, lane, load, only_first, real, splat, store, sum_lanes, vec, vectors_in, vmax,
)


cdef inline vec largest_of(const real* x, Index count) noexcept nogil:
    cdef vec top = splat(-INFINITY)
    cdef Index v
    for v in range(vectors_in(count)):
        top = vmax(top, only_first_or(count - v * LANES, load(x + v * LANES), splat(-INFINITY)))
    return largest_lane(top)


cdef inline real exponentials(const real* x, real* y, Index count, real* largest) noexcept nogil:
    """y = exp(x - largest), which cannot overflow. Returns their sum."""
    cdef vec top = largest_of(x, count), total = splat(0), value
    cdef Index v
    for v in range(vectors_in(count)):
        value = only_first(count - v * LANES, exp_of_negative(load(x + v * LANES) - top))
        store(y + v * LANES, value)
        total = total + value
    largest[0] = lane(top, 0)
    return sum_lanes(total)
