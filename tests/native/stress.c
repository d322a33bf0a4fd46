/* Random calls through the engine, with a thread for each rank: stress shm|mpi|nodes SEED STEPS RANKS...
 *
 * Each thread has its own hub and engine, so nothing but the link orders the threads. */
#define _GNU_SOURCE
#include "stress.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>

#include "shm.h"

int group_size;
struct engine engines[MOST_RANKS];

static uint64_t random_state;

uint64_t random_word(void)
{
    uint64_t word = random_state += 0x9e3779b97f4a7c15u;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9u;
    word = (word ^ word >> 27) * 0x94d049bb133111ebu;
    return word ^ word >> 31;
}

void require(bool holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "failed with %d ranks: %s\n", group_size, what);
        _Exit(1);
    }
}

void *zeroed(size_t bytes)
{
    void *memory = calloc(1, larger(bytes, 1));
    require(memory, "out of memory");
    return memory;
}

struct note *new_note(enum element element, size_t length, size_t bytes)
{
    struct note *note = zeroed(bytes);
    *note = (struct note){(uint32_t)bytes, .ndim = 1, .element = (int16_t)element};
    note->shape[0] = (int64_t)length;
    return note;
}

static void (*rank_body)(struct engine *);

static void *run_thread(void *engine)
{
    rank_body(engine);
    return NULL;
}

void run_ranks(void (*run_rank)(struct engine *))
{
    pthread_t threads[MOST_RANKS];
    rank_body = run_rank;
    for (int rank = 0; rank < group_size; rank++)
        require(!pthread_create(&threads[rank], NULL, run_thread, &engines[rank]), "no thread");
    for (int rank = 0; rank < group_size; rank++)
        pthread_join(threads[rank], NULL);
}

/* A yield would lose a whole time slice to any other busy process. */
void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 4000L * group_size}, NULL); }

void advance(struct engine *engine)
{
    bool moved = false;
    for (int spin = 0; !moved && spin < (group_size > 8 ? 2 : 50); spin++)
        moved = hub_poll(engine->hub, true) || hub_listen(engine->hub, true);
    if (!moved && !engine->hub->reports)
        nap();
    require(!engine->failure, "the link failed");
    for (struct work *work = hub_take_reports(engine->hub), *next; work; work = next) {
        next = work->next_report;
        work->is_reported = false;
        if (work->state == HELD) {
            require(work->met & (FAULTY | IN_PYTHON), "a sound work is held");
            work_end(engine, work);
        }
    }
}

void await_work(struct engine *engine, const struct work *work)
{
    while (work->state != ENDED || engine->hub->reports)
        advance(engine);
}

/* In place of the kernel's, so that the sanitizers see the reads, and some are refused. */
ssize_t process_vm_readv(pid_t process, const struct iovec *here, unsigned long count,
                         const struct iovec *there, unsigned long other_count, unsigned long flags)
{
    (void)process, (void)other_count, (void)flags;
    static _Thread_local uint64_t calls;
    ssize_t bytes = 0;
    for (unsigned long index = 0; index < count; bytes += (ssize_t)here[index++].iov_len)
        if (here[index].iov_len)
            memcpy(here[index].iov_base, there[index].iov_base, here[index].iov_len);
    if (mix(++calls, (uintptr_t)here->iov_base) % 8 || !here->iov_len)
        return bytes;
    memset(here->iov_base, 0x5a, here->iov_len / 2);
    return (ssize_t)here->iov_len / 2;
}

/* In blocks, in turns or anyhow; numbered by their lowest ranks. Returns how many nodes. */
static int draw_nodes(int *node_of)
{
    int most = 2 + (int)below(one_in(2) ? 3 : (size_t)group_size), style = (int)below(4), nodes = 0;
    for (int rank = 0; rank < group_size; rank++) {
        int node = style == 0   ? rank * most / group_size
                   : style == 1 ? rank % most
                   : style == 2 ? (rank ? nodes - 1 + one_in(3) : 0)
                                : (int)below((size_t)most);
        node_of[rank] = node < nodes ? node : nodes++;
    }
    return nodes;
}

static void stress_group(const char *link, long steps)
{
    static struct hub hubs[MOST_RANKS];
    static int ranks[MOST_RANKS];
    int node_of[MOST_RANKS] = {0}, sizes[MOST_RANKS] = {0}, attached[MOST_RANKS] = {0};
    int nodes = !strcmp(link, "nodes") ? draw_nodes(node_of) : !strcmp(link, "shm");
    void *segments[MOST_RANKS];
    for (int rank = 0; rank < group_size; rank++)
        sizes[node_of[rank]]++;
    for (int node = 0; node < nodes; node++) {
        segments[node] = mmap(NULL, shm_offset(sizes[node], sizes[node]), PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(segments[node] != MAP_FAILED, "no segment");
    }
    for (int rank = 0; rank < group_size; rank++) {
        struct engine *engine = &engines[rank];
        int node = node_of[rank];
        ranks[rank] = rank;
        hub_init(&hubs[rank]);
        *engine = (struct engine){.address = {(uintptr_t)rank, ranks, rank, group_size}};
        require(engine_open(engine, &hubs[rank], 0), "out of memory");
        if (!nodes)
            continue;
        engine->local = shm_link(segments[node], attached[node]++, sizes[node], rank);
        require(engine->local && engine_share_memory(engine, node_of), "out of memory");
        engine->local->can_read = sizes[node] > 1;
    }
    stress_collectives(steps);
    stress_messages(steps / 200);
    require(fake_mpi_is_quiet(), "a transfer is left over");
    printf("%d ranks: %llu collectives\n", group_size, (unsigned long long)engines[0].completed);
    fflush(stdout);
    for (int rank = 0; rank < group_size; rank++)
        engine_close(&engines[rank]);
    for (int node = 0; node < nodes; node++)
        munmap(segments[node], shm_offset(sizes[node], sizes[node]));
}

int main(int argc, char **argv)
{
    require(argc > 4, "usage: stress shm|mpi|nodes SEED STEPS RANKS...");
    random_state = strtoull(argv[2], NULL, 10);
    long steps = atol(argv[3]);
    kernels_select(NULL);
    if (strcmp(argv[1], "shm"))
        fake_mpi_start();
    for (int index = 4; index < argc; index++) {
        group_size = atoi(argv[index]);
        require(group_size > 0 && group_size <= MOST_RANKS, "no such number of ranks");
        stress_group(argv[1], group_size > 16 ? steps * 16 / group_size : steps);
    }
    return 0;
}
