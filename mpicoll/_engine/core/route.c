/* Which algorithm carries a step. It depends only on what the ranks have agreed. */
#include "cluster.h"

enum {
    /* Up to this many ranks, sending to each directly beats trees. */
    DIRECT_RANKS = 3,
    /* Among more ranks than this, pieces up to this size cost less to relay than to send singly. */
    RELAY_RANKS = 8,
    RELAY_BYTES = 256,
    /* Two copies are faster while they stay in the cache, or if two ranks make one each at the same
     * time. That leaves an alltoall of at least this size in all, and in each piece. */
    READ_FROM = 16 << 20,
    LEAST_READ = 256 << 10,
};

static bool is_better_read(const struct link *link, const struct step *step)
{
    return link->can_read && step->movement == ALLTOALL && step->longest >= LEAST_READ &&
           step->longest * (size_t)link->size >= READ_FROM;
}

static algorithm *within_node(const struct link *link, const struct step *step)
{
    if (!is_reduction(step->movement))
        return is_better_read(link, step) ? exchange_by_reading : exchange;
    return step->movement == REDUCE_SCATTER || link->size <= 2 ? reduce_directly : reduce_in_slices;
}

static algorithm *over_network(const struct link *link, const struct step *step)
{
    switch (step->movement) {
    case ALLREDUCE:
    case REDUCE:
        return reduce_by_halving;
    case SCAN:
    case EXSCAN:
        return scan_by_doubling;
    case REDUCE_SCATTER:
        return reduce_directly;
    case BROADCAST:
        return link->size > DIRECT_RANKS ? broadcast_down_tree : exchange;
    case ALLGATHER:
        return link->size > DIRECT_RANKS ? allgather_by_doubling : exchange;
    default:
        return exchange;
    }
}

/* On average they are at least half as full as the fullest. */
static bool has_even_nodes(const struct link *link)
{
    const struct placement *placement = link->has_nodes ? &cluster_of(link)->placement : NULL;
    return placement && (int64_t)placement->rails * placement->nodes <= 2 * (int64_t)link->size;
}

algorithm *algorithm_for(const struct link *link, const struct step *step)
{
    enum movement movement = step->movement;
    bool is_exchange = movement == GATHER || movement == SCATTER || movement == ALLTOALL;
    bool is_tiny = link->size > RELAY_RANKS && step->longest <= RELAY_BYTES;
    if (link->is_flat || link->size == 1)
        return within_node(link, step);
    if (is_tiny && (is_exchange || (movement == REDUCE_SCATTER && !has_even_nodes(link))))
        return exchange_by_relay;
    /* Rails would carry a slot for each rank that a node lacks. */
    if (!link->has_nodes || (movement == REDUCE_SCATTER && !has_even_nodes(link)))
        return over_network(link, step);
    /* Else to fold a node's ranks first would change their order. */
    if (is_scan(movement) && !cluster_of(link)->placement.is_in_blocks)
        return scan_by_doubling;
    return is_exchange ? exchange_by_nodes : pipeline_by_nodes;
}
