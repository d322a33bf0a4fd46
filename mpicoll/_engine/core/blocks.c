#include "blocks.h"

#include "shm.h"
#include "work.h"

enum {
    /* Between nodes, slabs are packed in waves of this much in all, but at least this for each. */
    WAVE_BYTES = 4 << 20,
    LEAST_WAVE = 64 << 10,
    LEAST_HALF = 4096,
    /* A longer copy goes by chunks, which bound the wait for a signal handler. */
    LONGEST_OWN_COPY = 1 << 20,
    /* copy_run is for runs between these. */
    SHORT_RUN = 32,
    LONG_RUN = 16 << 10,
};

/* A place in a slab: runs of bytes, with a gap after each. */
struct place {
    char *at;
    size_t left, run, gap;
};

static const uint64_t *bounds_of(const struct blocks *blocks, enum end end, int peer)
{
    return blocks->bounds[end] + (blocks->parts[end] > 1 ? peer : 0);
}

static size_t bytes_along(const struct side *side, uint64_t length)
{
    return side->lines * length * side->cell;
}

static size_t slab_bytes(const struct blocks *blocks, size_t array, enum end end, int peer)
{
    const uint64_t *bounds = bounds_of(blocks, end, peer);
    return bytes_along(&blocks->arrays[array][end], bounds[1] - bounds[0]);
}

static struct piece whole_of(const struct blocks *blocks, size_t array, enum end end)
{
    const struct side *side = &blocks->arrays[array][end];
    return (struct piece){side->data, bytes_along(side, blocks->bounds[end][blocks->parts[end]])};
}

static size_t piece_bytes(const struct link *link, const struct blocks *blocks, enum end end,
                          int peer)
{
    size_t bytes = 0;
    if (!flows(&blocks->wave, end == SOURCE ? link->rank : peer, end == SOURCE ? peer : link->rank))
        return 0;
    for (size_t array = 0; array < blocks->count; array++)
        bytes += slab_bytes(blocks, array, end, peer);
    return bytes;
}

static struct place place_in_slab(const struct blocks *blocks, size_t array, enum end end, int peer,
                                size_t at)
{
    const struct side *side = &blocks->arrays[array][end];
    const uint64_t *bounds = bounds_of(blocks, end, peer);
    size_t run = (bounds[1] - bounds[0]) * side->cell;
    size_t stride = blocks->bounds[end][blocks->parts[end]] * side->cell;
    char *start = side->data + bounds[0] * side->cell;
    if (side->lines == 1 || run == stride)
        return (struct place){start + at, SIZE_MAX};
    return (struct place){start + at / run * stride + at % run, run - at % run, run, stride - run};
}

static void advance(struct place *place, size_t bytes)
{
    place->at += bytes;
    if (!(place->left -= bytes)) {
        place->at += place->gap;
        place->left = place->run;
    }
}

static void copy_runs(struct place to, struct place from, size_t bytes, size_t result_bytes,
                      struct courier *courier)
{
    while (bytes) {
        size_t length = smaller(bytes, smaller(to.left, from.left));
        if (length > SHORT_RUN && length < LONG_RUN)
            copy_run(to.at, from.at, length);
        else if (courier)
            copy_to_peer(courier, to.at, from.at, length);
        else
            copy_into_result(result_bytes, to.at, from.at, length);
        advance(&to, length);
        advance(&from, length);
        bytes -= length;
    }
}

/* Up to `most` bytes of a peer's piece, from `at`. NULL stands for the targets or the sources. */
static void copy_part(const struct blocks *blocks, int peer, size_t at, size_t most, char *to,
                      const char *from)
{
    size_t done = 0;
    for (size_t array = 0; array < blocks->count && done < most; array++) {
        size_t whole = slab_bytes(blocks, array, to ? SOURCE : TARGET, peer);
        if (at < whole) {
            size_t bytes = smaller(most - done, whole - at);
            copy_runs(to ? (struct place){to + done, SIZE_MAX}
                         : place_in_slab(blocks, array, TARGET, peer, at),
                      from ? (struct place){(char *)(uintptr_t)from + done, SIZE_MAX}
                           : place_in_slab(blocks, array, SOURCE, peer, at),
                      bytes, to ? 0 : whole_of(blocks, array, TARGET).bytes,
                      to ? blocks->courier : NULL);
            done += bytes;
        }
        at -= smaller(at, whole);
    }
}

/* Riding. Where peers get different pieces, a body starts with the offset of each. */

static size_t offsets_bytes(const struct link *link, const struct blocks *blocks)
{
    return scatters(blocks->wave.movement) ? (size_t)link->size * sizeof(uint32_t) : 0;
}

size_t blocks_riding_bytes(const struct link *link, const struct blocks *blocks)
{
    size_t bytes = offsets_bytes(link, blocks);
    if (!flows(&blocks->wave, link->rank, blocks->wave.root))
        return 0;
    if (blocks->rebalances || piece_bytes(link, blocks, SOURCE, link->rank) > LONGEST_OWN_COPY)
        return SIZE_MAX / 2;
    if (!scatters(blocks->wave.movement)) {
        bool is_only_own = blocks->wave.movement == GATHER && link->rank == blocks->wave.root;
        return is_only_own ? 0 : slab_bytes(blocks, 0, SOURCE, 0);
    }
    for (int peer = 0; peer < link->size; peer++)
        bytes += peer == link->rank ? 0 : piece_bytes(link, blocks, SOURCE, peer);
    return bytes;
}

