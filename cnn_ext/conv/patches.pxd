from cnn_ext.conv.sweep cimport Block, GradientSweep
from cnn_ext.engine cimport Index, Job, Span
from cnn_ext.vectors.simd cimport (
    LANES, fence, load, opaque, real, real_bits, splat, store, vec, vfma,
)

# Patch k of `count` starts at source + places[k * step], and is weighed by amounts[k * step].
cdef struct Picks:
    const real* source
    const real* amounts
    const real_bits* places
    Index count


cdef int vectors_held(Index vectors)
cdef padded_to_rounds(table, Index held)


cdef inline void add_rounds(const Picks* p, Index step, const Index* vectors, const Index* spots,
                            Index count, real* target, int held, bint in_a_row) noexcept nogil:
    cdef vec totals[9]
    cdef Index offsets[9]
    cdef const real* patch
    cdef vec amount
    cdef const real* source
    cdef Index k, stop = p.count * step
    cdef int t
    while count > 0:
        source, k = p.source + vectors[0], 0
        for t in range(held):
            offsets[t], totals[t] = t * LANES if in_a_row else vectors[t] - vectors[0], splat(0)
        while k < stop:
            patch, amount = opaque(source + p.places[k]), splat(p.amounts[k])
            for t in range(held):
                totals[t] = vfma(amount, load(patch + offsets[t]), totals[t])
            k += step
        fence()
        for t in range(held):
            if t < count:
                store(target + spots[t], load(target + spots[t]) + totals[t])
        vectors, spots, count = vectors + held, spots + held, count - held


cdef inline void add_picks(const Picks* p, Index step, const Index* vectors, const Index* spots,
                           Index count, real* target, int held, bint in_a_row) noexcept nogil:
    """target[spots[i]] += the weighed sum of the patches at vectors[i], `held` i at a time.

    Where the vectors lie `in_a_row`, their offsets are constants.
    """
    if held == 3:
        add_rounds(p, step, vectors, spots, count, target, 3, in_a_row)
    elif held == 5:
        add_rounds(p, step, vectors, spots, count, target, 5, in_a_row)
    elif held == 8:
        add_rounds(p, step, vectors, spots, count, target, 8, in_a_row)
    else:
        add_rounds(p, step, vectors, spots, count, target, 9, in_a_row)


cdef class PatchSweep(GradientSweep):
    cdef const Index[::1] vectors, spots  # of a patch: their offsets into x, and into the sums
    cdef int held
    cdef Index sums_pitch  # from one pixel of a patch's sums to the next

    cdef void run(self, const Job* job) noexcept nogil
    cdef Span outputs_of(self, const Job* job) noexcept nogil
    cdef const real* patches_of(self, const Job* job, const Block* block) noexcept nogil
    cdef void add(self, const Job* job, const Picks* p, Index step, Index o) noexcept nogil
