#include "channel.h"

#include <stdlib.h>

size_t channel_slots_offset(int rank, int size)
{
    size_t posts = sizeof(struct segment) + (size_t)size * sizeof(struct post[2]);
    return posts + (size_t)rank * 2 * SLOT_STRIDE;
}

bool channel_attach(struct channel *channel, void *memory, int rank, int size)
{
    *channel = (struct channel){
        .segment = memory,
        .slots = (char *)memory + channel_slots_offset(0, size),
        .rank = rank,
        .size = size,
        .inputs = calloc((size_t)size, sizeof(char *)),
    };
    return channel->inputs != NULL;
}

void channel_detach(struct channel *channel)
{
    free(channel->inputs);
    channel->inputs = NULL;
}

static void publish(struct channel *channel)
{
    uint64_t round = channel->round + 1;
    struct post *post = post_of(channel, channel->rank, round);
    const struct step *step = &channel->step;
    if (!(step->flags & (FAULTY | UNSIZED)) && step->block != 0)
        rounds_write(channel, round);
    if (!channel->agreed) {
        if (step->flags & NOTED)
            post->note = step->note;
        post->call_key = step->call_key;
        post->data_key = step->data_key;
        post->flags = step->flags;
    }
    atomic_store_explicit(&post->round, round, memory_order_release);
    channel->round = round;
    channel->published = true;
    channel->arrived = 0;
}

void channel_begin(struct channel *channel)
{
    channel->plan = rounds_plan(&channel->step, channel->size);
    channel->rounds_done = 0;
    channel->agreed = false;
    publish(channel);
}

bool channel_is_behind(const struct channel *channel, int rank)
{
    struct post *post = post_of(channel, rank, channel->round);
    return rank != channel->rank &&
           atomic_load_explicit(&post->round, memory_order_acquire) != channel->round;
}

/* Symmetric in the ranks, so that all reach the same verdict. */
static bool signatures_agree(struct channel *channel)
{
    const struct step *step = &channel->step;
    uint64_t flags = step->flags, data_key = step->data_key;
    bool sized = !(flags & UNSIZED);
    for (int rank = 0; rank < channel->size; rank++) {
        if (rank == channel->rank)
            continue;
        const struct post *post = post_of(channel, rank, channel->round);
        flags |= post->flags;
        if (post->call_key != step->call_key)
            return false;
        if (post->flags & UNSIZED)
            continue;
        if (sized && post->data_key != data_key)
            return false;
        data_key = post->data_key;
        sized = true;
    }
    channel->met = flags;
    return !(flags & FAULTY) && (flags & (UNSIZED | NOTED)) != UNSIZED;
}

enum status channel_advance(struct channel *channel)
{
    if (!channel->published)
        publish(channel);
    for (; channel->arrived < channel->size; channel->arrived++)
        if (channel_is_behind(channel, channel->arrived))
            return BLOCKED;
    if (!channel->agreed) {
        if (!signatures_agree(channel))
            return DIFFERENT;
        channel->agreed = true;
    }
    if (channel->step.flags & UNSIZED)
        return NEEDS_TARGET;
    if (channel->met & DEVICE)
        return ELSEWHERE;
    if (channel->step.block != 0)
        rounds_read(channel);
    channel->published = false;
    return ++channel->rounds_done == channel->plan.rounds ? DONE : MOVING;
}

const struct note *channel_note(const struct channel *channel)
{
    return &post_of(channel, channel->step.root, channel->round)->note;
}

void channel_provide(struct channel *channel, char *target, size_t block)
{
    channel->step.target = target;
    channel->step.block = block;
    channel->step.flags &= ~(uint64_t)UNSIZED;
    channel->plan = rounds_plan(&channel->step, channel->size);
}

void channel_break(struct channel *channel)
{
    atomic_store_explicit(&channel->segment->broken, 1, memory_order_release);
}
