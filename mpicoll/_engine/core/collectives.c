/* The road of every collective: meet, with small payloads riding along; then move what did not. */
#include "blocks.h"
#include "copy.h"
#include "engine.h"
#include "float_mode.h"

enum {
    /* On a flat link, a reduction that would have each rank read more than this is shared out. */
    SLICE_ABOVE = 16 * 1024,
    /* Each rank checks all of an alltoallv's counts, if they ride. */
    MOST_TABLED_RANKS = 32,
};

static bool is_upset(const struct engine *engine)
{
    return engine->met.flags & (FAULTY | IN_PYTHON);
}

static size_t size_of(const struct link *link) { return (size_t)link->size; }

static void copy_piece(struct piece to, const char *from)
{
    if (to.bytes && to.data != from)
        copy_cached(to.data, from, to.bytes);
}

static bool is_folded(const struct link *link, const struct step *step)
{
    return !link->is_flat && is_reduction(step->movement) && !is_scan(step->movement) &&
           !step->reducer.widen;
}

static size_t input_bytes(const struct link *link, const struct step *step)
{
    return step->block * (scatters(step->movement) ? size_of(link) : 1);
}

static bool rides(const struct link *link, const struct step *step)
{
    if (link->is_flat && link->size > 2 && is_reduction(step->movement) &&
        step->block * size_of(link) > SLICE_ABOVE)
        return false;
    bool is_sole = is_from_root(step->movement) || is_folded(link, step);
    return input_bytes(link, step) <= (is_sole ? link->sole_body : link->each_body);
}

/* Starts the body with the root's note. Returns where `bytes` more go. */
static char *open_body(struct link *link, struct signature *signature, const struct note *note,
                       size_t bytes)
{
    if (note && note->bytes > LONGEST_RIDING_NOTE)
        signature->flags |= NOTELESS;
    else if (note)
        signature->note_bytes = (uint16_t)note->bytes;
    signature->body_bytes = (uint32_t)(signature->note_bytes + bytes);
    char *body = link->moves->open_meeting(link, signature->body_bytes);
    if (signature->note_bytes)
        copy_cached(body, (const char *)note, signature->note_bytes);
    return body + signature->note_bytes;
}

static const char *payload_of(const struct engine *engine, const struct step *step, int rank)
{
    const char *body = engine->link->moves->body_of(engine->link, rank);
    return rank == step->root ? body + engine->met.note_bytes : body;
}

/* On a flat link a meeting serves as a large step's first round. */
static size_t head_of(struct link *link, const struct step *step)
{
    if (!link->is_flat || algorithm_for(link, step) == reduce_in_slices)
        return 0;
    return smaller(chunk_of(link, step), step->block);
}

static void post_step(struct engine *engine, struct step *step, const struct note *note)
{
    struct link *link = engine->link;
    bool folds = is_folded(link, step), is_bulky = step->block && !rides(link, step);
    size_t pieces = scatters(step->movement) ? size_of(link) : 1;
    step->longest = step->block;
    step->head = is_bulky ? head_of(link, step) : step->block;
    engine->met.flags |= is_bulky ? BULKY : 0;
    if (!step->head || !step->source ||
        (!folds && is_to_root(step->movement) && link->rank == step->root))
        pieces = 0;
    char *payload = open_body(link, &engine->met, note, pieces * step->head);
    for (size_t peer = 0; peer < pieces; peer++)
        if (folds || !scatters(step->movement) || peer != (size_t)link->rank)
            copy_to_peer(&engine->courier, payload + peer * step->head,
                         step->source + peer * step->block, step->head);
    link->moves->post(link, &engine->met, folds && pieces ? &step->reducer : NULL);
}

static uint64_t sum_of(const uint64_t *counts, size_t length)
{
    uint64_t sum = 0;
    for (size_t index = 0; index < length; index++)
        sum += counts[index];
    return sum;
}

