/* The link between any ranks. A meeting is recursive doubling: in each of log N rounds two ranks
 * swap all that they have heard, and merge it.
 *
 * A rank that gives a call up may reuse its buffer while MPI can still read it. So a large transfer
 * counts only with its voucher, which the sender posts once MPI has done with the buffer. */
#include "copy.h"
#include "cube.h"
#include "mpi.h"

enum {
    /* Up to here a round sends a copy, and needs no voucher. */
    COPIED_BYTES = 4096,
    /* Two more copies cost less than an offer and its answer on a network. */
    EAGER_BYTES = 33 << 10,
    ROUND_BYTES = 4 << 20,
    LEAST_CHUNK = 64 << 10,
    /* MPI may copy a message whole without returning, so this bounds the wait for a signal
     * handler, and keeps counts below 2^31. */
    WAVE_BYTES = 16 << 20,
};

struct transfer {
    uintptr_t request, voucher;
    int peer;
    bool is_receive, owes_voucher;
    struct piece scratch; /* kept between rounds: fresh pages cost more than the copy */
    struct piece target;  /* of what is staged in `scratch` */
};

struct mpi_link {
    struct link link;
    const struct address *address;

    struct cube cube;
    int line, bit;
    struct summary *outbox, *inbox;
    uintptr_t sending, receiving;
    const struct reducer *fold;

    struct transfer *transfers;
    size_t count, capacity, settled;
    bool in_place;

    struct port port;
    struct letter *letter;
    const char *places[]; /* by rank: its body in a meeting, or what it sent in a round */
};

static struct mpi_link *self_of(struct link *link) { return (struct mpi_link *)(void *)link; }

static char *open_meeting(struct link *link, size_t bytes)
{
    (void)bytes;
    return summary_first_body(self_of(link)->outbox);
}

static void post(struct link *link, const struct signature *signature, const struct reducer *fold)
{
    struct mpi_link *self = self_of(link);
    summary_start(self->outbox, signature, fold);
    summary_label(self->outbox, link->rank, signature->body_bytes);
    self->fold = fold;
}

static void swap(struct mpi_link *self, int peer, bool sends, bool receives)
{
    size_t bytes = sizeof(struct signature) + self->outbox->signature.body_bytes;
    if (sends)
        mpi_send(self->address, peer, MEETING_TAG, (struct piece){(char *)self->outbox, bytes},
                 &self->sending, &self->link.failure);
    if (receives)
        mpi_receive(self->address, peer, MEETING_TAG,
                    (struct piece){(char *)self->inbox, sizeof *self->inbox}, &self->receiving,
                    &self->link.failure);
}

static bool has_swapped(struct mpi_link *self)
{
    int *failure = &self->link.failure;
    return mpi_is_over(&self->sending, failure) && mpi_is_over(&self->receiving, failure) &&
           !*failure;
}

struct summary *mpi_summary(struct link *link) { return self_of(link)->outbox; }

enum status mpi_spread(struct link *link, const struct reducer *fold)
{
    struct mpi_link *self = self_of(link);
    const struct cube *cube = &self->cube;
    BEGIN(self->line);
    if (cube->host >= 0) {
        swap(self, cube->host, true, true);
        AWAIT(has_swapped(self));
        memcpy(self->outbox, self->inbox,
               sizeof(struct signature) + self->inbox->signature.body_bytes);
        FINISH();
    }
    if (cube->guest >= 0) {
        swap(self, cube->guest, false, true);
        AWAIT(has_swapped(self));
        summary_merge(self->outbox, fold, self->inbox, false);
    }
    for (self->bit = 1; self->bit < cube->corners; self->bit *= 2) {
        swap(self, cube_rank_at(cube, cube->corner ^ self->bit), true, true);
        AWAIT(has_swapped(self));
        summary_merge(self->outbox, fold, self->inbox, cube->corner & self->bit);
    }
    if (cube->guest >= 0) {
        swap(self, cube->guest, true, false);
        AWAIT(has_swapped(self));
    }
    END;
}

static bool has_met(struct link *link, struct signature *all)
{
    struct mpi_link *self = self_of(link);
    if (mpi_spread(link, self->fold) != FINISHED)
        return false;
    *all = self->outbox->signature;
    index_bodies(self->outbox->bodies, all->body_bytes, all->flags, self->places);
    return true;
}

static const char *place_of(struct link *link, int rank) { return self_of(link)->places[rank]; }

