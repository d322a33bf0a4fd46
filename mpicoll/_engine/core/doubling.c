#include "copy.h"
#include "step.h"

enum {
    /* Of accumulators. It bounds the scratch memory. */
    CHUNK_BYTES = 2 << 20,
    TREE_CHUNK = 512 << 10,
};

static const struct piece NOTHING;

static struct piece between(char *data, const size_t bounds[2])
{
    return (struct piece){data + bounds[0], bounds[1] - bounds[0]};
}

/* Sends one piece and receives another. Either may be empty. It takes as many rounds as `span`
 * bytes would, so ranks that pass the same one stay in step. */
static enum status swap_in_step(struct link *link, struct cursor *cursor, size_t span, int to,
                                struct piece out, int from, struct piece in)
{
    size_t most = link->swap_bytes;
    BEGIN(cursor->swap_line);
    for (cursor->swapped = 0; cursor->swapped < span; cursor->swapped += most) {
        if (cursor->swapped)
            YIELD();
        link->moves->open_round(link, smaller(most, span), false, false);
        if (cursor->swapped < in.bytes)
            link->moves->expect(link, from, part_of(in, cursor->swapped, most));
        if (cursor->swapped < out.bytes)
            link->moves->put(link, to, part_of(out, cursor->swapped, most));
        link->moves->close_round(link);
        AWAIT(link->moves->has_arrived(link));
        struct piece part = part_of(in, cursor->swapped, most);
        if (part.bytes && part.data != link->moves->landed_from(link, from))
            copy_cached(part.data, link->moves->landed_from(link, from), part.bytes);
    }
    END;
}

static enum status swap(struct link *link, struct cursor *cursor, int to, struct piece out,
                        int from, struct piece in)
{
    return swap_in_step(link, cursor, larger(out.bytes, in.bytes), to, out, from, in);
}

static size_t chunk_bytes(const struct step *step, const struct cursor *cursor)
{
    return smaller(cursor->chunk, step->block - cursor->at) * widening(step);
}

/* The nth of the buffers, each for a chunk of accumulators, that the scratch memory is cut into. */
static char *spare(const struct step *step, const struct cursor *cursor, size_t nth)
{
    return cursor->scratch.data + nth * cursor->chunk * widening(step);
}

static bool prepare(struct link *link, const struct step *step, struct cursor *cursor,
                    size_t spares)
{
    cursor->chunk = smaller(CHUNK_BYTES / widening(step), round_up(step->block, LINE));
    return cursor_scratch(cursor, link, spares * cursor->chunk * widening(step));
}

static void store(const struct step *step, const struct cursor *cursor, const char *totals)
{
    store_totals(step, cursor->at, chunk_bytes(step, cursor), totals);
}

static int level_of(const struct cursor *cursor) { return __builtin_ctz((unsigned)cursor->bit); }

static int neighbour(const struct cursor *cursor)
{
    return cube_rank_at(&cursor->cube, cursor->cube.corner ^ cursor->bit);
}

static struct piece kept(char *data, const struct cursor *cursor)
{
    return between(data, cursor->bounds[level_of(cursor) + 1]);
}

static struct piece given(char *data, const struct cursor *cursor)
{
    const size_t *whole = cursor->bounds[level_of(cursor)], *half = whole + 2;
    return between(data, cursor->cube.corner & cursor->bit ? (size_t[]){whole[0], half[0]}
                                                           : (size_t[]){half[1], whole[1]});
}

static void halve(struct cursor *cursor)
{
    int level = level_of(cursor);
    size_t start = cursor->bounds[level][0], end = cursor->bounds[level][1];
    size_t middle = start + round_down((end - start) / 2, 16);
    bool is_upper = cursor->cube.corner & cursor->bit;
    cursor->bounds[level + 1][0] = is_upper ? middle : start;
    cursor->bounds[level + 1][1] = is_upper ? end : middle;
}

static void fold_in(const struct step *step, struct cursor *cursor, const size_t bounds[2],
                    bool is_from_lower)
{
    struct piece own = between(cursor->partial, bounds);
    const char *other = spare(step, cursor, 0);
    step->reducer.combine(cursor->totals + bounds[0], is_from_lower ? other : own.data,
                          is_from_lower ? own.data : other, own.bytes);
    cursor->partial = cursor->totals;
}

