/* The moves that shared memory and MPI both offer. Every algorithm is written over these. */
#ifndef MPICOLL_LINK_H
#define MPICOLL_LINK_H

#include "signature.h"

/* Besides MPI's own codes, which are positive. */
enum { NO_MEMORY = -1 };

/* The most for one `read`, which bounds the wait for a signal handler. */
enum { READ_BYTES = 4 << 20 };

/* The head of all that point-to-point calls send. A note and a payload may follow. */
struct packet {
    uint8_t type, flags;
    int32_t source, tag;
    uint32_t payload_bytes;
    uint64_t value;
    const char *address; /* of an offer's payload, in its sender's memory */
};

/* A large message on its way. */
struct stream {
    struct piece piece;
    size_t done, wave; /* bytes that have moved, and that MPI has in hand */
    uintptr_t request;
    bool stages;  /* MPI is not to write to `piece` itself, */
    char *staged; /* but here */
};

enum packet_type { WHOLE, OFFER, ACCEPT, PART, SENT, CREDIT, FACE };

struct link;

typedef enum status stream_move(struct link *, int peer, struct stream *);

struct moves {
    /* A meeting: every rank posts a signature and a body, and gets those of all. With `fold`, the
     * link may reduce the bodies to one. They can be read until the link's next meeting or
     * round. */
    char *(*open_meeting)(struct link *, size_t body_bytes);
    void (*post)(struct link *, const struct signature *, const struct reducer *fold);
    bool (*has_met)(struct link *, struct signature *all);
    const char *(*body_of)(struct link *, int rank);

    /* A round of grouped send/recv, of at most `chunk` bytes to each peer. Unless `per_peer`, all
     * get the same bytes. If `in_place`, what is put may be the target of what is expected. Data
     * that is expected at NULL stays where it lands, until the next round. */
    size_t (*chunk_for)(struct link *, size_t longest, bool per_peer, bool is_rooted);
    void (*open_round)(struct link *, size_t chunk, bool per_peer, bool in_place);
    void (*expect)(struct link *, int peer, struct piece);
    void (*put)(struct link *, int peer, struct piece);
    void (*close_round)(struct link *);
    bool (*has_arrived)(struct link *);
    const char *(*landed_from)(struct link *, int peer);

    /* If `can_read`: copies from the peer's own memory. False if that is refused, or it has died.
     * What is read counts only if the link is not broken afterwards. */
    bool (*read)(struct link *, int peer, struct piece, const char *address);

    /* The link whose `send`, `is_flushed`, `read` and streams reach a peer, and its rank there. */
    struct link *(*carrier)(struct link *, int *peer);

    /* Packets keep their order between two ranks. `send` copies, and fails if there is no room. */
    bool (*send)(struct link *, int peer, const struct packet *, const struct note *, const char *);
    bool (*is_flushed)(struct link *, int peer);
    const struct packet *(*peek)(struct link *);
    void (*consume)(struct link *);

    /* Streams between two ranks keep their order: one starts once all before it are done or in the
     * link's hands. A link may deliver them as PART packets. */
    stream_move *pour, *drain;

    /* Gives up the meeting or round. `*holds` stays above 0 while its buffers may be in use. */
    void (*abandon)(struct link *, int *holds);
    void (*destroy)(struct link *);
};

struct link {
    const struct moves *moves;
    int rank, size;
    bool is_flat;       /* hearing from all ranks costs little */
    bool has_nodes;     /* it is a cluster. On both, all ranks of a node take part in every round */
    bool can_read;
    size_t sole_body;   /* the longest that rides if one rank has a body, or bodies are folded */
    size_t each_body;   /* if every rank has one */
    size_t swap_bytes;  /* the most in a round in which a rank sends to one peer */
    size_t eager_bytes; /* the most of note and payload that travels with a packet */
    const _Atomic uint32_t *broken; /* if there is one: set by a rank that has given up */
    int failure;
};

static inline struct link *carries_itself(struct link *link, int *peer)
{
    (void)peer;
    return link;
}

static inline bool link_is_broken(const struct link *link)
{
    return link->broken && atomic_load_explicit(link->broken, memory_order_acquire);
}

#endif
