/* Point-to-point calls.
 *
 * A small message travels WHOLE, while its sender has credit; the receiver returns CREDIT as it
 * receives them. Any other is an OFFER, which the receive that it matches will ACCEPT. The payload
 * then streams, and SENT vouches that its sender had not given up and reused the buffer. Or else
 * the receiver reads the payload from the sender's memory, and its ACCEPT asks for no stream. */
#include "engine.h"

enum {
    /* What a message that waits costs its receiver, besides its note and payload. */
    OVERHEAD_BYTES = 128,
    /* So that a flood of packets does not keep signals and other groups waiting. */
    PACKETS_A_POLL = 64,
    /* Streams that a link may have in hand at once, each way, for one peer. */
    MOST_STREAMS = 8,
    /* MPI copies a stream inside the receiver's poll. So that two ranks that swap copy at the same
     * time, each gives the other this long to accept before it starts to drain. */
    GRACE_POLLS = 32,
    GRACE_NS = 200 * 1000,
    /* Reading beats a stream if this rank has its own to pour, which together overflow the cache:
     * from the first size if it has several, and else from the second. A stream of string moves
     * keeps up until the third. */
    READ_FROM = 128 << 10,
    READ_ONE_FROM = 2 << 20,
    READ_ANY_FROM = 4 << 20,
};

struct peer {
    struct node in_busy;
    int rank, place; /* in the group, and on its carrier */
    struct link *carrier;
    struct node outbox;    /* sends whose next packet has yet to leave */
    struct node accepting; /* receives whose ACCEPT has yet to leave */
    struct node pouring, draining, reading;
    size_t vouchers;   /* for the first of `draining` */
    size_t offers;     /* that await their ACCEPT */
    int grace;
    int64_t grace_ends;
    size_t used, owed; /* credit: this rank's with the peer, and the peer's that is due back */
    bool is_remote;
    uint64_t sent, received; /* packets that went by MPI */
};

static struct half *first_of(const struct node *list)
{
    return list_is_empty(list) ? NULL : OWNER(list->next, struct half, node);
}

static struct work *sender_of(struct half *half) { return OWNER(half, struct work, message.send); }
static struct work *receiver_of(struct half *half)
{
    return OWNER(half, struct work, message.receive);
}

static void *checked(struct engine *engine, void *memory)
{
    if (!memory)
        engine->link->failure = NO_MEMORY;
    return memory;
}

static bool is_sound(const struct engine *engine)
{
    return !engine->link->failure && !engine->network->failure;
}

static struct peer *peer_of(struct engine *engine, int rank)
{
    struct peer *peer = engine->peers[rank];
    if (!peer && (peer = engine->peers[rank] = checked(engine, calloc(1, sizeof *peer)))) {
        peer->rank = peer->place = rank;
        peer->carrier = engine->link->moves->carrier(engine->link, &peer->place);
        peer->is_remote = peer->carrier == engine->network;
        list_init(&peer->reading);
        list_init(&peer->outbox);
        list_init(&peer->accepting);
        list_init(&peer->pouring);
        list_init(&peer->draining);
    }
    return peer;
}

static void stir(struct engine *engine, struct peer *peer)
{
    if (!peer->in_busy.next)
        list_append(&engine->busy_peers, &peer->in_busy);
}

static void enqueue(struct engine *engine, struct peer *peer, struct node *list, struct half *half,
                    enum stage stage)
{
    list_remove(&half->node);
    list_append(list, &half->node);
    half->stage = stage;
    stir(engine, peer);
}

static bool is_pending(const struct half *half)
{
    return half->stage != ABSENT && half->stage != COMPLETE;
}

static bool is_whole(const struct work *work)
{
    return !is_pending(&work->message.send) && !is_pending(&work->message.receive);
}

void message_conclude(struct engine *engine, struct work *work)
{
    const struct half *receive = &work->message.receive;
    if (work->state != RUNNING)
        return;
    if (work->message.out && receive->stage == COMPLETE)
        message_fill_out(work);
    /* At once, though a send is pending: its peer may wait for Python's answer to the envelope. */
    if (receive->stage == COMPLETE && receive->flags & IS_ENVELOPE && !work->is_inner)
        work_hold(engine, work);
    else if (is_whole(work))
        work_end(engine, work);
}

static void complete(struct engine *engine, struct work *work, struct half *half)
{
    list_remove(&half->node);
    half->stage = COMPLETE;
    engine->messages -= is_whole(work);
    if (work->message.claim == CLAIMED)
        message_conclude(engine, work);
    else if (work->message.claim == DROPPED && half == &work->message.receive)
        message_put_back(engine, work);
}

