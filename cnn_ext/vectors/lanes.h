/* Vector primitives that the convolutions do without. */
#include "simd.h"

/* A NaN in b comes back; one in a may or may not. */
PRIMITIVE vec vmin(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(a, b);
#elif defined(__FMA__) && CNN_VECTOR_BYTES == 32 && !defined(CNN_FLOAT64)
    return _mm256_min_ps(a, b);
#else
    return vselect(less(a, b), a, b);
#endif
}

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
