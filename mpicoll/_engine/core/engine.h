/* An engine is one rank's end of one group. A process's engines share a hub, whose lock guards all
 * of them and their works. Unless it says otherwise, every function here needs that lock. */
#ifndef MPICOLL_ENGINE_H
#define MPICOLL_ENGINE_H

#include "copy.h"
#include "matcher.h"
#include "mpi.h"
#include "work.h"

struct hub {
    _Atomic bool is_locked;
    _Atomic int lock_seekers;
    struct node open, busy; /* of engines */
    struct work *reports, **last_report; /* works that have ended or are held, in order */
    _Atomic bool has_reports;
    _Atomic bool has_news; /* some engine has a record or a failure for Python */
    _Atomic bool is_busy;
    bool is_urgent;        /* some report is */
};

struct engine {
    struct hub *hub;
    struct node in_open, in_busy;
    struct address address;
    struct link *link; /* one of these two, or a cluster of both */
    struct link *network, *local;
    bool is_stopped; /* closed or broken: nothing more is sent */
    bool is_wary;    /* some rank has said goodbye */
    bool is_timed;
    bool has_news;
    int failure;

    /* in the order issued, which is the order in which they are reported */
    struct node collectives;
    struct node others;      /* messages, and inner works */
    struct work *turn;       /* the collective that is running, or is held */
    struct work *inner;      /* the inner collective that runs meanwhile */
    uint64_t issued, completed;
    int last_kind;

    /* The running collective. */
    int line, meeting_line, side_line;
    struct signature met;
    struct step side; /* its counts, its confirmation, or a bucket */
    uint64_t longest;
    bool is_bulky, fits;
    struct courier courier;
    size_t first, last; /* the entries in `side` */
    char *bucket;
    struct cursor cursor;

    struct matcher matcher;
    struct peer **peers; /* each made when it is first needed */
    struct node busy_peers;
    size_t messages, trades; /* pending */
    size_t credit; /* bytes that a rank may send another before any is received */
    uint64_t receives;
    size_t unclaimed;     /* receives that have lapsed or were dropped */
    struct node deferred; /* receives that wait to learn what becomes of those */
    size_t offered; /* sends whose payload has yet to leave */
    uint64_t packets_sent, packets_received; /* by MPI */

    struct halo *halo; /* made by the first exchange, or the first face */

    /* Goodbyes and roll calls. Python writes and reads them, but for the bare answer. */
    struct address control_address;
    struct port control;
    struct node records;
};

void hub_init(struct hub *);

/* These need no lock. The lock is held for one poll at a time, and never across Python. */
static inline bool hub_try_lock(struct hub *hub)
{
    return !atomic_exchange_explicit(&hub->is_locked, true, memory_order_acquire);
}

static inline void hub_unlock(struct hub *hub)
{
    atomic_store_explicit(&hub->is_locked, false, memory_order_release);
}

/* False if the time passed first. */
bool hub_lock_within(struct hub *, int64_t nanoseconds);
void hub_lock(struct hub *);

/* Each returns whether anything moved. Without `may_call_mpi` they skip the engines that would. */
bool hub_poll(struct hub *, bool may_call_mpi);   /* the engines that have work */
bool hub_sweep(struct hub *, bool may_call_mpi);  /* what has come for the next of all engines */
bool hub_listen(struct hub *, bool may_call_mpi); /* what has come for every engine */
struct work *hub_take_reports(struct hub *);

/* The addresses are set, and belong to the engine. False when out of memory. */
bool engine_open(struct engine *, struct hub *, int control_tag);
/* From now on, ranks of one node use `local`, which has been set. False when out of memory. */
bool engine_share_memory(struct engine *, const int *node_of);
/* Goes back to MPI alone, and destroys `local`. */
void engine_unshare(struct engine *);
void engine_submit(struct engine *, struct work *);
/* Takes in records, and messages that no receive has asked for yet. */
bool engine_take_in(struct engine *, bool may_call_mpi);
/* Its works stay pending until each is ended. */
void engine_stop(struct engine *);
void engine_close(struct engine *);

void work_hold(struct engine *, struct work *);
/* Lets later collectives start, though this held one has yet to end. */
void work_pass_turn(struct engine *, struct work *);
void work_end(struct engine *, struct work *);

/* The first byte of a record that the engine answers, and of its answer. Pickles have others. */
enum { QUESTION = 1, BARE_ANSWER = 2 };

/* collectives.c. FINISHED with FAULTY or IN_PYTHON in `work->met` leaves the rest to Python. */
enum status run_collective(struct engine *, struct work *);

/* messages.c */
void message_start(struct engine *, struct work *);
bool messages_poll(struct engine *);
/* False unless it has only a receive left, and nothing has matched that. */
bool message_withdraw(struct engine *, struct work *);
void messages_abandon(struct engine *);
void messages_free(struct engine *);
void packet_counts(const struct engine *, int peer, uint64_t *sent, uint64_t *received);
/* For halo.c. False if there is no room for the packet now. */
bool message_emit(struct engine *, int peer, struct packet, const char *payload);
/* For lapses.c. */
void message_arrive(struct engine *, const struct packet *, const struct note *, const char *data);
void message_post_receive(struct engine *, struct half *);
void message_cancel_receive(struct engine *, struct work *);
void message_conclude(struct engine *, struct work *);

/* lapses.c. False unless the receive is still the engine's alone. */
bool message_lapse(struct engine *, struct work *);
void message_claim(struct engine *, struct work *);
/* Whether it had lapsed, and now leaves its message to the next receive. */
bool message_drop(struct engine *, struct work *);
void message_put_back(struct engine *, struct work *);
/* Moves its payload out of `out`, which the program may take back; and in again. */
bool message_vacate(struct engine *, struct work *);
void message_fill_out(struct work *);
/* Whether the receive has to wait. */
bool message_defer(struct engine *, struct work *);
/* Ends that wait, unless a dropped receive's message has yet to be put back. */
void message_insist(struct engine *, struct work *);

#endif