static void load(const struct step *step, struct cursor *cursor)
{
    bool is_direct = step->target && !step->reducer.widen;
    cursor->totals = is_direct ? step->target + cursor->at : spare(step, cursor, 1);
    cursor->partial = step->reducer.widen ? cursor->totals : step->source + cursor->at;
    if (step->reducer.widen)
        step->reducer.widen(cursor->totals, step->source + cursor->at, chunk_bytes(step, cursor));
    cursor->bounds[0][0] = 0;
    cursor->bounds[0][1] = chunk_bytes(step, cursor);
}

/* Of the corners that differ from this one in the cursor's bit or below: whether the root is among
 * the neighbour's half. */
static bool is_root_across(const struct cursor *cursor)
{
    const struct cube *cube = &cursor->cube;
    return (cube->corner ^ cube_corner_of(cube, cube->root)) & cursor->bit;
}

/* Rabenseifner's algorithm: reduce-scatter by recursive halving, then the way back. Each element is
 * reduced on one rank only, so all get the same bits. */
enum status reduce_by_halving(struct link *link, const struct step *step, struct cursor *cursor)
{
    const struct cube *cube = &cursor->cube;
    const size_t *whole = cursor->bounds[0];
    bool to_all = step->movement == ALLREDUCE;
    BEGIN(cursor->line);
    cursor->cube = cube_of(link->rank, link->size, step->root);
    AWAIT(prepare(link, step, cursor, 2));
    for (cursor->at = 0; cursor->at < step->block; cursor->at += cursor->chunk) {
        if (cursor->at)
            YIELD();
        load(step, cursor);
        if (cube->host >= 0) {
            RUN(swap(link, cursor, cube->host, between(cursor->partial, whole), 0, NOTHING));
            if (to_all) {
                RUN(swap(link, cursor, 0, NOTHING, cube->host, between(cursor->totals, whole)));
                store(step, cursor, cursor->totals);
            }
            continue;
        }
        if (cube->guest >= 0) {
            RUN(swap(link, cursor, 0, NOTHING, cube->guest,
                     between(spare(step, cursor, 0), whole)));
            fold_in(step, cursor, whole, cube->guest < link->rank);
        }
        for (cursor->bit = 1; cursor->bit < cube->corners; cursor->bit *= 2) {
            halve(cursor);
            RUN(swap(link, cursor, neighbour(cursor), given(cursor->partial, cursor),
                     neighbour(cursor),
                     (struct piece){spare(step, cursor, 0), kept(cursor->totals, cursor).bytes}));
            fold_in(step, cursor, cursor->bounds[level_of(cursor) + 1], cube->corner & cursor->bit);
        }
        if (step->reducer.divide) {
            struct piece own = between(cursor->totals, cursor->bounds[level_of(cursor)]);
            step->reducer.divide(own.data, own.bytes, link->size);
        }
        while ((cursor->bit /= 2)) {
            RUN(swap(link, cursor, neighbour(cursor),
                     to_all || is_root_across(cursor) ? kept(cursor->totals, cursor) : NOTHING,
                     neighbour(cursor),
                     to_all || !is_root_across(cursor) ? given(cursor->totals, cursor) : NOTHING));
            if (!to_all && is_root_across(cursor))
                break;
        }
        if (to_all && cube->guest >= 0)
            RUN(swap(link, cursor, cube->guest, between(cursor->totals, whole), 0, NOTHING));
        if (step->target)
            store(step, cursor, cursor->totals);
    }
    END;
}

