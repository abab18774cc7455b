/* Vector primitives over GCC/Clang vector extensions. The only code that knows the target. */
#ifndef CNN_SIMD_H
#define CNN_SIMD_H

#include <stdint.h>
#include <string.h>

#define PRIMITIVE static inline __attribute__((always_inline, unused))

#ifdef CNN_FLOAT64
typedef double real;
typedef int64_t real_bits;
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#else
typedef float real;
typedef int32_t real_bits;
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#endif

/* LANES reals make a vector; a register tile is up to TILE_VECTORS of them wide. */
enum { LANES = CNN_VECTOR_BYTES / sizeof(real), WIDE_LANES = CNN_VECTOR_BYTES / sizeof(double) };
#if CNN_VECTOR_BYTES == 64 || defined(__aarch64__) /* 32 registers */
enum { TILE_VECTORS = 4 };
#else
enum { TILE_VECTORS = 2 };
#endif

typedef real vec __attribute__((vector_size(CNN_VECTOR_BYTES)));
typedef real_bits mask __attribute__((vector_size(CNN_VECTOR_BYTES)));
typedef double wide __attribute__((vector_size(CNN_VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));
typedef int32_t signed_words __attribute__((vector_size(LANES * 4)));
typedef real narrow __attribute__((vector_size(WIDE_LANES * sizeof(real))));
/* Stores through these types alias reals only, so sizes and pointers stay in registers. */
typedef vec loose_vec __attribute__((aligned(sizeof(real))));
typedef mask loose_mask __attribute__((aligned(sizeof(real))));
typedef narrow loose_narrow __attribute__((aligned(sizeof(real))));
typedef wide loose_wide __attribute__((aligned(sizeof(double))));

#if defined(__AVX512F__)
#include <immintrin.h>
#define FUSED(a, b, c) _mm512_fmadd_ps(a, b, c)
#define LARGER(a, b) _mm512_max_ps(a, b)
#define SMALLER(a, b) _mm512_min_ps(a, b)
#define ROOT(a) _mm512_sqrt_ps(a)
#define WIDEN(a) _mm512_cvtps_pd(a)
#define FUSED_WIDE(a, b, c) _mm512_fmadd_pd(a, b, c)
#elif defined(__FMA__) && CNN_VECTOR_BYTES == 32 && !defined(CNN_FLOAT64)
#include <immintrin.h>
#define FUSED(a, b, c) _mm256_fmadd_ps(a, b, c)
#define LARGER(a, b) _mm256_max_ps(a, b)
#define SMALLER(a, b) _mm256_min_ps(a, b)
#define ROOT(a) _mm256_sqrt_ps(a)
#define UNORDERED(a, b) _mm256_cmp_ps(a, b, _CMP_UNORD_Q)
#define WIDEN(a) _mm256_cvtps_pd(a)
#define FUSED_WIDE(a, b, c) _mm256_fmadd_pd(a, b, c)
#elif defined(__aarch64__) && CNN_VECTOR_BYTES == 16
#include <arm_neon.h>
#define FUSED(a, b, c) vfmaq_f32(c, a, b)
#define LARGER(a, b) vmaxq_f32(a, b)
#define SMALLER(a, b) vminq_f32(a, b)
#define ROOT(a) vsqrtq_f32(a)
#define WIDEN(a) vcvt_f64_f32(a)
#define FUSED_WIDE(a, b, c) vfmaq_f64(c, a, b)
#else
#define FUSED(a, b, c) (a * b + c)
#define WIDEN(a) __builtin_convertvector(a, wide)
#define FUSED_WIDE FUSED
#endif

PRIMITIVE vec load(const real *from) { return *(const loose_vec *)from; }
PRIMITIVE void store(real *to, vec value) { *(loose_vec *)to = value; }
PRIMITIVE mask load_bits(const real_bits *from) { return *(const loose_mask *)from; }
PRIMITIVE void store_bits(real_bits *to, mask value) { *(loose_mask *)to = value; }
PRIMITIVE vec splat(real value) { return value - (vec){0}; }
PRIMITIVE vec vfma(vec a, vec b, vec c) { return FUSED(a, b, c); }

/* vfma for a running sum. Left to choose its form, GCC moves the sums about and spills some. */
PRIMITIVE vec vfma_into(vec a, vec b, vec sum) {
#if defined(__AVX512F__) || (defined(__FMA__) && CNN_VECTOR_BYTES == 32 && !defined(CNN_FLOAT64))
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vfma(a, b, sum);
#endif
}
PRIMITIVE real lane(vec value, int index) { return value[index]; }

/* No instruction: it only stops the compiler from moving or repeating loads across it. */
PRIMITIVE void fence(void) { __asm__ volatile("" ::: "memory"); }

/* Nor is this: it stops the compiler from tabulating, on the stack, a pointer's future values. */
PRIMITIVE real *opaque(const real *pointer) {
    __asm__("" : "+r"(pointer));
    return (real *)pointer;
}

/* Asks for a cache line that will soon be read. Any address will do. */
PRIMITIVE void fetch(const real *line) { __builtin_prefetch(line, 0, 2); }

/* Asks for a cache line that is about to be written, which another core may hold. */
PRIMITIVE void claim(real *line) { __builtin_prefetch(line, 1); }

PRIMITIVE vec vsqrt(vec value) {
#ifdef ROOT
    return ROOT(value);
#else
    for (int i = 0; i < LANES; i++) value[i] = __builtin_sqrt(value[i]);
    return value;
#endif
}

PRIMITIVE mask less(vec a, vec b) { return (mask)(a < b); }
PRIMITIVE mask at_most(vec a, vec b) { return (mask)(a <= b); }
PRIMITIVE mask equal(vec a, vec b) { return (mask)(a == b); }
PRIMITIVE mask either_nan(vec a, vec b) {
#ifdef UNORDERED
    return (mask)UNORDERED(a, b);
#else
    return (mask)(a != a) | (mask)(b != b);
#endif
}
PRIMITIVE vec nan_where(mask where, vec value) { return (vec)(where | (mask)value); }
PRIMITIVE vec vselect(mask where, vec yes, vec no) {
#if defined(__AVX2__) && CNN_VECTOR_BYTES == 32 && !defined(CNN_FLOAT64)
    if (!__builtin_constant_p(yes[0]) && !__builtin_constant_p(no[0]))
        return _mm256_blendv_ps(no, yes, (vec)where);
#endif
    return (vec)((where & (mask)yes) | (~where & (mask)no));
}

/* A NaN in b comes back; one in a may or may not. */
PRIMITIVE vec vmax(vec a, vec b) {
#ifdef LARGER
    return LARGER(a, b);
#else
    return vselect(less(b, a), a, b);
#endif
}
PRIMITIVE vec vmin(vec a, vec b) {
#ifdef SMALLER
    return SMALLER(a, b);
#else
    return vselect(less(a, b), a, b);
#endif
}
PRIMITIVE vec magnitude(vec value) { return (vec)((mask)value & ~(mask)splat(-0.0)); }

/* Two to the power of each lane, which must hold a whole number within the exponent's range. */
PRIMITIVE vec power_of_two(vec exponent) {
    vec low_bits = exponent + (real)((real_bits)1 << MANTISSA_BITS) + (real)EXPONENT_BIAS;
    return (vec)(((mask)low_bits & (2 * EXPONENT_BIAS + 1)) << MANTISSA_BITS);
}

/* first, first + 1, ... */
PRIMITIVE words count_from(uint32_t first) {
    static const uint32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words value;
    memcpy(&value, indices, sizeof value);
    return value + first;
}
PRIMITIVE vec to_reals(words value) { return __builtin_convertvector((signed_words)value, vec); }

/* Cut a and b into runs of `run` lanes: their even runs in turn or, with `odd`, their odd runs. */
PRIMITIVE vec interleave(vec a, vec b, int run, int odd) {
#ifdef __clang__
    vec result;
#pragma unroll
    for (int i = 0; i < LANES; i++) result[i] = (i & run ? b : a)[(i & ~run) + odd * run];
    return result;
#else
    mask i = __builtin_convertvector(count_from(0), mask);
    return __builtin_shuffle(a, b, (i & ~run) + odd * run + (((i & run) != 0) & (int)LANES));
#endif
}

/* Vectors of doubles, for sums that must neither cancel nor overflow. */
PRIMITIVE wide load_widened(const real *from) { return WIDEN(*(const loose_narrow *)from); }
PRIMITIVE wide load_wide(const double *from) { return *(const loose_wide *)from; }
PRIMITIVE void store_wide(double *to, wide value) { *(loose_wide *)to = value; }
PRIMITIVE wide fma_wide(wide a, wide b, wide c) { return FUSED_WIDE(a, b, c); }
PRIMITIVE wide splat_wide(double value) { return value - (wide){0}; }

#endif
