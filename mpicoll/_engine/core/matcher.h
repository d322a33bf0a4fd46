/* Matches messages with receives by MPI's rules, in constant time for each. */
#ifndef MPICOLL_MATCHER_H
#define MPICOLL_MATCHER_H

#include "work.h"

/* All that concerns one peer, or ANY_PEER, and one tag. */
struct mailbox {
    struct mailbox *next;
    int peer, tag;
    uint64_t sent, received;
    struct node receives, messages; /* those that wait, oldest first */
    size_t lapsed, dropped;         /* receives from any peer; counted in that of ANY_PEER */
};

/* One that came before its receive. It is in its sender's mailbox, and in that of ANY_PEER. */
struct early_message {
    struct node of_sender, of_any;
    uint64_t order; /* 0, unless it was put back: then it comes before the others, in this order */
    alignas(16) char packet[];
};

struct matcher {
    struct mailbox **buckets;
    size_t bucket_count, count;
    size_t any_receives; /* that wait */
};

struct mailbox *matcher_find(const struct matcher *, int peer, int tag);
/* Makes it if need be. NULL when out of memory. */
struct mailbox *mailbox_of(struct matcher *, int peer, int tag);

/* The oldest receive that suits a message for this mailbox, no longer waiting; or NULL. */
struct half *matcher_take_receive(struct matcher *, struct mailbox *);
/* The oldest message in the mailbox, for the caller to free; or NULL. */
struct early_message *matcher_take_message(struct mailbox *);

void matcher_add_receive(struct matcher *, struct mailbox *, struct half *);
void matcher_remove_receive(struct matcher *, struct half *);
/* False when out of memory. */
bool matcher_add_message(struct matcher *, struct mailbox *, struct early_message *);

void matcher_free(struct matcher *);

#endif
