# Vector types are declared as scalars so that Cython passes +, -, * and / through to C.

from cnn_ext.engine cimport Index, Job, Tensor


cdef extern from "cnn_ext/vectors/simd.h" nogil:
    ctypedef float real  # double in the float64 build
    ctypedef int real_bits  # an integer of the same size, and a lane of a mask
    ctypedef float vec
    ctypedef double wide
    ctypedef int mask
    ctypedef unsigned int words

    enum:
        LANES
        WIDE_LANES
        TILE_VECTORS

    vec load(const real* source)
    void store(real* target, vec value)
    mask load_bits(const real_bits* source)
    void store_bits(real_bits* target, mask value)
    vec splat(real value)
    vec vfma(vec a, vec b, vec c)
    vec vfma_into(vec a, vec b, vec total)
    vec vsqrt(vec value)
    vec vmax(vec a, vec b)
    vec vmin(vec a, vec b)
    vec magnitude(vec value)
    void fence()
    real* opaque(const real* pointer)
    void fetch(const real* line)
    void claim(real* line)
    real lane(vec value, int index)
    mask less(vec a, vec b)
    mask at_most(vec a, vec b)
    mask equal(vec a, vec b)
    mask either_nan(vec a, vec b)
    vec nan_where(mask where, vec value)
    vec vselect(mask where, vec yes, vec no)
    vec power_of_two(vec exponent)
    words count_from(unsigned int first)
    vec to_reals(words value)
    vec interleave(vec a, vec b, int run, int odd)
    wide load_widened(const real* source)
    wide load_wide(const double* source)
    void store_wide(double* target, wide value)
    wide fma_wide(wide a, wide b, wide c)
    wide splat_wide(double value)


cdef inline real* at(Tensor tensor, const Job* job) noexcept nogil:
    """The job's first sample of a tensor."""
    if tensor.borrowed:
        return <real*>tensor.borrowed + job.first * tensor.size
    if tensor.local:
        return <real*>(tensor.data + job.thread * tensor.thread_step)
    return <real*>tensor.data + job.first * tensor.size


cdef inline real* sums_at(Tensor sums, const Job* job) noexcept nogil:
    """The partial sums that belong to this job."""
    return <real*>sums.data + (job.group * job.parts + job.part) * sums.size


cdef inline Index vectors_in(Index reals) noexcept nogil:
    return (reals + LANES - 1) // LANES


cdef inline Index whole_vectors(Index reals) noexcept nogil:
    return vectors_in(reals) * LANES


cdef inline vec only_first(Index count, vec values) noexcept nogil:
    """Zero from lane `count` on, whatever was there."""
    return vselect(less(to_reals(count_from(0)), splat(<real>count)), values, splat(0))


cdef inline Index vector_start(Index v, Index pitch) noexcept nogil:
    """Where vector v of `pitch` reals begins. Without padding, the last overlaps the one before."""
    return min(v * LANES, pitch - LANES)


cdef inline vec unshared(Index v, Index pitch, vec values) noexcept nogil:
    """Zero in the lanes of that overlap, so that nothing is added twice."""
    cdef Index overlap = v * LANES - vector_start(v, pitch)
    return vselect(less(to_reals(count_from(0)), splat(<real>overlap)), splat(0), values)


cdef inline vec relu(vec x) noexcept nogil:
    return vmax(splat(0), x)  # keeps NaN


cdef inline vec relu_gradient(vec y, vec dy) noexcept nogil:
    return vselect(at_most(y, splat(0)), splat(0), dy)


cdef inline vec if_any_winner(vec winner, vec dy) noexcept nogil:
    return vselect(equal(winner, winner), dy, splat(0))


cdef inline vec fold(vec a, vec b, int run) noexcept nogil:
    return interleave(a, b, run, 0) + interleave(a, b, run, 1)


cdef inline vec sum_each(vec a, vec b, vec c, vec d) noexcept nogil:
    """The sums of four vectors' lanes, in lanes 0 to 3."""
    cdef vec total = fold(fold(a, b, 1), fold(c, d, 1), 2)
    if LANES > 4:
        total = fold(total, total, 4)
    if LANES > 8:
        total = fold(total, total, 8)
    return total


cdef inline real sum_lanes(vec values) noexcept nogil:
    return lane(sum_each(values, values, values, values), 0)
