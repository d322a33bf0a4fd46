/* Large calls of a group that spans nodes, made of steps within the node and steps between nodes.
 *
 * A chunk goes through three stages: it is collected within each node, crosses on the rails, and is
 * shared out within each node. While one crosses, the next is collected and the last is shared. */
#include "cluster.h"
#include "copy.h"

enum {
    CHUNK_BYTES = 2 << 20,
    /* So that a middling reduction crosses on few rails. */
    LEAST_SLICE = 4096,
};

enum { COLLECTED, CROSSING, SHARED };

typedef enum status stage(struct cluster *, const struct step *, struct cursor *);

static enum status run_level(struct link *link, struct level *level)
{
    return algorithm_for(link, &level->step)(link, &level->step, &level->cursor);
}

static enum status run_both(struct cluster *self, const struct step *step, struct cursor *cursor,
                            stage *near, stage *far)
{
    enum status between = self->far.is_done ? BLOCKED : far(self, step, cursor);
    enum status within = self->near.is_done ? BLOCKED : near(self, step, cursor);
    self->far.is_done |= between == FINISHED;
    self->near.is_done |= within == FINISHED;
    cluster_heed(self);
    if (!self->near.is_done || !self->far.is_done)
        return within == BLOCKED && between == BLOCKED ? BLOCKED : MOVED;
    self->near.is_done = self->far.is_done = false;
    return FINISHED;
}

static bool has_root(const struct cluster *self, const struct step *step)
{
    return self->placement.node_of[step->root] == self->node;
}

/* Exchanges */

static enum status exchange_near(struct cluster *self, const struct step *step,
                                 struct cursor *cursor)
{
    (void)cursor;
    bool takes_part = step->movement == ALLTOALL || has_root(self, step);
    return takes_part ? run_level(self->local, &self->near) : FINISHED;
}

static enum status exchange_far(struct cluster *self, const struct step *step,
                                struct cursor *cursor)
{
    (void)step, (void)cursor;
    return exchange(self->network, &self->far.step, &self->far.cursor);
}

static void take_pieces(struct level *level, const struct step *step, int root)
{
    level->step = (struct step){step->movement, root, .sends = level->sends,
                                .receives = level->receives, .longest = step->longest,
                                .in_place = step->in_place};
}

/* Each piece goes straight to its rank, so it crosses at most once. */
enum status exchange_by_nodes(struct link *link, const struct step *step, struct cursor *cursor)
{
    struct cluster *self = cluster_of(link);
    const struct placement *placement = &self->placement;
    BEGIN(cursor->line);
    take_pieces(&self->near, step, has_root(self, step) ? placement->local_of[step->root] : 0);
    take_pieces(&self->far, step, step->root);
    for (int peer = 0; peer < link->size; peer++) {
        bool is_near = placement->node_of[peer] == self->node;
        struct level *level = is_near ? &self->near : &self->far;
        int place = is_near ? placement->local_of[peer] : peer;
        self->far.sends[peer] = self->far.receives[peer] = (struct piece){NULL, 0};
        level->sends[place] = piece_for(step, peer);
        level->receives[place] = piece_from(step, peer);
    }
    RUN(run_both(self, step, cursor, exchange_near, exchange_far));
    END;
}

/* Chunks and their slices */

static size_t wide_bytes(const struct step *step, const struct chunk *chunk)
{
    return chunk->bytes * widening(step);
}

static struct piece slices(const struct chunk *chunk, int first, int end)
{
    return (struct piece){chunk->buffer + chunk->bounds[first],
                          chunk->bounds[end] - chunk->bounds[first]};
}

/* Those on the rails of one rank of this node. */
static struct piece slices_of(const struct cluster *self, const struct chunk *chunk, int local)
{
    return slices(chunk, first_rail(&self->placement, self->node, local),
                  first_rail(&self->placement, self->node, local + 1));
}

/* In a reduce_scatter, each rail's slice has a slot for each node. */
static char *slot_of(const struct cluster *self, const struct step *step, const struct chunk *chunk,
                     int rank)
{
    return chunk->buffer + chunk->bounds[home_rail(&self->placement, rank)] +
           (size_t)self->placement.node_of[rank] * wide_bytes(step, chunk);
}

/* In an allgather: where the part that a rail brings from a node goes in the result. */
static struct piece part_on(const struct cluster *self, const struct step *step,
                            const struct chunk *chunk, int rail, int node)
{
    int rank = rail_owner(&self->placement, node, rail);
    if (home_rail(&self->placement, rank) != rail)
        return (struct piece){NULL, 0};
    return part_of(piece_from(step, rank), chunk->at, chunk->bytes);
}

