/* Random collectives through the channel, with a thread for each rank: stress SEED STEPS
 *
 * Trials are prepared in batches and run back to back, so nothing but the channel orders the
 * threads. Each rank's memory is then compared whole, which also catches stray writes. */
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "channel.h"
#include "halves.h"

enum {
    MOST_RANKS = 256,
    BATCH_TRIALS = 64,
    BATCH_BYTES = 32 << 20,
    /* Limits on one trial's arrays, over all ranks. */
    USUAL_BYTES = 3 << 20,
    LARGE_BYTES = 80 << 20,
};

static uint64_t random_state;

static uint64_t random_word(void)
{
    uint64_t word = random_state += 0x9e3779b97f4a7c15u;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9u;
    word = (word ^ word >> 27) * 0x94d049bb133111ebu;
    return word ^ word >> 31;
}

static size_t below(size_t limit) { return random_word() % limit; }
static bool one_in(size_t count) { return below(count) == 0; }

static void require(bool holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "failed: %s\n", what);
        exit(1);
    }
}

/* The reference */

/* Random bits are masked and then set, which keeps floats between 0.5 and 2 in magnitude. */
static const struct format {
    size_t bytes, lane_bytes;
    uint64_t mask, set;
} formats[ELEMENT_COUNT] = {
    [BOOL] = {1, 1, 0x0101010101010101, 0},
    [INT8] = {1, 1, UINT64_MAX, 0},  [UINT8] = {1, 1, UINT64_MAX, 0},
    [INT16] = {2, 2, UINT64_MAX, 0}, [UINT16] = {2, 2, UINT64_MAX, 0},
    [INT32] = {4, 4, UINT64_MAX, 0}, [UINT32] = {4, 4, UINT64_MAX, 0},
    [INT64] = {8, 8, UINT64_MAX, 0}, [UINT64] = {8, 8, UINT64_MAX, 0},
    [FLOAT16] = {2, 2, 0x87ff87ff87ff87ff, 0x3800380038003800},
    [BFLOAT16] = {2, 2, 0x80ff80ff80ff80ff, 0x3f003f003f003f00},
    [FLOAT32] = {4, 4, 0x80ffffff80ffffff, 0x3f0000003f000000},
    [FLOAT64] = {8, 8, 0x801fffffffffffff, 0x3fe0000000000000},
    [COMPLEX64] = {8, 4, 0x80ffffff80ffffff, 0x3f0000003f000000},
    [COMPLEX128] = {16, 8, 0x801fffffffffffff, 0x3fe0000000000000},
};

static void fold_integer(enum element element, enum op op, char *out, const char **inputs,
                         int count, size_t at)
{
    size_t bytes = formats[element].bytes;
    bool is_signed = element == INT8 || element == INT16 || element == INT32 || element == INT64;
    uint64_t sign = (uint64_t)is_signed << (8 * bytes - 1), total = 0;
    for (int k = 0; k < count; k++) {
        uint64_t value = 0;
        for (size_t byte = 0; byte < bytes; byte++)
            value |= (uint64_t)(uint8_t)inputs[k][at + byte] << 8 * byte;
        bool is_less = (value ^ sign) < (total ^ sign);
        total = k == 0          ? value
                : op == OP_SUM  ? total + value
                : op == OP_PROD ? total * value
                : op == OP_AND  ? total & value
                : op == OP_OR   ? total | value
                : op == OP_XOR  ? total ^ value
                : is_less == (op == OP_MIN) ? value : total;
    }
    for (size_t byte = 0; byte < bytes; byte++)
        out[at + byte] = (char)(total >> 8 * byte);
}

/* A double holds enough bits that rounding it to float equals the arithmetic in float. */
static void fold_real(enum element element, enum op op, char *out, const char **inputs, int count,
                      size_t at)
{
    size_t bytes = formats[element].lane_bytes;
    double total = 0;
    for (int k = 0; k < count; k++) {
        const void *in = inputs[k] + at;
        double value = element == FLOAT16    ? from_float16(*(const uint16_t *)in)
                       : element == BFLOAT16 ? from_bfloat16(*(const uint16_t *)in)
                       : bytes == 4          ? *(const float *)in
                                             : *(const double *)in;
        total = k == 0                          ? value
                : op == OP_SUM || op == OP_MEAN ? total + value
                : op == OP_PROD                 ? total * value
                : (value < total) == (op == OP_MIN) ? value : total;
        total = bytes == 8 ? total : (float)total;
    }
    total /= op == OP_MEAN ? count : 1;
    if (bytes == 2)
        *(uint16_t *)(out + at) = (element == FLOAT16 ? to_float16 : to_bfloat16)((float)total);
    else if (bytes == 4)
        *(float *)(out + at) = (float)total;
    else
        *(double *)(out + at) = total;
}

