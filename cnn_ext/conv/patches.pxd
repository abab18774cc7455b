from cnn_ext.conv.sweep cimport GradientSweep
from cnn_ext.engine cimport Index, Job, Span
from cnn_ext.vectors.simd cimport fence, load, opaque, real, real_bits, splat, store, vec, vfma

# Patch k of `count` starts at source + places[k * step], and is weighed by amounts[k * step].
cdef struct Picks:
    const real* source
    const real* amounts
    const real_bits* places
    Index count


cdef int vectors_held(Index vectors)
cdef padded_to_rounds(table, Index held)


cdef inline void add_rounds(const Picks* p, Index step, const Index* vectors, const Index* spots,
                            Index count, real* target, int held) noexcept nogil:
    cdef vec totals[9]
    cdef Index offsets[9]
    cdef const real* patch
    cdef vec amount
    cdef Index k
    cdef int t
    while count > 0:
        for t in range(held):
            offsets[t], totals[t] = vectors[t], splat(0)
        for k in range(p.count):
            patch, amount = opaque(p.source + p.places[k * step]), splat(p.amounts[k * step])
            for t in range(held):
                totals[t] = vfma(amount, load(patch + offsets[t]), totals[t])
        fence()
        for t in range(held):
            if t < count:
                store(target + spots[t], load(target + spots[t]) + totals[t])
        vectors, spots, count = vectors + held, spots + held, count - held


cdef inline void add_picks(const Picks* p, Index step, const Index* vectors, const Index* spots,
                           Index count, real* target, int held) noexcept nogil:
    """target[spots[i]] += the weighed sum of the patches at vectors[i], `held` i at a time."""
    if held == 3:
        add_rounds(p, step, vectors, spots, count, target, 3)
    elif held == 5:
        add_rounds(p, step, vectors, spots, count, target, 5)
    elif held == 8:
        add_rounds(p, step, vectors, spots, count, target, 8)
    else:
        add_rounds(p, step, vectors, spots, count, target, 9)


cdef class PatchSweep(GradientSweep):
    cdef const Index[::1] vectors, spots  # of a patch: their offsets into x, and into the sums
    cdef int held

    cdef void run(self, const Job* job) noexcept nogil
    cdef Span outputs_of(self, const Job* job) noexcept nogil
    cdef void add(self, const Job* job, const Picks* p, Index step, Index o) noexcept nogil