/* How many pieces share a buffer from here on. */
static size_t pieces_left(const struct cluster *self, const struct step *step, size_t at)
{
    size_t count = 0;
    if (step->movement == REDUCE_SCATTER)
        return (size_t)self->placement.rails * (size_t)self->placement.nodes;
    for (int rank = 0; step->movement == ALLGATHER && rank < self->link.size; rank++)
        count += piece_from(step, rank).bytes > at;
    return larger(count, 1);
}

static bool needs_buffers(const struct step *step)
{
    bool fills_target = step->movement == ALLREDUCE || (step->movement == REDUCE && step->target);
    return step->movement != BROADCAST && (!fills_target || step->reducer.widen);
}

static size_t slice_bytes(const struct cluster *self, const struct step *step,
                          const struct chunk *chunk, int rail)
{
    size_t rails = (size_t)self->placement.rails, bytes = 0, wide = wide_bytes(step, chunk);
    if (step->movement == REDUCE_SCATTER)
        return (size_t)self->placement.nodes * wide;
    if (step->movement != ALLGATHER)
        return smaller(larger(round_up((wide - 1) / rails + 1, LINE), LEAST_SLICE),
                       wide - chunk->bounds[rail]);
    for (int node = 0; node < self->placement.nodes; node++)
        bytes += part_on(self, step, chunk, rail, node).bytes;
    return bytes;
}

/* Moves each chunk a stage on, and cuts the next. False once none is left. */
static bool turn_over(struct cluster *self, const struct step *step, struct cursor *cursor)
{
    struct chunk *chunks = self->chunks, *chunk = &chunks[COLLECTED];
    size_t nth = (size_t)(cursor->bit = (cursor->bit + 1) % STAGES);
    chunks[SHARED] = chunks[CROSSING];
    chunks[CROSSING] = chunks[COLLECTED];
    *chunk = (struct chunk){cursor->at};
    if (cursor->at >= step->longest)
        return chunks[CROSSING].bytes || chunks[SHARED].bytes;
    size_t share = CHUNK_BYTES / widening(step) / pieces_left(self, step, cursor->at);
    chunk->bytes = smaller(larger(round_down(share, LINE), LINE), step->longest - cursor->at);
    chunk->buffer = needs_buffers(step) ? cursor->scratch.data + nth * self->buffer_bytes
                    : step->target      ? step->target + cursor->at
                                        : NULL;
    chunk->bounds = self->all_bounds + nth * ((size_t)self->placement.rails + 1);
    for (int rail = 0; rail < self->placement.rails; rail++)
        chunk->bounds[rail + 1] = chunk->bounds[rail] + slice_bytes(self, step, chunk, rail);
    cursor->at += chunk->bytes;
    return true;
}

/* Sets up a step among this node's ranks, each with its slices of `whole`. Returns this one's. */
static struct piece deal(struct cluster *self, const struct chunk *chunk, char *whole,
                         enum movement movement, struct piece *pieces)
{
    self->near.step = (struct step){movement};
    for (int local = 0; local < self->local->size; local++) {
        struct piece slice = slices_of(self, chunk, local);
        pieces[local] = (struct piece){whole + (slice.data - chunk->buffer), slice.bytes};
        self->near.step.longest = larger(self->near.step.longest, slice.bytes);
    }
    return slices_of(self, chunk, self->local->rank);
}

/* Collecting */

static void load(const struct step *step, char *to, const char *from, size_t bytes)
{
    if (step->reducer.widen)
        step->reducer.widen(to, from, 2 * bytes);
    else
        copy_cached(to, from, bytes);
}

/* Where this rank's accumulators for the chunk lie. */
static char *accumulators(const struct cluster *self, const struct step *step,
                          const struct chunk *chunk, char *room)
{
    if (step->movement == REDUCE_SCATTER) {
        if (pieces_left(self, step, 0) > (size_t)self->link.size) /* some slots are nobody's */
            memset(room, 0, chunk->bounds[self->placement.rails]);
        for (int rank = 0; rank < self->link.size; rank++)
            load(step, slot_of(self, step, chunk, rank), piece_for(step, rank).data + chunk->at,
                 chunk->bytes);
    } else if (step->reducer.widen) {
        load(step, room, step->source + chunk->at, chunk->bytes);
    } else {
        return step->source + chunk->at;
    }
    return room;
}