/* Trials */

enum fault { NO_FAULT, OTHER_CALL, OTHER_DATA, BAD_ARGUMENT, NO_NOTE, FAULT_COUNT };

struct part {
    struct step step;
    char *memory, *expected; /* the source and the target, and what they should hold afterwards */
    size_t bytes;
    bool is_unsized, dawdles;
    enum status status;
};

struct trial {
    enum movement movement;
    enum element element;
    enum op op;
    enum fault fault;
    int root;
    size_t block;
    struct part parts[MOST_RANKS];
};

static struct trial batch[BATCH_TRIALS];
static int batch_length, group_size;

static bool is_from_root(enum movement m) { return m == BROADCAST || m == SCATTER; }

static size_t source_pieces(enum movement m)
{
    return m == SCATTER || m == REDUCE_SCATTER || m == ALLTOALL ? (size_t)group_size : 1;
}

static size_t target_pieces(enum movement m)
{
    return m == GATHER || m == ALLGATHER || m == ALLTOALL ? (size_t)group_size : 1;
}

/* Found by asking rounds.c, so that these tests follow it when it is tuned. */
enum threshold {
    LEAVES_POST, ROTATES, SLICES, TAKES_MORE_ROUNDS, FILLS_SLOT, STREAMS, THRESHOLD_COUNT
};

static bool is_past(enum threshold threshold, enum movement movement, size_t block)
{
    struct step step = {.movement = movement, .block = block};
    struct plan plan = rounds_plan(&step, group_size);
    switch (threshold) {
    case LEAVES_POST:
        return !plan.is_inline;
    case ROTATES:
        return plan.places > 1 || plan.slice != 0 || plan.rounds > 1;
    case SLICES:
        return plan.slice != 0;
    case TAKES_MORE_ROUNDS:
        return plan.rounds > (plan.slice != 0 ? 2 : 1);
    case FILLS_SLOT:
        return plan.rounds > 1 && plan.span > SLOT_BYTES / 4 * 3;
    default:
        return plan.streams;
    }
}

static size_t most_elements(const struct trial *trial, size_t limit)
{
    enum movement m = trial->movement;
    size_t pieces = source_pieces(m) > target_pieces(m) ? source_pieces(m) : target_pieces(m);
    size_t arrays = m == SCATTER || m == GATHER ? 2 * pieces : pieces * (size_t)group_size;
    return limit / arrays / formats[trial->element].bytes + 1;
}

/* The fewest elements that are past the threshold, or 0 if that is over the limit. */
static size_t first_past(enum threshold threshold, const struct trial *trial, size_t limit)
{
    size_t bytes = formats[trial->element].bytes, low = 0, high = most_elements(trial, limit);
    if (!is_past(threshold, trial->movement, high * bytes))
        return 0;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(is_past(threshold, trial->movement, middle * bytes) ? &high : &low) = middle;
    }
    return high;
}

static size_t draw_count(const struct trial *trial)
{
    size_t limit = one_in(400) ? LARGE_BYTES : USUAL_BYTES, most = most_elements(trial, limit);
    size_t edge = first_past((enum threshold)below(THRESHOLD_COUNT), trial, limit);
    size_t power = (size_t)1 << below(64 - (size_t)__builtin_clzll(most));
    if (edge != 0 && one_in(2))
        return edge - below(2);
    /* The thresholds of the copies and the kernels are powers of two. */
    return one_in(2) ? power + below(3) - 1 : below(one_in(2) ? power : most);
}

static void draw_call(struct trial *trial)
{
    struct reducer unused;
    trial->movement = (enum movement)below(MOVEMENT_COUNT);
    trial->root = (int)below((size_t)group_size);
    /* The reference treats a complex number as two reals; kernels_check.c has the other ops. */
    do {
        trial->element = (enum element)below(ELEMENT_COUNT);
        trial->op = (enum op)below(OP_COUNT);
    } while (!reducer_find(&unused, trial->element, trial->op) ||
             (trial->element >= COMPLEX64 && trial->op != OP_SUM && trial->op != OP_MEAN));
}

