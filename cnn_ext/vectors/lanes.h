/* Vector primitives that few kernels need. */
#include "simd.h"

/* Lane i of the result is lane from[i] of `value`, modulo LANES. */
PRIMITIVE vec permute(vec value, mask from) {
#ifdef __clang__
    vec result;
#pragma unroll
    for (int i = 0; i < LANES; i++) result[i] = value[from[i] & (LANES - 1)];
    return result;
#else
    return __builtin_shuffle(value, from);
#endif
}

/* The same, if no lane leaves its half of the vector. AVX2 is then several times as fast. */
PRIMITIVE vec permute_halves(vec value, mask from) {
#if defined(__AVX2__) && CNN_VECTOR_BYTES == 32 && !defined(CNN_FLOAT64)
    return _mm256_permutevar_ps(value, (__m256i)from);
#else
    return permute(value, from);
#endif
}

/* Lane i of the result is source[from[i]]. A gather instruction would be slower on most CPUs. */
PRIMITIVE vec load_each(const real *source, const ptrdiff_t *from) {
#define FOUR(i) source[from[i]], source[from[i + 1]], source[from[i + 2]], source[from[i + 3]]
#if CNN_VECTOR_BYTES == 64
    return (vec){FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#elif CNN_VECTOR_BYTES == 32 && !defined(CNN_FLOAT64)
    return (vec){FOUR(0), FOUR(4)};
#else
    return (vec){FOUR(0)};
#endif
#undef FOUR
}

PRIMITIVE mask to_whole_numbers(vec value) { return __builtin_convertvector(value, mask); }

/* Bit i says whether any bit of lane i is set. */
PRIMITIVE uint64_t nonzero_lanes(vec value) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)value, (__m512i)value);
#elif defined(__AVX2__) && !defined(CNN_FLOAT64)
    return _mm256_movemask_ps((vec)((mask)value == 0)) ^ 0xff;
#else
    uint64_t bits = 0;
    for (int i = 0; i < LANES; i++) bits |= (uint64_t)(((mask)value)[i] != 0) << i;
    return bits;
#endif
}

/* `bits`, with `bit` set too in each lane in which any bit of `value` is. */
PRIMITIVE mask mark_nonzero(mask bits, vec value, uint32_t bit) {
    return bits | (((mask)value != 0) & (real_bits)bit);
}

/* Half a vector from each of two places. */
PRIMITIVE vec load_halves(const real *low, const real *high) {
#if defined(__AVX512F__)
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(low)), _mm256_loadu_ps(high), 1);
#elif defined(__AVX2__) && !defined(CNN_FLOAT64)
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(high), 1);
#else
    vec both;
    memcpy(&both, low, sizeof both / 2);
    memcpy((real *)&both + LANES / 2, high, sizeof both / 2);
    return both;
#endif
}