static const struct note *note_of(const struct packet *packet)
{
    return (const void *)(packet + 1);
}

static size_t cost_of(const struct note *note, size_t payload_bytes)
{
    return OVERHEAD_BYTES + note->bytes + payload_bytes;
}

/* Finds the message a place. False, with the link failed, when out of memory. */
static bool make_room(struct engine *engine, struct work *work, const struct packet *packet,
                      const struct note *note)
{
    struct half *receive = &work->message.receive;
    uint8_t flags = packet->flags;
    bool is_envelope = flags & IS_ENVELOPE;
    work->message.is_misfit =
        !is_envelope && ((flags ^ receive->flags) & IS_OBJECT ||
                         (work->has_out && note_key(note) != work->signature.data_key));
    receive->flags = flags;
    bool fills_out = work->has_out && !is_envelope && !work->message.is_misfit;
    /* Else it may yet be put back, with its sender's note. */
    if (fills_out && packet->type == WHOLE && work->message.claim == CLAIMED &&
        !is_pending(&work->message.send))
        return true;
    if (!(work->learned = checked(engine, malloc(note->bytes))))
        return false;
    memcpy(work->learned, note, note->bytes);
    if (fills_out)
        return work->message.claim == CLAIMED || message_vacate(engine, work);
    receive->stream.piece = (struct piece){NULL, 0};
    if (work->message.is_misfit)
        return true;
    work->owns_target = true;
    work->step.target = checked(engine, allocate_result(note_payload(note)));
    receive->stream.piece = (struct piece){work->step.target, note_payload(note)};
    return work->step.target;
}

static bool is_better_read(const struct engine *engine, size_t bytes)
{
    size_t least = engine->offered > 1 ? READ_FROM : READ_ONE_FROM;
    return engine->offered && bytes >= (has_string_move() ? READ_ANY_FROM : least);
}

/* Its `learned` gets the note, and behind that any envelope. */
APART static void answer_probe(struct engine *engine, struct half *probe,
                               const struct packet *packet, const struct note *note,
                               const char *payload)
{
    struct work *work = receiver_of(probe);
    size_t bytes = packet->flags & IS_ENVELOPE ? note_payload(note) : 0;
    probe->peer = packet->source, probe->tag = packet->tag;
    probe->flags |= packet->flags & IS_OBJECT;
    probe->stage = OFFERED;
    if (!(work->learned = checked(engine, malloc(note->bytes + bytes))))
        return;
    memcpy(work->learned, note, note->bytes);
    probe->stream.piece = (struct piece){(char *)work->learned + note->bytes, bytes};
    if (bytes)
        memcpy(probe->stream.piece.data, payload, bytes);
    complete(engine, work, probe);
}

static void match(struct engine *engine, struct half *receive, struct mailbox *of_sender,
                  uint64_t order, const struct packet *packet, const struct note *note,
                  const char *payload)
{
    struct work *work = receiver_of(receive);
    struct peer *peer = peer_of(engine, packet->source);
    bool is_put_back = packet->flags & IS_PUT_BACK;
    of_sender->received++;
    work->message.order = order;
    receive->peer = packet->source, receive->tag = packet->tag;
    receive->stage = OFFERED;
    if (!peer || !make_room(engine, work, packet, note))
        return;
    if (packet->type == OFFER) {
        receive->number = packet->value;
        receive->address = packet->address;
        bool reads = peer->carrier->can_read && is_better_read(engine, receive->stream.piece.bytes);
        enqueue(engine, peer, reads ? &peer->reading : &peer->accepting, receive, OFFERED);
        return;
    }
    if (receive->stream.piece.bytes)
        copy_cached(receive->stream.piece.data, payload, receive->stream.piece.bytes);
    if (peer->rank != engine->link->rank && !is_put_back) {
        peer->owed += cost_of(note, packet->payload_bytes);
        if (peer->owed >= engine->credit / 4)
            stir(engine, peer);
    }
    complete(engine, work, receive);
}

void message_arrive(struct engine *engine, const struct packet *packet, const struct note *note,
                    const char *payload)
{
    struct matcher *matcher = &engine->matcher;
    struct mailbox *mailbox = checked(engine, mailbox_of(matcher, packet->source, packet->tag));
    uint64_t order = packet->flags & IS_PUT_BACK ? packet->value : ++matcher->arrivals;
    for (struct half *receive; mailbox && (receive = matcher_take_receive(matcher, mailbox));) {
        if (!(receive->flags & IS_PROBE)) {
            match(engine, receive, mailbox, order, packet, note, payload);
            return;
        }
        answer_probe(engine, receive, packet, note, payload);
    }
    size_t head = sizeof *packet + note->bytes,
           bytes = packet->type == WHOLE ? note_payload(note) : packet->payload_bytes;
    struct early_message *early =
        mailbox ? checked(engine, malloc(sizeof *early + head + bytes)) : NULL;
    if (!early)
        return;
    early->order = order;
    matcher_add_message(mailbox, early);
    memcpy(early->packet, packet, sizeof *packet);
    memcpy(early->packet + sizeof *packet, note, note->bytes);
    if (bytes)
        copy_cached(early->packet + head, payload, bytes);
}

