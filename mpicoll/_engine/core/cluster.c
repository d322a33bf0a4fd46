/* A meeting is three: within each node, among the nodes' leaders, and within each node again.
 * Rounds and packets take shared memory or MPI, by the peer. */
#include "cluster.h"

#include "shm.h"

static bool is_near(const struct cluster *self, int peer)
{
    return self->placement.node_of[peer] == self->node;
}

static struct link *carrier(struct link *link, int *peer)
{
    struct cluster *self = cluster_of(link);
    if (!is_near(self, *peer))
        return self->network;
    *peer = self->placement.local_of[*peer];
    return self->local;
}

void cluster_heed(struct cluster *self)
{
    struct link *below[] = {self->local, self->network, self->across};
    for (int index = 0; index < 3 && !self->link.failure; index++)
        self->link.failure = below[index]->failure;
}

void cluster_take_rail(struct cluster *self, int rail)
{
    for (int node = 0; self->rail != rail && node < self->placement.nodes; node++)
        self->rail_address.ranks[node] =
            self->address->ranks[rail_owner(&self->placement, node, rail)];
    self->rail = rail;
}

static char *open_meeting(struct link *link, size_t bytes)
{
    struct link *local = cluster_of(link)->local;
    return local->moves->open_meeting(local, bytes);
}

static void post(struct link *link, const struct signature *signature, const struct reducer *fold)
{
    struct cluster *self = cluster_of(link);
    self->fold = fold;
    self->local->moves->post(self->local, signature, NULL);
}

static void sum_up_node(struct cluster *self, const struct signature *all)
{
    struct link *local = self->local;
    struct summary *summary = mpi_summary(self->across);
    summary_start(summary, all, self->fold);
    for (int place = 0; place < local->size; place++)
        summary_add(summary, self->fold, rank_on(&self->placement, self->node, place),
                    local->moves->body_of(local, place), shm_body_bytes(local, place));
}

/* The leader posts what all nodes said. The others only show that they have read the first. */
static void post_again(struct cluster *self, struct signature *all)
{
    struct link *local = self->local;
    const struct summary *summary = mpi_summary(self->across);
    all->body_bytes = 0;
    if (!local->rank)
        *all = summary->signature;
    memcpy(local->moves->open_meeting(local, all->body_bytes), summary->bodies, all->body_bytes);
    local->moves->post(local, all, NULL);
}

static enum status meet(struct cluster *self, struct signature *all)
{
    struct link *local = self->local;
    BEGIN(self->meeting_line);
    AWAIT(local->moves->has_met(local, all));
    if (!local->rank) {
        cluster_take_rail(self, 0);
        sum_up_node(self, all);
        RUN(mpi_spread(self->across, self->fold));
    }
    post_again(self, all);
    AWAIT(local->moves->has_met(local, all));
    index_bodies(local->moves->body_of(local, 0), shm_body_bytes(local, 0), all->flags,
                 self->bodies);
    END;
}

static bool has_met(struct link *link, struct signature *all)
{
    enum status status = meet(cluster_of(link), all);
    cluster_heed(cluster_of(link));
    return status == FINISHED;
}

static const char *body_of(struct link *link, int rank) { return cluster_of(link)->bodies[rank]; }

static size_t chunk_for(struct link *link, size_t longest, bool per_peer, bool is_rooted)
{
    struct cluster *self = cluster_of(link);
    return smaller(shm_chunk(self->placement.rails, longest, per_peer, is_rooted),
                   self->network->moves->chunk_for(self->network, longest, per_peer, is_rooted));
}

static void open_round(struct link *link, size_t chunk, bool per_peer, bool in_place)
{
    struct cluster *self = cluster_of(link);
    self->local->moves->open_round(self->local, chunk, per_peer, in_place);
    self->network->moves->open_round(self->network, chunk, per_peer, in_place);
}