static void plan_collecting(struct cluster *self, const struct step *step,
                            const struct chunk *chunk)
{
    struct level *near = &self->near;
    char *inputs = accumulators(self, step, chunk, chunk->buffer);
    char *target = deal(self, chunk, inputs, REDUCE_SCATTER, near->sends).data;
    near->step.target = target;
    near->step.block = near->step.longest;
    near->step.sends = near->sends;
    near->step.reducer.combine = step->reducer.combine;
}

/* Crossing */

static void plan_broadcast(struct cluster *self, const struct step *step, const struct chunk *chunk)
{
    int root = self->placement.node_of[step->root];
    cluster_take_rail(self, 0);
    self->rail_address.ranks[root] = self->address->ranks[step->root];
    self->rail = -1;
    self->far.step = (struct step){BROADCAST, root, .block = chunk->bytes, .longest = chunk->bytes};
    if (root == self->node)
        self->far.step.source = step->source + chunk->at;
    else
        self->far.step.target = chunk->buffer;
}

static void plan_allgather(struct cluster *self, const struct step *step, const struct chunk *chunk,
                           int rail)
{
    struct step *far = &self->far.step;
    char *at = slices(chunk, rail, rail).data;
    *far = (struct step){ALLGATHER, .receives = self->far.receives};
    for (int node = 0; node < self->placement.nodes; node++) {
        far->receives[node] = (struct piece){at, part_on(self, step, chunk, rail, node).bytes};
        far->longest = larger(far->longest, far->receives[node].bytes);
        at += far->receives[node].bytes;
    }
    if ((far->block = far->receives[self->node].bytes))
        far->source = step->source + chunk->at;
}

static void plan_reduction(struct cluster *self, const struct step *step, const struct chunk *chunk,
                           int rail)
{
    struct step *far = &self->far.step;
    struct piece slice = slices(chunk, rail, rail + 1);
    *far = (struct step){is_scan(step->movement) ? EXSCAN : step->movement,
                         self->placement.node_of[step->root], slice.data, slice.data, slice.bytes,
                         .reducer.combine = step->reducer.combine};
    if (step->movement == REDUCE_SCATTER) {
        far->block = wide_bytes(step, chunk);
        far->target += (size_t)self->node * far->block;
    }
    far->longest = far->block;
    if (!ranks_folded(far, self->node, self->placement.nodes))
        far->target = NULL;
}

static enum status cross(struct cluster *self, const struct step *step, struct cursor *cursor)
{
    const struct chunk *chunk = &self->chunks[CROSSING];
    int local = self->local->rank, *rail = &self->far_rail;
    (void)cursor;
    BEGIN(self->far.line);
    if (!chunk->bytes)
        FINISH();
    if (step->movement == BROADCAST) {
        if (has_root(self, step) ? self->link.rank == step->root : !local) {
            plan_broadcast(self, step, chunk);
            RUN(run_level(self->across, &self->far));
        }
        FINISH();
    }
    /* In ascending order on every node, so that no two ranks wait for each other. */
    for (*rail = first_rail(&self->placement, self->node, local);
         *rail < first_rail(&self->placement, self->node, local + 1); ++*rail) {
        if (!slices(chunk, *rail, *rail + 1).bytes)
            continue;
        cluster_take_rail(self, *rail);
        (step->movement == ALLGATHER ? plan_allgather : plan_reduction)(self, step, chunk, *rail);
        RUN(run_level(self->across, &self->far));
        if (step->reducer.divide && self->far.step.target && !is_scan(step->movement))
            step->reducer.divide(self->far.step.target, self->far.step.block, self->link.size);
    }
    END;
}

/* Sharing out */

/* False if this node has nothing to share. */
static bool plan_sharing(struct cluster *self, const struct step *step, const struct chunk *chunk)
{
    struct step *near = &self->near.step;
    enum movement movement = step->movement;
    int root = has_root(self, step) ? self->placement.local_of[step->root] : 0;
    if (movement == BROADCAST) {
        *near = (struct step){BROADCAST, root, NULL, chunk->buffer, chunk->bytes,
                              .longest = chunk->bytes};
        if (self->local->rank == root)
            near->source = has_root(self, step) ? step->source + chunk->at : chunk->buffer;
        return true;
    }
    if (movement == REDUCE_SCATTER || (movement == REDUCE && !has_root(self, step)) ||
        (is_scan(movement) && !self->node))
        return false;
    struct piece own = deal(self, chunk, chunk->buffer, movement == REDUCE ? GATHER : ALLGATHER,
                            self->near.receives);
    near->root = root;
    near->source = own.data, near->block = own.bytes;
    near->receives = self->near.receives;
    return true;
}