static void lay_out(struct trial *trial, int rank)
{
    enum movement m = trial->movement;
    const struct format *format = &formats[trial->element];
    bool is_root = rank == trial->root;
    bool sends = m != BARRIER && (is_root || !is_from_root(m));
    bool receives = m == REDUCE || m == GATHER ? is_root : m != BARRIER && (m != EXSCAN || rank);
    size_t source_bytes = sends * source_pieces(m) * trial->block;
    size_t target_bytes = receives * target_pieces(m) * trial->block;
    size_t source = below(16) * format->lane_bytes, own = (size_t)rank * trial->block;
    size_t target = source + source_bytes + below(16) * format->lane_bytes;
    if (sends && receives && one_in(2)) {
        target = source + (source_bytes > target_bytes ? own : 0);
        source += target_bytes > source_bytes ? own : 0;
    }
    size_t source_end = source + source_bytes, target_end = target + target_bytes;
    size_t words = (source_end > target_end ? source_end : target_end) / sizeof(uint64_t) + 1;

    struct part *part = &trial->parts[rank];
    *part = (struct part){.bytes = words * sizeof(uint64_t), .dawdles = one_in(4)};
    part->memory = malloc(part->bytes);
    part->expected = malloc(part->bytes);
    require(part->memory && part->expected, "out of memory");
    for (size_t at = 0; at < part->bytes; at += sizeof(uint64_t)) {
        uint64_t word = (random_word() & format->mask) | format->set;
        memcpy(part->memory + at, &word, sizeof word);
    }
    memcpy(part->expected, part->memory, part->bytes);
    part->is_unsized = is_from_root(m) && !is_root && one_in(2);
    part->step = (struct step){
        .movement = m,
        .root = trial->root,
        .call_key = m,
        .data_key = trial->block,
        .flags = is_from_root(m) && is_root ? NOTED : 0,
        .source = sends ? part->memory + source : NULL,
        .target = receives ? part->memory + target : NULL,
        .block = trial->block,
        .note = {.ndim = 1, .shape = {(int64_t)trial->block}},
    };
    reducer_find(&part->step.reducer, trial->element, trial->op);
}

static void plant_fault(struct trial *trial)
{
    int bystander = (trial->root + 1 + (int)below((size_t)group_size - 1)) % group_size;
    struct part *part = &trial->parts[bystander];
    do
        trial->fault = (enum fault)(1 + below(FAULT_COUNT - 1));
    while (trial->fault == NO_NOTE && !is_from_root(trial->movement));
    part->is_unsized = trial->fault == NO_NOTE;
    if (trial->fault == NO_NOTE) {
        trial->parts[trial->root].step.flags = 0;
    } else if (trial->fault == BAD_ARGUMENT) {
        part->step.flags = FAULTY;
    } else if (trial->fault == OTHER_CALL) {
        part->step = (struct step){.movement = BARRIER, .call_key = MOVEMENT_COUNT};
    } else {
        /* A shorter block, so that this rank also plans other rounds. */
        part->step.block = trial->block / 32 * 16;
        part->step.data_key++;
    }
}

static char *expected_target(const struct part *part)
{
    return part->expected + (part->step.target - part->memory);
}

static void work_out_result(const struct trial *trial, int rank)
{
    enum movement m = trial->movement;
    size_t block = trial->block, piece = source_pieces(m) > 1 ? (size_t)rank * block : 0;
    char *out = expected_target(&trial->parts[rank]);
    const char *inputs[MOST_RANKS];
    for (int k = 0; k < group_size; k++)
        inputs[k] = trial->parts[is_from_root(m) ? trial->root : k].step.source + piece;
    if (m == ALLREDUCE && rank != 0) {
        memcpy(out, expected_target(&trial->parts[0]), block);
    } else if (is_reduction(m)) {
        int count = m == SCAN ? rank + 1 : m == EXSCAN ? rank : group_size;
        for (size_t at = 0; at < block; at += formats[trial->element].lane_bytes)
            (trial->element < FLOAT16 ? fold_integer : fold_real)(trial->element, trial->op, out,
                                                                  inputs, count, at);
    } else {
        for (size_t k = 0; k < target_pieces(m); k++)
            memcpy(out + k * block, inputs[k], block);
    }
}

/* Returns the bytes that it has allocated. */
static size_t prepare(struct trial *trial, size_t count, bool has_fault)
{
    size_t bytes = 0;
    trial->block = trial->movement == BARRIER ? 0 : count * formats[trial->element].bytes;
    trial->fault = NO_FAULT;
    for (int rank = 0; rank < group_size; rank++) {
        lay_out(trial, rank);
        bytes += trial->parts[rank].bytes;
    }
    if (has_fault)
        plant_fault(trial);
    for (int rank = 0; rank < group_size && !has_fault; rank++)
        if (trial->parts[rank].step.target)
            work_out_result(trial, rank);
    return bytes;
}

/* Running */

