/* A rank sends each neighbour one face, in packets: a head, and all the cells that it needs. That
 * includes the neighbours across corners, so one round does, and nothing need be written until
 * every head has come and agrees. What comes before that waits in a backlog.
 *
 * A neighbour cannot end an exchange without this rank's head, so it is at most one ahead. Faces
 * therefore need no credit. */
#include "engine.h"

enum {
    /* Within a node, a packed part is still in the first cache when it is sent. */
    LOCAL_PART = 16 << 10,
    REMOTE_PART = 120 << 10,
    /* So that a large face does not keep signals and other groups waiting. */
    PARTS_A_POLL = 16,
};

struct head {
    uint64_t number, key;
    /* Only neighbours hear of a failure. If they tried again, the rest would be a step ahead. */
    uint64_t failures;
    uint64_t bytes; /* that follow */
};

struct neighbour {
    struct node of_all, of_exchange;
    int rank, place; /* in the group, and on its carrier */
    struct link *carrier;
    uint64_t number; /* of its last exchange with this rank */
    bool has_head, differs;
    struct walk packing, unpacking;
    size_t to_pack, to_unpack, packed;
    struct piece part, backlog;
    size_t read, stored; /* in the backlog */
};

struct halo {
    struct node all, of_exchange; /* neighbours */
    const struct field *field;    /* while an exchange runs */
    struct head head;
    size_t unheard, dissenters;
    struct neighbour *by_rank[];
};

static void *checked(struct engine *engine, void *memory)
{
    if (!memory)
        engine->link->failure = NO_MEMORY;
    return memory;
}

static struct halo *halo_of(struct engine *engine)
{
    size_t bytes = sizeof(struct halo) + (size_t)engine->address.size * sizeof(struct neighbour *);
    if (!engine->halo && (engine->halo = checked(engine, calloc(1, bytes)))) {
        list_init(&engine->halo->all);
        list_init(&engine->halo->of_exchange);
    }
    return engine->halo;
}

static struct neighbour *neighbour_of(struct engine *engine, int rank)
{
    struct halo *halo = halo_of(engine);
    struct neighbour *peer = halo ? halo->by_rank[rank] : NULL;
    if (halo && !peer && (peer = halo->by_rank[rank] = checked(engine, calloc(1, sizeof *peer)))) {
        peer->rank = peer->place = rank;
        peer->carrier = engine->link->moves->carrier(engine->link, &peer->place);
        list_append(&halo->all, &peer->of_all);
    }
    return peer;
}

static bool reserve(struct engine *engine, struct piece *memory, size_t bytes)
{
    if (memory->bytes >= bytes)
        return true;
    char *more = checked(engine, realloc(memory->data, bytes));
    if (more)
        *memory = (struct piece){more, bytes};
    return more;
}

static bool is_awaited(const struct halo *halo, const struct neighbour *peer)
{
    return halo->field && peer->number == halo->head.number;
}

static struct head head_at(const char *data)
{
    struct head head;
    memcpy(&head, data, sizeof head);
    return head;
}

/* Takes what it can of a neighbour's next bytes, and returns how many. */
static size_t absorb(struct halo *halo, struct neighbour *peer, const char *data, size_t bytes)
{
    size_t taken = 0;
    if (!is_awaited(halo, peer))
        return 0;
    if (!peer->has_head) {
        struct head head = head_at(data);
        if (head.number != halo->head.number)
            return 0;
        peer->has_head = true;
        peer->differs = !head.key || head.key != halo->head.key ||
                        head.failures != halo->head.failures || head.bytes != peer->to_unpack;
        peer->to_unpack = head.bytes;
        halo->dissenters += peer->differs;
        halo->unheard--;
        taken = sizeof head;
    }
    size_t cells = halo->unheard ? 0 : smaller(bytes - taken, peer->to_unpack);
    if (!halo->dissenters)
        boxes_unpack(halo->field, &peer->unpacking, data + taken, cells);
    peer->to_unpack -= cells;
    return taken + cells;
}