static void take(struct engine *engine, struct peer *peer, const struct packet *packet)
{
    switch (packet->type) {
    case WHOLE:
    case OFFER:
        message_arrive(engine, packet, note_of(packet),
                       (const char *)(packet + 1) + note_of(packet)->bytes);
        return;
    case ACCEPT: {
        struct half *send = (struct half *)(uintptr_t)packet->value;
        peer->offers--;
        if (packet->flags & NEEDS_NO_STREAM) {
            engine->offered--;
            complete(engine, sender_of(send), send);
        } else {
            enqueue(engine, peer, &peer->pouring, send, STREAMING);
        }
        return;
    }
    case PART:
        /* The first that is not full: a full one may still wait for its voucher. */
        EACH(at, &peer->draining) {
            struct stream *stream = &OWNER(at, struct half, node)->stream;
            if (stream->done < stream->piece.bytes) {
                copy_into_result(stream->piece.bytes, stream->piece.data + stream->done,
                                 (const char *)(packet + 1), packet->payload_bytes);
                stream->done += packet->payload_bytes;
                break;
            }
        }
        return;
    case FACE:
        halo_take(engine, packet);
        return;
    case SENT:
        peer->vouchers++;
        return;
    default:
        peer->used -= packet->value;
    }
}

static bool emit(struct engine *engine, struct peer *peer, struct packet packet,
                 const struct note *note, const char *payload)
{
    packet.source = engine->link->rank;
    bool is_sent = peer->carrier->moves->send(peer->carrier, peer->place, &packet, note, payload);
    if (is_sent && peer->is_remote)
        peer->sent++, engine->packets_sent++;
    return is_sent;
}

bool message_emit(struct engine *engine, int rank, struct packet packet, const char *payload)
{
    struct peer *peer = peer_of(engine, rank);
    return peer && emit(engine, peer, packet, NULL, payload);
}

/* Takes the first of the outbox a stage further. */
static bool send_next(struct engine *engine, struct peer *peer, struct half *send)
{
    struct link *link = peer->carrier;
    const struct note *note = sender_of(send)->note;
    struct piece payload = send->stream.piece;
    struct packet packet = {OFFER, send->flags, .tag = send->tag, .value = (uintptr_t)send,
                            .address = payload.data};
    size_t cost = cost_of(note, payload.bytes);
    if (send->stage == FLUSHING) {
        if (!link->moves->is_flushed(link, peer->place))
            return false;
        complete(engine, sender_of(send), send);
    } else if (send->stage == VOUCHING) {
        if (!emit(engine, peer, (struct packet){SENT}, NULL, NULL))
            return false;
        send->stage = FLUSHING;
    } else if (note->bytes + payload.bytes <= link->eager_bytes &&
               peer->used + cost <= engine->credit && !(send->flags & IS_ENVELOPE)) {
        packet.type = WHOLE;
        packet.payload_bytes = (uint32_t)payload.bytes;
        if (!emit(engine, peer, packet, note, payload.data))
            return false;
        peer->used += cost;
        send->stage = FLUSHING;
    } else {
        /* For a probe, which accepts nothing. */
        packet.payload_bytes = send->flags & IS_ENVELOPE ? (uint32_t)payload.bytes : 0;
        if (!emit(engine, peer, packet, note, payload.data))
            return false;
        list_remove(&send->node);
        send->stage = OFFERED;
        peer->offers++;
        engine->offered++;
    }
    return true;
}

static bool accept_next(struct engine *engine, struct peer *peer, struct half *receive)
{
    bool is_over = receiver_of(receive)->message.is_misfit || receive->stream.done;
    struct packet packet = {ACCEPT, is_over ? NEEDS_NO_STREAM : 0, .value = receive->number};
    if (!emit(engine, peer, packet, NULL, NULL))
        return false;
    if (peer->is_remote && list_is_empty(&peer->draining)) {
        peer->grace = GRACE_POLLS;
        peer->grace_ends = now_ns() + GRACE_NS;
    }
    if (is_over)
        complete(engine, receiver_of(receive), receive);
    else
        enqueue(engine, peer, &peer->draining, receive, STREAMING);
    return true;
}

