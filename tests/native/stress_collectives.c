/* Trials are prepared in batches and run back to back. Each rank's memory is then compared whole,
 * which also catches stray writes. */
#include "halves.h"
#include "stress.h"

enum {
    BATCH_TRIALS = 64,
    BATCH_BYTES = 32 << 20,
    /* Limits on one trial's arrays, over all ranks. */
    USUAL_BYTES = 3 << 20,
    LARGE_BYTES = 80 << 20,
    MOST_ENTRIES = 40,
};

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

static void fold(enum element element, enum op op, char *out, const char **inputs, int count,
                 size_t bytes)
{
    for (size_t at = 0; at < bytes; at += formats[element].lane_bytes)
        (element < FLOAT16 ? fold_integer : fold_real)(element, op, out, inputs, count, at);
}

/* A flat link folds from the left, as the reference does. Trees do not, so they get floats with so
 * few bits that nothing is rounded. */
static uint64_t mask_for(enum element element, enum op op)
{
    size_t lane = 8 * formats[element].lane_bytes;
    int fraction = element == FLOAT16 ? 10 : element == BFLOAT16 ? 7 : lane == 32 ? 23 : 52;
    uint64_t mask = formats[element].mask;
    for (size_t at = 0; element >= FLOAT16 && !engines->link->is_flat && at < 64; at += lane)
        mask &= ~((((uint64_t)1 << (fraction - (op == OP_PROD ? 0 : 7))) - 1) << at);
    return mask;
}

/* Whole words. */
static void fill(char *memory, size_t bytes, enum element element, enum op op)
{
    uint64_t mask = mask_for(element, op);
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        uint64_t word = (random_word() & mask) | formats[element].set;
        memcpy(memory + at, &word, sizeof word);
    }
}

/* Trials */

enum fault { NO_FAULT, OTHER_CALL, OTHER_DATA, BAD_ARGUMENT, LONG_NOTE, WRONG_OUT, FAULT_COUNT };

struct part {
    struct work work;
    char *memory, *expected; /* the source and the target, and what they should hold afterwards */
    char *source, *target;   /* also where the work has none, as the engine is to allocate it */
    size_t bytes, target_bytes;
    struct note *note;
    uint64_t *counts;
    struct piece *pieces;
    struct entry *entries;
    bool dawdles, runs_ahead;
};

struct trial {
    enum form form;
    enum movement movement;
    enum element element;
    enum op op;
    enum fault fault;
    int root;
    size_t count; /* elements in a piece; in a `v` call, the most rows */
    size_t row_length;
    uint64_t rows_seed;
    bool is_symmetric;
    struct part *parts;
};

static struct trial batch[BATCH_TRIALS];
static int batch_length;
static size_t batch_bytes;

/* These repeat step.h on purpose: the reference shares no logic with the engine. */
static bool has_one_sender(enum movement m) { return m == BROADCAST || m == SCATTER; }
static bool has_one_receiver(enum movement m) { return m == REDUCE || m == GATHER; }

static size_t source_pieces(enum movement m)
{
    return m == SCATTER || m == REDUCE_SCATTER || m == ALLTOALL ? (size_t)group_size : 1;
}

static size_t target_pieces(enum movement m)
{
    return m == GATHER || m == ALLGATHER || m == ALLTOALL ? (size_t)group_size : 1;
}

static size_t row_bytes(const struct trial *trial)
{
    return trial->row_length * formats[trial->element].bytes;
}

/* A call of one shape has a row for each element. */
static size_t rows_between(const struct trial *trial, size_t from, size_t to)
{
    if (trial->form != UNEVEN)
        return trial->count;
    to = source_pieces(trial->movement) > 1 ? to : from;
    size_t pair = trial->is_symmetric && from > to ? to << 16 | from : from << 16 | to;
    uint64_t word = mix(trial->rows_seed, pair);
    return word % 4 == 0 ? 0 : word % 4 == 1 ? trial->count : word / 4 % (trial->count + 1);
}

static size_t rows_from(const struct trial *trial, size_t nth, int rank)
{
    size_t from = has_one_sender(trial->movement) ? (size_t)trial->root : nth;
    return rows_between(trial, from, (size_t)rank);
}

/* Of a rank's first pieces. */
static size_t bytes_sent(const struct trial *trial, int rank, size_t pieces)
{
    size_t rows = trial->form == UNEVEN ? 0 : pieces * trial->count;
    for (size_t to = 0; trial->form == UNEVEN && to < pieces; to++)
        rows += rows_between(trial, (size_t)rank, to);
    return rows * row_bytes(trial);
}

