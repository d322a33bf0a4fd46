/* Matches messages with receives by MPI's rules, in constant time for each. */
#ifndef MPICOLL_MATCHER_H
#define MPICOLL_MATCHER_H

#include "work.h"

/* ANY_TAG stands for the program's tags, which end at LAST_TAG. */
enum { ANY_TAG = -2, LAST_TAG = 32767 };

/* The ways to ask for a message. */
enum scope { OF_BOTH, OF_TAG, OF_PEER, OF_ALL, SCOPES };

/* All that concerns one peer, or ANY_PEER, and one tag, or ANY_TAG. */
struct mailbox {
    struct mailbox *next;
    struct mailbox *wider[SCOPES]; /* of one peer and one tag: all that take its messages */
    int peer, tag;
    uint64_t sent, received;
    struct node receives, messages; /* those that wait, oldest first */
    size_t lapsed, dropped;         /* receives from any peer; counted in that of ANY_PEER */
};

/* One that came before its receive. It is in the mailbox of each scope. */
struct early_message {
    struct node nodes[SCOPES];
    uint64_t order; /* of its arrival, which it keeps if it is put back */
    alignas(16) char packet[];
};

struct matcher {
    struct mailbox **buckets;
    size_t bucket_count, count;
    size_t any_receives; /* that wait, for any peer or any tag */
    uint64_t arrivals;
    bool has_any_tag; /* some receive has ever asked for it */
};

struct mailbox *matcher_find(const struct matcher *, int peer, int tag);
/* Makes it if need be. NULL when out of memory. */
struct mailbox *mailbox_of(struct matcher *, int peer, int tag);

/* The oldest receive that suits a message for this mailbox, no longer waiting; or NULL. */
struct half *matcher_take_receive(struct matcher *, struct mailbox *);
/* The oldest message in the mailbox, or NULL. */
struct early_message *matcher_first_message(struct mailbox *);
void matcher_remove_message(struct early_message *);

void matcher_add_receive(struct matcher *, struct mailbox *, struct half *);
void matcher_remove_receive(struct matcher *, struct half *);
void matcher_add_message(struct mailbox *, struct early_message *);

void matcher_free(struct matcher *);

#endif
