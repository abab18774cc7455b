# Pairs of bfloat16 numbers, each in the room of one real. See bfloat16.h.

from cnn_ext.engine cimport Index
from cnn_ext.vectors.simd cimport LANES, load, only_first, real, splat, store, vec


cdef extern from "cnn_ext/vectors/bfloat16.h" nogil:
    enum:
        PAIRS_ARE_EMULATED

    bint pairs_are_native()
    bint pairs_are_faster()
    vec dot_pairs_into(vec a, vec b, vec total)
    vec pair_up(vec first, vec second)
    void store_pairs(real* target, vec values)
    vec load_pairs(const real* source)


cdef inline void pair_rows(const real* first, const real* second, real* target, Index length,
                           Index partners) noexcept nogil:
    """target[i] pairs first[i] with second[i] or, from `partners` on, with zero.

    It works in whole vectors. `target` may be `first`, if `second` comes after it.
    """
    cdef Index i = 0
    while i < length and i + LANES <= partners:
        store(target + i, pair_up(load(first + i), load(second + i)))
        i += LANES
    while i < length:
        if i < partners:
            store(target + i, pair_up(load(first + i), only_first(partners - i, load(second + i))))
        else:
            store(target + i, pair_up(load(first + i), splat(0)))
        i += LANES


cdef inline void pair_channels(const real* pixel, real* target, Index channels) noexcept nogil:
    """Pairs each even channel with the next. Less than half a vector of zeros may follow them."""
    cdef Index v, whole = channels // LANES
    for v in range(whole):
        store_pairs(target + v * (LANES // 2), load(pixel + v * LANES))
    if channels % LANES:
        store_pairs(target + whole * (LANES // 2),
                    only_first(channels % LANES, load(pixel + whole * LANES)))