static size_t rows_received(const struct trial *trial, int rank, size_t pieces)
{
    size_t rows = 0;
    for (size_t nth = 0; nth < pieces; nth++)
        rows += rows_from(trial, nth, rank);
    return rows;
}

/* Sizes */

enum threshold {
    LEAVES_POST, ROTATES, STOPS_RIDING, SLICES, TAKES_MORE_ROUNDS, FILLS_SLOT, STREAMS,
    THRESHOLD_COUNT
};

/* The longest piece that is not past it. What the link tells is asked, so that these tests follow
 * it when it is tuned; the rest are powers of two, all of which draw_count tries too. */
static size_t edge_of(enum threshold threshold, enum movement m)
{
    struct link *link = engines->link;
    size_t size = (size_t)group_size, pieces = source_pieces(m);
    bool is_sliced = link->is_flat && size > 2 && is_reduction(m) && m != REDUCE_SCATTER;
    bool is_sole = has_one_sender(m) || (is_reduction(m) && !is_scan(m));
    size_t chunk = link->moves->chunk_for(link, 1 << 30, is_sliced || pieces > 1, false);
    switch (threshold) {
    case LEAVES_POST:
        return (has_one_sender(m) ? 16 : 32) / pieces;
    case ROTATES:
        return (8 << 10) / pieces;
    case STOPS_RIDING:
        return (is_sole ? link->sole_body : link->each_body) / pieces;
    case SLICES:
        return (16 << 10) / size;
    case TAKES_MORE_ROUNDS:
        return !link->is_flat && pieces == 1 ? 2 << 20 : is_sliced ? chunk * size : chunk;
    case FILLS_SLOT:
        return 4 * (is_sliced ? chunk * size : chunk);
    default:
        return (8 << 20) / target_pieces(m);
    }
}

static size_t most_elements(const struct trial *trial, size_t limit)
{
    enum movement m = trial->movement;
    size_t pieces = larger(source_pieces(m), target_pieces(m));
    size_t arrays = m == SCATTER || m == GATHER ? 2 * pieces : pieces * (size_t)group_size;
    return limit / arrays / larger(row_bytes(trial), 1) + 1;
}

/* The fewest elements that are past the threshold, or 0 if that is over the limit. */
static size_t first_past(enum threshold threshold, const struct trial *trial, size_t limit)
{
    size_t count = edge_of(threshold, trial->movement) / larger(row_bytes(trial), 1) + 1;
    return count <= most_elements(trial, limit) ? count : 0;
}

static size_t draw_count(const struct trial *trial)
{
    size_t limit = one_in(400) ? LARGE_BYTES : USUAL_BYTES, most = most_elements(trial, limit);
    size_t edge = first_past((enum threshold)below(THRESHOLD_COUNT), trial, limit);
    size_t power = (size_t)1 << below(64 - (size_t)__builtin_clzll(most));
    if (edge != 0 && one_in(2))
        return edge - below(smaller(edge + 1, 3));
    /* The thresholds of the copies and the kernels are powers of two. */
    return one_in(2) ? power + below(3) - 1 : below(one_in(2) ? power : most);
}

/* The reference treats a complex number as two reals; kernels_check.c has the other ops. */
static enum element draw_element(enum op op)
{
    struct reducer unused;
    enum element element;
    do
        element = (enum element)below(ELEMENT_COUNT);
    while (!reducer_find(&unused, element, op) ||
           (element >= COMPLEX64 && op != OP_SUM && op != OP_MEAN));
    return element;
}

static struct trial draw_call(enum form form, enum movement m)
{
    struct trial trial = {form, m, .op = (enum op)below(OP_COUNT), .row_length = 1};
    trial.element = draw_element(trial.op);
    trial.root = has_one_sender(m) || has_one_receiver(m) ? random_rank() : 0;
    if (form == UNEVEN) {
        trial.row_length = one_in(16) ? 0 : 1 + below(3);
        trial.rows_seed = random_word();
        trial.is_symmetric = one_in(2);
    }
    return trial;
}

/* Laying out */

static void allocate_part(struct part *part, size_t bytes)
{
    part->bytes = round_up(bytes + 1, sizeof(uint64_t));
    part->memory = malloc(part->bytes);
    part->expected = malloc(part->bytes);
    require(part->memory && part->expected, "out of memory");
    batch_bytes += part->bytes;
}