static void store(struct engine *engine, struct neighbour *peer, const char *data, size_t bytes)
{
    size_t kept = peer->stored - peer->read;
    if (peer->read && (!kept || peer->stored + bytes > peer->backlog.bytes)) {
        memmove(peer->backlog.data, peer->backlog.data + peer->read, kept);
        peer->read = 0, peer->stored = kept;
    }
    if (peer->stored + bytes > peer->backlog.bytes &&
        !reserve(engine, &peer->backlog, 2 * (peer->stored + bytes)))
        return;
    copy_cached(peer->backlog.data + peer->stored, data, bytes);
    peer->stored += bytes;
}

APART void halo_take(struct engine *engine, const struct packet *packet)
{
    struct neighbour *peer = neighbour_of(engine, packet->source);
    const char *data = (const char *)(packet + 1);
    size_t bytes = packet->payload_bytes;
    if (!peer)
        return;
    size_t taken = peer->read == peer->stored ? absorb(engine->halo, peer, data, bytes) : 0;
    if (taken < bytes)
        store(engine, peer, data + taken, bytes - taken);
}

static size_t longest_part(const struct engine *engine, const struct neighbour *peer)
{
    return peer->carrier == engine->network ? REMOTE_PART : LOCAL_PART;
}

/* Fills the part, which has `packed` bytes already. */
static void pack(struct engine *engine, struct neighbour *peer)
{
    size_t bytes = smaller(peer->to_pack, longest_part(engine, peer));
    boxes_pack(engine->halo->field, &peer->packing, peer->part.data + peer->packed, bytes);
    peer->to_pack -= bytes, peer->packed += bytes;
}

static bool send_parts(struct engine *engine, struct neighbour *peer)
{
    int count = 0;
    for (; peer->packed && count < PARTS_A_POLL; count++) {
        struct packet packet = {FACE, .payload_bytes = (uint32_t)peer->packed};
        if (!message_emit(engine, peer->rank, packet, peer->part.data))
            break;
        peer->packed = 0;
        pack(engine, peer);
    }
    return count;
}

static const struct face_table *after(const struct face_table *face, int axes)
{
    return (const void *)(face->boxes + 2 * axes * (face->boxes_out + face->boxes_in));
}

static bool start_face(struct engine *engine, const struct face_table *face, size_t cell_bytes)
{
    struct halo *halo = engine->halo;
    struct neighbour *peer = neighbour_of(engine, (int)face->rank);
    struct head head = halo->head;
    size_t expected = (size_t)face->cells_in * cell_bytes;
    head.bytes = (size_t)face->cells_out * cell_bytes;
    /* Room for two faces now, so that no later exchange allocates, however ranks are timed. */
    if (!peer || !reserve(engine, &peer->backlog, 2 * (sizeof head + expected)) ||
        !reserve(engine, &peer->part,
                 sizeof head + smaller(head.bytes, longest_part(engine, peer))))
        return false;
    list_append(&halo->of_exchange, &peer->of_exchange);
    peer->number = head.number;
    peer->has_head = peer->differs = false;
    peer->packing = (struct walk){face->boxes};
    peer->unpacking = (struct walk){face->boxes + 2 * halo->field->axes * face->boxes_out};
    peer->to_pack = head.bytes, peer->to_unpack = expected, peer->packed = sizeof head;
    memcpy(peer->part.data, &head, sizeof head);
    pack(engine, peer);
    send_parts(engine, peer);
    return true;
}

static bool start(struct engine *engine, struct work *work)
{
    const struct halo_table *table = work->halo.table;
    const struct field *field = &work->halo.field;
    struct halo *halo = halo_of(engine);
    if (!halo)
        return false;
    uint64_t number = engine->turn->number; /* of the held call, if this is a part of one */
    bool follows = halo->head.number + 1 == number;
    halo->head = (struct head){number, work->signature.data_key,
                               follows ? halo->head.failures + (halo->dissenters > 0) : 0};
    halo->field = field;
    halo->unheard = (size_t)table->neighbours, halo->dissenters = 0;
    list_init(&halo->of_exchange);
    size_t cell_bytes = field->itemsize;
    for (int axis = field->axes; axis < field->ndim; axis++)
        cell_bytes *= (size_t)field->shape[axis];
    const struct face_table *face = (const void *)(table->words + field->axes);
    for (int64_t index = 0; index < table->neighbours; index++, face = after(face, field->axes))
        if (!start_face(engine, face, cell_bytes))
            return false;
    work->halo.copies = (const void *)face;
    work->halo.copies_left = table->copies;
    return true;
}

