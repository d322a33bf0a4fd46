/* One call, from when it is issued until it ends. */
#ifndef MPICOLL_WORK_H
#define MPICOLL_WORK_H

#include "halo.h"
#include "step.h"

enum form {
    FIXED,   /* every rank's piece has one shape */
    UNEVEN,  /* the `v` calls */
    MANY,    /* many arrays, the small ones packed together */
    HALO,    /* a collective among neighbours, with no meeting */
    MEETING, /* a signature alone */
    PROGRAM, /* Python's, from the moment that it is its turn */
    MESSAGE, /* a send, a receive, or both */
    TRADE,   /* buffers handed to MPI as they are, which may be on a GPU */
};

/* Python has a HELD work in hand, to explain it or to launch it on a GPU. */
enum state { RUNNING, HELD, ENDED };

enum { ANY_PEER = -1, NO_PEER = -2 };

/* Of a message. */
enum {
    IS_OBJECT = 1,
    IS_ENVELOPE = 2, /* it tells Python of a GPU array */
    NEEDS_NO_STREAM = 4,
    IS_PUT_BACK = 8,
    IS_PROBE = 128,  /* a receive that learns of its message, and leaves it there */
};

/* Of a receive: lapses.c. */
enum claim { CLAIMED, LAPSED, DROPPED };

enum stage { ABSENT, WAITING, OFFERED, STREAMING, VOUCHING, FLUSHING, COMPLETE };

/* One direction of a point-to-point call. */
struct half {
    struct node node;
    int peer, tag;
    enum stage stage;
    uint8_t flags;
    /* Of a send, its place among those with its peer and tag. Of a receive, its place among all
     * receives; and once it has matched an offer, the sender's token. */
    uint64_t number;
    const char *address; /* of the payload that was offered */
    struct stream stream;
};

struct entry {
    char *source, *target;
    size_t bytes;
    int element;
};

struct transfer_by_mpi {
    struct piece piece;
    int peer;
    bool sends;
    uintptr_t request;
};

struct work {
    struct node node;
    struct work *next_report;
    enum form form;
    enum state state;
    enum op op;
    bool is_collective;
    bool is_inner;    /* a part of a held work, whose place in the order it takes */
    bool is_reported; /* it is in the hub's reports */
    bool is_suspect;  /* it ended after some rank had said goodbye */
    bool lacks_memory;
    bool owns_target; /* the engine allocates the result, once it knows the size */
    bool has_out;
    bool keeps;       /* it has `kept` */
    _Atomic bool is_gated;  /* it may not meet until earlier GPU calls have launched */
    _Atomic bool is_urgent; /* Python has to hear at once that it has ended */
    uint16_t met;           /* the flags of all ranks, at its last meeting */
    int holds;              /* MPI's requests on its buffers, after a failure */
    uint64_t number;        /* of a collective, counted from 1 in its group */
    int64_t ended_at;       /* only if the engine is timed */

    struct signature signature;
    struct step step;
    const struct note *note;
    struct note *learned; /* the sender's, where this rank could not know it or had it wrong */
    char *copy;           /* of an input that the result would overwrite too early */
    char *kept[3];        /* the engine's buffers, taken over while MPI holds them */

    union {
        struct {
            size_t row_bytes;
            /* By peer: the rows that go there; that come from there; and room keys, 0 for no
             * out. */
            uint64_t *sent, *received, *rooms;
            struct blocks *blocks; /* NULL where each piece is contiguous */
        } uneven;
        struct {
            /* in an order that all ranks share, small ones of a kind together */
            struct entry *entries;
            size_t count;
        } many;
        struct {
            struct field field;
            const struct halo_table *table;
            const int64_t *copies; /* the next in the table */
            int64_t copies_left;
        } halo;
        struct {
            struct half send, receive;
            bool is_misfit, is_deferred;
            enum claim claim;
            uint64_t order; /* of its message, among all that arrived */
            char *out;      /* while the payload is in memory of the work's own instead */
        } message;
        struct {
            struct transfer_by_mpi *transfers;
            size_t count, settled;
            int tag;
        } trade;
    };
};

/* From this size, an entry's exchange of its own costs less than two more copies. */
enum { ALONE_BYTES = 128 << 10, BUCKET_BYTES = 1 << 20 };

/* For a result. NULL when out of memory; never for 0 bytes. */
char *allocate_result(size_t bytes);

/* Frees what the engine allocated for it, and has not been taken. */
void work_free(struct work *, int size);

#endif