/* If reading is refused, the payload streams after all. */
static bool read_next(struct engine *engine, struct peer *peer, struct half *receive)
{
    struct link *link = peer->carrier;
    struct stream *stream = &receive->stream;
    struct piece part = part_of(stream->piece, stream->done, READ_BYTES);
    if (link_is_broken(link))
        return false;
    bool is_read = link->moves->read(link, peer->place, part, receive->address + stream->done);
    if (link_is_broken(link)) /* its sender may have reused the buffer */
        return false;
    stream->done = is_read ? stream->done + part.bytes : 0;
    if (!is_read || stream->done == stream->piece.bytes)
        enqueue(engine, peer, &peer->accepting, receive, OFFERED);
    return true;
}

/* Starts the streams behind the first, as far as the link holds all that is before them. */
static void run_ahead(struct link *link, struct peer *peer, struct node *list, stream_move *move)
{
    struct node *at = list->next;
    for (int count = 1; count < MOST_STREAMS && at->next != list && !link->failure; count++) {
        const struct stream *before = &OWNER(at, struct half, node)->stream;
        if (before->done + before->wave < before->piece.bytes)
            return;
        at = at->next;
        struct stream *stream = &OWNER(at, struct half, node)->stream;
        if (stream->piece.bytes && !stream->done && !stream->wave)
            move(link, peer->place, stream);
    }
}

static bool serve(struct engine *engine, struct peer *peer)
{
    struct link *link = peer->carrier;
    struct half *half = first_of(&peer->reading);
    bool moved = half && read_next(engine, peer, half);
    while ((half = first_of(&peer->accepting)) && accept_next(engine, peer, half))
        moved = true;
    if ((half = first_of(&peer->pouring))) {
        struct stream *stream = &half->stream;
        bool is_over = stream->done == stream->piece.bytes;
        enum status status = is_over ? FINISHED : link->moves->pour(link, peer->place, stream);
        run_ahead(link, peer, &peer->pouring, link->moves->pour);
        moved |= status != BLOCKED;
        if (status == FINISHED) {
            engine->offered--;
            enqueue(engine, peer, &peer->outbox, half, VOUCHING);
        }
    }
    if (peer->offers && peer->grace && now_ns() < peer->grace_ends) {
        peer->grace--;
        moved = true;
    } else if ((half = first_of(&peer->draining))) {
        enum status status = link->moves->drain(link, peer->place, &half->stream);
        run_ahead(link, peer, &peer->draining, link->moves->drain);
        moved |= status == MOVED || (status == FINISHED && peer->vouchers);
        if (status == FINISHED && peer->vouchers) {
            peer->vouchers--;
            complete(engine, receiver_of(half), half);
        }
    }
    while ((half = first_of(&peer->outbox)) && is_sound(engine) && send_next(engine, peer, half))
        moved = true;
    bool owes = peer->owed >= engine->credit / 4;
    if (owes && emit(engine, peer, (struct packet){CREDIT, .value = peer->owed}, NULL, NULL))
        peer->owed = owes = 0;
    if (!owes && list_is_empty(&peer->outbox) && list_is_empty(&peer->accepting) &&
        list_is_empty(&peer->pouring) && list_is_empty(&peer->draining) &&
        list_is_empty(&peer->reading))
        list_remove(&peer->in_busy);
    return moved;
}

APART bool messages_poll(struct engine *engine)
{
    struct link *link = engine->link;
    bool moved = false, has_asked = engine->messages;
    const struct packet *packet;
    /* It stops once all receives are served: a message that is left for a later one is then copied
     * only once. */
    for (int count = 0; count < PACKETS_A_POLL && (engine->messages || !has_asked) &&
                        is_sound(engine) && (packet = link->moves->peek(link)); count++) {
        struct peer *peer = peer_of(engine, packet->source);
        bool is_part = packet->type == PART;
        if (peer && peer->is_remote)
            peer->received++, engine->packets_received++;
        if (peer && !engine->is_stopped)
            take(engine, peer, packet);
        link->moves->consume(link);
        moved = true;
        if (is_part) /* so that this rank's own stream keeps pace */
            break;
    }
    EACH(at, &engine->busy_peers)
        moved |= is_sound(engine) && serve(engine, OWNER(at, struct peer, in_busy));
    return moved;
}

