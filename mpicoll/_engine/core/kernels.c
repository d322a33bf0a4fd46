#include "kernels.h"

#include <stdalign.h>
#include <stdint.h>
#include <string.h>

#include "halves.h"

/* One loop serves in-place and out-of-place calls, so ranks agree even on the bits of a NaN. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define MAYBE_UNUSED __attribute__((unused))

struct kernel_set {
    combine_fn *combine[ELEMENT_COUNT][OP_COUNT];
    convert_fn *widen_float16, *narrow_float16, *widen_bfloat16, *narrow_bfloat16;
    divide_fn *divide_float, *divide_double;
    __typeof__(kernels_span) *span;
    __typeof__(kernels_slice) *slice;
};

static void widen_float16(void *out, const void *in, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        ((float *)out)[i] = from_float16(((const uint16_t *)in)[i]);
}

static void narrow_float16(void *out, const void *in, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        ((uint16_t *)out)[i] = to_float16(((const float *)in)[i]);
}

#define NAME(name) name##_portable
#define UNFUSED NAME
#define TARGET
#define WIDEN_FLOAT16 widen_float16
#define NARROW_FLOAT16 narrow_float16
#include "kernel_loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2,f16c"))) static void widen_f16c(void *out, const void *in, size_t bytes)
{
    float *wide = out;
    const uint16_t *half = in;
    for (; bytes >= 32; bytes -= 32, wide += 8, half += 8)
        _mm256_storeu_ps(wide, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)half)));
    widen_float16(wide, half, bytes);
}

__attribute__((target("avx2,f16c"))) static void narrow_f16c(void *out, const void *in,
                                                             size_t bytes)
{
    uint16_t *half = out;
    const float *wide = in;
    for (; bytes >= 32; bytes -= 32, wide += 8, half += 8)
        _mm_storeu_si128((__m128i *)half,
                         _mm256_cvtps_ph(_mm256_loadu_ps(wide), _MM_FROUND_TO_NEAREST_INT));
    narrow_float16(half, wide, bytes);
}

#undef WIDEN_FLOAT16
#undef NARROW_FLOAT16
#define WIDEN_FLOAT16 widen_f16c
#define NARROW_FLOAT16 narrow_f16c

#define NAME(name) name##_avx2
#define UNFUSED NAME
#define TARGET __attribute__((target("avx2")))
#include "kernel_loops.h"

/* With AVX-512, GCC fuses a complex product whatever -ffp-contract says, which rounds otherwise. */
#define NAME(name) name##_avx512
#define UNFUSED(name) name##_avx2
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "kernel_loops.h"
#endif

static const struct kernel_set *kernels = &kernels_portable;

const char *kernels_select(const char *name)
{
    const struct {
        const char *name;
        const struct kernel_set *set;
        bool usable;
    } best_first[] = {
#if defined(__x86_64__)
        {"avx512", &kernels_avx512,
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl")},
        /* Every CPU with AVX2 has F16C, which older compilers cannot ask about. */
        {"avx2", &kernels_avx2, __builtin_cpu_supports("avx2") != 0},
#endif
        {"portable", &kernels_portable, true},
    };
    for (size_t i = 0; i < sizeof best_first / sizeof *best_first; i++) {
        if (best_first[i].usable && (!name || strcmp(name, best_first[i].name) == 0)) {
            kernels = best_first[i].set;
            return best_first[i].name;
        }
    }
    return NULL;
}

bool reducer_find(struct reducer *reducer, enum element element, enum op op)
{
    if ((unsigned)element >= ELEMENT_COUNT || (unsigned)op >= OP_COUNT)
        return false;
    *reducer = (struct reducer){.combine = kernels->combine[element][op]};
    if (element == FLOAT16) {
        reducer->widen = kernels->widen_float16;
        reducer->narrow = kernels->narrow_float16;
    } else if (element == BFLOAT16) {
        reducer->widen = kernels->widen_bfloat16;
        reducer->narrow = kernels->narrow_bfloat16;
    }
    if (op == OP_MEAN) {
        bool doubles = element == FLOAT64 || element == COMPLEX128;
        reducer->divide = doubles ? kernels->divide_double : kernels->divide_float;
    }
    return reducer->combine != NULL;
}

void kernels_span(int fields[2], const double *values, size_t count)
{
    kernels->span(fields, values, count);
}

void kernels_slice(int64_t totals[2], double *rest, const double *values, size_t count,
                   const double rulers[2])
{
    kernels->slice(totals, rest, values, count, rulers);
}

/* Input bytes folded at a time: the running total stays in the first-level cache. */
enum { TILE = 2048 };

struct tile {
    alignas(64) char total[2 * TILE];
    alignas(64) char widened[2 * TILE];
};

static void tile_start(const struct reducer *reducer, struct tile *tile, const char *in,
                       size_t bytes)
{
    if (reducer->widen)
        reducer->widen(tile->total, in, 2 * bytes);
    else
        memcpy(tile->total, in, bytes);
}

static void tile_add(const struct reducer *reducer, struct tile *tile, const char *in, size_t bytes)
{
    if (reducer->widen) {
        reducer->widen(tile->widened, in, 2 * bytes);
        reducer->combine(tile->total, tile->total, tile->widened, 2 * bytes);
    } else {
        reducer->combine(tile->total, tile->total, in, bytes);
    }
}

/* Leaves the total as it is, for the next prefix. */
static void tile_store(const struct reducer *reducer, struct tile *tile, char *out, size_t bytes,
                       int divisor)
{
    if (reducer->narrow && reducer->divide) {
        memcpy(tile->widened, tile->total, 2 * bytes);
        reducer->divide(tile->widened, 2 * bytes, divisor);
        reducer->narrow(out, tile->widened, 2 * bytes);
    } else if (reducer->narrow) {
        reducer->narrow(out, tile->total, 2 * bytes);
    } else {
        memcpy(out, tile->total, bytes);
        if (reducer->divide)
            reducer->divide(out, bytes, divisor);
    }
}

void reducer_fold(const struct reducer *reducer, char *out, const char *const *inputs, int count,
                  size_t bytes, int divisor)
{
    if (count == 2 && !reducer->widen) {
        reducer->combine(out, inputs[0], inputs[1], bytes);
        if (reducer->divide)
            reducer->divide(out, bytes, divisor);
        return;
    }
    struct tile tile;
    for (size_t at = 0; at < bytes; at += TILE) {
        size_t length = bytes - at < TILE ? bytes - at : TILE;
        tile_start(reducer, &tile, inputs[0] + at, length);
        for (int k = 1; k < count; k++)
            tile_add(reducer, &tile, inputs[k] + at, length);
        tile_store(reducer, &tile, out + at, length, divisor);
    }
}

void reducer_prefixes(const struct reducer *reducer, char *out, size_t stride,
                      const char *const *inputs, int count, size_t bytes)
{
    struct tile tile;
    for (size_t at = 0; at < bytes; at += TILE) {
        size_t length = bytes - at < TILE ? bytes - at : TILE;
        for (int k = 0; k < count; k++) {
            (k == 0 ? tile_start : tile_add)(reducer, &tile, inputs[k] + at, length);
            tile_store(reducer, &tile, out + (size_t)k * stride + at, length, k + 1);
        }
    }
}
