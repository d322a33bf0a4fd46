/* Collectives between the ranks of one node, through a shared segment. No Python and no waiting
 * here: a step is a state machine that its caller polls.
 *
 * A step is a series of rounds. In each, a rank fills its slot, publishes the round's number,
 * waits for every other rank's, and reads their slots. Slots alternate between two buffers. A rank
 * refills one only after all have published the round in between, which they do when they have
 * finished reading it. The first round also carries the signature, and nothing is read or written
 * to the target unless all signatures agree. */
#ifndef MPICOLL_CHANNEL_H
#define MPICOLL_CHANNEL_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>

#include "copy.h"
#include "kernels.h"

/* The first values of Kind in call.py. */
enum movement {
    BARRIER, ALLREDUCE, REDUCE, SCAN, EXSCAN, REDUCE_SCATTER,
    BROADCAST, GATHER, ALLGATHER, SCATTER, ALLTOALL, MOVEMENT_COUNT
};

/* The flags of step.py. */
enum { FAULTY = 1, UNSIZED = 2, NOTED = 4, HOST = 8, DEVICE = 16 };

enum status {
    DONE,
    BLOCKED,     /* waiting for a peer */
    MOVING,      /* a round finished; poll again */
    DIFFERENT,   /* the signatures differ; the step is over on every rank */
    ELSEWHERE,   /* they agree, but some rank's array is on a GPU; the step is over */
    NEEDS_TARGET /* read the root's note and call channel_provide */
};

enum {
    LINE = 64,
    INLINE_BYTES = 32,
    SLOT_BYTES = 512 * 1024,
    MAX_RANKS = 2048,
    NOTE_DIMS = 7,
};

/* What the root of a broadcast or scatter tells ranks that passed no array. */
struct note {
    int32_t type_number;
    int16_t origin, ndim;
    int64_t shape[NOTE_DIMS];
};

/* A small call is one cache line: flag, signature and payload. 128 bytes apart, because CPUs
 * fetch lines in pairs. */
struct post {
    alignas(128) _Atomic uint64_t round;
    uint64_t call_key, data_key, flags;
    char payload[INLINE_BYTES];
    alignas(128) struct note note;
};

struct segment {
    alignas(128) _Atomic uint32_t broken;
    struct post posts[][2];
};

struct step {
    enum movement movement;
    int root;
    uint64_t call_key, data_key, flags;
    const char *source;
    char *target;
    size_t block; /* bytes of one rank's piece */
    struct reducer reducer;
    struct note note;
};

/* How a step's block is cut into rounds. The same on every rank. */
struct plan {
    size_t chunk; /* bytes of the block a round */
    size_t slice; /* if not 0, each rank reduces this many bytes of every chunk */
    size_t rounds;
    size_t span, places; /* bytes of the slot that a round takes, and how many such there are */
    bool is_inline; /* the payload is in the post */
    bool streams;   /* the target is written past the cache */
};

struct channel {
    struct segment *segment;
    char *slots;
    int rank, size;
    uint64_t round; /* the last one published */

    struct step step;
    struct plan plan;
    size_t rounds_done;
    int arrived; /* ranks below this have published the round */
    bool published, agreed;
    uint64_t met; /* the flags of all ranks, once they agree */
    struct courier courier;
    const char **inputs; /* room for `size` pointers */
};

static inline bool is_reduction(enum movement movement)
{
    return movement >= ALLREDUCE && movement <= REDUCE_SCATTER;
}

static inline struct post *post_of(const struct channel *channel, int rank, uint64_t round)
{
    return &channel->segment->posts[rank][round & 1];
}

/* Where a rank's two slots start in the segment. With rank = size, the size of the segment. */
size_t channel_slots_offset(int rank, int size);

/* `memory` is zeroed, page-aligned and shared by all ranks. False when out of memory. */
bool channel_attach(struct channel *channel, void *memory, int rank, int size);
void channel_detach(struct channel *channel);

/* Starts channel->step, which the caller has filled in. */
void channel_begin(struct channel *channel);
/* Does at most one round. Not to be called again after DONE. */
enum status channel_advance(struct channel *channel);

const struct note *channel_note(const struct channel *channel);
void channel_provide(struct channel *channel, char *target, size_t block);

bool channel_is_behind(const struct channel *channel, int rank);

/* Once a rank has marked the channel broken, no rank starts another step. */
void channel_break(struct channel *channel);

static inline bool channel_is_broken(const struct channel *channel)
{
    return atomic_load_explicit(&channel->segment->broken, memory_order_acquire) != 0;
}

/* rounds.c: what each movement writes to its slot and reads from the others'. */
struct plan rounds_plan(const struct step *step, int size);
void rounds_write(struct channel *channel, uint64_t round);
void rounds_read(struct channel *channel);

/* The odd number of lines keeps the ranks' slots out of each other's cache sets. */
enum { SLOT_STRIDE = SLOT_BYTES + 17 * 128 };

#endif
