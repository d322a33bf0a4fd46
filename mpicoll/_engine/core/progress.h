/* How a thread waits, and the thread that advances pending work while none does. */
#ifndef MPICOLL_PROGRESS_H
#define MPICOLL_PROGRESS_H

#include <pthread.h>

#include "engine.h"

enum { MILLISECOND = 1000 * 1000 };

/* A wait that sees no progress spins, then yields, then sleeps for a share of the time that it has
 * waited. So a long wait costs little processor time, and waking adds little to any wait. */
struct pace {
    int spins, most_spins;
    bool sweeps;
    int64_t yield_ns;
    int64_t now, still_since; /* 0 until it has stopped spinning */
};

/* One turn of a wait, with the lock: polls, and once the wait is not short, also takes in what has
 * come for groups that have no work. */
bool pace_poll(struct pace *, struct hub *, bool may_call_mpi);
/* Without the lock. */
void pace_rest(struct pace *, bool has_moved);

static inline bool pace_is_spinning(const struct pace *pace)
{
    return pace->spins < pace->most_spins;
}

/* No function here needs the hub's lock. */
struct progress {
    struct hub *hub;
    _Atomic unsigned visits;   /* counts callers' polls */
    _Atomic unsigned handoffs; /* counts the times that a caller left work pending */
    _Atomic int pollers;       /* callers that poll with no need of the GIL */
    _Atomic int held;          /* works that Python has in hand */
    _Atomic bool is_asleep, is_stopping;
    bool is_running, is_summoned;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t wake, summons;
};

void progress_init(struct progress *, struct hub *);
/* 0, or an error number. */
int progress_start(struct progress *);
void progress_stop(struct progress *);
/* For a caller that leaves work pending. */
void progress_hand_off(struct progress *);
/* For Python's own thread: returns once it has something to do. False once it is to stop. */
bool progress_await_summons(struct progress *);

static inline void count_up(_Atomic unsigned *counter)
{
    /* Not a locked instruction: only that it changes matters. */
    unsigned count = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_store_explicit(counter, count + 1, memory_order_relaxed);
}

#endif