void message_post_receive(struct engine *engine, struct half *receive)
{
    struct matcher *matcher = &engine->matcher;
    struct mailbox *mailbox = checked(engine, mailbox_of(matcher, receive->peer, receive->tag));
    struct early_message *early = mailbox ? matcher_first_message(mailbox) : NULL;
    if (early) {
        const struct packet *packet = (const void *)early->packet;
        const char *payload = (const char *)(packet + 1) + note_of(packet)->bytes;
        if (receive->flags & IS_PROBE) {
            answer_probe(engine, receive, packet, note_of(packet), payload);
            return;
        }
        /* Out of the lists first, since a dropped receive may put it back. */
        matcher_remove_message(early);
        match(engine, receive, matcher_find(matcher, packet->source, packet->tag), early->order,
              packet, note_of(packet), payload);
        free(early);
    } else if (mailbox) {
        receive->number = engine->receives++;
        matcher_add_receive(matcher, mailbox, receive);
    }
}

static void start_send(struct engine *engine, struct work *work, struct half *send)
{
    struct mailbox *mailbox = checked(engine, mailbox_of(&engine->matcher, send->peer, send->tag));
    struct peer *peer = peer_of(engine, send->peer);
    if (!mailbox || !peer)
        return;
    send->number = mailbox->sent++;
    if (send->peer == engine->link->rank) { /* which never waits */
        struct packet packet = {WHOLE, send->flags, send->peer, send->tag};
        message_arrive(engine, &packet, work->note, send->stream.piece.data);
        complete(engine, work, send);
        return;
    }
    enqueue(engine, peer, &peer->outbox, send, WAITING);
    serve(engine, peer);
}

APART void message_start(struct engine *engine, struct work *work)
{
    struct half *send = &work->message.send, *receive = &work->message.receive;
    bool sends = send->stage != ABSENT, receives = receive->stage != ABSENT;
    engine->messages++;
    if (!sends && !receives)
        complete(engine, work, send);
    if (sends && receives && overlap(send->stream.piece, receive->stream.piece)) {
        if (!(work->copy = checked(engine, allocate_result(send->stream.piece.bytes))))
            return;
        copy_cached(work->copy, send->stream.piece.data, send->stream.piece.bytes);
        send->stream.piece.data = work->copy;
    }
    if (sends)
        start_send(engine, work, send);
    engine->matcher.has_any_tag |= receive->tag == ANY_TAG;
    if (receives && !(engine->unclaimed && message_defer(engine, work)))
        message_post_receive(engine, receive);
    bool has_come = receives && receive->stage == COMPLETE;
    struct peer *sender = has_come ? engine->peers[receive->peer] : NULL;
    if (sender && sender->in_busy.next)
        serve(engine, sender); /* the credit that it may owe */
}

void message_cancel_receive(struct engine *engine, struct work *work)
{
    struct half *receive = &work->message.receive;
    bool has_started = receive->node.next;
    if (work->message.is_deferred)
        list_remove(&receive->node);
    else if (has_started)
        matcher_remove_receive(&engine->matcher, receive);
    work->message.is_deferred = false;
    receive->stage = ABSENT;
    engine->messages -= has_started && is_whole(work);
    message_claim(engine, work);
}

bool message_withdraw(struct engine *engine, struct work *work)
{
    if (work->form != MESSAGE || is_pending(&work->message.send) ||
        work->message.receive.stage != WAITING)
        return false;
    message_cancel_receive(engine, work);
    message_conclude(engine, work);
    return true;
}

void messages_abandon(struct engine *engine)
{
    EACH(at, &engine->others) {
        struct work *work = OWNER(at, struct work, node);
        if (work->form != MESSAGE)
            continue;
        struct half *send = &work->message.send, *receive = &work->message.receive;
        mpi_abandon(&send->stream.request, false, &work->holds, NULL);
        mpi_abandon(&receive->stream.request, true, &work->holds, receive->stream.staged);
        receive->stream.staged = NULL;
        list_remove(&send->node);
        list_remove(&receive->node);
        bool has_come = work->message.claim == LAPSED && is_whole(work);
        work->message.claim = CLAIMED;
        work->message.is_deferred = false;
        if (has_come && !(receive->flags & IS_ENVELOPE))
            message_conclude(engine, work);
    }
    EACH(at, &engine->busy_peers)
        list_remove(at);
    engine->messages = engine->unclaimed = 0;
}

void messages_free(struct engine *engine)
{
    matcher_free(&engine->matcher);
    for (int rank = 0; engine->peers && rank < engine->address.size; rank++)
        free(engine->peers[rank]);
    free(engine->peers);
    engine->peers = NULL;
}

void packet_counts(const struct engine *engine, int rank, uint64_t *sent, uint64_t *received)
{
    const struct peer *peer = engine->peers ? engine->peers[rank] : NULL;
    *sent = peer ? peer->sent : 0;
    *received = peer ? peer->received : 0;
}