/* In each round a rank passes on the fold of a run that ends with it, twice as long as before. */
enum status scan_by_doubling(struct link *link, const struct step *step, struct cursor *cursor)
{
    enum { INBOX, RUN_SO_FAR, BEFORE };
    int rank = link->rank;
#define CHUNK(nth) ((struct piece){spare(step, cursor, nth), chunk_bytes(step, cursor)})
    BEGIN(cursor->line);
    AWAIT(prepare(link, step, cursor, 3));
    for (cursor->at = 0; cursor->at < step->block; cursor->at += cursor->chunk) {
        if (cursor->at)
            YIELD();
        if (step->reducer.widen)
            step->reducer.widen(CHUNK(RUN_SO_FAR).data, step->source + cursor->at, CHUNK(0).bytes);
        else
            copy_cached(CHUNK(RUN_SO_FAR).data, step->source + cursor->at, CHUNK(0).bytes);
        for (cursor->bit = 1; cursor->bit < link->size; cursor->bit *= 2) {
            RUN(swap_in_step(link, cursor, CHUNK(0).bytes, rank + cursor->bit,
                             rank + cursor->bit < link->size ? CHUNK(RUN_SO_FAR) : NOTHING,
                             rank - cursor->bit, rank >= cursor->bit ? CHUNK(INBOX) : NOTHING));
            if (rank < cursor->bit)
                continue;
            struct piece inbox = CHUNK(INBOX), run = CHUNK(RUN_SO_FAR), before = CHUNK(BEFORE);
            step->reducer.combine(run.data, inbox.data, run.data, run.bytes);
            if (step->movement == EXSCAN && cursor->bit == 1)
                copy_cached(before.data, inbox.data, inbox.bytes);
            else if (step->movement == EXSCAN)
                step->reducer.combine(before.data, inbox.data, before.data, before.bytes);
        }
        if (step->target) {
            struct piece result = CHUNK(step->movement == SCAN ? RUN_SO_FAR : BEFORE);
            if (step->reducer.divide)
                step->reducer.divide(result.data, result.bytes,
                                     ranks_folded(step, rank, link->size));
            store(step, cursor, result.data);
        }
    }
    END;
#undef CHUNK
}

/* The part of the result that holds the pieces of `count` corners, among them this one. */
static struct piece span_of(const struct step *step, const struct cube *cube, int corner, int count)
{
    int first = corner & -count;
    struct piece start = piece_from(step, cube_first_rank(cube, first));
    struct piece last = piece_from(step, cube_first_rank(cube, first + count) - 1);
    return (struct piece){start.data, (size_t)(last.data - start.data) + last.bytes};
}

/* The pieces of the result lie end to end. */
enum status allgather_by_doubling(struct link *link, const struct step *step, struct cursor *cursor)
{
    const struct cube *cube = &cursor->cube;
    struct piece own = piece_from(step, link->rank);
    BEGIN(cursor->line);
    cursor->cube = cube_of(link->rank, link->size, 0);
    if (own.bytes && own.data != step->source)
        copy_cached(own.data, step->source, own.bytes);
    if (cube->host >= 0) {
        RUN(swap(link, cursor, cube->host, own, 0, NOTHING));
        RUN(swap(link, cursor, 0, NOTHING, cube->host, span_of(step, cube, 0, cube->corners)));
        FINISH();
    }
    if (cube->guest >= 0)
        RUN(swap(link, cursor, 0, NOTHING, cube->guest, piece_from(step, cube->guest)));
    for (cursor->bit = 1; cursor->bit < cube->corners; cursor->bit *= 2)
        RUN(swap(link, cursor, neighbour(cursor), span_of(step, cube, cube->corner, cursor->bit),
                 neighbour(cursor), span_of(step, cube, cube->corner ^ cursor->bit, cursor->bit)));
    if (cube->guest >= 0)
        RUN(swap(link, cursor, cube->guest, span_of(step, cube, 0, cube->corners), 0, NOTHING));
    END;
}

static int rank_after(const struct link *link, int rank, int distance)
{
    int sum = rank + distance;
    return sum < 0 ? sum + link->size : sum >= link->size ? sum - link->size : sum;
}

/* In a relay, a piece lies in the slot for the distance from its sender to its receiver. */
static char *relay_slot(const struct step *step, const struct cursor *cursor, int distance)
{
    return cursor->scratch.data + (size_t)distance * step->longest;
}

/* The most that a rank passes on in one round. */
static size_t most_relayed(const struct link *link, const struct step *step)
{
    return (size_t)link->size / 2 * step->longest;
}