/* In a `v` call a body starts with a table: the rows that its rank sends, then its rooms. */
static size_t counts_of(const struct link *link, const struct step *step, int rank)
{
    if (step->movement == SCATTER && rank != step->root)
        return 0;
    return scatters(step->movement) ? size_of(link) : 1;
}

static size_t rooms_of(const struct link *link, const struct step *step)
{
    return step->movement == ALLTOALL ? size_of(link) : 1;
}

static size_t table_bytes(const struct link *link, const struct step *step, int rank)
{
    return (counts_of(link, step, rank) + rooms_of(link, step)) * sizeof(uint64_t);
}

static size_t body_limit(const struct link *link, const struct step *step, int rank)
{
    return step->movement == SCATTER && rank == step->root ? link->sole_body : link->each_body;
}

static bool tables_ride(const struct link *link, const struct step *step)
{
    return table_bytes(link, step, step->root) <= body_limit(link, step, step->root) &&
           link->each_body > 0 && (step->movement != ALLTOALL || link->size <= MOST_TABLED_RANKS);
}

APART static void post_uneven(struct engine *engine, const struct work *work)
{
    struct link *link = engine->link;
    const struct step *step = &work->step;
    size_t counts = counts_of(link, step, link->rank), table = 0;
    size_t data = sum_of(work->uneven.sent, counts) * work->uneven.row_bytes;
    if (work->uneven.blocks)
        data = blocks_riding_bytes(link, work->uneven.blocks);
    else if (step->movement == GATHER && link->rank == step->root)
        data = 0;
    if (tables_ride(link, step))
        table = table_bytes(link, step, link->rank);
    if (!table || table + data > body_limit(link, step, link->rank)) {
        engine->met.flags |= BULKY;
        data = 0;
    }
    char *at = open_body(link, &engine->met, work->note, table + data);
    if (table) {
        memcpy(at, work->uneven.sent, counts * sizeof(uint64_t));
        memcpy(at + counts * sizeof(uint64_t), work->uneven.rooms,
               table - counts * sizeof(uint64_t));
        at += table;
    }
    if (data && work->uneven.blocks)
        blocks_load(link, work->uneven.blocks, at);
    for (size_t peer = 0; data && !work->uneven.blocks && peer < counts; peer++) {
        struct piece piece = piece_for(step, (int)peer);
        copy_piece((struct piece){at, piece.bytes}, piece.data);
        at += piece.bytes;
    }
    link->moves->post(link, &engine->met, NULL);
}

/* `step` is the work's own, or one on the side, which goes with only these flags. */
static enum status meet(struct engine *engine, struct work *work, struct step *step, uint16_t flags)
{
    struct link *link = engine->link;
    BEGIN(engine->meeting_line);
    AWAIT(!link_is_broken(link)); /* else until the goodbye that says why */
    engine->met = work->signature;
    engine->met.flags = flags;
    if (step == &work->step && work->form == UNEVEN)
        post_uneven(engine, work);
    else
        post_step(engine, step, step == &work->step ? work->note : NULL);
    AWAIT(link->moves->has_met(link, &engine->met));
    if ((engine->met.flags & (UNSIZED | NOTELESS)) == (UNSIZED | NOTELESS) ||
        (engine->met.flags & (EXACT | LARGE)) == (EXACT | LARGE))
        engine->met.flags |= IN_PYTHON;
    work->met = engine->met.flags;
    END;
}

static void unload(struct engine *engine, const struct step *step)
{
    struct link *link = engine->link;
    int rank = link->rank, count = ranks_folded(step, rank, link->size);
    size_t offset = scatters(step->movement) ? (size_t)rank * step->head : 0;
    const char **inputs = engine->cursor.inputs, *own = piece_for(step, rank).data;
    if (!step->head || !step->target)
        return;
    if (engine->met.flags & FOLDS) {
        inputs[0] = link->moves->body_of(link, 0) + offset;
        reducer_fold(&step->reducer, step->target, inputs, 1, step->head, count);
    } else if (is_reduction(step->movement)) {
        for (int peer = 0; peer < count; peer++)
            inputs[peer] = peer == rank ? own : link->moves->body_of(link, peer) + offset;
        reducer_fold(&step->reducer, step->target, inputs, count, step->head, count);
    } else {
        bool is_sole = is_from_root(step->movement);
        int end = is_sole ? step->root + 1 : link->size;
        for (int peer = is_sole ? step->root : 0; peer < end; peer++)
            copy_piece(part_of(piece_from(step, peer), 0, step->head),
                       peer == rank ? own : payload_of(engine, step, peer) + offset);
    }
}

