/* A step: one movement of data that the ranks have agreed on, and the algorithms that carry it out.
 * docs/architecture.md has the cost of each. */
#ifndef MPICOLL_STEP_H
#define MPICOLL_STEP_H

#include "copy.h"
#include "cube.h"
#include "link.h"

/* The first values of Kind in call.py. */
enum movement {
    BARRIER, ALLREDUCE, REDUCE, SCAN, EXSCAN, REDUCE_SCATTER,
    BROADCAST, GATHER, ALLGATHER, SCATTER, ALLTOALL, MOVEMENT_COUNT
};

/* Source and target are disjoint, or this rank's own piece is exactly in place. */
struct step {
    enum movement movement;
    int root;
    char *source, *target; /* NULL where this rank has none */
    size_t block;          /* bytes of one piece; in a `v` call, of this rank's own */
    struct piece *sends, *receives; /* in a `v` call, by peer, where there is one for each */
    size_t longest;                 /* of any rank's pieces */
    size_t head;                    /* bytes of each piece that ride with the meeting */
    bool in_place;                  /* in an alltoall, each send may be its peer's receive */
    struct reducer reducer;
};

/* A group runs one step at a time. This is where its algorithm has got to. */
struct cursor {
    int line, swap_line, bit;
    bool has_failed; /* to read */
    size_t at, chunk, swapped;
    struct cube cube;
    size_t bounds[32][2]; /* of the part that this rank keeps, at each level */
    char *partial, *totals;
    struct piece scratch, out, in;
    const char **inputs; /* room for a pointer to each rank's */
};

static inline bool is_reduction(enum movement m) { return m >= ALLREDUCE && m <= REDUCE_SCATTER; }
static inline bool is_scan(enum movement m) { return m == SCAN || m == EXSCAN; }
static inline bool is_from_root(enum movement m) { return m == BROADCAST || m == SCATTER; }
static inline bool is_to_root(enum movement m) { return m == REDUCE || m == GATHER; }

/* Whether the input, or the result, has a piece for each rank. */
static inline bool scatters(enum movement m)
{
    return m == SCATTER || m == ALLTOALL || m == REDUCE_SCATTER;
}

static inline bool gathers(enum movement m)
{
    return m == GATHER || m == ALLGATHER || m == ALLTOALL;
}

/* Whether one rank's data goes into another's result. */
static inline bool flows(const struct step *step, int from, int to)
{
    enum movement movement = step->movement;
    return is_from_root(movement) ? from == step->root
           : is_to_root(movement) ? to == step->root
           : is_scan(movement)    ? from < to + (movement == SCAN)
                                  : true;
}

/* How many ranks, counted from 0, go into this rank's result of a reduction. */
static inline int ranks_folded(const struct step *step, int rank, int size)
{
    if (is_scan(step->movement))
        return rank + (step->movement == SCAN);
    return flows(step, 0, rank) ? size : 0;
}

static inline struct piece piece_for(const struct step *step, int peer)
{
    if (step->sends)
        return step->sends[peer];
    size_t at = scatters(step->movement) ? (size_t)peer * step->block : 0;
    return step->source ? (struct piece){step->source + at, step->block} : (struct piece){NULL, 0};
}

static inline struct piece piece_from(const struct step *step, int peer)
{
    if (step->receives)
        return step->receives[peer];
    size_t at = gathers(step->movement) ? (size_t)peer * step->block : 0;
    return step->target ? (struct piece){step->target + at, step->block} : (struct piece){NULL, 0};
}

static inline size_t chunk_of(struct link *link, const struct step *step)
{
    bool is_rooted = is_from_root(step->movement) || is_to_root(step->movement);
    return link->moves->chunk_for(link, step->longest, scatters(step->movement), is_rooted);
}

/* 16-bit floats travel and accumulate as float32. */
static inline size_t widening(const struct step *step) { return step->reducer.widen ? 2 : 1; }

static inline void store_totals(const struct step *step, size_t at, size_t bytes,
                                const char *totals)
{
    if (step->reducer.narrow)
        step->reducer.narrow(step->target + at, totals, bytes);
    else if (totals != step->target + at)
        copy_cached(step->target + at, totals, bytes);
}

/* NULL, with the link failed, when out of memory. */
char *cursor_scratch(struct cursor *, struct link *, size_t bytes);

typedef enum status algorithm(struct link *, const struct step *, struct cursor *);

/* direct.c: every rank hears from each that it needs. */
algorithm exchange, exchange_by_reading, reduce_directly, reduce_in_slices;
/* doubling.c: log N rounds between pairs, for links that are not flat. */
algorithm reduce_by_halving, scan_by_doubling, allgather_by_doubling, exchange_by_relay,
    broadcast_down_tree;
/* two_levels.c: for a cluster. */
algorithm exchange_by_nodes, pipeline_by_nodes;

/* route.c */
algorithm *algorithm_for(const struct link *, const struct step *);

#endif
