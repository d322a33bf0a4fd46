/* The data movement of each collective, one round at a time. */
#include "channel.h"

enum {
    /* Where ranks only write or only read, several rounds let them overlap. A round must fit the
     * cache. */
    MIN_CHUNK = 16 * 1024,
    MAX_CHUNK = 128 * 1024,
    /* From this many bytes a round, rounds take turns at different places in the slot. A line that
     * has left its last reader's private cache is cheaper to write again. */
    ROTATE_FROM = 8 * 1024,
    /* A result of this many bytes would not stay in the cache anyway. */
    STREAM_FROM = 8 * 1024 * 1024,
    /* Above this many bytes read, a reduction is shared out, so that its cost to a rank does not
     * grow with the number of ranks. */
    SLICE_ABOVE = 16 * 1024,
    /* A sliced reduction keeps its inputs in the first half of a slot and results in the second. */
    RESULTS = SLOT_BYTES / 2,
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static size_t whole_lines(size_t bytes) { return bytes / LINE * LINE; }
static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

static bool has_piece_per_rank(enum movement movement)
{
    return movement == SCATTER || movement == ALLTOALL || movement == REDUCE_SCATTER;
}

struct plan rounds_plan(const struct step *step, int size)
{
    size_t block = step->block, ranks = (size_t)size;
    size_t pieces = has_piece_per_rank(step->movement) ? ranks : 1;
    if (block * pieces <= INLINE_BYTES)
        return (struct plan){.chunk = block, .rounds = 1, .is_inline = true};

