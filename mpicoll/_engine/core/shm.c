/* In a meeting or a round, a rank fills its slot, publishes the round's number, waits for every
 * other rank's, and reads their slots. Slots alternate between two buffers. A rank refills one only
 * after all have published the round in between, which they do when they have finished reading it.
 *
 * Packets go to the receiver's inbox: a ring of cells, and one of bytes for what a cell cannot
 * hold. A sender reserves its place in both at once. So the segment grows in step with the
 * ranks. */
#define _GNU_SOURCE
#include "shm.h"

#include <sys/uio.h>
#include <unistd.h>

#include "copy.h"

enum {
    INLINE_BYTES = 32,
    SLOT_BYTES = 384 * 1024,
    /* The odd number of lines keeps the ranks' slots out of each other's cache sets. It is also
     * the room for a note before a full body. */
    SLOT_STRIDE = SLOT_BYTES + 17 * 128,
    /* Where ranks only write or only read, several rounds let them overlap. A round must fit the
     * cache. */
    LEAST_CHUNK = 16 * 1024,
    MOST_CHUNK = 128 * 1024,
    /* From this many bytes, rounds take turns at different places in the slot. A line that has
     * left its last reader's private cache is cheaper to write again. */
    ROTATE_FROM = 8 * 1024,
    RIDING_BYTES = 16 * 1024,

    CELLS = 256,
    RING_LINES = 256 * 1024 / LINE,
    /* No packet may take more than half of the ring, since none wraps round its end. */
    EAGER_BYTES = 65 * 1024,
    MOST_PART = 64 * 1024,
};

/* A small call is one cache line. 128 bytes apart, because CPUs fetch lines in pairs. */
struct post {
    alignas(128) _Atomic uint64_t round;
    uint64_t call_key, data_key;
    uint16_t flags, note_bytes;
    uint32_t body_bytes;
    char body[INLINE_BYTES];
};

struct cell {
    alignas(128) _Atomic uint32_t number; /* counted from 1, and stored last */
    uint16_t lines, skipped;              /* of the ring: those it has, and a gap before them */
    char contents[120];
};

/* A place in an inbox counts cells in its upper half, and the ring's lines in its lower. */
struct inbox {
    alignas(128) _Atomic uint64_t reserved;
    alignas(128) _Atomic uint64_t consumed;
    struct cell cells[CELLS];
    char ring[RING_LINES][LINE];
};

struct segment {
    alignas(128) _Atomic uint32_t broken;
    struct post posts[][2];
};

/* The mark shows that the process id means the rank: in another namespace, or later, it may not. */
struct identity {
    pid_t process;
    uint64_t mark, *mark_address;
};

struct part {
    alignas(128) struct identity identity;
    alignas(128) char slots[2][SLOT_STRIDE];
    struct inbox inbox;
};

struct shm {
    struct link link;
    struct segment *segment;
    struct part *parts;
    uint64_t round; /* the one that is open, or was last */
    int arrived;    /* ranks below this have published it */
    size_t place, stride;
    bool is_written;
    struct courier courier;
    uint32_t cells_read, lines_read;
    int source;
    uint64_t mark;
    uint64_t consumed[]; /* by each peer, when last looked at */
};