void blocks_load(const struct link *link, const struct blocks *blocks, char *body)
{
    uint32_t offset = (uint32_t)offsets_bytes(link, blocks);
    if (!offset) {
        copy_part(blocks, 0, 0, SIZE_MAX, body, NULL);
        return;
    }
    for (int peer = 0; peer < link->size; peer++) {
        memcpy(body + (size_t)peer * sizeof offset, &offset, sizeof offset);
        if (peer != link->rank) {
            copy_part(blocks, peer, 0, SIZE_MAX, body + offset, NULL);
            offset += (uint32_t)piece_bytes(link, blocks, SOURCE, peer);
        }
    }
}

void blocks_unload(const struct link *link, const struct blocks *blocks, int peer, const char *body)
{
    uint32_t offset = 0;
    if (offsets_bytes(link, blocks) && peer != link->rank)
        memcpy(&offset, body + (size_t)link->rank * sizeof offset, sizeof offset);
    copy_part(blocks, peer, 0, SIZE_MAX, NULL, peer == link->rank ? NULL : body + offset);
}

/* Laying out */

static uint64_t within(uint64_t place, uint64_t start, uint64_t length)
{
    return smaller(place - smaller(place, start), length);
}

/* Each end's bounds are the other's in the whole array, as they fall in this rank's block. */
static void rebalance(const struct link *link, struct blocks *blocks)
{
    uint64_t *cuts = blocks->bounds[SOURCE], *joins = blocks->bounds[TARGET];
    uint64_t had = joins[link->rank], had_length = joins[link->rank + 1] - had;
    for (int peer = 0; peer < link->size; peer++)
        cuts[peer + 1] = cuts[peer] + blocks_share(blocks, joins[link->size], peer);
    uint64_t gets = cuts[link->rank], gets_length = cuts[link->rank + 1] - gets;
    for (int peer = 0; peer <= link->size; peer++) {
        cuts[peer] = within(cuts[peer], had, had_length);
        joins[peer] = within(joins[peer], gets, gets_length);
    }
}

static bool is_scattered(const struct blocks *blocks, enum end end)
{
    return blocks->count > 1 || (blocks->parts[end] > 1 && blocks->arrays[0][end].lines > 1);
}

/* An allgather's algorithms want the pieces of a wave end to end, this rank's among them. */
static bool is_staged(const struct link *link, const struct blocks *blocks, enum end end, int peer)
{
    if (blocks->wave.movement == ALLGATHER)
        return end == TARGET;
    return peer != link->rank && is_scattered(blocks, end);
}

static char *allocate_stage(const struct link *link, struct work *work)
{
    struct blocks *blocks = work->uneven.blocks;
    size_t bytes = 0, longest = 0;
    blocks->chunk = larger(WAVE_BYTES / (size_t)link->size, LEAST_WAVE);
    if (blocks->is_strided_twice) { /* so that both stages together are no more than a block */
        for (int peer = 0; peer < link->size; peer++)
            longest = larger(longest, work->uneven.received[peer] * work->uneven.row_bytes);
        blocks->chunk = smaller(blocks->chunk, larger((longest + 1) / 2, LEAST_HALF));
    }
    for (enum end end = SOURCE; end <= TARGET; end++)
        for (int peer = 0; peer < link->size; peer++)
            if (is_staged(link, blocks, end, peer))
                bytes += smaller(piece_bytes(link, blocks, end, peer), blocks->chunk);
    return allocate_result(bytes);
}

/* The rows of an exchange are a sorted copy already. */
static bool keep_source_apart(struct work *work)
{
    struct blocks *blocks = work->uneven.blocks;
    struct piece source = whole_of(blocks, 0, SOURCE);
    if (!overlap(source, whole_of(blocks, 0, TARGET)))
        return true;
    if ((work->copy = allocate_result(source.bytes)))
        blocks->arrays[0][SOURCE].data = memcpy(work->copy, source.data, source.bytes);
    return work->copy;
}

void blocks_lay_out(const struct link *link, struct work *work, bool is_bulky)
{
    struct blocks *blocks = work->uneven.blocks;
    uint64_t *joins = blocks->bounds[TARGET];
    bool has_all = true;
    if (work->learned)
        blocks->arrays[0][TARGET] = (struct side){work->step.target, 1, work->uneven.row_bytes};
    for (size_t part = 0; (work->has_out || work->owns_target) && part < blocks->parts[TARGET];
         part++)
        joins[part + 1] = joins[part] + work->uneven.received[part];
    if (blocks->rebalances)
        rebalance(link, blocks);
    for (size_t array = 0; work->owns_target && has_all && array < blocks->count; array++)
        has_all = (blocks->arrays[array][TARGET].data =
                       allocate_result(whole_of(blocks, array, TARGET).bytes));
    if (has_all && is_bulky && !link->is_flat)
        has_all = (blocks->stage = allocate_stage(link, work));
    work->lacks_memory |= !has_all || !keep_source_apart(work);
}