static size_t chunk_for(struct link *link, size_t longest, bool per_peer, bool is_rooted)
{
    (void)longest, (void)per_peer, (void)is_rooted;
    return larger(round_down(ROUND_BYTES / larger((size_t)link->size - 1, 1), LINE), LEAST_CHUNK);
}

static void open_round(struct link *link, size_t chunk, bool per_peer, bool in_place)
{
    (void)chunk, (void)per_peer;
    struct mpi_link *self = self_of(link);
    self->count = self->settled = 0;
    self->in_place = in_place;
}

/* NULL if it failed. */
static struct transfer *add_transfer(struct mpi_link *self, int peer, size_t scratch_bytes)
{
    if (self->count == self->capacity) {
        size_t capacity = larger(2 * self->capacity, 4);
        struct transfer *more = realloc(self->transfers, capacity * sizeof *more);
        if (!more) {
            self->link.failure = NO_MEMORY;
            return NULL;
        }
        memset(more + self->count, 0, (capacity - self->count) * sizeof *more);
        self->transfers = more;
        self->capacity = capacity;
    }
    struct transfer *transfer = &self->transfers[self->count];
    struct piece scratch = transfer->scratch;
    if (scratch.bytes < scratch_bytes) {
        free(scratch.data);
        scratch.data = aligned_alloc(LINE, round_up(scratch_bytes, LINE));
        scratch.bytes = scratch.data ? scratch_bytes : 0;
    }
    *transfer = (struct transfer){.peer = peer, .scratch = scratch};
    if (scratch.bytes < scratch_bytes) {
        self->link.failure = NO_MEMORY;
        return NULL;
    }
    self->count++;
    return transfer;
}

static void expect(struct link *link, int peer, struct piece piece)
{
    struct mpi_link *self = self_of(link);
    /* In place, the target is written only once all that is put has been read. */
    bool is_kept = !piece.data || self->in_place;
    bool is_staged = stages_receives && !is_kept;
    struct transfer *transfer = add_transfer(self, peer, is_kept || is_staged ? piece.bytes : 0);
    if (!transfer)
        return;
    transfer->is_receive = true;
    self->places[peer] = piece.data = is_kept ? transfer->scratch.data : piece.data;
    if (is_staged) {
        transfer->target = piece;
        piece.data = transfer->scratch.data;
    }
    mpi_receive(self->address, peer, ROUND_TAG, piece, &transfer->request, &link->failure);
    if (piece.bytes > COPIED_BYTES)
        mpi_receive(self->address, peer, ROUND_TAG, (struct piece){piece.data, 0},
                    &transfer->voucher, &link->failure);
}

static void put(struct link *link, int peer, struct piece piece)
{
    struct mpi_link *self = self_of(link);
    bool is_copied = piece.bytes <= COPIED_BYTES;
    struct transfer *transfer = add_transfer(self, peer, is_copied ? piece.bytes : 0);
    if (!transfer)
        return;
    if (is_copied)
        piece.data = memcpy(transfer->scratch.data, piece.data, piece.bytes);
    transfer->owes_voucher = !is_copied;
    mpi_send(self->address, peer, ROUND_TAG, piece, &transfer->request, &link->failure);
}

static void close_round(struct link *link) { (void)link; }

static bool has_arrived(struct link *link)
{
    struct mpi_link *self = self_of(link);
    static char nothing;
    /* Sends first: each peer waits for this rank's voucher as this one does for the peer's. */
    for (size_t index = self->settled; index < self->count && !link->failure; index++) {
        struct transfer *transfer = &self->transfers[index];
        if (transfer->owes_voucher && mpi_is_over(&transfer->request, &link->failure) &&
            !link->failure) {
            transfer->owes_voucher = false;
            mpi_send(self->address, transfer->peer, ROUND_TAG, (struct piece){&nothing, 0},
                     &transfer->voucher, &link->failure);
        }
    }
    for (; self->settled < self->count; self->settled++) {
        struct transfer *transfer = &self->transfers[self->settled];
        if (transfer->owes_voucher || !mpi_is_over(&transfer->request, &link->failure) ||
            !mpi_is_over(&transfer->voucher, &link->failure))
            return false;
        if (transfer->target.bytes)
            copy_cached(transfer->target.data, transfer->scratch.data, transfer->target.bytes);
    }
    return !link->failure;
}

static void heed_port(struct mpi_link *self)
{
    if (self->port.failure)
        self->link.failure = self->port.failure;
}

