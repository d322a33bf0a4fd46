/* The link of a group that spans nodes: shared memory within each, and MPI only between them. */
#ifndef MPICOLL_CLUSTER_H
#define MPICOLL_CLUSTER_H

#include "mpi.h"
#include "placement.h"
#include "step.h"

/* A part of a large call on its way through two_levels.c. */
struct chunk {
    size_t at, bytes; /* in each piece; no bytes for no chunk */
    char *buffer;
    size_t *bounds; /* of each rail's slice of the buffer */
};

/* The step that runs within the node, or between nodes. Both run at once. */
struct level {
    struct step step;
    struct cursor cursor;
    struct piece *sends, *receives;
    int line, inner_line;
    bool is_done;
};

enum { STAGES = 3 };

struct cluster {
    struct link link;
    struct placement placement;
    int node;
    struct link *local;   /* the ranks of this node */
    struct link *network; /* all ranks */
    struct link *across;  /* one rank of each node: those at `rail_address` */
    struct address rail_address;
    const struct address *address;
    int rail; /* that `across` joins, or -1 if it joins others */

    int meeting_line;
    const struct reducer *fold;
    struct link *peeked;

    struct level near, far;
    struct chunk chunks[STAGES]; /* the newest first */
    size_t *all_bounds, buffer_bytes;
    int far_rail;
    const char *bodies[]; /* by rank */
};

static inline struct cluster *cluster_of(const struct link *link)
{
    return (struct cluster *)(uintptr_t)link;
}

/* `local` and `network` stay the caller's. NULL when out of memory. */
struct link *cluster_link(struct link *local, struct link *network, const struct address *,
                          const int *node_of);
void cluster_take_rail(struct cluster *, int rail);
/* Takes over the failure of any link below. */
void cluster_heed(struct cluster *);

#endif
