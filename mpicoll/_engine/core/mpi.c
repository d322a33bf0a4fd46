#include "mpi.h"

struct mpi mpi;
bool stages_receives;
struct traffic traffic;

/* The hub's lock guards them, so no locked instruction is needed. */
static void tally(_Atomic uint64_t *count, uint64_t more)
{
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + more,
                          memory_order_relaxed);
}

struct status_room {
    alignas(8) char bytes[STATUS_BYTES];
};

static void started(int code, uintptr_t *request, int *failure)
{
    if (code) {
        *failure = code;
        *request = 0;
    }
}

void mpi_send(const struct address *address, int peer, int tag, struct piece piece,
              uintptr_t *request, int *failure)
{
    *request = 0;
    tally(&traffic.sends, 1);
    tally(&traffic.sent_bytes, piece.bytes);
    if (mpi.is_on)
        started(mpi.isend(piece.data, (int)piece.bytes, mpi.byte, address->ranks[peer],
                          address->first_tag + tag, address->comm, request), request, failure);
}

static void receive_from(const struct address *address, int source, int tag, struct piece piece,
                         uintptr_t *request, int *failure)
{
    *request = 0;
    tally(&traffic.receives, 1);
    started(mpi.is_on ? mpi.irecv(piece.data, (int)piece.bytes, mpi.byte, source,
                                  address->first_tag + tag, address->comm, request) : NO_MEMORY,
            request, failure);
}

void mpi_receive(const struct address *address, int peer, int tag, struct piece piece,
                 uintptr_t *request, int *failure)
{
    receive_from(address, address->ranks[peer], tag, piece, request, failure);
}

bool mpi_is_over(uintptr_t *request, int *failure)
{
    if (*request && mpi.is_on) {
        struct status_room status;
        int is_over = 0, code = mpi.test(request, &is_over, &status);
        if (code)
            *failure = code;
        if (code || is_over)
            *request = 0;
    }
    return !*request;
}

bool mpi_works(uintptr_t comm)
{
    enum { TAG = 77, POLLS = 1000000 };
    static char sent[] = "proof", received[sizeof sent];
    struct address self = {comm, &(int){0}, 0, 1, 0};
    struct status_room status;
    uintptr_t sending, receiving;
    int failure = 0, is_there = 0, source, bytes = 0;
    memset(&status, 0xff, sizeof status);
    mpi_send(&self, 0, TAG, (struct piece){sent, sizeof sent}, &sending, &failure);
    for (int poll = 0; poll < POLLS && !failure && !is_there; poll++)
        failure = mpi.iprobe(mpi.any_source, TAG, comm, &is_there, &status);
    memcpy(&source, status.bytes + mpi.source_at, sizeof source);
    if (failure || !is_there || source != 0 || mpi.get_count(&status, mpi.byte, &bytes) ||
        bytes != sizeof sent)
        return false;
    mpi_receive(&self, 0, TAG, (struct piece){received, sizeof sent}, &receiving, &failure);
    for (int poll = 0; poll < POLLS && (sending || receiving); poll++) {
        mpi_is_over(&sending, &failure);
        mpi_is_over(&receiving, &failure);
    }
    return !failure && !memcmp(sent, received, sizeof sent);
}

static struct orphan {
    struct orphan *next;
    uintptr_t request;
    int *holds;
    void *memory;
} *orphans;

void mpi_abandon(uintptr_t *request, bool is_receive, int *holds, void *memory)
{
    int ignored;
    if (*request && is_receive && mpi.is_on)
        mpi.cancel(request);
    if (mpi_is_over(request, &ignored)) {
        free(memory);
        return;
    }
    if (holds)
        ++*holds;
    struct orphan *orphan = malloc(sizeof *orphan);
    if (orphan) { /* else its buffers are held for good */
        *orphan = (struct orphan){orphans, *request, holds, memory};
        orphans = orphan;
    }
    *request = 0;
}

void mpi_sweep_abandoned(void)
{
    int ignored;
    for (struct orphan **at = &orphans, *orphan; (orphan = *at);) {
        if (!mpi_is_over(&orphan->request, &ignored)) {
            at = &orphan->next;
            continue;
        }
        if (orphan->holds)
            --*orphan->holds;
        *at = orphan->next;
        free(orphan->memory);
        free(orphan);
    }
}