static bool send(struct link *link, int peer, const struct packet *packet, const struct note *note,
                 const char *payload)
{
    size_t note_bytes = note ? note->bytes : 0, head = sizeof *packet + note_bytes;
    struct letter *letter = letter_new(peer, head + packet->payload_bytes);
    if (!letter) {
        link->failure = NO_MEMORY;
        return false;
    }
    memcpy(letter->data, packet, sizeof *packet);
    if (note)
        memcpy(letter->data + sizeof *packet, note, note_bytes);
    if (packet->payload_bytes)
        memcpy(letter->data + head, payload, packet->payload_bytes);
    port_send(&self_of(link)->port, letter);
    heed_port(self_of(link));
    return true;
}

static bool is_flushed(struct link *link, int peer)
{
    bool has_left = port_is_flushed(&self_of(link)->port, peer);
    heed_port(self_of(link));
    return has_left && !link->failure;
}

static const struct packet *peek(struct link *link)
{
    struct mpi_link *self = self_of(link);
    self->letter = port_take(&self->port);
    heed_port(self);
    return self->letter ? (const void *)self->letter->data : NULL;
}

static void consume(struct link *link) { free(self_of(link)->letter); }

static enum status flow(struct link *link, int peer, struct stream *stream, bool sends)
{
    enum status status = BLOCKED;
    if (stream->done == stream->piece.bytes)
        return FINISHED;
    if (!stream->wave) {
        struct piece wave = part_of(stream->piece, stream->done, WAVE_BYTES);
        bool stages = !sends && (stages_receives || stream->stages);
        if (stages && !(wave.data = stream->staged = malloc(wave.bytes))) {
            link->failure = NO_MEMORY;
            return BLOCKED;
        }
        stream->wave = wave.bytes;
        (sends ? mpi_send : mpi_receive)(self_of(link)->address, peer, STREAM_TAG, wave,
                                         &stream->request, &link->failure);
        status = MOVED;
    }
    if (!mpi_is_over(&stream->request, &link->failure) || link->failure)
        return status;
    if (stream->staged) {
        copy_cached(stream->piece.data + stream->done, stream->staged, stream->wave);
        free(stream->staged);
        stream->staged = NULL;
    }
    stream->done += stream->wave;
    stream->wave = 0;
    return stream->done == stream->piece.bytes ? FINISHED : MOVED;
}

static enum status pour(struct link *link, int peer, struct stream *stream)
{
    return flow(link, peer, stream, true);
}

static enum status drain(struct link *link, int peer, struct stream *stream)
{
    return flow(link, peer, stream, false);
}

static void abandon(struct link *link, int *holds)
{
    struct mpi_link *self = self_of(link);
    mpi_abandon(&self->sending, false, NULL, self->outbox);
    mpi_abandon(&self->receiving, true, NULL, self->inbox);
    self->outbox = self->inbox = NULL;
    for (size_t index = 0; index < self->capacity; index++) {
        struct transfer *transfer = &self->transfers[index];
        mpi_abandon(&transfer->voucher, transfer->is_receive, NULL, NULL);
        mpi_abandon(&transfer->request, transfer->is_receive, holds, transfer->scratch.data);
    }
    self->count = self->capacity = 0;
}

static void destroy(struct link *link)
{
    struct mpi_link *self = self_of(link);
    abandon(link, NULL);
    port_close(&self->port);
    free(self->transfers);
    free(self);
}

static const struct moves MOVES = {
    open_meeting, post, has_met, place_of,
    chunk_for, open_round, expect, put, close_round, has_arrived, place_of,
    NULL, carries_itself,
    send, is_flushed, peek, consume,
    pour, drain,
    abandon, destroy,
};

struct link *mpi_link(const struct address *address)
{
    size_t size = (size_t)address->size, share = round_down(SUMMARY_BYTES / size, 16);
    struct mpi_link *self = calloc(1, sizeof *self + size * sizeof *self->places);
    if (!self)
        return NULL;
    self->link = (struct link){&MOVES, address->rank, address->size, .sole_body = SUMMARY_BYTES,
                               .each_body = share - smaller(share, sizeof(struct label)),
                               .swap_bytes = WAVE_BYTES, .eager_bytes = EAGER_BYTES};
    self->address = address;
    self->cube = cube_of(address->rank, address->size, 0);
    port_open(&self->port, address, PACKET_TAG);
    self->outbox = calloc(1, sizeof *self->outbox);
    self->inbox = calloc(1, sizeof *self->inbox);
    if (self->outbox && self->inbox)
        return &self->link;
    destroy(&self->link);
    return NULL;
}
