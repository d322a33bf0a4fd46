/* The uneven calls whose pieces do not lie in one stretch of memory: the `v` calls along a later
 * axis, redistribute and exchange. They meet and count as every `v` call does, in collectives.c;
 * there the work's own step tells how the counts travel. */
#ifndef MPICOLL_BLOCKS_H
#define MPICOLL_BLOCKS_H

#include "step.h"

/* A contiguous array, seen about one axis. */
struct side {
    char *data;
    size_t lines; /* the product of the axes before it */
    size_t cell;  /* the bytes of those after it */
};

enum end { SOURCE, TARGET };

/* A piece is a slab of each array, end to end. */
struct blocks {
    struct step wave; /* its movement is that of the data */
    struct side (*arrays)[2]; /* by end */
    size_t count;
    /* By end: where along the axis each peer's slab starts, and then where the last one stops. */
    uint64_t *bounds[2];
    size_t parts[2]; /* one for each rank, or one for all */
    bool rebalances; /* the source's bounds depend on the others' counts */
    bool is_strided_twice;
    const uint64_t *wanted; /* of a redistribute, by rank; NULL to share evenly */
    int line;
    size_t at, chunk;
    char *stage;
    struct courier *courier; /* while slabs are packed into shared memory */
};

/* What a rank gets of a redistribute's `total`: its count, or as by np.array_split. */
static inline uint64_t blocks_share(const struct blocks *blocks, uint64_t total, int rank)
{
    size_t size = blocks->parts[SOURCE], place = (size_t)rank;
    return blocks->wanted ? blocks->wanted[place] : total / size + (place < total % size);
}

/* Of all that this rank sends. More than any body, if that cannot ride. */
size_t blocks_riding_bytes(const struct link *, const struct blocks *);
void blocks_load(const struct link *, const struct blocks *, char *body);
void blocks_unload(const struct link *, const struct blocks *, int peer, const char *body);

struct work;

/* Once the counts are in: the bounds, and all memory. Sets the work's `lacks_memory`. */
void blocks_lay_out(const struct link *, struct work *, bool is_bulky);
enum status blocks_move(struct link *, struct blocks *, struct cursor *, struct courier *,
                        size_t longest);
void blocks_free(struct work *);

#endif