static struct letter *letter_at(struct node *node) { return OWNER(node, struct letter, node); }

void port_open(struct port *port, const struct address *address, int tag)
{
    *port = (struct port){.address = address, .tag = tag};
    list_init(&port->sending);
    list_init(&port->arriving);
}

void port_close(struct port *port)
{
    struct node *lists[] = {&port->sending, &port->arriving};
    for (int index = 0; index < 2; index++) {
        EACH(at, lists[index]) {
            list_remove(at);
            mpi_abandon(&letter_at(at)->request, false, NULL, letter_at(at));
        }
    }
}

struct letter *letter_new(int peer, size_t bytes)
{
    struct letter *letter = malloc(sizeof *letter + bytes);
    if (letter)
        *letter = (struct letter){.peer = peer, .bytes = bytes};
    return letter;
}

void port_send(struct port *port, struct letter *letter)
{
    mpi_send(port->address, letter->peer, port->tag, (struct piece){letter->data, letter->bytes},
             &letter->request, &port->failure);
    if (mpi_is_over(&letter->request, &port->failure))
        free(letter);
    else
        list_append(&port->sending, &letter->node);
}

bool port_is_flushed(struct port *port, int peer)
{
    bool is_flushed = true;
    EACH(at, &port->sending) {
        struct letter *letter = letter_at(at);
        if (peer >= 0 && letter->peer != peer)
            continue;
        if (mpi_is_over(&letter->request, &port->failure)) {
            list_remove(at);
            free(letter);
        } else {
            is_flushed = false;
        }
    }
    return is_flushed;
}

static int by_value(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

/* By a probe: MPICH 5.0 now and then loses a message to a receive that is posted for any source,
 * in a job with ranks both on this node and on others. */
static bool accept_one(struct port *port)
{
    const struct address *address = port->address;
    struct status_room status;
    int is_there = 0, source, bytes;
    int code = mpi.iprobe(mpi.any_source, address->first_tag + port->tag, address->comm, &is_there,
                          &status);
    if (code || !is_there || (code = mpi.get_count(&status, mpi.byte, &bytes))) {
        port->failure = code ? code : port->failure;
        return false;
    }
    memcpy(&source, status.bytes + mpi.source_at, sizeof source);
    const int *found =
        bsearch(&source, address->ranks, (size_t)address->size, sizeof source, by_value);
    struct letter *letter = letter_new(found ? (int)(found - address->ranks) : -1, (size_t)bytes);
    if (!letter) {
        port->failure = NO_MEMORY;
        return false;
    }
    receive_from(address, source, port->tag, (struct piece){letter->data, letter->bytes},
                 &letter->request, &port->failure);
    if (found && letter->request)
        list_append(&port->arriving, &letter->node);
    else /* from a rank that has yet to learn that a shrink put it out */
        mpi_abandon(&letter->request, false, NULL, letter);
    return true;
}

static bool follows_another(const struct port *port, const struct letter *letter)
{
    for (struct node *at = port->arriving.next; at != &letter->node; at = at->next)
        if (letter_at(at)->peer == letter->peer)
            return true;
    return false;
}

struct letter *port_take(struct port *port)
{
    if (!mpi.is_on || port->address->size == 1)
        return NULL;
    port_is_flushed(port, -1);
    do {
        /* A long letter from a rank that is stopped holds up no other rank's. */
        EACH(at, &port->arriving) {
            struct letter *letter = letter_at(at);
            int failure = 0;
            if (follows_another(port, letter) || !mpi_is_over(&letter->request, &failure))
                continue;
            list_remove(at);
            if (!failure)
                return letter;
            port->failure = failure;
            free(letter);
        }
    } while (accept_one(port));
    return NULL;
}

void port_take_all(struct port *port, struct node *letters)
{
    /* Twice, because a probe may only set off the progress that the next one sees. */
    for (struct letter *letter; (letter = port_take(port)) || (letter = port_take(port));)
        list_append(letters, &letter->node);
}
