/* A thread's floating-point mode: rounding, flush to zero, traps. Any library may have changed it,
 * as one built with -ffast-math does when it is loaded. */
#ifndef MPICOLL_FLOAT_MODE_H
#define MPICOLL_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)
typedef uint32_t float_mode;
enum { IEEE_MODE = 0x1f80, STATUS_BITS = 0x3f };

static inline void float_mode_get(float_mode *mode)
{
    __asm__ volatile("stmxcsr %0" : "=m"(*mode));
}

static inline void float_mode_set(const float_mode *mode)
{
    __asm__ volatile("ldmxcsr %0" : : "m"(*mode) : "memory");
}
#elif defined(__aarch64__)
typedef uint64_t float_mode;
enum { IEEE_MODE = 0, STATUS_BITS = 0 };

static inline void float_mode_get(float_mode *mode)
{
    __asm__ volatile("mrs %0, fpcr" : "=r"(*mode));
}

static inline void float_mode_set(const float_mode *mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(*mode) : "memory");
}
#else
#include <fenv.h>
typedef fenv_t float_mode;

static inline void float_mode_set(const float_mode *mode) { fesetenv(mode); }
#endif

/* Sets IEEE's default mode. True if `own` has to be put back. */
static inline bool float_mode_reset(float_mode *own)
{
#if defined(__x86_64__) || defined(__aarch64__)
    static const float_mode ieee = IEEE_MODE;
    float_mode_get(own);
    if ((*own & ~(float_mode)STATUS_BITS) == ieee)
        return false;
    float_mode_set(&ieee);
#else
    fegetenv(own);
    fesetenv(FE_DFL_ENV);
#endif
    return true;
}

#endif