static bool read_backlogs(struct halo *halo)
{
    bool moved = false;
    EACH(at, &halo->of_exchange) {
        struct neighbour *peer = OWNER(at, struct neighbour, of_exchange);
        size_t kept = peer->stored - peer->read;
        size_t taken = kept ? absorb(halo, peer, peer->backlog.data + peer->read, kept) : 0;
        peer->read += taken;
        moved |= taken > 0;
    }
    return moved;
}

static void copy_within(struct work *work)
{
    int words = 2 * work->halo.field.axes;
    for (; work->halo.copies_left; work->halo.copies_left--, work->halo.copies += 2 * words)
        box_copy(&work->halo.field, work->halo.copies, work->halo.copies + words);
}

static bool is_over(const struct halo *halo)
{
    EACH(at, &halo->of_exchange) {
        const struct neighbour *peer = OWNER(at, struct neighbour, of_exchange);
        if (peer->packed || peer->to_unpack ||
            !peer->carrier->moves->is_flushed(peer->carrier, peer->place))
            return false;
    }
    return true;
}

APART enum status run_halo(struct engine *engine, struct work *work)
{
    bool moved = !engine->halo || !engine->halo->field;
    if (moved && !start(engine, work))
        return BLOCKED;
    struct halo *halo = engine->halo;
    EACH(at, &halo->of_exchange)
        moved |= send_parts(engine, OWNER(at, struct neighbour, of_exchange));
    moved |= read_backlogs(halo);
    moved |= work->halo.table->neighbours && messages_poll(engine);
    if (!halo->unheard) {
        moved |= read_backlogs(halo);
        if (!halo->dissenters)
            copy_within(work);
    }
    if (halo->unheard || !is_over(halo))
        return moved ? MOVED : BLOCKED;
    halo->field = NULL;
    work->met = halo->dissenters && !work->is_inner ? FAULTY : 0;
    return FINISHED;
}

size_t halo_dissenters(const struct engine *engine, int *ranks, uint64_t *failures)
{
    size_t count = 0;
    *failures = engine->halo ? engine->halo->head.failures : 0;
    if (engine->halo) {
        EACH(at, &engine->halo->of_exchange) {
            const struct neighbour *peer = OWNER(at, struct neighbour, of_exchange);
            if (peer->differs)
                ranks[count++] = peer->rank;
        }
    }
    return count;
}

int halo_stray(const struct engine *engine, bool turn_is_exchange, uint64_t *number)
{
    const struct halo *halo = engine->halo;
    uint64_t own = engine->turn ? engine->turn->number : engine->issued + 1;
    if (!halo)
        return -1;
    EACH(at, &halo->all) {
        const struct neighbour *peer = OWNER(at, struct neighbour, of_all);
        bool is_expected = is_awaited(halo, peer);
        if (peer->read == peer->stored || (is_expected && peer->has_head))
            continue;
        uint64_t theirs = head_at(peer->backlog.data + peer->read).number;
        bool is_other_call = engine->turn && (!turn_is_exchange || halo->field);
        *number = theirs < own ? theirs : own;
        if (is_expected ? theirs != own : theirs < own || (theirs == own && is_other_call))
            return peer->rank;
    }
    return -1;
}

void halo_free(struct engine *engine)
{
    if (engine->halo) {
        EACH(at, &engine->halo->all) {
            struct neighbour *peer = OWNER(at, struct neighbour, of_all);
            free(peer->part.data);
            free(peer->backlog.data);
            free(peer);
        }
    }
    free(engine->halo);
    engine->halo = NULL;
}
