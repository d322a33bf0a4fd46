#include "copy.h"
#include "step.h"

/* Peers are taken from the one after this rank, so that all do not turn to rank 0 first. */
#define EACH_PEER(peer, link)                                                                    \
    for (int peer = (link)->rank; (peer = peer + 1 == (link)->size ? 0 : peer + 1) != (link)->rank;)

char *cursor_scratch(struct cursor *cursor, struct link *link, size_t bytes)
{
    if (cursor->scratch.bytes < bytes) {
        free(cursor->scratch.data);
        cursor->scratch.data = aligned_alloc(LINE, round_up(bytes, LINE));
        cursor->scratch.bytes = cursor->scratch.data ? bytes : 0;
        if (!cursor->scratch.data)
            link->failure = NO_MEMORY;
    }
    return cursor->scratch.data;
}

static void deliver(const struct link *link, const struct step *step, struct piece to,
                    const char *from)
{
    size_t result_bytes = step->longest * (gathers(step->movement) ? (size_t)link->size : 1);
    if (to.bytes && to.data != from)
        copy_into_result(result_bytes, to.data, from, to.bytes);
}

/* Sends the next chunk of each piece. With `in_view`, what comes is left where it lands. */
static void start_round(struct link *link, const struct step *step, const struct cursor *cursor,
                        bool in_view)
{
    const struct moves *moves = link->moves;
    moves->open_round(link, cursor->chunk, scatters(step->movement), step->in_place);
    EACH_PEER(peer, link) {
        struct piece part = part_of(piece_from(step, peer), cursor->at, cursor->chunk);
        if (part.bytes && flows(step, peer, link->rank))
            moves->expect(link, peer, (struct piece){in_view ? NULL : part.data, part.bytes});
    }
    EACH_PEER(peer, link) {
        struct piece part = part_of(piece_for(step, peer), cursor->at, cursor->chunk);
        if (part.bytes && flows(step, link->rank, peer))
            moves->put(link, peer, part);
    }
    moves->close_round(link);
}

static enum status copy_twice(struct link *link, const struct step *step, struct cursor *cursor,
                              int *line)
{
    int rank = link->rank;
    BEGIN(*line);
    cursor->chunk = chunk_of(link, step);
    for (cursor->at = step->head; cursor->at < step->longest; cursor->at += cursor->chunk) {
        if (cursor->at > step->head)
            YIELD();
        start_round(link, step, cursor, false);
        if (flows(step, rank, rank))
            deliver(link, step, part_of(piece_from(step, rank), cursor->at, cursor->chunk),
                    part_of(piece_for(step, rank), cursor->at, cursor->chunk).data);
        AWAIT(link->moves->has_arrived(link));
        EACH_PEER(peer, link) {
            if (flows(step, peer, rank))
                deliver(link, step, part_of(piece_from(step, peer), cursor->at, cursor->chunk),
                        link->moves->landed_from(link, peer));
        }
    }
    END;
}

/* Grouped send/recv: gather, scatter, alltoall and the `v` calls; and among few ranks or on a flat
 * link, broadcast and allgather. */
enum status exchange(struct link *link, const struct step *step, struct cursor *cursor)
{
    return copy_twice(link, step, cursor, &cursor->line);
}

/* Tells each peer where its piece lies, or with NULL that reading will not do. */
static void tell(struct link *link, const struct step *step, bool is_willing)
{
    link->moves->open_round(link, LINE, true, false);
    EACH_PEER(peer, link) {
        const char *data = piece_for(step, peer).data;
        const char *word = !is_willing ? NULL : data ? data : "";
        link->moves->expect(link, peer, (struct piece){NULL, sizeof word});
        link->moves->put(link, peer, (struct piece){(char *)&word, sizeof word});
    }
    link->moves->close_round(link);
}

static bool all_are_willing(struct link *link, struct cursor *cursor)
{
    bool are_willing = true;
    EACH_PEER(peer, link) {
        memcpy(&cursor->inputs[peer], link->moves->landed_from(link, peer), sizeof *cursor->inputs);
        are_willing &= cursor->inputs[peer] != NULL;
    }
    return are_willing;
}

static bool read_chunk(struct link *link, const struct step *step, const struct cursor *cursor)
{
    int peer = (link->rank + cursor->bit) % link->size;
    struct piece part = part_of(piece_from(step, peer), cursor->at, READ_BYTES);
    if (!part.bytes || !flows(step, peer, link->rank))
        return true;
    if (peer != link->rank)
        return link->moves->read(link, peer, part, cursor->inputs[peer] + cursor->at);
    deliver(link, step, part, piece_for(step, peer).data + cursor->at);
    return true;
}

/* As `exchange`, with one copy: each rank reads its pieces from their owners' memory. If any works
 * in place, or is refused some memory, all turn to two copies. */