static enum status take_part(struct channel *channel, const struct part *part)
{
    channel->step = part->step;
    if (part->is_unsized) {
        channel->step.flags = UNSIZED;
        channel->step.target = NULL;
        channel->step.block = channel->step.data_key = 0;
    }
    channel_begin(channel);
    for (;;) {
        if (part->dawdles)
            sched_yield();
        enum status status = channel_advance(channel);
        if (status == DONE || status == DIFFERENT)
            return status;
        if (status == NEEDS_TARGET)
            channel_provide(channel, part->step.target, (size_t)channel_note(channel)->shape[0]);
        else if (status == BLOCKED)
            sched_yield();
    }
}

static void *run_rank(void *argument)
{
    struct channel *channel = argument;
    for (int index = 0; index < batch_length; index++) {
        struct part *part = &batch[index].parts[channel->rank];
        part->status = take_part(channel, part);
    }
    return NULL;
}

static void check(const struct trial *trial, int rank)
{
    const struct part *part = &trial->parts[rank];
    bool right_status = part->status == (trial->fault == NO_FAULT ? DONE : DIFFERENT);
    if (right_status && memcmp(part->memory, part->expected, part->bytes) == 0)
        return;
    fprintf(stderr, "rank %d of %d: movement %d, element %d, op %d, root %d, block %zu, fault %d\n",
            rank, group_size, trial->movement, trial->element, trial->op, trial->root, trial->block,
            trial->fault);
    require(false, right_status ? "wrong bytes" : "wrong verdict");
}

static void run_batch(struct channel *channels)
{
    pthread_t threads[MOST_RANKS];
    for (int rank = 0; rank < group_size; rank++)
        require(!pthread_create(&threads[rank], NULL, run_rank, &channels[rank]), "no thread");
    for (int rank = 0; rank < group_size; rank++)
        pthread_join(threads[rank], NULL);
    for (int index = 0; index < batch_length; index++) {
        for (int rank = 0; rank < group_size; rank++) {
            check(&batch[index], rank);
            free(batch[index].parts[rank].memory);
            free(batch[index].parts[rank].expected);
        }
    }
    batch_length = 0;
}

/* Chance alone would seldom reach the costly thresholds. Returns 0 if no call gets there. */
static size_t draw_call_past(enum threshold threshold, struct trial *trial)
{
    for (int attempt = 0; attempt < 1000; attempt++) {
        draw_call(trial);
        size_t count = first_past(threshold, trial, LARGE_BYTES);
        /* The reference for a large scan takes time in the square of the ranks. */
        bool is_slow = group_size > 8 && (trial->movement == SCAN || trial->movement == EXSCAN);
        if (count != 0 && trial->movement != BARRIER && !(is_slow && threshold > SLICES))
            return count;
    }
    return 0;
}

static void stress_group(long steps)
{
    static struct channel channels[MOST_RANKS];
    size_t segment_bytes = channel_slots_offset(group_size, group_size), batch_bytes = 0;
    void *segment =
        mmap(NULL, segment_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(segment != MAP_FAILED, "no segment");
    for (int rank = 0; rank < group_size; rank++)
        require(channel_attach(&channels[rank], segment, rank, group_size), "out of memory");

    for (long step = 0; step < THRESHOLD_COUNT + steps; step++) {
        struct trial *trial = &batch[batch_length++];
        if (step < THRESHOLD_COUNT) {
            batch_bytes += prepare(trial, draw_call_past((enum threshold)step, trial), false);
        } else {
            draw_call(trial);
            size_t count = draw_count(trial);
            batch_bytes += prepare(trial, count, group_size > 1 && one_in(8));
        }
        if (batch_length == BATCH_TRIALS || batch_bytes > BATCH_BYTES) {
            run_batch(channels);
            batch_bytes = 0;
        }
    }
    run_batch(channels);
    printf("%d ranks: %ld steps in %llu rounds\n", group_size, THRESHOLD_COUNT + steps,
           (unsigned long long)channels[0].round);

    for (int rank = 0; rank < group_size; rank++)
        channel_detach(&channels[rank]);
    munmap(segment, segment_bytes);
}

int main(int argc, char **argv)
{
    require(argc == 3, "usage: stress SEED STEPS");
    random_state = strtoull(argv[1], NULL, 10);
    long steps = atol(argv[2]);
    kernels_select(NULL);
    const int sizes[] = {1, 2, 3, 4, 5, 6, 7, 8, 64, MOST_RANKS};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        group_size = sizes[index];
        stress_group(group_size > 8 ? steps * 16 / group_size : steps);
    }
    return 0;
}