    enum movement movement = step->movement;
    bool gathers = movement == GATHER || movement == ALLGATHER || movement == ALLTOALL;
    bool has_root = movement == REDUCE || movement == BROADCAST || movement == GATHER ||
                    movement == SCATTER;
    struct plan plan = {
        .chunk = has_root ? smaller(larger(whole_lines(block / 4), MIN_CHUNK), MAX_CHUNK) : MAX_CHUNK,
        .streams = block * (gathers ? ranks : 1) >= STREAM_FROM,
    };
    if (is_reduction(movement) && pieces == 1 && size > 2 && block * ranks > SLICE_ABOVE) {
        size_t share = divide_up(block, ranks * LINE) * LINE;
        plan.slice = smaller(smaller(share, plan.chunk), whole_lines(RESULTS / ranks));
        plan.chunk = plan.slice * ranks;
        /* Results travel one round behind their inputs. */
        plan.rounds = divide_up(block, plan.chunk) + 1;
        return plan;
    }
    if (plan.chunk * pieces > SLOT_BYTES)
        plan.chunk = whole_lines(SLOT_BYTES / pieces);
    plan.rounds = block <= plan.chunk ? 1 : divide_up(block, plan.chunk);
    plan.chunk = smaller(plan.chunk, block);
    plan.span = divide_up(plan.chunk * pieces, LINE) * LINE;
    plan.places = plan.span >= ROTATE_FROM ? SLOT_BYTES / plan.span : 1;
    return plan;
}

static char *slot_of(const struct channel *channel, int rank, uint64_t round)
{
    if (channel->plan.is_inline)
        return post_of(channel, rank, round)->payload;
    const struct plan *plan = &channel->plan;
    size_t place = plan->places > 1 ? (size_t)(round / 2 % plan->places) * plan->span : 0;
    return channel->slots + ((size_t)rank * 2 + (round & 1)) * SLOT_STRIDE + place;
}

/* The bytes of the block from `at`, up to `most`. */
static size_t extent(const struct step *step, size_t at, size_t most)
{
    return at < step->block ? smaller(most, step->block - at) : 0;
}

static void deliver(const struct channel *channel, char *to, const char *from, size_t bytes)
{
    if (to != from)
        (channel->plan.streams ? copy_streaming : copy_cached)(to, from, bytes);
}

static bool is_read_by_others(const struct channel *channel)
{
    const struct step *step = &channel->step;
    switch (step->movement) {
    case BROADCAST:
    case SCATTER:
        return channel->rank == step->root && channel->size > 1;
    case GATHER:
    case REDUCE:
        return channel->rank != step->root;
    case SCAN:
    case EXSCAN:
        return channel->rank != channel->size - 1;
    default:
        return channel->size > 1;
    }
}

void rounds_write(struct channel *channel, uint64_t round)
{
    const struct step *step = &channel->step;
    size_t chunk = channel->plan.chunk, slice = channel->plan.slice;
    size_t at = channel->rounds_done * chunk, bytes = extent(step, at, chunk);
    char *slot = slot_of(channel, channel->rank, round);
    struct courier *courier = &channel->courier;
    if (bytes == 0)
        return;
    if (slice != 0) {
        size_t mine = smaller((size_t)channel->rank * slice, bytes);
        size_t after = smaller(mine + slice, bytes);
        copy_to_peer(courier, slot, step->source + at, mine);
        copy_to_peer(courier, slot + after, step->source + at + after, bytes - after);
    } else if (!is_read_by_others(channel)) {
        return;
    } else if (has_piece_per_rank(step->movement)) {
        for (size_t peer = 0; peer < (size_t)channel->size; peer++)
            if (peer != (size_t)channel->rank)
                copy_to_peer(courier, slot + peer * chunk, step->source + peer * step->block + at,
                             bytes);
    } else {
        copy_to_peer(courier, slot, step->source + at, bytes);
    }
}

/* Each rank's contribution at an offset into its slot. A rank's own never goes through the slot. */
static const char *const *collect(struct channel *channel, size_t offset, const char *own)
{
    for (int rank = 0; rank < channel->size; rank++)
        channel->inputs[rank] = slot_of(channel, rank, channel->round) + offset;
    channel->inputs[channel->rank] = own;
    return channel->inputs;
}

/* How many ranks, counted from 0, this rank's result folds. */
static int ranks_folded(const struct channel *channel)
{
    switch (channel->step.movement) {
    case SCAN:
        return channel->rank + 1;
    case EXSCAN:
        return channel->rank;
    case REDUCE:
        return channel->rank == channel->step.root ? channel->size : 0;
    default:
        return channel->size;
    }
}

static void read_sliced(struct channel *channel)
{
    const struct step *step = &channel->step;
    size_t chunk = channel->plan.chunk, slice = channel->plan.slice;
    size_t at = channel->rounds_done * chunk, mine = (size_t)channel->rank * slice;
    bool prefixes = step->movement == SCAN || step->movement == EXSCAN;

    size_t bytes = extent(step, at + mine, slice);
    if (bytes != 0) {
        /* All have published this round, so they have finished with the next round's buffer. */
        char *results = slot_of(channel, channel->rank, channel->round + 1) + RESULTS;
        const char *const *inputs = collect(channel, mine, step->source + at + mine);
        if (prefixes)
            reducer_prefixes(&step->reducer, results, slice, inputs, channel->size, bytes);
        else
            reducer_fold(&step->reducer, results, inputs, channel->size, bytes, channel->size);
    }

    int folded = ranks_folded(channel);
    if (channel->rounds_done == 0 || folded == 0)
        return;
    size_t offset = RESULTS + (prefixes ? (size_t)(folded - 1) * slice : 0);
    for (int owner = 0; owner < channel->size; owner++) {
        size_t start = at - chunk + (size_t)owner * slice;
        if (start < step->block)
            deliver(channel, step->target + start, slot_of(channel, owner, channel->round) + offset,
                    extent(step, start, slice));
    }
}

void rounds_read(struct channel *channel)
{
    if (channel->plan.slice != 0) {
        read_sliced(channel);
        return;
    }
    const struct step *step = &channel->step;
    size_t at = channel->rounds_done * channel->plan.chunk;
    size_t bytes = extent(step, at, channel->plan.chunk);
    size_t piece = has_piece_per_rank(step->movement) ? (size_t)channel->rank : 0;
    size_t offset = piece * channel->plan.chunk;
    const char *own = step->source ? step->source + piece * step->block + at : NULL;

    if (is_reduction(step->movement)) {
        int folded = ranks_folded(channel);
        if (folded != 0)
            reducer_fold(&step->reducer, step->target + at, collect(channel, offset, own), folded,
                         bytes, folded);
    } else if (step->movement == BROADCAST || step->movement == SCATTER) {
        bool is_root = channel->rank == step->root;
        deliver(channel, step->target + at,
                is_root ? own : slot_of(channel, step->root, channel->round) + offset, bytes);
    } else if (step->movement != GATHER || channel->rank == step->root) {
        const char *const *inputs = collect(channel, offset, own);
        /* Its own piece first, which is in the cache; and ranks do not all read one slot at once. */
        for (int turn = 0, rank = channel->rank; turn < channel->size; turn++) {
            deliver(channel, step->target + (size_t)rank * step->block + at, inputs[rank], bytes);
            rank = rank + 1 == channel->size ? 0 : rank + 1;
        }
    }
}