enum status exchange_by_reading(struct link *link, const struct step *step, struct cursor *cursor)
{
    BEGIN(cursor->line);
    tell(link, step, !step->in_place);
    AWAIT(link->moves->has_arrived(link));
    if (all_are_willing(link, cursor) && !step->in_place) {
        cursor->has_failed = false;
        for (cursor->bit = 0; cursor->bit < link->size; cursor->bit++) {
            for (cursor->at = step->head; cursor->at < step->longest; cursor->at += READ_BYTES) {
                cursor->has_failed = cursor->has_failed || !read_chunk(link, step, cursor);
                if (step->longest > READ_BYTES || link->size > 2)
                    YIELD();
            }
        }
        AWAIT(!link_is_broken(link)); /* else an owner may have reused its piece */
        tell(link, step, !cursor->has_failed);
        AWAIT(link->moves->has_arrived(link));
        if (all_are_willing(link, cursor) && !cursor->has_failed)
            FINISH();
    }
    RUN(copy_twice(link, step, cursor, &cursor->swap_line));
    END;
}

static const char *const *inputs_of(struct link *link, struct cursor *cursor, const char *own)
{
    EACH_PEER(peer, link)
        cursor->inputs[peer] = link->moves->landed_from(link, peer);
    cursor->inputs[link->rank] = own;
    return cursor->inputs;
}

/* Each rank folds all that its result needs. */
enum status reduce_directly(struct link *link, const struct step *step, struct cursor *cursor)
{
    BEGIN(cursor->line);
    cursor->chunk = chunk_of(link, step);
    for (cursor->at = step->head; cursor->at < step->block; cursor->at += cursor->chunk) {
        if (cursor->at > step->head)
            YIELD();
        start_round(link, step, cursor, true);
        AWAIT(link->moves->has_arrived(link));
        int count = ranks_folded(step, link->rank, link->size);
        struct piece own = part_of(piece_for(step, link->rank), cursor->at, cursor->chunk);
        if (count && own.bytes)
            reducer_fold(&step->reducer, step->target + cursor->at,
                         inputs_of(link, cursor, own.data), count, own.bytes, count);
    }
    END;
}

static struct piece slice_of(char *array, const struct step *step, const struct cursor *cursor,
                             int owner)
{
    size_t at = cursor->at + (size_t)owner * cursor->chunk;
    return part_of((struct piece){array, array ? step->block : 0}, at, cursor->chunk);
}

static void deal_slices(struct link *link, const struct step *step, const struct cursor *cursor)
{
    size_t bytes = slice_of(step->source, step, cursor, link->rank).bytes;
    link->moves->open_round(link, cursor->chunk, true, false);
    EACH_PEER(peer, link) {
        struct piece theirs = slice_of(step->source, step, cursor, peer);
        if (bytes)
            link->moves->expect(link, peer, (struct piece){NULL, bytes});
        if (theirs.bytes)
            link->moves->put(link, peer, theirs);
    }
    link->moves->close_round(link);
}

static void fold_and_share(struct link *link, const struct step *step, struct cursor *cursor)
{
    struct piece own = slice_of(step->source, step, cursor, link->rank);
    struct piece target = slice_of(step->target, step, cursor, link->rank);
    const char *const *inputs = inputs_of(link, cursor, own.data);
    bool has_prefixes = is_scan(step->movement);
    char *results = target.data && !has_prefixes ? target.data : cursor->scratch.data;
    if (has_prefixes)
        reducer_prefixes(&step->reducer, results, cursor->chunk, inputs, link->size, own.bytes);
    else if (own.bytes)
        reducer_fold(&step->reducer, results, inputs, link->size, own.bytes, link->size);

    link->moves->open_round(link, cursor->chunk, has_prefixes, false);
    for (int rank = 0; rank < link->size; rank++) {
        int count = ranks_folded(step, rank, link->size);
        char *result = results + (has_prefixes && count ? (size_t)(count - 1) * cursor->chunk : 0);
        struct piece theirs = slice_of(step->target, step, cursor, rank);
        if (rank == link->rank) {
            deliver(link, step, target, result);
            continue;
        }
        if (theirs.bytes)
            link->moves->expect(link, rank, theirs);
        if (count && own.bytes)
            link->moves->put(link, rank, (struct piece){result, own.bytes});
    }
    link->moves->close_round(link);
}

/* Each rank folds one slice for all, so its arithmetic does not grow with their number. */
enum status reduce_in_slices(struct link *link, const struct step *step, struct cursor *cursor)
{
    size_t size = (size_t)link->size;
    BEGIN(cursor->line);
    cursor->chunk = link->moves->chunk_for(link, (step->block - 1) / size + 1, true, false);
    AWAIT(cursor_scratch(cursor, link, cursor->chunk * size));
    for (cursor->at = 0; cursor->at < step->block; cursor->at += cursor->chunk * size) {
        if (cursor->at)
            YIELD();
        deal_slices(link, step, cursor);
        AWAIT(link->moves->has_arrived(link));
        fold_and_share(link, step, cursor);
        AWAIT(link->moves->has_arrived(link));
        EACH_PEER(peer, link)
            deliver(link, step, slice_of(step->target, step, cursor, peer),
                    link->moves->landed_from(link, peer));
    }
    END;
}