static char *prefix_of(const struct cluster *self, const struct cursor *cursor)
{
    return cursor->scratch.data + STAGES * self->buffer_bytes;
}

static void plan_prefix(struct cluster *self, const struct step *step, const struct chunk *chunk,
                        char *prefix)
{
    bool has_prefix = ranks_folded(step, self->local->rank, self->local->size);
    size_t bytes = wide_bytes(step, chunk);
    self->near.step = (struct step){step->movement, 0, accumulators(self, step, chunk, prefix),
                                    has_prefix ? prefix : NULL, bytes, .longest = bytes,
                                    .reducer.combine = step->reducer.combine};
}

/* The nodes before this one, and then the ranks of this one. */
static const char *join_prefixes(const struct cluster *self, const struct step *step,
                                 const struct chunk *chunk)
{
    char *prefix = self->near.step.target, *whole = self->node ? chunk->buffer : prefix;
    if (self->node && prefix)
        step->reducer.combine(whole, whole, prefix, wide_bytes(step, chunk));
    if (step->reducer.divide)
        step->reducer.divide(whole, wide_bytes(step, chunk),
                             ranks_folded(step, self->link.rank, self->link.size));
    return whole;
}

static void unpack(const struct cluster *self, const struct step *step, const struct chunk *chunk)
{
    const char *at = chunk->buffer;
    for (int rail = 0; rail < self->placement.rails; rail++) {
        for (int node = 0; node < self->placement.nodes; node++) {
            struct piece part = part_on(self, step, chunk, rail, node);
            if (part.bytes)
                copy_into_result(step->longest * (size_t)self->link.size, part.data, at,
                                 part.bytes);
            at += part.bytes;
        }
    }
}

static enum status share(struct cluster *self, const struct step *step, struct cursor *cursor)
{
    const struct chunk *chunk = &self->chunks[SHARED];
    enum movement movement = step->movement;
    BEGIN(self->near.inner_line);
    if (plan_sharing(self, step, chunk))
        RUN(run_level(self->local, &self->near));
    if (is_scan(movement)) {
        plan_prefix(self, step, chunk, prefix_of(self, cursor));
        RUN(run_level(self->local, &self->near));
    }
    if (movement == ALLGATHER)
        unpack(self, step, chunk);
    else if (is_reduction(movement) && step->target)
        store_totals(step, chunk->at, wide_bytes(step, chunk),
                     is_scan(movement)            ? join_prefixes(self, step, chunk)
                     : movement == REDUCE_SCATTER ? slot_of(self, step, chunk, self->link.rank)
                                                  : chunk->buffer);
    END;
}

static enum status share_and_collect(struct cluster *self, const struct step *step,
                                     struct cursor *cursor)
{
    BEGIN(self->near.line);
    if (self->chunks[SHARED].bytes)
        RUN(share(self, step, cursor));
    if (self->chunks[COLLECTED].bytes && is_reduction(step->movement)) {
        plan_collecting(self, step, &self->chunks[COLLECTED]);
        RUN(run_level(self->local, &self->near));
    }
    END;
}

static bool prepare(struct cluster *self, const struct step *step, struct cursor *cursor)
{
    size_t pieces = pieces_left(self, step, 0) * widening(step);
    size_t bytes = smaller(larger(CHUNK_BYTES, pieces * LINE), pieces * step->longest);
    size_t buffers = STAGES + is_scan(step->movement);
    self->buffer_bytes = round_up(larger(bytes, 1), LINE);
    cursor->at = 0;
    return !needs_buffers(step) ||
           cursor_scratch(cursor, &self->link, buffers * self->buffer_bytes);
}

/* Reductions, broadcast and allgather. A scan needs its nodes' ranks in blocks. */
enum status pipeline_by_nodes(struct link *link, const struct step *step, struct cursor *cursor)
{
    struct cluster *self = cluster_of(link);
    BEGIN(cursor->line);
    AWAIT(prepare(self, step, cursor));
    while (turn_over(self, step, cursor)) {
        RUN(run_both(self, step, cursor, share_and_collect, cross));
        if (cursor->at < step->longest)
            YIELD();
    }
    END;
}