void blocks_free(struct work *work)
{
    struct blocks *blocks = work->uneven.blocks;
    for (size_t array = 0; work->owns_target && array < blocks->count; array++)
        free(blocks->arrays[array][TARGET].data);
    free(blocks->stage);
    work->uneven.blocks = NULL;
}

/* Moving */

static size_t bytes_in_wave(const struct link *link, const struct blocks *blocks, enum end end,
                            int peer)
{
    size_t bytes = piece_bytes(link, blocks, end, peer);
    return smaller(bytes - smaller(bytes, blocks->at), blocks->chunk);
}

static struct piece in_place(const struct blocks *blocks, enum end end, int peer, size_t bytes)
{
    return (struct piece){bytes ? place_in_slab(blocks, 0, end, peer, blocks->at).at : NULL, bytes};
}

static void copy_own_part(const struct link *link, const struct blocks *blocks)
{
    if (flows(&blocks->wave, link->rank, link->rank))
        copy_part(blocks, link->rank, blocks->at, blocks->chunk, NULL, NULL);
}

static void fill_slots(struct link *link, const struct blocks *blocks)
{
    link->moves->open_round(link, blocks->chunk, scatters(blocks->wave.movement), false);
    for (int peer = 0; peer < link->size; peer++) {
        size_t bytes = peer == link->rank ? 0 : bytes_in_wave(link, blocks, SOURCE, peer);
        if (bytes && is_scattered(blocks, SOURCE))
            copy_part(blocks, peer, blocks->at, bytes, shm_slot_for(link, peer), NULL);
        else if (bytes)
            link->moves->put(link, peer, in_place(blocks, SOURCE, peer, bytes));
    }
    link->moves->close_round(link);
}

/* Slabs go straight into the slots of shared memory, and straight out of them. */
static enum status move_within_node(struct link *link, struct blocks *blocks, size_t longest)
{
    BEGIN(blocks->line);
    blocks->wave.longest = longest;
    blocks->chunk = chunk_of(link, &blocks->wave);
    for (blocks->at = 0; blocks->at < longest; blocks->at += blocks->chunk) {
        if (blocks->at)
            YIELD();
        fill_slots(link, blocks);
        copy_own_part(link, blocks);
        AWAIT(link->moves->has_arrived(link));
        for (int peer = 0; peer < link->size; peer++)
            if (peer != link->rank && flows(&blocks->wave, peer, link->rank))
                copy_part(blocks, peer, blocks->at, blocks->chunk, NULL,
                          link->moves->landed_from(link, peer));
    }
    END;
}

static void pack_wave(const struct link *link, struct blocks *blocks, size_t longest)
{
    struct step *wave = &blocks->wave;
    char *stage = wave->target = blocks->stage;
    wave->longest = smaller(longest - blocks->at, blocks->chunk);
    if (wave->movement == ALLGATHER) {
        wave->block = bytes_in_wave(link, blocks, SOURCE, 0);
        wave->source = in_place(blocks, SOURCE, 0, wave->block).data;
        wave->sends = NULL;
    }
    for (enum end end = wave->sends ? SOURCE : TARGET; end <= TARGET; end++) {
        struct piece *pieces = end == SOURCE ? wave->sends : wave->receives;
        for (int peer = 0; peer < link->size; peer++) {
            size_t bytes = bytes_in_wave(link, blocks, end, peer);
            if (!is_staged(link, blocks, end, peer)) {
                pieces[peer] = in_place(blocks, end, peer, peer == link->rank ? 0 : bytes);
                continue;
            }
            pieces[peer] = (struct piece){stage, bytes};
            if (end == SOURCE)
                copy_part(blocks, peer, blocks->at, bytes, stage, NULL);
            stage += bytes;
        }
    }
}

/* Each wave is an ordinary step, by whichever algorithm suits the link. */
static enum status move_in_waves(struct link *link, struct blocks *blocks, struct cursor *cursor,
                                 size_t longest)
{
    const struct step *wave = &blocks->wave;
    BEGIN(blocks->line);
    for (blocks->at = 0; blocks->at < longest; blocks->at += blocks->chunk) {
        if (blocks->at)
            YIELD();
        pack_wave(link, blocks, longest);
        RUN(algorithm_for(link, wave)(link, wave, cursor));
        copy_own_part(link, blocks);
        for (int peer = 0; peer < link->size; peer++)
            if (peer != link->rank && is_staged(link, blocks, TARGET, peer))
                copy_part(blocks, peer, blocks->at, wave->receives[peer].bytes, NULL,
                          wave->receives[peer].data);
    }
    END;
}

enum status blocks_move(struct link *link, struct blocks *blocks, struct cursor *cursor,
                        struct courier *courier, size_t longest)
{
    blocks->courier = link->is_flat ? courier : NULL;
    return link->is_flat ? move_within_node(link, blocks, longest)
                         : move_in_waves(link, blocks, cursor, longest);
}