/* Once the ranks have met over this step. */
static enum status move(struct engine *engine, struct step *step, bool is_bulky)
{
    if (!engine->cursor.line)
        unload(engine, step);
    return is_bulky ? algorithm_for(engine->link, step)(engine->link, step, &engine->cursor)
                    : FINISHED;
}

static enum status run_side(struct engine *engine, struct work *work, uint16_t flags)
{
    BEGIN(engine->side_line);
    RUN(meet(engine, work, &engine->side, flags));
    if (!is_upset(engine))
        RUN(move(engine, &engine->side, engine->met.flags & BULKY));
    END;
}

/* Before anything is written, ranks tell each other whether all have room for their results. */
APART static enum status confirm(struct engine *engine, struct work *work, bool fits)
{
    if (!engine->side_line) {
        engine->side = (struct step){ALLREDUCE, .source = (char *)&engine->longest,
                                     .target = (char *)&engine->longest, .block = sizeof(uint64_t)};
        reducer_find(&engine->side.reducer, UINT64, OP_MAX);
    }
    return run_side(engine, work, work->lacks_memory ? FAULTY : fits ? 0 : IN_PYTHON);
}

/* False, with the link failed, when out of memory. */
static bool learn(struct engine *engine, struct work *work)
{
    const struct note *note =
        (const void *)engine->link->moves->body_of(engine->link, work->step.root);
    if (!work->learned && !(work->learned = malloc(note->bytes))) {
        engine->link->failure = NO_MEMORY;
        return false;
    }
    memcpy(work->learned, note, note->bytes);
    work->signature.data_key = engine->met.data_key;
    return true;
}

static char *allocate_for(struct work *work, size_t bytes)
{
    char *memory = allocate_result(bytes);
    work->lacks_memory |= !memory;
    return memory;
}

/* Copies the input if writing the target could change it before it is read. */
APART static void keep_apart(const struct link *link, struct work *work, size_t target_bytes)
{
    struct step *step = &work->step;
    struct piece whole = {step->target, target_bytes},
                 input = {step->source, input_bytes(link, step)};
    struct piece *pieces = step->sends ? step->sends : &input;
    size_t count = step->sends ? size_of(link) : 1, bytes = 0;
    bool is_in_place = piece_for(step, link->rank).data == piece_from(step, link->rank).data;
    bool is_safe = true;
    if (work->owns_target || !step->target || (!step->source && !step->sends))
        return;
    for (size_t index = 0; index < count; index++) {
        bool is_own = !step->sends || index == (size_t)link->rank;
        is_safe &= !overlap(pieces[index], whole) || (is_own && is_in_place);
        bytes += pieces[index].bytes;
    }
    step->in_place = step->movement == ALLTOALL && is_in_place;
    if (is_safe || !(work->copy = allocate_for(work, bytes)))
        return;
    for (size_t index = 0, at = 0; index < count; at += pieces[index++].bytes) {
        copy_piece((struct piece){work->copy + at, pieces[index].bytes}, pieces[index].data);
        pieces[index].data = work->copy + at;
    }
    step->source = work->copy;
}

/* For a small result, which all other ranks have by now. */
static bool has_memory(struct engine *engine, const struct work *work)
{
    if (work->lacks_memory)
        engine->link->failure = NO_MEMORY;
    return !work->lacks_memory;
}