/* What this rank sends in the cursor's round, or what it receives. */
static struct piece relayed(const struct link *link, const struct step *step,
                            const struct cursor *cursor, bool sends, bool copies)
{
    struct piece all = {relay_slot(step, cursor, link->size) + sends * most_relayed(link, step), 0};
    int bit = cursor->bit, holder = rank_after(link, link->rank, sends ? 0 : -bit);
    for (int distance = bit; distance < link->size; distance = (distance + 1) | bit) {
        int from = rank_after(link, holder, -(distance & (bit - 1)));
        if (!flows(step, from, rank_after(link, from, distance)))
            continue;
        char *slot = relay_slot(step, cursor, distance), *place = all.data + all.bytes;
        if (copies)
            memcpy(sends ? place : slot, sends ? slot : place, step->longest);
        all.bytes += step->longest;
    }
    return all;
}

static void load_relay(const struct link *link, const struct step *step, struct cursor *cursor)
{
    for (int distance = 0; distance < link->size; distance++) {
        int to = rank_after(link, link->rank, distance);
        struct piece piece = piece_for(step, to);
        if (piece.bytes && flows(step, link->rank, to))
            memcpy(relay_slot(step, cursor, distance), piece.data, piece.bytes);
    }
}

static void unload_relay(const struct link *link, const struct step *step, struct cursor *cursor)
{
    bool folds = is_reduction(step->movement);
    for (int distance = 0; distance < link->size; distance++) {
        int from = rank_after(link, link->rank, -distance);
        struct piece piece = piece_from(step, from);
        cursor->inputs[from] = relay_slot(step, cursor, distance);
        if (!folds && piece.bytes && flows(step, from, link->rank))
            memcpy(piece.data, cursor->inputs[from], piece.bytes);
    }
    if (folds)
        reducer_fold(&step->reducer, step->target, cursor->inputs, link->size, step->block,
                     link->size);
}

/* Bruck's algorithm, for tiny pieces: each goes the distance to its rank one bit at a time, with
 * the others that go that way. For a gather or a scatter, that is a tree. */
enum status exchange_by_relay(struct link *link, const struct step *step, struct cursor *cursor)
{
    BEGIN(cursor->line);
    AWAIT(cursor_scratch(cursor, link, 2 * (size_t)link->size * step->longest + 1));
    load_relay(link, step, cursor);
    for (cursor->bit = 1; cursor->bit < link->size; cursor->bit *= 2) {
        cursor->out = relayed(link, step, cursor, true, true);
        cursor->in = relayed(link, step, cursor, false, false);
        RUN(swap_in_step(link, cursor, most_relayed(link, step),
                         rank_after(link, link->rank, cursor->bit), cursor->out,
                         rank_after(link, link->rank, -cursor->bit), cursor->in));
        relayed(link, step, cursor, false, true);
    }
    unload_relay(link, step, cursor);
    END;
}

static void pass_down(struct link *link, const struct step *step, size_t at)
{
    int size = link->size, place = (link->rank - step->root + size) % size;
    struct piece data = {place ? step->target : step->source, step->block};
    struct piece next = part_of(data, at, TREE_CHUNK);
    link->moves->open_round(link, TREE_CHUNK, false, false);
    if (place && next.bytes)
        link->moves->expect(link, ((place - 1) / 2 + step->root) % size, next);
    for (int child = 2 * place + 1; at && child <= 2 * place + 2 && child < size; child++)
        link->moves->put(link, (child + step->root) % size,
                         part_of(data, at - TREE_CHUNK, TREE_CHUNK));
    link->moves->close_round(link);
    if (!place && next.bytes && step->target && step->target != step->source)
        copy_cached(step->target + at, next.data, next.bytes);
}

/* A binary tree, in which a rank passes one chunk on while the next one comes. */
enum status broadcast_down_tree(struct link *link, const struct step *step, struct cursor *cursor)
{
    BEGIN(cursor->line);
    for (cursor->at = 0; cursor->at < step->block + TREE_CHUNK; cursor->at += TREE_CHUNK) {
        if (cursor->at)
            YIELD();
        pass_down(link, step, cursor->at);
        AWAIT(link->moves->has_arrived(link));
    }
    END;
}
