# Dropout. A value's fate is a hash of (seed, call, sample, place), so the backward pass finds
# the mask again without storing it, and any thread would draw the same one.

from libc.stdint cimport int64_t, uint64_t

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.vectors.simd cimport (
    LANES, at, count_from, less, load, real, splat, store, to_reals, vec, vselect, words,
)


cdef inline uint64_t mix(uint64_t z) noexcept nogil:
    """The finaliser of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline vec uniform(uint64_t key, Index place) noexcept nogil:
    """Draws in [0, 2^24) for LANES places in a row, by MurmurHash3's finaliser."""
    cdef words h = count_from(<unsigned int>place + <unsigned int>key)
    h = (h ^ (h >> 16)) * <unsigned int>0x85EBCA6BU
    h = h ^ <unsigned int>(key >> 32)
    h = (h ^ (h >> 13)) * <unsigned int>0xC2B2AE35U
    return to_reals((h ^ (h >> 16)) >> 8)


cdef class DrawKey(Op):
    """Counts one more call in state = (seed, calls), and derives that call's key."""

    cdef int64_t[::1] state, key

    def __init__(self, int64_t[::1] state, int64_t[::1] key):
        self.state, self.key, self.whole = state, key, True

    cdef void run(self, const Job* job) noexcept nogil:
        if job.part == 0:
            self.state[1] = <int64_t>(<uint64_t>self.state[1] + 1)
            self.key[0] = <int64_t>mix(mix(<uint64_t>self.state[0]) + <uint64_t>self.state[1])


cdef class Dropout(Op):
    """target = source * mask / (1 - p), forward and backward alike."""

    cdef Tensor source, target
    cdef const int64_t[::1] key
    cdef real threshold, scale

    def __init__(self, Tensor source, Tensor target, const int64_t[::1] key, double p):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.key = key
        self.threshold, self.scale = <real>(p * (1 << 24)), <real>(1 / (1 - p) if p < 1 else 0)
        self.cost, self.max_parts = 6.0 * source.count * source.size / LANES, source.height

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.source.height * self.source.width, job.part, job.parts)
        cdef const real* source = at(self.source, job)
        cdef real* target = at(self.target, job)
        cdef Index pitch = self.source.pitch, n, pixel, v, i
        cdef Index places = self.source.channels
        cdef vec threshold = splat(self.threshold), scale = splat(self.scale), draws
        cdef uint64_t key
        for n in range(job.count):
            key = mix(<uint64_t>self.key[0] + <uint64_t>(job.first + n))
            for pixel in range(mine.start, mine.stop):
                for v in range(pitch // LANES):
                    i = n * self.source.size + pixel * pitch + v * LANES
                    draws = uniform(key, pixel * places + v * LANES)
                    store(target + i,
                          load(source + i) * vselect(less(draws, threshold), splat(0), scale))