static enum status run_fixed(struct engine *engine, struct work *work)
{
    struct link *link = engine->link;
    struct step *step = &work->step;
    BEGIN(engine->line);
    size_t target_bytes = step->block * (gathers(step->movement) ? size_of(link) : 1);
    if (step->target && step->source &&
        overlap((struct piece){step->target, target_bytes},
                (struct piece){step->source, input_bytes(link, step)}))
        keep_apart(link, work, target_bytes);
    RUN(meet(engine, work, step, work->signature.flags | (work->lacks_memory ? FAULTY : 0)));
    if (is_upset(engine))
        FINISH();
    engine->is_bulky = engine->met.flags & BULKY;
    if (work->signature.flags & UNSIZED) {
        AWAIT(learn(engine, work));
        step->head = step->longest = step->block = note_payload(work->learned);
        step->target = allocate_for(work, step->block);
    }
    if (engine->is_bulky && engine->met.flags & UNSIZED) {
        step->head = 0; /* the next meeting overwrites it */
        RUN(confirm(engine, work, true));
        if (is_upset(engine))
            FINISH();
    }
    AWAIT(has_memory(engine, work));
    RUN(move(engine, step, engine->is_bulky));
    END;
}

static const uint64_t *table_of(const struct engine *engine, const struct step *step, int rank)
{
    return (const void *)payload_of(engine, step, rank);
}

static size_t senders_of(const struct link *link, const struct step *step)
{
    return step->movement == SCATTER ? 1 : size_of(link);
}

/* The rows that a receiver gets from its nth sender. */
static uint64_t tabled_count(const struct engine *engine, const struct step *step, size_t nth,
                             int to)
{
    int from = step->movement == SCATTER ? step->root : (int)nth;
    return table_of(engine, step, from)[scatters(step->movement) ? to : 0];
}

/* What a rank gets of all that the ranks have counted. */
static uint64_t share_of(const struct work *work, uint64_t total, int rank)
{
    const struct blocks *blocks = work->uneven.blocks;
    return blocks && blocks->rebalances ? blocks_share(blocks, total, rank) : total;
}

/* The rows for a receiver's nth room. An exchange has only one, for those of all senders. */
static uint64_t rows_for(const struct engine *engine, const struct work *work, size_t nth, int to,
                         uint64_t total)
{
    const struct step *step = &work->step;
    uint64_t rows = 0;
    if (!scatters(step->movement))
        return share_of(work, total, to);
    if (!work->uneven.blocks)
        return tabled_count(engine, step, nth, to);
    for (size_t sender = 0; sender < senders_of(engine->link, step); sender++)
        rows += tabled_count(engine, step, sender, to);
    return rows;
}

/* Takes this rank's counts from the tables. Returns whether every rank's `out` fits. */
static bool read_tables(struct engine *engine, struct work *work)
{
    struct link *link = engine->link;
    const struct step *step = &work->step;
    size_t senders = senders_of(link, step), rooms = rooms_of(link, step);
    uint64_t most = 0;
    bool all_fit = true;
    for (size_t nth = 0; nth < senders; nth++)
        most =
            larger(most, work->uneven.received[nth] = tabled_count(engine, step, nth, link->rank));
    uint64_t total = sum_of(work->uneven.received, senders);
    for (int to = 0; to < link->size; to++) {
        const uint64_t *room = table_of(engine, step, to) + counts_of(link, step, to);
        for (size_t nth = 0; nth < rooms; nth++) {
            all_fit &= !room[nth] || room[nth] == room_key(engine->met.data_key,
                                                           rows_for(engine, work, nth, to, total));
            if (scatters(step->movement))
                most = larger(most, tabled_count(engine, step, nth, to));
        }
    }
    engine->longest = most * work->uneven.row_bytes;
    return all_fit;
}