static void expect(struct link *link, int peer, struct piece piece)
{
    link = carrier(link, &peer);
    link->moves->expect(link, peer, piece);
}

static void put(struct link *link, int peer, struct piece piece)
{
    link = carrier(link, &peer);
    link->moves->put(link, peer, piece);
}

static void close_round(struct link *link)
{
    struct cluster *self = cluster_of(link);
    self->local->moves->close_round(self->local);
    self->network->moves->close_round(self->network);
}

static bool has_arrived(struct link *link)
{
    struct cluster *self = cluster_of(link);
    return self->network->moves->has_arrived(self->network) &&
           self->local->moves->has_arrived(self->local);
}

static const char *landed_from(struct link *link, int peer)
{
    link = carrier(link, &peer);
    return link->moves->landed_from(link, peer);
}

/* They take turns at being asked first, so that a flood on one does not hold up the other. */
static const struct packet *peek(struct link *link)
{
    struct cluster *self = cluster_of(link);
    const struct packet *packet = NULL;
    for (int turn = 0; turn < 2 && !packet; turn++) {
        self->peeked = self->peeked == self->local ? self->network : self->local;
        packet = self->peeked->moves->peek(self->peeked);
    }
    return packet;
}

static void consume(struct link *link)
{
    struct link *peeked = cluster_of(link)->peeked;
    peeked->moves->consume(peeked);
}

static void abandon(struct link *link, int *holds)
{
    struct cluster *self = cluster_of(link);
    self->network->moves->abandon(self->network, holds);
    self->across->moves->abandon(self->across, holds);
}

static bool open_level(struct level *level, size_t size)
{
    level->sends = calloc(size, sizeof *level->sends);
    level->receives = calloc(size, sizeof *level->receives);
    level->cursor.inputs = calloc(size, sizeof *level->cursor.inputs);
    return level->sends && level->receives && level->cursor.inputs;
}

static void close_level(struct level *level)
{
    free(level->sends);
    free(level->receives);
    free(level->cursor.inputs);
    free(level->cursor.scratch.data);
}

static void destroy(struct link *link)
{
    struct cluster *self = cluster_of(link);
    if (self->across)
        self->across->moves->destroy(self->across);
    close_level(&self->near);
    close_level(&self->far);
    free(self->all_bounds);
    free(self->rail_address.ranks);
    free(self->placement.node_of);
    free(self);
}

static const struct moves MOVES = {
    open_meeting, post, has_met, body_of,
    chunk_for, open_round, expect, put, close_round, has_arrived, landed_from,
    .carrier = carrier, .peek = peek, .consume = consume,
    .abandon = abandon, .destroy = destroy,
};

struct link *cluster_link(struct link *local, struct link *network, const struct address *address,
                          const int *node_of)
{
    size_t size = (size_t)address->size;
    struct cluster *self = calloc(1, sizeof *self + size * sizeof *self->bodies);
    if (!self)
        return NULL;
    const struct placement *placement = &self->placement;
    self->link = (struct link){&MOVES, address->rank, address->size, .has_nodes = true,
                               .sole_body = network->sole_body, .each_body = network->each_body,
                               .swap_bytes = local->swap_bytes, .broken = local->broken};
    self->node = node_of[address->rank];
    self->local = local, self->network = self->peeked = network;
    self->address = address;
    self->rail = -1;
    if (placement_init(&self->placement, node_of, address->size)) {
        self->rail_address =
            (struct address){address->comm, calloc((size_t)placement->nodes, sizeof(int)),
                             self->node, placement->nodes, address->first_tag};
        self->across = mpi_link(&self->rail_address);
        self->all_bounds = calloc(STAGES * ((size_t)placement->rails + 1), sizeof(size_t));
    }
    if (self->rail_address.ranks && self->across && self->all_bounds &&
        open_level(&self->near, (size_t)local->size) && open_level(&self->far, size))
        return &self->link;
    destroy(&self->link);
    return NULL;
}