static char *expected_at(const struct part *part, const char *target)
{
    return part->expected + (target - part->memory);
}

static void leave_to_engine(struct work *work)
{
    work->owns_target = true;
    work->has_out = false;
    work->step.target = NULL;
}

static void make_unsized(struct work *work)
{
    work->signature.flags = UNSIZED;
    work->signature.data_key = work->step.block = 0;
}

/* As describe.c does. */
static void describe_uneven(const struct trial *trial, int rank)
{
    struct part *part = &trial->parts[rank];
    struct work *work = &part->work;
    struct step *step = &work->step;
    enum movement m = trial->movement;
    size_t size = (size_t)group_size, row = row_bytes(trial), sent = 0, received = 0;
    uint64_t key = work->signature.data_key;
    work->uneven.sent = part->counts = zeroed(3 * size * sizeof *part->counts);
    work->uneven.received = part->counts + size;
    work->uneven.rooms = part->counts + 2 * size;
    work->uneven.row_bytes = part->source ? row : 0;
    part->pieces = zeroed(2 * size * sizeof *part->pieces);
    step->sends = part->source && scatters(m) ? part->pieces : NULL;
    step->receives = part->target && gathers(m) ? part->pieces + size : NULL;
    step->source = scatters(m) ? NULL : part->source;
    step->block = scatters(m) ? 0 : bytes_sent(trial, rank, 1);
    for (size_t to = 0; part->source && to < source_pieces(m); to++) {
        work->uneven.sent[to] = rows_between(trial, (size_t)rank, to);
        part->pieces[to] = (struct piece){part->source + sent, work->uneven.sent[to] * row};
        sent += part->pieces[to].bytes;
    }
    if (!part->source)
        make_unsized(work);
    if (part->target && part->target != part->source && one_in(2))
        leave_to_engine(work);
    if (work->has_out && m != ALLTOALL)
        work->uneven.rooms[0] = room_key(key, rows_received(trial, rank, target_pieces(m)));
    for (size_t from = 0; work->has_out && m == ALLTOALL && from < size; from++) {
        size_t rows = rows_from(trial, from, rank);
        work->uneven.rooms[from] = room_key(key, rows);
        step->receives[from] = (struct piece){part->target + received, rows * row};
        received += rows * row;
        step->in_place = part->target == part->source;
        step->target = NULL;
    }
}

static void lay_out(const struct trial *trial, int rank)
{
    enum movement m = trial->movement;
    struct part *part = &trial->parts[rank];
    struct work *work = &part->work;
    size_t lane = formats[trial->element].lane_bytes, row = row_bytes(trial);
    bool is_root = rank == trial->root, is_uneven = trial->form == UNEVEN;
    bool sends = m != BARRIER && (is_root || !has_one_sender(m));
    bool receives = has_one_receiver(m) ? is_root : m != BARRIER && (m != EXSCAN || rank);
    size_t source_bytes = sends * bytes_sent(trial, rank, source_pieces(m));
    size_t target_bytes = receives * rows_received(trial, rank, target_pieces(m)) * row;
    size_t source = below(16) * lane, target = source + source_bytes + (1 + below(16)) * lane;
    /* The binding copies the pieces of an alltoallv that overlap in any other way. */
    bool must_be_exact = is_uneven && m == ALLTOALL;
    if (sends && receives && one_in(2) && (!must_be_exact || trial->is_symmetric)) {
        target = source;
        if (source_pieces(m) > target_pieces(m))
            target += bytes_sent(trial, rank, (size_t)rank);
        else if (target_pieces(m) > source_pieces(m))
            source += rows_received(trial, rank, (size_t)rank) * row;
        if (!must_be_exact && one_in(4))
            *(one_in(2) ? &source : &target) += (1 + below(16)) * lane;
    }
    allocate_part(part, larger(source + source_bytes, target + target_bytes));
    fill(part->memory, part->bytes, trial->element, trial->op);
    memcpy(part->expected, part->memory, part->bytes);
    work->step.source = part->source = sends ? part->memory + source : NULL;
    work->step.target = part->target = receives ? part->memory + target : NULL;
    work->step.block = trial->count * row;
    work->has_out = receives;
    part->target_bytes = target_bytes;
    part->note = new_note(trial->element, is_uneven ? trial->row_length : trial->count,
                          trial->fault == LONG_NOTE ? LONGEST_RIDING_NOTE + 16 : 16);
    work->note = has_one_sender(m) && is_root ? part->note : NULL;
    work->signature.data_key = note_key(part->note);
    if (is_reduction(m))
        reducer_find(&work->step.reducer, trial->element, trial->op);
    if (is_uneven) {
        describe_uneven(trial, rank);
    } else if (has_one_sender(m) && !is_root && trial->fault != OTHER_DATA && one_in(2)) {
        make_unsized(work);
        leave_to_engine(work);
    }
}