/* Whether this rank's own `out` fits the counts that it was sent. */
static bool own_rooms_fit(struct engine *engine, const struct work *work)
{
    const struct link *link = engine->link;
    const struct step *step = &work->step;
    size_t senders = senders_of(link, step), rooms = work->uneven.blocks ? 1 : rooms_of(link, step);
    bool fit = true;
    engine->longest = 0;
    for (size_t nth = 0; nth < counts_of(link, step, link->rank); nth++)
        engine->longest = larger(engine->longest, work->uneven.sent[nth] * work->uneven.row_bytes);
    for (size_t nth = 0; nth < rooms && work->has_out; nth++) {
        uint64_t rows = rooms > 1
                            ? work->uneven.received[nth]
                            : share_of(work, sum_of(work->uneven.received, senders), link->rank);
        fit &= work->uneven.rooms[nth] == room_key(work->signature.data_key, rows);
    }
    return fit;
}

/* Whether a rebalancing's `counts` add up, which all ranks see alike. */
static bool adds_up(const struct link *link, const struct work *work)
{
    const struct blocks *blocks = work->uneven.blocks;
    return !blocks || !blocks->rebalances || !blocks->wanted ||
           sum_of(blocks->wanted, size_of(link)) == sum_of(work->uneven.received, size_of(link));
}

static void lay_out(const struct link *link, struct work *work)
{
    struct step *step = &work->step;
    size_t senders = senders_of(link, step), row_bytes = work->uneven.row_bytes;
    const uint64_t *counts = work->uneven.received;
    if (!work->has_out && !work->owns_target)
        return;
    if (step->movement == ALLTOALL) {
        for (size_t peer = 0; work->owns_target && peer < senders; peer++) {
            size_t bytes = counts[peer] * row_bytes;
            step->receives[peer] = (struct piece){allocate_for(work, bytes), bytes};
        }
        return;
    }
    size_t bytes = sum_of(counts, senders) * row_bytes;
    if (work->owns_target && !(step->target = allocate_for(work, bytes)))
        return;
    if (step->movement == SCATTER)
        step->block = bytes;
    for (size_t peer = 0, at = 0; step->receives && peer < senders;
         at += counts[peer++] * row_bytes)
        step->receives[peer] = (struct piece){step->target + at, counts[peer] * row_bytes};
    keep_apart(link, work, bytes);
}

static void unload_uneven(struct engine *engine, const struct work *work)
{
    struct link *link = engine->link;
    const struct step *step = &work->step;
    for (int peer = 0; peer < link->size; peer++) {
        if (!flows(step, peer, link->rank))
            continue;
        const uint64_t *table = table_of(engine, step, peer);
        size_t before = scatters(step->movement) ? sum_of(table, (size_t)link->rank) : 0;
        const char *data = (const char *)table + table_bytes(link, step, peer);
        if (work->uneven.blocks)
            blocks_unload(link, work->uneven.blocks, peer, data);
        else
            copy_piece(piece_from(step, peer), peer == link->rank
                                                   ? piece_for(step, peer).data
                                                   : data + before * work->uneven.row_bytes);
    }
}

APART static enum status run_uneven(struct engine *engine, struct work *work)
{
    struct link *link = engine->link;
    struct step *step = &work->step;
    struct blocks *blocks = work->uneven.blocks;
    BEGIN(engine->line);
    work->signature.flags |= work->owns_target ? ALLOCATES : 0;
    RUN(meet(engine, work, step, work->signature.flags | (work->lacks_memory ? FAULTY : 0)));
    if (is_upset(engine))
        FINISH();
    engine->is_bulky = engine->met.flags & BULKY;
    if (work->signature.flags & UNSIZED) {
        AWAIT(learn(engine, work));
        work->uneven.row_bytes = note_payload(work->learned);
    }
    if (!tables_ride(link, step)) {
        engine->side = (struct step){step->movement, step->root, .block = sizeof(uint64_t)};
        engine->side.source = counts_of(link, step, link->rank) ? (char *)work->uneven.sent : NULL;
        engine->side.target =
            flows(step, step->root, link->rank) ? (char *)work->uneven.received : NULL;
        RUN(run_side(engine, work, 0));
    } else if (!read_tables(engine, work)) {
        work->met |= IN_PYTHON;
        FINISH();
    }
    if (!adds_up(link, work)) {
        work->met |= IN_PYTHON;
        FINISH();
    }
    engine->fits = tables_ride(link, step) || own_rooms_fit(engine, work);
    if (engine->fits && blocks)
        blocks_lay_out(link, work, engine->is_bulky);
    else if (engine->fits)
        lay_out(link, work);
    if (engine->is_bulky && (!tables_ride(link, step) || engine->met.flags & ALLOCATES)) {
        RUN(confirm(engine, work, engine->fits));
        if (is_upset(engine))
            FINISH();
    }
    AWAIT(has_memory(engine, work));
    step->longest = engine->longest;
    if (engine->is_bulky && blocks)
        RUN(blocks_move(link, blocks, &engine->cursor, &engine->courier, step->longest));
    else if (engine->is_bulky)
        RUN(move(engine, step, true));
    else
        unload_uneven(engine, work);
    END;
}

