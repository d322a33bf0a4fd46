#define _GNU_SOURCE
#include "progress.h"

#include <sched.h>
#include <signal.h>
#include <time.h>

enum {
    LONGEST_SLEEP = 4 * MILLISECOND,
    SLEEP_SHARE = 16,
    SWEEP_AFTER = 50 * 1000,
    /* The thread shares a core with the program. */
    BACKGROUND_YIELD = 2 * MILLISECOND,
    /* A yield may cost it a whole time slice, so while data moves it outwaits a peer's round. */
    BACKGROUND_SPINS = 1000,
    /* For a while after a handoff it only naps, which spares each new call the cost of waking
     * it. */
    NAP = MILLISECOND,
    ALERT = 50 * MILLISECOND,
    LISTEN = 100 * MILLISECOND,
    /* Python looks at the deadlines of work that nobody waits for this often. */
    WATCH = 50 * MILLISECOND,
};

static struct timespec as_timespec(int64_t nanoseconds)
{
    return (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
}

bool pace_poll(struct pace *pace, struct hub *hub, bool may_call_mpi)
{
    if (hub_poll(hub, may_call_mpi))
        return true;
    bool is_long = pace->still_since && pace->now - pace->still_since > SWEEP_AFTER;
    /* While it finds something, it goes on at full speed. */
    pace->sweeps = (is_long || pace->sweeps) && hub_sweep(hub, may_call_mpi);
    return pace->sweeps;
}

void pace_rest(struct pace *pace, bool has_moved)
{
    if (has_moved) {
        pace->spins = 0;
        pace->still_since = 0;
    } else if (pace_is_spinning(pace)) {
        pace->spins++;
        cpu_relax();
    } else if (!pace->still_since || pace->now - pace->still_since < pace->yield_ns) {
        pace->still_since = pace->still_since ? pace->still_since : pace->now;
        sched_yield();
    } else {
        int64_t share = (pace->now - pace->still_since) / SLEEP_SHARE;
        struct timespec time = as_timespec(share < LONGEST_SLEEP ? share : LONGEST_SLEEP);
        nanosleep(&time, NULL);
    }
}

void progress_init(struct progress *progress, struct hub *hub)
{
    pthread_condattr_t monotonic;
    *progress = (struct progress){.hub = hub};
    pthread_mutex_init(&progress->mutex, NULL);
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&progress->wake, &monotonic);
    pthread_cond_init(&progress->summons, NULL);
    pthread_condattr_destroy(&monotonic);
}

static void summon(struct progress *progress)
{
    pthread_mutex_lock(&progress->mutex);
    progress->is_summoned = true;
    pthread_cond_signal(&progress->summons);
    pthread_mutex_unlock(&progress->mutex);
}

bool progress_await_summons(struct progress *progress)
{
    pthread_mutex_lock(&progress->mutex);
    while (!progress->is_summoned && !progress->is_stopping)
        pthread_cond_wait(&progress->summons, &progress->mutex);
    progress->is_summoned = false;
    pthread_mutex_unlock(&progress->mutex);
    return !progress->is_stopping;
}

static bool is_alone(struct progress *progress, unsigned visits)
{
    return progress->visits == visits && !progress->pollers && !progress->is_stopping;
}

/* Until a caller polls, or nothing is left to do. */
static void work_alone(struct progress *progress, unsigned visits, int64_t *watch_at)
{
    struct hub *hub = progress->hub;
    struct pace pace = {.most_spins = BACKGROUND_SPINS, .spins = BACKGROUND_SPINS,
                        .yield_ns = BACKGROUND_YIELD};
    int64_t listen_at = 0;
    for (bool moved = true; is_alone(progress, visits); pace_rest(&pace, moved)) {
        pace.now = now_ns();
        hub_lock(hub);
        moved = pace_poll(&pace, hub, true);
        if (pace.now > listen_at || !hub->is_busy) {
            listen_at = pace.now + WATCH;
            moved |= hub_listen(hub, true);
        }
        bool is_urgent = hub->is_urgent || hub->has_news || progress->held;
        hub_unlock(hub);
        if (is_urgent || ((hub->is_busy || hub->has_reports) && pace.now > *watch_at)) {
            *watch_at = pace.now + WATCH;
            summon(progress);
        }
        if (!moved && !hub->is_busy)
            break;
    }
}

static void *run(void *argument)
{
    struct progress *progress = argument;
    unsigned visits = 0, handoffs = 0;
    int64_t alert_until = 0, watch_at = 0;
    while (!progress->is_stopping) {
        work_alone(progress, visits, &watch_at);
        visits = progress->visits;
        int64_t now = now_ns();
        pthread_mutex_lock(&progress->mutex);
        progress->is_asleep = true;
        if (progress->handoffs != handoffs || (progress->hub->is_busy && !progress->pollers))
            alert_until = now + ALERT;
        handoffs = progress->handoffs;
        progress->is_asleep = now > alert_until;
        struct timespec until = as_timespec(now + (progress->is_asleep ? LISTEN : NAP));
        if (!progress->is_stopping)
            pthread_cond_timedwait(&progress->wake, &progress->mutex, &until);
        progress->is_asleep = false;
        pthread_mutex_unlock(&progress->mutex);
    }
    return NULL;
}

void progress_hand_off(struct progress *progress)
{
    count_up(&progress->handoffs);
    /* If the thread misses this as it falls asleep, it looks again after LISTEN. */
    if (atomic_load_explicit(&progress->is_asleep, memory_order_relaxed)) {
        pthread_mutex_lock(&progress->mutex);
        progress->is_asleep = false;
        pthread_cond_signal(&progress->wake);
        pthread_mutex_unlock(&progress->mutex);
    }
}

int progress_start(struct progress *progress)
{
    if (progress->is_running)
        return 0;
    sigset_t all, previous; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    progress->is_stopping = false;
    int error = pthread_create(&progress->thread, NULL, run, progress);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    progress->is_running = !error;
    if (!error)
        pthread_setname_np(progress->thread, "mpicoll-engine");
    return error;
}

void progress_stop(struct progress *progress)
{
    if (!progress->is_running)
        return;
    pthread_mutex_lock(&progress->mutex);
    progress->is_stopping = true;
    pthread_cond_signal(&progress->wake);
    pthread_cond_broadcast(&progress->summons);
    pthread_mutex_unlock(&progress->mutex);
    pthread_join(progress->thread, NULL);
    progress->is_running = false;
}
