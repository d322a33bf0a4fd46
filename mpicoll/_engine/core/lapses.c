/* Receives whose wait has timed out, so that a program which polls loses no message.
 *
 * Such a receive has LAPSED. It takes its message into memory of its own, and ends only once the
 * program has CLAIMED it by asking again. If it is DROPPED instead, the message is put back. A loop
 * makes its next receive just before it drops the last, so a new one with that tag is deferred
 * until it is waited for; and for as long as a dropped one's message is still on its way. */
#include "engine.h"

/* The receive's own tag becomes that of its message. */
static int asked_tag(const struct work *work) { return work->message.send.tag; }

/* Of the receives that may want the same messages: once any has asked for ANY_TAG, all of the
 * program's. NULL only if nothing was ever counted there. */
static struct mailbox *counts_of(const struct engine *engine, const struct work *work)
{
    bool is_pooled = engine->matcher.has_any_tag && asked_tag(work) <= LAST_TAG;
    return matcher_find(&engine->matcher, ANY_PEER, is_pooled ? ANY_TAG : asked_tag(work));
}

static void recount(struct mailbox *counts, enum claim before, enum claim claim)
{
    counts->lapsed += (size_t)((claim == LAPSED) - (before == LAPSED));
    counts->dropped += (size_t)((claim == DROPPED) - (before == DROPPED));
}

static void set_claim(struct engine *engine, struct work *work, enum claim claim)
{
    enum claim before = work->message.claim;
    int tag = asked_tag(work);
    recount(matcher_find(&engine->matcher, ANY_PEER, tag), before, claim);
    if (tag != ANY_TAG && tag <= LAST_TAG)
        recount(matcher_find(&engine->matcher, ANY_PEER, ANY_TAG), before, claim);
    engine->unclaimed += (size_t)((claim != CLAIMED) - (before != CLAIMED));
    work->message.claim = claim;
}

/* Posts the deferred receives that count with this one. If it `insists`, those up to itself. */
static void resume(struct engine *engine, const struct work *work, bool insists)
{
    const struct mailbox *counts = counts_of(engine, work);
    if (counts->dropped || (counts->lapsed && !insists))
        return;
    EACH(at, &engine->deferred) {
        struct work *next = OWNER(at, struct work, message.receive.node);
        if (counts_of(engine, next) != counts)
            continue;
        list_remove(at);
        next->message.is_deferred = false;
        message_post_receive(engine, &next->message.receive);
        if (insists && next == work)
            break;
    }
}

APART bool message_vacate(struct engine *engine, struct work *work)
{
    struct half *receive = &work->message.receive;
    struct stream *stream = &receive->stream;
    if (!stream->piece.bytes)
        return true;
    if (stream->wave && !stream->staged)
        return false;
    char *own = allocate_result(stream->piece.bytes);
    size_t filled = receive->stage == COMPLETE ? stream->piece.bytes : stream->done;
    if (!own) {
        engine->link->failure = NO_MEMORY;
        return false;
    }
    if (filled)
        copy_cached(own, stream->piece.data, filled);
    work->message.out = stream->piece.data;
    stream->piece.data = own;
    return true;
}

APART void message_fill_out(struct work *work)
{
    struct piece *payload = &work->message.receive.stream.piece;
    copy_cached(work->message.out, payload->data, payload->bytes);
    free(payload->data);
    payload->data = work->message.out;
    work->message.out = NULL;
}

bool message_lapse(struct engine *engine, struct work *work)
{
    const struct half *receive = &work->message.receive;
    bool fills_out = receive->stage > WAITING && !work->owns_target && !work->message.out;
    if (work->state != RUNNING || engine->is_stopped || engine->link->failure ||
        (fills_out && !message_vacate(engine, work)))
        return false;
    if (!mailbox_of(&engine->matcher, ANY_PEER, asked_tag(work)) ||
        !mailbox_of(&engine->matcher, ANY_PEER, ANY_TAG)) {
        engine->link->failure = NO_MEMORY;
        return false;
    }
    set_claim(engine, work, LAPSED);
    return true;
}

void message_claim(struct engine *engine, struct work *work)
{
    if (work->message.claim != LAPSED)
        return;
    set_claim(engine, work, CLAIMED);
    message_conclude(engine, work);
    resume(engine, work, false);
}

bool message_drop(struct engine *engine, struct work *work)
{
    if (work->message.claim != LAPSED || work->message.is_misfit) {
        message_claim(engine, work);
        return false;
    }
    if (work->message.receive.stage == WAITING) {
        message_cancel_receive(engine, work); /* which claims it, so that it ends */
        return true;
    }
    set_claim(engine, work, DROPPED);
    if (work->message.receive.stage == COMPLETE)
        message_put_back(engine, work);
    return true;
}

APART void message_put_back(struct engine *engine, struct work *work)
{
    struct half *receive = &work->message.receive;
    struct packet packet = {WHOLE, receive->flags | IS_PUT_BACK, receive->peer, receive->tag,
                            .value = work->message.order};
    matcher_find(&engine->matcher, receive->peer, receive->tag)->received--;
    set_claim(engine, work, CLAIMED);
    message_arrive(engine, &packet, work->learned, receive->stream.piece.data);
    receive->stage = ABSENT;
    message_conclude(engine, work);
    resume(engine, work, false);
}

bool message_defer(struct engine *engine, struct work *work)
{
    const struct mailbox *counts = counts_of(engine, work);
    work->message.is_deferred = counts && counts->lapsed + counts->dropped;
    if (work->message.is_deferred)
        list_append(&engine->deferred, &work->message.receive.node);
    return work->message.is_deferred;
}

void message_insist(struct engine *engine, struct work *work)
{
    if (work->message.is_deferred)
        resume(engine, work, true);
}
