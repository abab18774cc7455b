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
