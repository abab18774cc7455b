/* A pair is two bfloat16 numbers in the room of one real, the first in the lower half.

   The AVX-512 kernels use the CPU's own instructions, and must check pairs_are_native() first.
   Elsewhere, shifts and FMAs do the same, so that any CPU can test what is built on them. */
#ifndef CNN_BFLOAT16_H
#define CNN_BFLOAT16_H

#include "simd.h"

#if defined(__AVX512F__)
enum { PAIRS_ARE_EMULATED = 0 };
#define pairs_are_native() __builtin_cpu_supports("avx512bf16")
/* Intel's cores start half as many pair products in a cycle as FMAs. */
#define pairs_are_faster() (pairs_are_native() && __builtin_cpu_is("amd"))

/* sum + a.first * b.first + a.second * b.second */
PRIMITIVE vec dot_pairs_into(vec a, vec b, vec sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* Lane i pairs first[i] with second[i]. */
PRIMITIVE vec pair_up(vec first, vec second) {
    const words order = count_from(0) * 0x10001 + (LANES << 16);
    vec pairs;
    __asm__("vcvtne2ps2bf16 %1, %2, %0\n\tvpermw %0, %3, %0"
            : "=&v"(pairs) : "v"(first), "v"(second), "v"(order));
    return pairs;
}

/* Stores half a vector: each even lane paired with the next. */
PRIMITIVE void store_pairs(real *to, vec values) {
    narrow pairs;
    __asm__("vcvtneps2bf16 %1, %0" : "=x"(pairs) : "v"(values));
    *(loose_narrow *)to = pairs;
}

/* The vector that store_pairs stored. */
PRIMITIVE vec load_pairs(const real *from) {
    return (vec)((words)_mm512_cvtepu16_epi32((__m256i)*(const loose_narrow *)from) << 16);
}
#else
enum { PAIRS_ARE_EMULATED = 1 };
#define pairs_are_native() 0
#define pairs_are_faster() 0
#define HALF_BITS (4 * sizeof(real))
typedef __typeof__(__builtin_choose_expr(sizeof(real) == 4, (uint32_t)0, (uint64_t)0)) pair_bits;
typedef pair_bits halves __attribute__((vector_size(CNN_VECTOR_BYTES)));

PRIMITIVE vec dot_pairs_into(vec a, vec b, vec sum) {
    sum = vfma((vec)((halves)a >> HALF_BITS << HALF_BITS),
               (vec)((halves)b >> HALF_BITS << HALF_BITS), sum);
    return vfma((vec)((halves)a << HALF_BITS), (vec)((halves)b << HALF_BITS), sum);
}

/* To the nearest, and ties to even. A NaN stays one. */
PRIMITIVE halves rounded(vec values) {
    halves bits = (halves)vselect(equal(values, values), values, splat(__builtin_nan("")));
    return (bits + (((pair_bits)1 << (HALF_BITS - 1)) - 1) + (bits >> HALF_BITS & 1)) >> HALF_BITS;
}

PRIMITIVE vec pair_up(vec first, vec second) {
    return (vec)(rounded(first) | rounded(second) << HALF_BITS);
}

PRIMITIVE void store_pairs(real *to, vec values) {
    vec pairs = pair_up(values, interleave(values, values, 1, 1));
    for (int i = 0; i < LANES / 2; i++) to[i] = pairs[2 * i];
}

PRIMITIVE vec load_pairs(const real *from) {
    halves pairs = (halves)load(from), values;
    for (int i = 0; i < LANES; i++) values[i] = pairs[i / 2] >> i % 2 * HALF_BITS << HALF_BITS;
    return (vec)values;
}
#endif

#endif