static void copy_entries(struct engine *engine, const struct work *work, bool packs)
{
    char *at = engine->bucket;
    for (size_t index = engine->first; index < engine->last; index++) {
        const struct entry *entry = &work->many.entries[index];
        if (packs)
            memcpy(at, entry->source, entry->bytes);
        else if (engine->side.movement == ALLREDUCE || entry->target != entry->source)
            memcpy(entry->target, at, entry->bytes);
        at += entry->bytes;
    }
}

/* The next entry alone, or as many as share the bucket. */
static bool load_entries(struct engine *engine, const struct work *work)
{
    const struct entry *entries = work->many.entries, *first = entries + engine->first;
    bool sends = flows(&work->step, engine->link->rank, 0);
    struct step *step = &engine->side;
    *step = (struct step){work->step.movement, work->step.root};
    engine->last = engine->first;
    if (engine->first == work->many.count)
        return true;
    do {
        step->block += entries[engine->last++].bytes;
    } while (engine->last < work->many.count && entries[engine->last].element == first->element &&
             larger(first->bytes, entries[engine->last].bytes) < ALONE_BYTES &&
             step->block + entries[engine->last].bytes <= BUCKET_BYTES);
    if (step->movement == ALLREDUCE)
        reducer_find(&step->reducer, (enum element)first->element, work->op);
    bool is_alone = engine->last == engine->first + 1;
    if (!is_alone && !engine->bucket && !(engine->bucket = aligned_alloc(LINE, BUCKET_BYTES))) {
        engine->link->failure = NO_MEMORY;
        return false;
    }
    step->target = is_alone ? first->target : engine->bucket;
    step->source = !sends ? NULL : is_alone ? first->source : engine->bucket;
    if (sends && !is_alone)
        copy_entries(engine, work, true);
    return true;
}

APART static enum status run_many(struct engine *engine, struct work *work)
{
    BEGIN(engine->line);
    engine->first = 0;
    do {
        if (engine->first)
            YIELD();
        AWAIT(load_entries(engine, work));
        RUN(run_side(engine, work, work->signature.flags));
        if (is_upset(engine))
            FINISH();
        if (engine->last > engine->first + 1)
            copy_entries(engine, work, false);
        engine->first = engine->last;
    } while (engine->first < work->many.count);
    END;
}

static enum status run_by_form(struct engine *engine, struct work *work)
{
    switch (work->form) {
    case UNEVEN:
        return run_uneven(engine, work);
    case MANY:
        return run_many(engine, work);
    case MEETING:
        return meet(engine, work, &work->step, work->signature.flags);
    default:
        return run_fixed(engine, work);
    }
}

/* Every fold happens in here, on whichever thread polls. */
enum status run_collective(struct engine *engine, struct work *work)
{
    float_mode own;
    bool is_reset = is_reduction(work->step.movement) && float_mode_reset(&own);
    enum status status = run_by_form(engine, work);
    if (is_reset)
        float_mode_set(&own);
    return status;
}
