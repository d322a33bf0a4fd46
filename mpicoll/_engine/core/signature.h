/* What ranks compare in a call, and how they describe an array to each other. */
#ifndef MPICOLL_SIGNATURE_H
#define MPICOLL_SIGNATURE_H

#include "common.h"
#include "kernels.h"

/* A meeting gives each rank the flags of all. */
enum {
    FAULTY = 1,      /* an argument is bad, or the signatures differ */
    UNSIZED = 2,     /* this rank takes its dtype and shape from the root */
    IN_PYTHON = 4,   /* no data moves: Python goes on from here, on every rank */
    HOST = 8,        /* this rank has a host array */
    DEVICE = 16,     /* this rank has a GPU array */
    IN_PLACE = 32,   /* on the GPU, this rank receives into what it sends */
    BULKY = 64,      /* this rank's data is too large to ride with its signature */
    NOTELESS = 128,  /* so is the root's note */
    ALLOCATES = 256, /* this rank needs memory once it knows the sizes */
    FOLDS = 512,     /* bodies are reduced on their way */
    EXACT = 1024,    /* this rank adds or multiplies Python's ints, which must not wrap */
    LARGE = 2048,    /* its int64 values are not known to be too small for that */
    /* The highest bit is REQUIRES_GRAD, in agreement.py; the next CAPTURES, in capture.py. */
};

/* A body follows it: the root's note, if any, and what rides along. */
struct signature {
    uint64_t number; /* the link's own */
    uint64_t call_key;
    uint64_t data_key; /* 0 on a rank with no array */
    uint16_t flags, note_bytes;
    uint32_t body_bytes;
};
_Static_assert(sizeof(struct signature) == 32, "half a cache line, beside a small payload");

/* The result does not depend on the order, so all ranks reach one verdict. */
static inline void signature_merge(struct signature *all, const struct signature *other)
{
    bool data_differs = all->data_key && other->data_key && all->data_key != other->data_key;
    all->flags |= other->flags;
    if (all->call_key != other->call_key || data_differs)
        all->flags |= FAULTY;
    if (other->data_key)
        all->data_key = other->data_key;
    if (other->note_bytes)
        all->note_bytes = other->note_bytes;
}

/* A bijection in each argument, so keys that differ in one word never collide. */
static inline uint64_t mix(uint64_t key, uint64_t word)
{
    key = (key ^ word) * 0x9e3779b97f4a7c15u;
    key = (key ^ key >> 32) * 0xd6e8feb86659fd93u;
    return key ^ key >> 29;
}

static inline uint64_t call_key(uint64_t label_key, int kind, int op, int root)
{
    return label_key ^ ((uint64_t)root << 16 | (uint64_t)(uint8_t)op << 8 | (uint8_t)kind);
}

static inline uint64_t nonzero(uint64_t key) { return key ? key : 1; }

static inline uint64_t data_key(uint64_t element_key, const int64_t *shape, int ndim)
{
    uint64_t key = mix(element_key, (uint64_t)ndim << 56);
    for (int axis = 0; axis < ndim; axis++)
        key = mix(key, (uint64_t)shape[axis]);
    return nonzero(key);
}

/* Of an `out` for this many rows, in a `v` call. */
static inline uint64_t room_key(uint64_t row_key, uint64_t rows)
{
    return nonzero(mix(row_key, rows));
}

/* All that a rank needs to allocate an array like the sender's. */
struct note {
    uint32_t bytes; /* of all of it: a multiple of 16 */
    uint8_t origin, ndim;
    int16_t element; /* -1 for any other dtype, whose `struct foreign` follows the shape */
    int64_t shape[];
};

struct foreign {
    uint64_t key, itemsize;
    char pickle[];
};

enum { LONGEST_NOTE = 96 * 1024, LONGEST_RIDING_NOTE = 512 };

static inline struct foreign *foreign_of(const struct note *note)
{
    return (struct foreign *)(uintptr_t)(note->shape + note->ndim);
}

static inline uint64_t note_key(const struct note *note)
{
    uint64_t key = note->element < 0 ? foreign_of(note)->key : (uint64_t)note->element + 1;
    return data_key(key, note->shape, note->ndim);
}

static inline size_t note_payload(const struct note *note)
{
    static const uint8_t ITEMSIZES[ELEMENT_COUNT] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 8, 16};
    size_t bytes = note->element < 0 ? foreign_of(note)->itemsize : ITEMSIZES[note->element];
    for (int axis = 0; axis < note->ndim; axis++)
        bytes *= (size_t)note->shape[axis];
    return bytes;
}

#endif
