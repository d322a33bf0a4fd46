/* Bursts of messages. Each must reach the receive that MPI's rules of order give it. */
#include "stress.h"

enum {
    /* More than an inbox has cells, and in all more than its ring holds, so both wrap around. */
    MESSAGES = 700,
    /* The least that an engine has, so that it soon runs out. */
    CREDIT_BYTES = 320 << 10,
    UNTOUCHED = 0xa5,
};

enum pattern { ANY_PAIRS, ALL_TO_ONE, ONE_TO_ONE, PATTERN_COUNT };

/* Who the receives on a tag are from. On the last, named ranks at first and then any. */
enum { NAMED_TAG, OTHER_NAMED_TAG, OPEN_TAG, MIXED_TAG, TAG_COUNT };

static struct message {
    int from, to, tag;
    struct piece payload;
    char *out; /* a byte longer than the payload, to show a stray write */
    struct note *note;
    struct work send, receive;
    bool is_misfit, is_claimed;
} messages[MESSAGES];

#define EACH_MESSAGE(message)                                                                    \
    for (struct message *message = messages; message < messages + MESSAGES; message++)

/* When a rank posts its receives: before its sends, among them, or once no send can get further. */
static enum timing { EARLY, AMONG, LATE, TIMING_COUNT } timing;
static uint64_t packets_sent[MOST_RANKS][MOST_RANKS];

static size_t eager_bytes(int from, int to)
{
    struct link *link = engines[from].link;
    return link->moves->carrier(link, &to)->eager_bytes;
}

static size_t draw_bytes(size_t eager)
{
    return one_in(50)   ? below(600 << 10)
           : one_in(10) ? eager - below(64) + 1
           : one_in(3)  ? below(2 * eager)
                        : below(160); /* about what a cell holds */
}

static void prepare(struct message *message, int from, int to)
{
    size_t bytes = draw_bytes(eager_bytes(from, to));
    *message = (struct message){from, to, (int)below(TAG_COUNT), {zeroed(bytes), bytes}};
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        uint64_t word = random_word();
        memcpy(message->payload.data + at, &word, smaller(sizeof word, bytes - at));
    }
    message->note = new_note(UINT8, bytes, 16);
    message->send = (struct work){.form = MESSAGE, .note = message->note};
    message->send.message.send =
        (struct half){.peer = to, message->tag, WAITING, .stream.piece = message->payload};

    struct work *receive = &message->receive;
    bool is_any = message->tag == OPEN_TAG ||
                  (message->tag == MIXED_TAG && message >= messages + MESSAGES / 2);
    *receive = (struct work){.form = MESSAGE, .has_out = !is_any && one_in(2)};
    receive->message.receive =
        (struct half){.peer = is_any ? ANY_PEER : from, message->tag, WAITING};
    if (receive->has_out) {
        message->is_misfit = one_in(10);
        message->out = memset(zeroed(bytes + 1), UNTOUCHED, bytes + 1);
        receive->signature.data_key = note_key(message->note) + message->is_misfit;
        receive->message.receive.stream.piece = (struct piece){message->out, bytes};
    }
}

static void barrier(struct engine *engine)
{
    struct work work = {.is_collective = true};
    engine_submit(engine, &work);
    await_work(engine, &work);
}

/* With no receive posted, the sends that have ended are those that had credit. */
static void check_credit(struct engine *engine)
{
    size_t spent[MOST_RANKS] = {0};
    int rank = engine->address.rank;
    EACH_MESSAGE(message) {
        if (message->from != rank || message->to == rank)
            continue;
        while (message->send.state != ENDED && message->send.message.send.stage != OFFERED)
            advance(engine);
        /* Less than a quarter can be owed from earlier bursts. */
        bool has_credit = spent[message->to] + message->payload.bytes < CREDIT_BYTES / 4;
        if (message->send.state == ENDED)
            spent[message->to] += message->payload.bytes + message->note->bytes;
        else
            require(!has_credit || message->note->bytes + message->payload.bytes >
                                       eager_bytes(rank, message->to),
                    "credit has not come back");
        require(spent[message->to] <= CREDIT_BYTES, "more was sent than there is credit for");
    }
}

