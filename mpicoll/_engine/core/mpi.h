/* The few functions of MPI that the engine calls, found at run time so that no MPI is needed to
 * build it. A handle is an int in some MPIs and a pointer in others; either fits a word. */
#ifndef MPICOLL_MPI_H
#define MPICOLL_MPI_H

#include "link.h"
#include "summary.h"

extern struct mpi {
    int (*isend)(const void *, int, uintptr_t, int, int, uintptr_t, uintptr_t *);
    int (*irecv)(void *, int, uintptr_t, int, int, uintptr_t, uintptr_t *);
    int (*test)(uintptr_t *, int *, void *);
    int (*iprobe)(int, int, uintptr_t, int *, void *);
    int (*get_count)(const void *, uintptr_t, int *);
    int (*cancel)(uintptr_t *);
    uintptr_t byte;
    int any_source;
    size_t source_at; /* in a status */
    bool is_on;       /* else nothing is sent, and nothing arrives */
} mpi;

/* MPI cannot cancel a transfer that has begun, and a stopped peer may finish it at any time. So a
 * program that goes on after failures has MPI write only to the engine's own memory. */
extern bool stages_receives;

/* What the engines have handed to MPI. */
extern struct traffic {
    _Atomic uint64_t sends, receives, sent_bytes;
} traffic;

enum { STATUS_BYTES = 64 };

/* Proves what was found, by a message to self on this communicator of one rank. */
bool mpi_works(uintptr_t comm);

/* Counted from an address's first. */
enum { MEETING_TAG, ROUND_TAG, PACKET_TAG, STREAM_TAG, ENGINE_TAGS };

/* Some ranks of a communicator, on a range of its tags. */
struct address {
    uintptr_t comm;
    int *ranks; /* ascending, wherever a port is to receive */
    int rank, size, first_tag;
};

/* These three note an error in `*failure`. A request is 0 once it is over, well or badly. */
void mpi_send(const struct address *, int peer, int tag, struct piece, uintptr_t *, int *failure);
void mpi_receive(const struct address *, int peer, int tag, struct piece, uintptr_t *,
                 int *failure);
bool mpi_is_over(uintptr_t *request, int *failure);

/* MPI cannot cancel a transfer, and a late peer may complete it. So until a sweep finds it over,
 * it counts in `*holds` and `memory` is not freed. Either may be NULL. */
void mpi_abandon(uintptr_t *request, bool is_receive, int *holds, void *memory);
void mpi_sweep_abandoned(void);

/* Messages of any length from any rank, sent and read without waiting. */
struct letter {
    struct node node;
    int peer;
    size_t bytes;
    uintptr_t request;
    alignas(16) char data[];
};

struct port {
    const struct address *address;
    int tag, failure;
    struct node sending, arriving;
};

void port_open(struct port *, const struct address *, int tag);
void port_close(struct port *);
/* NULL when out of memory. */
struct letter *letter_new(int peer, size_t bytes);
void port_send(struct port *, struct letter *);
/* Whether all that was sent to this peer has left. */
bool port_is_flushed(struct port *, int peer);
/* The next letter, for the caller to free; or NULL. */
struct letter *port_take(struct port *);
void port_take_all(struct port *, struct node *letters);

/* NULL when out of memory. With one rank it needs no MPI. */
struct link *mpi_link(const struct address *);
/* A meeting for a caller that posts for several ranks: it fills the summary, and once that has
 * spread finds all in it. */
struct summary *mpi_summary(struct link *);
enum status mpi_spread(struct link *, const struct reducer *fold);

#endif