static void work_out_result(const struct trial *trial, int rank)
{
    enum movement m = trial->movement;
    const struct part *part = &trial->parts[rank];
    char *out = expected_at(part, part->target);
    const char *inputs[MOST_RANKS];
    for (int k = 0; k < (has_one_sender(m) ? 1 : group_size); k++) {
        int from = has_one_sender(m) ? trial->root : k;
        size_t before = source_pieces(m) > 1 ? (size_t)rank : 0;
        inputs[k] = trial->parts[from].source + bytes_sent(trial, from, before);
    }
    if (m == ALLREDUCE && rank != 0) {
        memcpy(out, expected_at(trial->parts, trial->parts->target), part->target_bytes);
    } else if (is_reduction(m)) {
        int count = m == SCAN ? rank + 1 : m == EXSCAN ? rank : group_size;
        fold(trial->element, trial->op, out, inputs, count, part->target_bytes);
    } else {
        for (size_t k = 0; k < target_pieces(m); k++) {
            size_t bytes = rows_from(trial, k, rank) * row_bytes(trial);
            out = (char *)memcpy(out, inputs[k], bytes) + bytes;
        }
    }
}

/* With a `count`, enough entries of one dtype, just short of going alone, to overflow a bucket. */
static size_t draw_entries(const struct trial *trial, struct entry *entries)
{
    size_t count = trial->count ? BUCKET_BYTES / ALONE_BYTES + 3 : below(MOST_ENTRIES + 1);
    size_t left = USUAL_BYTES / (size_t)group_size;
    enum element element = trial->element;
    for (size_t index = 0; index < count; index++) {
        element = !trial->count && one_in(4) ? draw_element(trial->op) : element;
        size_t item = formats[element].bytes, bytes = (1 + below((size_t)1 << below(10))) * item;
        if (trial->count)
            bytes = ALONE_BYTES - below(2) * item - item;
        else if (one_in(12) && left > 2 * ALONE_BYTES)
            left -= bytes = ALONE_BYTES + below(3) * item - item;
        entries[index] = (struct entry){.bytes = bytes, .element = (int)element};
    }
    return count;
}

static void lay_out_entries(const struct trial *trial, int rank, const struct entry *entries,
                            size_t count)
{
    struct part *part = &trial->parts[rank];
    size_t bytes = 0;
    for (size_t index = 0; index < count; index++)
        bytes += 2 * round_up(entries[index].bytes + 1, 16);
    allocate_part(part, bytes);
    memset(part->memory, 0xa5, part->bytes);
    part->work.many.entries = part->entries = zeroed(count * sizeof *entries);
    part->work.many.count = count;
    part->work.signature.data_key = nonzero(mix(count, bytes));
    char *at = part->memory;
    for (size_t index = 0; index < count; index++) {
        struct entry *entry = &part->entries[index];
        size_t room = round_up(entries[index].bytes + 1, 16);
        fill(at, room, (enum element)entries[index].element, trial->op);
        *entry = (struct entry){at, one_in(2) ? at : at + room, entries[index].bytes};
        if (trial->movement == ALLREDUCE)
            entry->element = entries[index].element;
        else if (rank != trial->root)
            entry->source = NULL;
        at += 2 * room;
    }
    memcpy(part->expected, part->memory, part->bytes);
}

static void work_out_entry(const struct trial *trial, size_t index)
{
    const struct part *root = &trial->parts[trial->root];
    const struct entry *entry = &root->entries[index];
    char *result = expected_at(root, entry->target);
    const char *inputs[MOST_RANKS];
    for (int rank = 0; rank < group_size; rank++)
        inputs[rank] = trial->parts[rank].entries[index].source;
    if (trial->movement == ALLREDUCE)
        fold((enum element)entry->element, trial->op, result, inputs, group_size, entry->bytes);
    else
        memcpy(result, entry->source, entry->bytes);
    for (const struct part *part = trial->parts; part < trial->parts + group_size; part++)
        memmove(expected_at(part, part->entries[index].target), result, entry->bytes);
}