/* Until no packet is on its way, so that the next burst starts with all credit that is due. */
static void settle(struct engine *engine)
{
    int rank = engine->address.rank;
    uint64_t sent, received;
    while (!list_is_empty(&engine->busy_peers))
        advance(engine);
    for (int peer = 0; peer < group_size; peer++)
        packet_counts(engine, peer, &packets_sent[rank][peer], &received);
    barrier(engine);
    while (engine_take_in(engine, true))
        continue;
    /* Only MPI has packets under way, and the engine counts them for the same reason. */
    for (int peer = 0; peer < group_size; peer++) {
        while (packet_counts(engine, peer, &sent, &received), received < packets_sent[peer][rank])
            advance(engine);
        require(received == packets_sent[peer][rank], "packets are miscounted");
    }
}

static void run_rank(struct engine *engine)
{
    int rank = engine->address.rank;
    EACH_MESSAGE(message)
        if (message->to == rank && timing == EARLY)
            engine_submit(engine, &message->receive);
    EACH_MESSAGE(message) {
        if (message->to == rank && timing == AMONG)
            engine_submit(engine, &message->receive);
        if (message->from == rank)
            engine_submit(engine, &message->send);
        if (message->to == rank && message->payload.bytes % 4 == 0)
            advance(engine);
    }
    if (timing == LATE) {
        check_credit(engine);
        barrier(engine);
        EACH_MESSAGE(message)
            if (message->to == rank)
                engine_submit(engine, &message->receive);
    }
    EACH_MESSAGE(message) {
        if (message->to == rank)
            await_work(engine, &message->receive);
        if (message->from == rank)
            await_work(engine, &message->send);
    }
    settle(engine);
}

/* The oldest message, from the rank that this receive names, that no earlier receive has got. */
static const struct message *claim(const struct message *receiver)
{
    EACH_MESSAGE(message) {
        if (!message->is_claimed && message->from == receiver->receive.message.receive.peer &&
            message->to == receiver->to && message->tag == receiver->tag) {
            message->is_claimed = true;
            return message;
        }
    }
    return NULL;
}

static void check(const struct message *receiver)
{
    const struct work *work = &receiver->receive;
    const struct message *sent = claim(receiver);
    require(sent, "a message came that was not sent");
    require(sent == receiver || receiver->tag >= OPEN_TAG, "a message came from the wrong rank");
    require(work->message.is_misfit == receiver->is_misfit, "wrong verdict on an `out`");
    size_t bytes = sent->payload.bytes;
    if (!work->has_out || receiver->is_misfit)
        require(!memcmp(work->learned, sent->note, sent->note->bytes), "wrong note");
    if (!receiver->is_misfit)
        require(!memcmp(work->has_out ? receiver->out : work->step.target, sent->payload.data,
                        bytes), "wrong bytes in a message");
    for (size_t at = receiver->is_misfit ? 0 : bytes; work->has_out && at <= bytes; at++)
        require((uint8_t)receiver->out[at] == UNTOUCHED, "a stray write");
}

void stress_messages(long steps)
{
    for (int rank = 0; rank < group_size; rank++)
        engines[rank].credit = CREDIT_BYTES;
    int sender = random_rank(), receiver = (sender + 1) % group_size;
    for (long step = 0; step < TIMING_COUNT * PATTERN_COUNT + steps; step++) {
        enum pattern pattern = (enum pattern)(step % PATTERN_COUNT);
        timing = (enum timing)(step / PATTERN_COUNT % TIMING_COUNT);
        EACH_MESSAGE(message) {
            int from = pattern == ONE_TO_ONE ? sender : random_rank();
            prepare(message, from, pattern == ANY_PAIRS ? random_rank() : receiver);
        }
        run_ranks(run_rank);
        EACH_MESSAGE(message)
            check(message);
        EACH_MESSAGE(message) {
            work_free(&message->send, group_size);
            work_free(&message->receive, group_size);
            free(message->payload.data);
            free(message->out);
            free(message->note);
        }
    }
}
