#define _GNU_SOURCE
#include "engine.h"

#include <sched.h>
#include <sys/mman.h>

#include "blocks.h"
#include "cluster.h"

char *allocate_result(size_t bytes)
{
    char *memory = malloc(larger(bytes, 1));
    if (memory && bytes >= 4 << 20) { /* as NumPy does, for fewer page faults */
        size_t before = -(uintptr_t)memory % 4096;
        madvise(memory + before, bytes - before, MADV_HUGEPAGE);
    }
    return memory;
}

void work_free(struct work *work, int size)
{
    if (work->form == UNEVEN && work->uneven.blocks)
        blocks_free(work);
    else if (work->owns_target && work->step.movement == ALLTOALL && work->step.receives)
        for (int peer = 0; peer < size; peer++)
            free(work->step.receives[peer].data);
    else if (work->owns_target)
        free(work->step.target);
    work->owns_target = false;
    if (work->form == MESSAGE && work->message.out) {
        free(work->message.receive.stream.piece.data);
        work->message.out = NULL;
    }
    if (work->learned || work->copy) {
        free(work->learned);
        free(work->copy);
        work->learned = NULL;
        work->copy = NULL;
    }
    for (int index = 0; work->keeps && index < 3; index++)
        free(work->kept[index]);
    work->keeps = false;
}

void hub_init(struct hub *hub)
{
    *hub = (struct hub){.last_report = &hub->reports};
    list_init(&hub->open);
    list_init(&hub->busy);
}

bool hub_lock_within(struct hub *hub, int64_t nanoseconds)
{
    int64_t start = now_ns();
    bool has_it = false;
    atomic_fetch_add(&hub->lock_seekers, 1);
    for (int turn = 0; !has_it && (turn < 100 || now_ns() - start < nanoseconds); turn++) {
        if (turn < 100)
            cpu_relax();
        else
            sched_yield();
        has_it = !atomic_load_explicit(&hub->is_locked, memory_order_relaxed) && hub_try_lock(hub);
    }
    atomic_fetch_sub(&hub->lock_seekers, 1);
    return has_it;
}

APART void hub_lock(struct hub *hub)
{
    /* Else a thread that polls would take it again before any other could. */
    if (atomic_load_explicit(&hub->lock_seekers, memory_order_relaxed))
        sched_yield();
    if (!hub_try_lock(hub))
        hub_lock_within(hub, INT64_MAX);
}

static struct work *work_at(struct node *node) { return OWNER(node, struct work, node); }

static void report(struct engine *engine, struct work *work)
{
    struct hub *hub = engine->hub;
    hub->is_urgent |= work->state == HELD || atomic_load(&work->is_urgent);
    if (work->is_reported)
        return;
    work->is_reported = true;
    work->next_report = NULL;
    *hub->last_report = work;
    hub->last_report = &work->next_report;
    atomic_store_explicit(&hub->has_reports, true, memory_order_relaxed);
}

struct work *hub_take_reports(struct hub *hub)
{
    struct work *first = hub->reports;
    hub->reports = NULL;
    hub->last_report = &hub->reports;
    hub->is_urgent = false;
    atomic_store_explicit(&hub->has_reports, false, memory_order_relaxed);
    return first;
}

static void set_busy(struct engine *engine, bool is_busy)
{
    if (is_busy && !engine->in_busy.next)
        list_append(&engine->hub->busy, &engine->in_busy);
    else if (!is_busy)
        list_remove(&engine->in_busy);
    atomic_store_explicit(&engine->hub->is_busy, !list_is_empty(&engine->hub->busy),
                          memory_order_relaxed);
}

static void tell_python(struct engine *engine)
{
    engine->has_news = true;
    atomic_store_explicit(&engine->hub->has_news, true, memory_order_relaxed);
}

void work_hold(struct engine *engine, struct work *work)
{
    work->state = HELD;
    report(engine, work);
}

void work_pass_turn(struct engine *engine, struct work *work)
{
    if (engine->turn == work)
        engine->turn = work->node.next == &engine->collectives ? NULL : work_at(work->node.next);
}

void work_end(struct engine *engine, struct work *work)
{
    work->state = ENDED;
    work->is_suspect = engine->is_wary;
    if (engine->is_timed)
        work->ended_at = now_ns();
    if (!work->number) {
        if (engine->inner == work)
            engine->inner = NULL;
        list_remove(&work->node);
        report(engine, work);
    } else {
        work_pass_turn(engine, work);
        EACH(at, &engine->collectives) {
            if (work_at(at)->state != ENDED)
                break;
            list_remove(at);
            engine->completed += !engine->is_stopped;
            report(engine, work_at(at));
        }
    }
    if (list_is_empty(&engine->collectives) && list_is_empty(&engine->others))
        set_busy(engine, false);
}