/* ThreadSanitizer knows no fences, and sees no reading by the kernel. */
static void full_fence(void)
{
#ifndef __SANITIZE_THREAD__
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

static struct shm *shm_of(const struct link *link) { return (struct shm *)(uintptr_t)link; }

static struct post *post_of(const struct shm *shm, int rank)
{
    return &shm->segment->posts[rank][shm->round & 1];
}

static char *slot_of(const struct shm *shm, int rank)
{
    return shm->parts[rank].slots[shm->round & 1];
}

size_t shm_offset(int rank, int size)
{
    size_t posts = sizeof(struct segment) + (size_t)size * sizeof(struct post[2]);
    return posts + (size_t)rank * sizeof(struct part);
}

bool shm_is_behind(const struct link *link, int rank)
{
    const struct shm *shm = shm_of(link);
    return rank != link->rank &&
           atomic_load_explicit(&post_of(shm, rank)->round, memory_order_acquire) != shm->round;
}

static void publish(struct link *link)
{
    struct shm *shm = shm_of(link);
    atomic_store_explicit(&post_of(shm, link->rank)->round, shm->round, memory_order_release);
    shm->arrived = 0;
}

static bool has_arrived(struct link *link)
{
    struct shm *shm = shm_of(link);
    for (; shm->arrived < link->size; shm->arrived++)
        if (shm_is_behind(link, shm->arrived))
            return false;
    return true;
}

static size_t place_for(const struct shm *shm, size_t span)
{
    span = round_up(span, LINE);
    return span >= ROTATE_FROM && span < SLOT_BYTES ? shm->round / 2 % (SLOT_BYTES / span) * span
                                                    : 0;
}

static char *body_at(const struct shm *shm, int rank, size_t bytes)
{
    if (bytes <= INLINE_BYTES)
        return post_of(shm, rank)->body;
    return slot_of(shm, rank) + place_for(shm, bytes);
}

static char *open_meeting(struct link *link, size_t bytes)
{
    shm_of(link)->round++;
    return body_at(shm_of(link), link->rank, bytes);
}

static void post(struct link *link, const struct signature *signature, const struct reducer *fold)
{
    (void)fold;
    struct post *own = post_of(shm_of(link), link->rank);
    own->call_key = signature->call_key;
    own->data_key = signature->data_key;
    own->flags = signature->flags;
    own->note_bytes = signature->note_bytes;
    own->body_bytes = signature->body_bytes;
    publish(link);
}

static bool has_met(struct link *link, struct signature *all)
{
    if (!has_arrived(link))
        return false;
    for (int rank = 0; rank < link->size; rank++) {
        const struct post *other = post_of(shm_of(link), rank);
        if (rank != link->rank)
            signature_merge(all, &(struct signature){0, other->call_key, other->data_key,
                                                     other->flags, other->note_bytes, 0});
    }
    return true;
}

size_t shm_body_bytes(const struct link *link, int rank)
{
    return post_of(shm_of(link), rank)->body_bytes;
}

static const char *body_of(struct link *link, int rank)
{
    return body_at(shm_of(link), rank, shm_body_bytes(link, rank));
}

size_t shm_chunk(int size, size_t longest, bool per_peer, bool is_rooted)
{
    size_t chunk = is_rooted ? smaller(larger(longest / 4, LEAST_CHUNK), MOST_CHUNK) : MOST_CHUNK;
    if (per_peer)
        chunk = smaller(chunk, SLOT_BYTES / (size_t)size);
    return smaller(round_down(chunk, LINE), round_up(longest, LINE));
}

static size_t chunk_for(struct link *link, size_t longest, bool per_peer, bool is_rooted)
{
    return shm_chunk(link->size, longest, per_peer, is_rooted);
}

static void open_round(struct link *link, size_t chunk, bool per_peer, bool in_place)
{
    (void)in_place; /* a round copies all that is put before anything is read */
    struct shm *shm = shm_of(link);
    size_t span = per_peer ? chunk * (size_t)link->size : chunk;
    shm->round++;
    shm->place = place_for(shm, span);
    shm->stride = per_peer ? chunk : 0;
    shm->is_written = false;
}

static void expect(struct link *link, int peer, struct piece piece)
{
    (void)link, (void)peer, (void)piece;
}

char *shm_slot_for(struct link *link, int peer)
{
    struct shm *shm = shm_of(link);
    return slot_of(shm, link->rank) + shm->place + (size_t)peer * shm->stride;
}

static void put(struct link *link, int peer, struct piece piece)
{
    struct shm *shm = shm_of(link);
    if (shm->stride || !shm->is_written)
        copy_to_peer(&shm->courier, shm_slot_for(link, peer), piece.data, piece.bytes);
    shm->is_written = true;
}

static const char *landed_from(struct link *link, int peer)
{
    struct shm *shm = shm_of(link);
    return slot_of(shm, peer) + shm->place + (size_t)link->rank * shm->stride;
}

static bool read_from(struct link *link, int peer, struct piece piece, const char *address)
{
    const struct identity *owner = &shm_of(link)->parts[peer].identity;
    uint64_t mark = 0;
    struct iovec here[] = {{piece.data, piece.bytes}, {&mark, sizeof mark}};
    struct iovec there[] = {{(void *)(uintptr_t)address, piece.bytes},
                            {owner->mark_address, sizeof mark}};
    ssize_t bytes = process_vm_readv(owner->process, here, 2, there, 2, 0);
    full_fence(); /* before the look at whether its owner has given up */
    return bytes == (ssize_t)(piece.bytes + sizeof mark) && mark == owner->mark;
}

bool shm_tries_reading(struct link *link)
{
    for (int peer = 0; peer < link->size; peer++)
        if (peer != link->rank && !read_from(link, peer, (struct piece){NULL, 0}, NULL))
            return false;
    return true;
}

static uint64_t place_of(uint32_t cells, uint32_t lines) { return (uint64_t)cells << 32 | lines; }

static bool has_room(uint64_t end, uint64_t consumed)
{
    return (uint32_t)(end >> 32) - (uint32_t)(consumed >> 32) <= CELLS &&
           (uint32_t)end - (uint32_t)consumed <= RING_LINES;
}

static bool send(struct link *link, int peer, const struct packet *packet, const struct note *note,
                 const char *payload)
{
    struct shm *shm = shm_of(link);
    struct inbox *inbox = &shm->parts[peer].inbox;
    size_t note_bytes = note ? note->bytes : 0, head = sizeof *packet + note_bytes;
    size_t bytes = head + packet->payload_bytes;
    uint32_t lines =
        bytes <= sizeof inbox->cells->contents ? 0 : (uint32_t)((bytes - 1) / LINE + 1);
    uint32_t skipped;
    if (link_is_broken(link))
        return false;

    uint64_t start = atomic_load_explicit(&inbox->reserved, memory_order_relaxed), end;
    bool is_fresh = false;
    for (;;) {
        uint32_t left = RING_LINES - (uint32_t)start % RING_LINES;
        skipped = lines > left ? left : 0;
        end = place_of((uint32_t)(start >> 32) + 1, (uint32_t)start + skipped + lines);
        /* With more senders, the counters could have come round since this one last looked. */
        if ((is_fresh || link->size == 2) && has_room(end, shm->consumed[peer])) {
            if (atomic_compare_exchange_weak_explicit(&inbox->reserved, &start, end,
                                                      memory_order_relaxed, memory_order_relaxed))
                break;
        } else if (is_fresh) {
            return false;
        } else {
            shm->consumed[peer] = atomic_load_explicit(&inbox->consumed, memory_order_acquire);
            is_fresh = true;
        }
    }

    struct cell *cell = &inbox->cells[(start >> 32) % CELLS];
    char *to = lines ? inbox->ring[((uint32_t)start + skipped) % RING_LINES] : cell->contents;
    if (packet->payload_bytes)
        copy_to_peer(&shm->courier, to + head, payload, packet->payload_bytes);
    if (note)
        copy_cached(to + sizeof *packet, (const char *)note, note_bytes);
    memcpy(to, packet, sizeof *packet);
    cell->lines = (uint16_t)lines;
    cell->skipped = (uint16_t)skipped;
    atomic_store_explicit(&cell->number, (uint32_t)(end >> 32), memory_order_release);
    return true;
}

static bool is_flushed(struct link *link, int peer)
{
    (void)link, (void)peer;
    return true;
}

static struct inbox *own_inbox(const struct shm *shm) { return &shm->parts[shm->link.rank].inbox; }

static const struct packet *peek(struct link *link)
{
    struct shm *shm = shm_of(link);
    const struct cell *cell = &own_inbox(shm)->cells[shm->cells_read % CELLS];
    if (atomic_load_explicit(&cell->number, memory_order_acquire) != shm->cells_read + 1)
        return NULL;
    const char *line = own_inbox(shm)->ring[(shm->lines_read + cell->skipped) % RING_LINES];
    return (const void *)(cell->lines ? line : cell->contents);
}

static void consume(struct link *link)
{
    struct shm *shm = shm_of(link);
    const struct cell *cell = &own_inbox(shm)->cells[shm->cells_read++ % CELLS];
    shm->lines_read += (uint32_t)cell->lines + cell->skipped;
    atomic_store_explicit(&own_inbox(shm)->consumed, place_of(shm->cells_read, shm->lines_read),
                          memory_order_release);
}

static enum status pour(struct link *link, int peer, struct stream *stream)
{
    size_t most =
        smaller(larger(round_down(stream->piece.bytes / 8, LINE), LEAST_CHUNK), MOST_PART);
    struct piece part = part_of(stream->piece, stream->done, most);
    struct packet packet = {PART, .source = shm_of(link)->source,
                            .payload_bytes = (uint32_t)part.bytes};
    if (!send(link, peer, &packet, NULL, part.data))
        return BLOCKED;
    stream->done += part.bytes;
    return stream->done == stream->piece.bytes ? FINISHED : MOVED;
}

static enum status drain(struct link *link, int peer, struct stream *stream)
{
    (void)link, (void)peer;
    return stream->done == stream->piece.bytes ? FINISHED : BLOCKED;
}

static void abandon(struct link *link, int *holds) { (void)link, (void)holds; }

static void destroy(struct link *link) { free(link); }

static const struct moves MOVES = {
    open_meeting, post, has_met, body_of,
    chunk_for, open_round, expect, put, publish, has_arrived, landed_from,
    read_from, carries_itself,
    send, is_flushed, peek, consume,
    pour, drain,
    abandon, destroy,
};

struct link *shm_link(void *segment, int rank, int size, int source)
{
    struct shm *shm = calloc(1, sizeof *shm + (size_t)size * sizeof *shm->consumed);
    if (!shm)
        return NULL;
    shm->segment = segment;
    shm->parts = (void *)((char *)segment + shm_offset(0, size));
    shm->arrived = size;
    shm->source = source;
    shm->mark = nonzero(mix((uint64_t)now_ns(), (uint64_t)source));
    shm->parts[rank].identity = (struct identity){getpid(), shm->mark, &shm->mark};
    shm->link = (struct link){&MOVES, rank, size, .is_flat = true, .sole_body = RIDING_BYTES,
                              .each_body = RIDING_BYTES, .swap_bytes = MOST_CHUNK,
                              .eager_bytes = EAGER_BYTES, .broken = &shm->segment->broken};
    return &shm->link;
}

void shm_break(struct link *link)
{
    atomic_store_explicit(&shm_of(link)->segment->broken, 1, memory_order_release);
    full_fence(); /* before the program reuses what a peer may be reading */
}
