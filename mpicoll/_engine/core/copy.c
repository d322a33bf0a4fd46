#define _POSIX_C_SOURCE 200809L
#include "copy.h"

#include <string.h>
#include <time.h>

#if defined(__x86_64__)
#include <immintrin.h>

/* From about here glibc's memcpy may turn to `rep movsb`, whether or not that suits. */
enum { OWN_LOOP_FROM = 2048 };
/* The processor's own prefetch stops at the end of each page. It does for what another core has
 * just written, where more measures slower. */
enum { AHEAD = 2048 };

__attribute__((target("avx2"), always_inline)) static inline void
copy_lines(char *to, const char *from, size_t bytes, bool streaming)
{
    size_t at = -(uintptr_t)to & 63;
    memcpy(to, from, 64);
    for (; at + 128 <= bytes; at += 128) {
        __m256i vectors[4];
        if (streaming && at + AHEAD + 128 <= bytes) {
            __builtin_prefetch(from + at + AHEAD);
            __builtin_prefetch(from + at + AHEAD + 64);
        }
        for (int k = 0; k < 4; k++)
            vectors[k] = _mm256_loadu_si256((const __m256i *)(from + at) + k);
        for (int k = 0; k < 4; k++) {
            if (streaming)
                _mm256_stream_si256((__m256i *)(to + at) + k, vectors[k]);
            else
                _mm256_store_si256((__m256i *)(to + at) + k, vectors[k]);
        }
    }
    memcpy(to + at, from + at, bytes - at);
}

__attribute__((target("avx2"))) static void cached_avx2(char *to, const char *from, size_t bytes)
{
    copy_lines(to, from, bytes, false);
}

__attribute__((target("avx2"))) static void streaming_avx2(char *to, const char *from, size_t bytes)
{
    copy_lines(to, from, bytes, true);
    _mm_sfence();
}

/* On AMD processors `rep movsb` is ten times slower when the buffers are nearly a whole number of
 * pages apart, as large arrays tend to be. */
static bool suits_string_move(const char *to, const char *from)
{
    size_t ahead = ((uintptr_t)to - (uintptr_t)from) % 4096;
    return !ahead || (ahead >= 64 && ahead <= 4096 - 64);
}
#endif

bool has_string_move(void)
{
    /* The sanitizers see no assembly. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
    return __builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

/* Of one to two words. A call of memcpy would cost several times as much. */
static inline void copy_ends(char *to, const char *from, size_t bytes, size_t word)
{
    memcpy(to, from, word);
    memcpy(to + bytes - word, from + bytes - word, word);
}

void copy_cached(char *to, const char *from, size_t bytes)
{
    if (bytes >= 4 && bytes <= 32) {
        if (bytes >= 16)
            copy_ends(to, from, bytes, 16);
        else if (bytes >= 8)
            copy_ends(to, from, bytes, 8);
        else
            copy_ends(to, from, bytes, 4);
        return;
    }
#if defined(__x86_64__)
    if (bytes >= OWN_LOOP_FROM && __builtin_cpu_supports("avx2")) {
        if (has_string_move() && suits_string_move(to, from))
            __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
        else
            cached_avx2(to, from, bytes);
        return;
    }
#endif
    memcpy(to, from, bytes);
}

void copy_run(char *to, const char *from, size_t bytes)
{
#if defined(__x86_64__)
    if (bytes >= OWN_LOOP_FROM && !suits_string_move(to, from)) {
        copy_cached(to, from, bytes);
        return;
    }
#endif
    memcpy(to, from, bytes);
}

void copy_streaming(char *to, const char *from, size_t bytes)
{
#if defined(__x86_64__)
    if (bytes >= OWN_LOOP_FROM && __builtin_cpu_supports("avx2")) {
        streaming_avx2(to, from, bytes);
        return;
    }
#endif
    memcpy(to, from, bytes);
}

int64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

enum {
    TRIAL_BYTES = 8 * 1024,
    TRIAL_EVERY = 13,
    /* Streaming has to win by this much, since it also sends the reader to memory. */
    MARGIN_NS = 550,
    MOST_VOTES = 2,
};

void copy_to_peer(struct courier *courier, char *to, const char *from, size_t bytes)
{
    if (bytes < 2 * TRIAL_BYTES) {
        copy_cached(to, from, bytes);
        return;
    }
    size_t at = 0;
    if (++courier->copies % TRIAL_EVERY == 0) {
        int64_t start = now_ns();
        copy_cached(to, from, TRIAL_BYTES);
        int64_t middle = now_ns();
        copy_streaming(to + TRIAL_BYTES, from + TRIAL_BYTES, TRIAL_BYTES);
        bool streaming_won = middle - start > now_ns() - middle + MARGIN_NS;
        int votes = courier->votes + (streaming_won ? 1 : -1);
        if (votes > -MOST_VOTES && votes <= MOST_VOTES)
            courier->votes = votes;
        at = 2 * TRIAL_BYTES;
    }
    (courier->votes > 0 ? copy_streaming : copy_cached)(to + at, from + at, bytes - at);
}
