/* Copies between disjoint buffers. */
#ifndef MPICOLL_COPY_H
#define MPICOLL_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether copies use `rep movsb`, which writes whole lines without first fetching them from the
 * core that last read them. Before the processors with AVX-512, a loop is faster. */
bool has_string_move(void);

void copy_cached(char *to, const char *from, size_t bytes);

/* For one of many strided runs of some KiB, on which memcpy measures up to half faster. */
void copy_run(char *to, const char *from, size_t bytes);

/* For a target too large to stay in the cache: writes past it, without first reading the target. */
void copy_streaming(char *to, const char *from, size_t bytes);

/* Past the cache, if the whole result would not stay there anyway. */
static inline void copy_into_result(size_t whole_bytes, char *to, const char *from, size_t bytes)
{
    (whole_bytes >= 8 << 20 ? copy_streaming : copy_cached)(to, from, bytes);
}

/* Lines that a core under the same last-level cache will read are best left in the cache. For a
 * core on another die or socket, going through memory is up to three times faster. Ranks move, and
 * virtual machines hide their layout, so a courier times both ways now and then. */
struct courier {
    unsigned copies;
    int votes; /* above 0, streaming has been faster of late */
};

void copy_to_peer(struct courier *courier, char *to, const char *from, size_t bytes);

int64_t now_ns(void);

#endif