static bool advance_collectives(struct engine *engine)
{
    bool moved = false;
    for (struct work *work; (work = engine->inner ? engine->inner : engine->turn);) {
        if (work->state != RUNNING || atomic_load_explicit(&work->is_gated, memory_order_relaxed))
            break;
        enum status status = work->form == PROGRAM ? FINISHED
                             : work->form == HALO  ? run_halo(engine, work)
                                                   : run_collective(engine, work);
        if (status != FINISHED)
            return moved || status == MOVED;
        if (!work->is_inner && (work->form == PROGRAM || work->met & (FAULTY | IN_PYTHON)))
            work_hold(engine, work);
        else
            work_end(engine, work);
        moved = true;
    }
    return moved;
}

APART static void start_trade(struct engine *engine, struct work *work)
{
    for (size_t index = 0; index < work->trade.count; index++) {
        struct transfer_by_mpi *transfer = &work->trade.transfers[index];
        (transfer->sends ? mpi_send : mpi_receive)(&engine->address, transfer->peer,
                                                   work->trade.tag, transfer->piece,
                                                   &transfer->request, &engine->network->failure);
    }
    engine->trades++;
}

APART static bool poll_trades(struct engine *engine)
{
    int *failure = &engine->network->failure;
    bool moved = false;
    EACH(at, &engine->others) {
        struct work *work = work_at(at);
        if (work->form != TRADE)
            continue;
        while (work->trade.settled < work->trade.count &&
               mpi_is_over(&work->trade.transfers[work->trade.settled].request, failure))
            work->trade.settled++;
        if (work->trade.settled == work->trade.count && !*failure) {
            engine->trades--;
            work_end(engine, work);
            moved = true;
        }
    }
    return moved;
}

/* After a failure nothing more is started, and Python breaks the group. */
static bool has_failed(struct engine *engine)
{
    if (!engine->failure && (engine->link->failure || engine->network->failure)) {
        engine->failure = engine->link->failure ? engine->link->failure : engine->network->failure;
        tell_python(engine);
    }
    return engine->failure;
}

static bool poll(struct engine *engine)
{
    if (engine->is_stopped || engine->failure)
        return false;
    bool moved = advance_collectives(engine);
    if (engine->messages)
        moved |= messages_poll(engine);
    if (engine->trades)
        moved |= poll_trades(engine);
    return !has_failed(engine) && moved;
}

void engine_submit(struct engine *engine, struct work *work)
{
    set_busy(engine, true);
    if (work->is_collective && !work->is_inner) {
        work->number = ++engine->issued;
        list_append(&engine->collectives, &work->node);
        if (!engine->turn)
            engine->turn = work;
        return;
    }
    list_append(&engine->others, &work->node);
    if (engine->is_stopped || engine->failure)
        return;
    if (work->is_collective)
        engine->inner = work;
    else if (work->form == MESSAGE)
        message_start(engine, work);
    else if (work->form == TRADE)
        start_trade(engine, work);
    else
        work_hold(engine, work);
    has_failed(engine);
}

/* So that a rank whose Python is held up still says that it is alive, and at which call. */
static void answer(struct engine *engine, const struct letter *question)
{
    struct letter *letter = letter_new(question->peer, 18);
    if (!letter)
        return;
    letter->data[0] = BARE_ANSWER;
    letter->data[1] = (char)engine->last_kind;
    memcpy(letter->data + 2, question->data + 1, 8);
    memcpy(letter->data + 10, &engine->issued, 8);
    port_send(&engine->control, letter);
}

static void listen(struct engine *engine)
{
    struct node *last = engine->records.previous;
    if (engine->control_address.ranks)
        port_take_all(&engine->control, &engine->records);
    for (struct node *at = last->next; at != &engine->records; at = at->next) {
        const struct letter *letter = OWNER(at, struct letter, node);
        if (letter->bytes == 9 && letter->data[0] == QUESTION && !engine->is_stopped)
            answer(engine, letter);
        tell_python(engine);
    }
}

static bool is_skipped(const struct engine *engine, bool may_call_mpi)
{
    return !may_call_mpi && engine->address.size > 1;
}

