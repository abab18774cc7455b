/* Queries of the CPU, its floating-point mode and OpenMP. */
#ifndef CNN_HOST_H
#define CNN_HOST_H

#include <sched.h>
#include <stdint.h>

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_num_threads() 1
#endif

/* enter_kernel_mode flushes denormals, rounds to nearest, masks traps, and returns the old mode. */
#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#define spin_once() _mm_pause()
/* AMD's family 19h, Zen 4, does each 512-bit operation in two halves. */
static inline int cpu_splits_avx512(void) {
    unsigned signature, b, c, d;
    __cpuid(1, signature, b, c, d);
    return __builtin_cpu_is("amd") && (signature >> 8 & 15) + (signature >> 20 & 255) == 0x19;
}
#define cpu_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define cpu_has_avx512() (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
static inline void restore_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline uint64_t enter_kernel_mode(void) {
    uint64_t mode = _mm_getcsr();
    _mm_setcsr(0x9fc0);
    return mode;
}
#else
#define spin_once() ((void)0)
#define cpu_splits_avx512() 0
#define cpu_has_avx2() 0
#define cpu_has_avx512() 0
#if defined(__aarch64__)
static inline void restore_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline uint64_t enter_kernel_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    restore_mode(1 << 24);
    return mode;
}
#else
static inline void restore_mode(uint64_t mode) { (void)mode; }
static inline uint64_t enter_kernel_mode(void) { return 0; }
#endif
#endif

#endif