static enum fault draw_fault(const struct trial *trial)
{
    bool is_uneven = trial->form == UNEVEN, has_one = has_one_sender(trial->movement);
    for (;;) {
        enum fault fault = (enum fault)(1 + below(FAULT_COUNT - 1));
        if (fault == LONG_NOTE    ? has_one && trial->form != MANY
            : fault == WRONG_OUT  ? is_uneven
            : fault == OTHER_DATA ? !(is_uneven && has_one) /* where only the root has a key */
                                  : true)
            return fault;
    }
}

static void plant_fault(const struct trial *trial)
{
    int bystander = (trial->root + 1 + (int)below((size_t)group_size - 1)) % group_size;
    bool is_root_wrong = trial->fault == WRONG_OUT && trial->movement == GATHER;
    struct work *work = &trial->parts[is_root_wrong ? trial->root : bystander].work;
    if (trial->fault == LONG_NOTE) {
        make_unsized(work);
        if (trial->form == FIXED)
            leave_to_engine(work);
    } else if (trial->fault == BAD_ARGUMENT) {
        *work = (struct work){.form = MEETING, .signature = work->signature};
        work->signature.flags = FAULTY;
    } else if (trial->fault == OTHER_CALL) {
        *work = (struct work){.signature.call_key = MOVEMENT_COUNT};
    } else if (trial->fault == WRONG_OUT) {
        work->has_out = true;
        work->owns_target = false;
        work->uneven.rooms[trial->movement == ALLTOALL ? random_rank() : 0] += 2;
    } else {
        /* A shorter block, so that this rank also plans other rounds. */
        if (trial->form == FIXED)
            work->step.block = work->step.block / 32 * 16;
        work->signature.data_key++;
    }
}

static void prepare(struct trial *trial)
{
    struct entry entries[MOST_ENTRIES];
    size_t count = trial->form == MANY ? draw_entries(trial, entries) : 0;
    trial->count = trial->movement == BARRIER ? 0 : trial->count;
    trial->parts = zeroed((size_t)group_size * sizeof *trial->parts);
    for (int rank = 0; rank < group_size; rank++) {
        struct part *part = &trial->parts[rank];
        part->dawdles = one_in(4);
        part->runs_ahead = one_in(3);
        part->work = (struct work){.form = trial->form, .op = trial->op,
                                   .signature = {.call_key = trial->movement, .flags = HOST},
                                   .step = {trial->movement, trial->root}};
        if (trial->form == MANY)
            lay_out_entries(trial, rank, entries, count);
        else
            lay_out(trial, rank);
    }
    if (trial->fault) {
        plant_fault(trial);
        return;
    }
    for (size_t index = 0; index < count; index++)
        work_out_entry(trial, index);
    for (int rank = 0; rank < group_size; rank++)
        if (trial->parts[rank].target)
            work_out_result(trial, rank);
}

/* Running */

static void run_rank(struct engine *engine)
{
    for (int index = 0; index < batch_length; index++) {
        struct part *part = &batch[index].parts[engine->address.rank];
        part->work.is_collective = true;
        engine_submit(engine, &part->work);
        if (part->runs_ahead && index + 1 < batch_length)
            continue;
        while (part->dawdles && part->work.state != ENDED) {
            nap();
            advance(engine);
        }
        await_work(engine, &part->work);
    }
}

/* Copies a result that the engine allocated to where it is expected. False if a size is wrong. */
static bool collect(const struct trial *trial, int rank)
{
    const struct part *part = &trial->parts[rank];
    const struct work *work = &part->work;
    bool is_uneven = trial->form == UNEVEN;
    for (size_t nth = 0; is_uneven && part->target && nth < target_pieces(trial->movement); nth++)
        if (work->uneven.received[nth] != rows_from(trial, nth, rank))
            return false;
    if (work->signature.flags & UNSIZED && memcmp(work->learned, part->note, part->note->bytes))
        return false;
    if (work->owns_target && trial->movement != ALLTOALL)
        memcpy(part->target, work->step.target, part->target_bytes);
    char *at = part->target;
    for (int from = 0; work->owns_target && !work->step.target && from < group_size; from++) {
        struct piece piece = work->step.receives[from];
        at = (char *)memcpy(at, piece.data, piece.bytes) + piece.bytes;
    }
    return true;
}

