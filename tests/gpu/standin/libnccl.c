/* A stand-in for libnccl.so.2 that needs no driver: the symbols that CuPy 13.6 and 14 bind.
 *
 * Each call goes to the registered handler, as a name and its arguments in 64-bit words.
 * With no handler, calls succeed and move nothing, which leaves only the caller's own cost.
 */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char bytes[128]; } UniqueId;
typedef struct { int size, rank, device; } Comm; /* opaque unless there is no handler */
typedef int (*Handler)(const char *name, const int64_t *words);

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, STUB_VERSION = 22809 };

static Handler handler;
static int had_handler; /* then a communicator is the handler's, and not ours to read or free */

void standinSetHandler(Handler next) {
    handler = next;
    had_handler |= next != NULL;
}

#define WORD(pointer) ((int64_t)(intptr_t)(pointer))
#define FORWARD(name, ...)                                                 \
    do {                                                                   \
        if (handler) return handler(name, (const int64_t[]){__VA_ARGS__}); \
        if (had_handler) return SUCCESS;                                   \
    } while (0)

static int stub_comm(Comm **comm, int size, int rank, int device) {
    *comm = malloc(sizeof **comm);
    if (!*comm) return SYSTEM_ERROR;
    **comm = (Comm){size, rank, device};
    return SUCCESS;
}

static int stub_status(const Comm *comm) { return comm ? SUCCESS : INVALID_ARGUMENT; }

const char *ncclGetErrorString(int status) {
    static const char *const texts[] = {
        "no error",         "unhandled cuda error", "unhandled system error", "internal error",
        "invalid argument", "invalid usage",        "remote error",           "in progress",
    };
    return (size_t)status < sizeof texts / sizeof *texts ? texts[status] : "unknown status";
}

int ncclGetVersion(int *version) {
    *version = STUB_VERSION;
    FORWARD("version", WORD(version));
    return SUCCESS;
}

int ncclGetUniqueId(UniqueId *id) {
    memset(id, 0, sizeof *id);
    FORWARD("uniqueId", WORD(id));
    return SUCCESS;
}

int ncclCommInitRank(Comm **comm, int size, UniqueId id, int rank) {
    FORWARD("init", WORD(comm), size, WORD(&id), rank);
    return stub_comm(comm, size, rank, 0);
}

int ncclCommInitRankConfig(Comm **comm, int size, UniqueId id, int rank, void *config) {
    (void)config;
    return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommInitAll(Comm **comms, int size, const int *devices) {
    FORWARD("initAll", WORD(comms), size, WORD(devices));
    for (int rank = 0; rank < size; rank++)
        if (stub_comm(&comms[rank], size, rank, devices ? devices[rank] : rank))
            return SYSTEM_ERROR;
    return SUCCESS;
}

int ncclCommSplit(Comm *comm, int color, int key, Comm **part, void *config) {
    (void)config;
    *part = NULL;
    FORWARD("split", WORD(comm), color, key, WORD(part));
    if (!comm || color < 0) return stub_status(comm);
    return stub_comm(part, comm->size, comm->rank, comm->device);
}

int ncclCommDestroy(Comm *comm) {
    FORWARD("destroy", WORD(comm));
    free(comm);
    return SUCCESS;
}

int ncclCommAbort(Comm *comm) {
    FORWARD("abort", WORD(comm));
    free(comm);
    return SUCCESS;
}

int ncclCommCuDevice(const Comm *comm, int *device) {
    FORWARD("device", WORD(comm), WORD(device));
    if (comm) *device = comm->device;
    return stub_status(comm);
}

int ncclCommUserRank(const Comm *comm, int *rank) {
    FORWARD("rank", WORD(comm), WORD(rank));
    if (comm) *rank = comm->rank;
    return stub_status(comm);
}

int ncclCommCount(const Comm *comm, int *size) {
    FORWARD("size", WORD(comm), WORD(size));
    if (comm) *size = comm->size;
    return stub_status(comm);
}

int ncclCommGetAsyncError(Comm *comm, int *error) {
    *error = SUCCESS;
    FORWARD("error", WORD(comm), WORD(error));
    return stub_status(comm);
}

int ncclGroupStart(void) {
    FORWARD("groupStart", 0);
    return SUCCESS;
}

int ncclGroupEnd(void) {
    FORWARD("groupEnd", 0);
    return SUCCESS;
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, Comm *comm,
                  void *stream) {
    FORWARD("allReduce", WORD(in), WORD(out), count, type, op, WORD(comm), WORD(stream));
    return stub_status(comm);
}

int ncclReduce(const void *in, void *out, size_t count, int type, int op, int root, Comm *comm,
               void *stream) {
    FORWARD("reduce", WORD(in), WORD(out), count, type, op, root, WORD(comm), WORD(stream));
    return stub_status(comm);
}

int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, Comm *comm,
                  void *stream) {
    FORWARD("broadcast", WORD(in), WORD(out), count, type, root, WORD(comm), WORD(stream));
    return stub_status(comm);
}

int ncclBcast(void *buffer, size_t count, int type, int root, Comm *comm, void *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclReduceScatter(const void *in, void *out, size_t count, int type, int op, Comm *comm,
                      void *stream) {
    FORWARD("reduceScatter", WORD(in), WORD(out), count, type, op, WORD(comm), WORD(stream));
    return stub_status(comm);
}

int ncclAllGather(const void *in, void *out, size_t count, int type, Comm *comm, void *stream) {
    FORWARD("allGather", WORD(in), WORD(out), count, type, WORD(comm), WORD(stream));
    return stub_status(comm);
}

int ncclSend(const void *in, size_t count, int type, int peer, Comm *comm, void *stream) {
    FORWARD("send", WORD(in), count, type, peer, WORD(comm), WORD(stream));
    return stub_status(comm);
}

int ncclRecv(void *out, size_t count, int type, int peer, Comm *comm, void *stream) {
    FORWARD("recv", WORD(out), count, type, peer, WORD(comm), WORD(stream));
    return stub_status(comm);
}
