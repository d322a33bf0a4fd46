/* Which ranks share memory. Nodes are numbered by their lowest ranks, and may hold any ranks.
 *
 * Large calls cross the network side by side, on as many rails as the fullest node has ranks. Every
 * node deals the rails out to its ranks in runs, so rail 0 joins the leaders. */
#ifndef MPICOLL_PLACEMENT_H
#define MPICOLL_PLACEMENT_H

#include "common.h"

struct placement {
    int nodes, rails;
    bool is_in_blocks;       /* each node's ranks follow each other */
    int *node_of, *local_of; /* by rank */
    int *ranks;              /* node after node, in rank order */
    int *starts;             /* by node, and one more: where in `ranks` */
};

static inline int node_size(const struct placement *placement, int node)
{
    return placement->starts[node + 1] - placement->starts[node];
}

static inline int rank_on(const struct placement *placement, int node, int local)
{
    return placement->ranks[placement->starts[node] + local];
}

/* With local = the node's size, the number of rails. */
static inline int first_rail(const struct placement *placement, int node, int local)
{
    int size = node_size(placement, node);
    return (local * placement->rails + size - 1) / size;
}

static inline int rail_owner(const struct placement *placement, int node, int rail)
{
    return rank_on(placement, node, rail * node_size(placement, node) / placement->rails);
}

/* The rail that carries a rank's own piece. */
static inline int home_rail(const struct placement *placement, int rank)
{
    return first_rail(placement, placement->node_of[rank], placement->local_of[rank]);
}

/* False when out of memory. Free `node_of` in the end. */
static inline bool placement_init(struct placement *placement, const int *node_of, int size)
{
    size_t count = (size_t)size;
    int *memory = calloc(4 * count + 1, sizeof *memory);
    *placement = (struct placement){.is_in_blocks = true, .node_of = memory};
    if (!memory)
        return false;
    placement->local_of = memory + count;
    placement->ranks = memory + 2 * count;
    placement->starts = memory + 3 * count;
    for (int rank = 0; rank < size; rank++) {
        int node = placement->node_of[rank] = node_of[rank];
        int local = placement->local_of[rank] = placement->starts[node + 1]++;
        placement->nodes += !local;
        placement->rails += local == placement->rails;
        placement->is_in_blocks &= node == placement->nodes - 1;
    }
    for (int node = 0; node < placement->nodes; node++)
        placement->starts[node + 1] += placement->starts[node];
    for (int rank = 0; rank < size; rank++)
        placement->ranks[placement->starts[node_of[rank]] + placement->local_of[rank]] = rank;
    return true;
}

#endif