static void check(const struct trial *trial, int rank)
{
    const struct part *part = &trial->parts[rank];
    int verdict = !trial->fault ? 0 : trial->fault >= LONG_NOTE ? IN_PYTHON : FAULTY;
    const char *wrong = (part->work.met & (FAULTY | IN_PYTHON)) != verdict  ? "wrong verdict"
                        : !trial->fault && !collect(trial, rank)            ? "wrong sizes"
                        : memcmp(part->memory, part->expected, part->bytes) ? "wrong bytes"
                                                                            : NULL;
    if (wrong)
        fprintf(stderr, "rank %d: form %d, movement %d, element %d, op %d, root %d, count %zu, "
                "fault %d, met %d\n", rank, trial->form, trial->movement, trial->element, trial->op,
                trial->root, trial->count, trial->fault, part->work.met);
    require(!wrong, wrong);
}

static void run_batch(void)
{
    run_ranks(run_rank);
    for (struct trial *trial = batch; trial < batch + batch_length; trial++) {
        for (int rank = 0; rank < group_size; rank++) {
            struct part *part = &trial->parts[rank];
            check(trial, rank);
            work_free(&part->work, group_size);
            free(part->memory);
            free(part->expected);
            free(part->note);
            free(part->counts);
            free(part->pieces);
            free(part->entries);
        }
        free(trial->parts);
    }
    batch_length = 0;
    batch_bytes = 0;
}

static void add(struct trial trial, size_t count, enum fault fault)
{
    trial.count = count;
    trial.fault = group_size > 1 ? fault : NO_FAULT;
    batch[batch_length] = trial;
    prepare(&batch[batch_length++]);
    if (batch_length == BATCH_TRIALS || batch_bytes > BATCH_BYTES)
        run_batch();
}

/* Chance alone would seldom reach the costly thresholds. */
static void add_call_past(enum threshold threshold)
{
    for (int attempt = 0; attempt < 1000; attempt++) {
        struct trial trial = draw_call(FIXED, (enum movement)(1 + below(MOVEMENT_COUNT - 1)));
        size_t count = first_past(threshold, &trial, LARGE_BYTES);
        /* The reference for a large scan takes time in the square of the ranks. */
        bool is_slow = group_size > 8 && is_scan(trial.movement) && threshold > SLICES;
        if (count && !is_slow && (threshold != SLICES || is_reduction(trial.movement))) {
            add(trial, count, NO_FAULT);
            return;
        }
    }
}

/* So that even the large groups, which take few random steps, make every call. */
static void add_every_call(void)
{
    for (enum movement m = BARRIER; m < MOVEMENT_COUNT; m++) {
        for (enum form form = FIXED; form <= (m >= GATHER ? UNEVEN : FIXED); form++) {
            struct trial trial = draw_call(form, m);
            add(trial, 1, NO_FAULT);
            add(trial, first_past(STOPS_RIDING, &trial, USUAL_BYTES), NO_FAULT);
            if (form == UNEVEN)
                add(trial, 2, WRONG_OUT);
        }
    }
    add(draw_call(MANY, ALLREDUCE), group_size <= 8, NO_FAULT);
    add(draw_call(MANY, BROADCAST), group_size <= 8, NO_FAULT);
}

/* Enough to fill a cluster's pipeline, and for ranks to read each other's memory. */
static void add_long_calls(void)
{
    enum movement first = engines->link->has_nodes ? ALLREDUCE : ALLGATHER;
    for (enum movement m = first; m < MOVEMENT_COUNT; m++) {
        struct trial trial = draw_call(m >= GATHER && one_in(2) ? UNEVEN : FIXED, m);
        size_t pieces = larger(source_pieces(m), target_pieces(m));
        add(trial, ((6 << 20) + below(1 << 20)) / pieces / larger(row_bytes(&trial), 1), NO_FAULT);
    }
}

void stress_collectives(long steps)
{
    /* The last two are the costliest, so only the run in shared memory forces them. */
    enum threshold end = engines->link->is_flat ? THRESHOLD_COUNT : FILLS_SLOT;
    for (enum threshold threshold = 0; threshold < end; threshold++)
        add_call_past(threshold);
    add_every_call();
    if (engines->local && group_size <= 4)
        add_long_calls();
    for (long step = 0; step < steps + steps / 2; step++) {
        struct trial trial =
            !one_in(3)  ? draw_call(FIXED, (enum movement)below(MOVEMENT_COUNT))
            : one_in(4) ? draw_call(MANY, one_in(2) ? ALLREDUCE : BROADCAST)
                        : draw_call(UNEVEN, (enum movement)(GATHER + below(4)));
        size_t count = trial.form == MANY ? 0 : draw_count(&trial);
        add(trial, count, one_in(8) ? draw_fault(&trial) : NO_FAULT);
    }
    run_batch();
}
