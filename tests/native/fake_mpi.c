/* As much of MPI as the engine calls, between threads. Only short sends are buffered, so a rank
 * that counts on more deadlocks, and one that reuses a buffer too early sends wrong bytes. */
#include <pthread.h>

#include "stress.h"

enum { BUFFERED_BYTES = 256, ANY_SOURCE = -7 };

struct envelope {
    int source, tag, bytes;
};

struct request {
    struct node node;
    struct envelope envelope;
    char *data;
    _Atomic bool is_over;
    char copy[];
};

/* What waits for its match, by the rank that receives. */
static struct queues {
    pthread_mutex_t mutex;
    struct node sends, receives;
} queues[MOST_RANKS];

static struct request *find(struct node *list, int source, int tag)
{
    EACH(at, list) {
        struct request *request = OWNER(at, struct request, node);
        bool is_from = source == ANY_SOURCE || request->envelope.source == source;
        if (is_from && request->envelope.tag == tag)
            return request;
    }
    return NULL;
}

static struct request *new_request(struct envelope envelope, const void *data, size_t room)
{
    struct request *request = zeroed(sizeof *request + room);
    request->envelope = envelope;
    request->data = (char *)(uintptr_t)data;
    return request;
}

static void deliver(struct request *send, struct request *receive)
{
    require(send->envelope.bytes <= receive->envelope.bytes, "a message is truncated");
    if (send->envelope.bytes)
        memcpy(receive->data, send->data, (size_t)send->envelope.bytes);
    list_remove(&send->node);
    list_remove(&receive->node);
    if (send->data == send->copy)
        free(send);
    else
        send->is_over = true;
    receive->is_over = true;
}

static int isend(const void *data, int bytes, uintptr_t type, int to, int tag, uintptr_t comm,
                 uintptr_t *handle)
{
    (void)type;
    struct envelope envelope = {(int)comm, tag, bytes};
    struct request *send = new_request(envelope, data, 0);
    *handle = (uintptr_t)send;
    if (bytes <= BUFFERED_BYTES) {
        send->is_over = true;
        send = new_request(envelope, NULL, (size_t)bytes);
        send->data = bytes ? memcpy(send->copy, data, (size_t)bytes) : send->copy;
    }
    pthread_mutex_lock(&queues[to].mutex);
    struct request *receive = find(&queues[to].receives, envelope.source, tag);
    if (receive)
        deliver(send, receive);
    else
        list_append(&queues[to].sends, &send->node);
    pthread_mutex_unlock(&queues[to].mutex);
    return 0;
}

static int irecv(void *data, int bytes, uintptr_t type, int from, int tag, uintptr_t comm,
                 uintptr_t *handle)
{
    (void)type;
    struct request *receive = new_request((struct envelope){from, tag, bytes}, data, 0);
    *handle = (uintptr_t)receive;
    pthread_mutex_lock(&queues[comm].mutex);
    struct request *send = find(&queues[comm].sends, from, tag);
    if (send)
        deliver(send, receive);
    else
        list_append(&queues[comm].receives, &receive->node);
    pthread_mutex_unlock(&queues[comm].mutex);
    return 0;
}

static int test(uintptr_t *handle, int *is_over, void *status)
{
    (void)status;
    static _Thread_local uint64_t calls;
    struct request *request = (struct request *)*handle;
    /* Now and then it is slow to tell, so that requests end out of order. */
    if ((*is_over = request->is_over && mix(++calls, 1) % 8))
        free(request);
    return 0;
}

static int iprobe(int from, int tag, uintptr_t comm, int *is_there, void *status)
{
    pthread_mutex_lock(&queues[comm].mutex);
    struct request *send = find(&queues[comm].sends, from, tag);
    if ((*is_there = send != NULL))
        memcpy(status, &send->envelope, sizeof send->envelope);
    pthread_mutex_unlock(&queues[comm].mutex);
    return 0;
}

static int get_count(const void *status, uintptr_t type, int *bytes)
{
    (void)type;
    memcpy(bytes, (const char *)status + offsetof(struct envelope, bytes), sizeof *bytes);
    return 0;
}

static int cancel(uintptr_t *handle)
{
    (void)handle;
    require(false, "a receive is pending at the end");
    return 0;
}

void fake_mpi_start(void)
{
    mpi = (struct mpi){isend, irecv, test, iprobe, get_count, cancel, .any_source = ANY_SOURCE,
                       .source_at = offsetof(struct envelope, source), .is_on = true};
    for (int rank = 0; rank < MOST_RANKS; rank++) {
        pthread_mutex_init(&queues[rank].mutex, NULL);
        list_init(&queues[rank].sends);
        list_init(&queues[rank].receives);
    }
}

bool fake_mpi_is_quiet(void)
{
    for (int rank = 0; mpi.is_on && rank < MOST_RANKS; rank++)
        if (!list_is_empty(&queues[rank].sends) || !list_is_empty(&queues[rank].receives))
            return false;
    return true;
}