APART STRAIGHT bool hub_poll(struct hub *hub, bool may_call_mpi)
{
    bool moved = false;
    EACH(at, &hub->busy) {
        struct engine *engine = OWNER(at, struct engine, in_busy);
        moved |= !is_skipped(engine, may_call_mpi) && poll(engine);
    }
    return moved;
}

bool engine_take_in(struct engine *engine, bool may_call_mpi)
{
    if (is_skipped(engine, may_call_mpi))
        return false;
    listen(engine);
    bool moved = !engine->failure && messages_poll(engine);
    return !engine->is_stopped && !has_failed(engine) && moved;
}

APART bool hub_sweep(struct hub *hub, bool may_call_mpi)
{
    if (list_is_empty(&hub->open))
        return false;
    struct node *next = hub->open.next;
    bool moved = engine_take_in(OWNER(next, struct engine, in_open), may_call_mpi);
    list_remove(next);
    list_append(&hub->open, next);
    return moved;
}

bool hub_listen(struct hub *hub, bool may_call_mpi)
{
    bool moved = false;
    EACH(at, &hub->open)
        moved |= engine_take_in(OWNER(at, struct engine, in_open), may_call_mpi);
    return moved;
}

bool engine_open(struct engine *engine, struct hub *hub, int control_tag)
{
    size_t size = (size_t)engine->address.size;
    engine->hub = hub;
    engine->last_kind = -1;
    list_init(&engine->collectives);
    list_init(&engine->others);
    list_init(&engine->busy_peers);
    list_init(&engine->records);
    list_init(&engine->deferred);
    port_open(&engine->control, &engine->control_address, control_tag);
    /* So that a rank holds at most 256 MiB that nobody has asked for, up to 4,096 ranks. */
    engine->credit = smaller(larger((256 << 20) / size, 64 << 10), 4 << 20);
    engine->link = engine->network = mpi_link(&engine->address);
    engine->cursor.inputs = calloc(size, sizeof *engine->cursor.inputs);
    engine->peers = calloc(size, sizeof *engine->peers);
    if (engine->link && engine->cursor.inputs && engine->peers) {
        list_append(&hub->open, &engine->in_open);
        return true;
    }
    engine->is_stopped = true;
    return false;
}

bool engine_share_memory(struct engine *engine, const int *node_of)
{
    struct link *link = engine->local;
    if (link->size < engine->address.size)
        link = cluster_link(link, engine->network, &engine->address, node_of);
    engine->link = link ? link : engine->network;
    return link;
}

void engine_unshare(struct engine *engine)
{
    if (!engine->local)
        return;
    if (engine->link->has_nodes)
        engine->link->moves->destroy(engine->link);
    engine->local->moves->destroy(engine->local);
    engine->local = NULL;
    engine->link = engine->network;
}

static char *take(char **memory)
{
    char *taken = *memory;
    *memory = NULL;
    return taken;
}

void engine_stop(struct engine *engine)
{
    if (engine->is_stopped)
        return;
    engine->is_stopped = true;
    struct work *running = engine->inner ? engine->inner : engine->turn;
    engine->link->moves->abandon(engine->link, running ? &running->holds : NULL);
    if (running && running->holds) {
        struct link *link = engine->link;
        running->keeps = true;
        running->kept[0] = take(&engine->cursor.scratch.data);
        running->kept[1] = take(&engine->bucket);
        running->kept[2] =
            link->has_nodes ? take(&cluster_of(link)->far.cursor.scratch.data) : NULL;
    }
    messages_abandon(engine);
    EACH(at, &engine->others) {
        struct work *work = work_at(at);
        for (size_t index = 0; work->form == TRADE && index < work->trade.count; index++) {
            struct transfer_by_mpi *transfer = &work->trade.transfers[index];
            mpi_abandon(&transfer->request, !transfer->sends, &work->holds, NULL);
        }
    }
}

void engine_close(struct engine *engine)
{
    if (!engine->hub)
        return;
    engine_stop(engine);
    list_remove(&engine->in_open);
    port_close(&engine->control);
    EACH(at, &engine->records) {
        list_remove(at);
        free(OWNER(at, struct letter, node));
    }
    messages_free(engine);
    halo_free(engine);
    engine_unshare(engine);
    if (engine->network)
        engine->network->moves->destroy(engine->network);
    free(engine->cursor.inputs);
    free(engine->cursor.scratch.data);
    free(engine->bucket);
    free(engine->control_address.ranks);
    engine->link = engine->network = NULL;
    engine->cursor = (struct cursor){0};
    engine->bucket = NULL;
    engine->control_address.ranks = NULL;
}
