#include "matcher.h"

static struct mailbox **bucket_of(const struct matcher *matcher, int peer, int tag)
{
    uint64_t key = ((uint64_t)(uint32_t)peer << 32 | (uint32_t)tag) * 0x9e3779b97f4a7c15u;
    return &matcher->buckets[(key >> 32) & (matcher->bucket_count - 1)];
}

static void insert(struct matcher *matcher, struct mailbox *mailbox)
{
    struct mailbox **bucket = bucket_of(matcher, mailbox->peer, mailbox->tag);
    mailbox->next = *bucket;
    *bucket = mailbox;
}

static bool grow(struct matcher *matcher)
{
    struct matcher old = *matcher;
    size_t count = larger(2 * old.bucket_count, 16);
    struct mailbox **buckets = calloc(count, sizeof *buckets);
    if (!buckets)
        return false;
    matcher->buckets = buckets;
    matcher->bucket_count = count;
    for (size_t index = 0; index < old.bucket_count; index++) {
        for (struct mailbox *mailbox = old.buckets[index], *next; mailbox; mailbox = next) {
            next = mailbox->next;
            insert(matcher, mailbox);
        }
    }
    free(old.buckets);
    return true;
}

struct mailbox *matcher_find(const struct matcher *matcher, int peer, int tag)
{
    struct mailbox *mailbox = matcher->count ? *bucket_of(matcher, peer, tag) : NULL;
    while (mailbox && (mailbox->peer != peer || mailbox->tag != tag))
        mailbox = mailbox->next;
    return mailbox;
}

struct mailbox *mailbox_of(struct matcher *matcher, int peer, int tag)
{
    struct mailbox *mailbox = matcher_find(matcher, peer, tag);
    if (mailbox || (matcher->count == matcher->bucket_count && !grow(matcher)) ||
        !(mailbox = malloc(sizeof *mailbox)))
        return mailbox;
    *mailbox = (struct mailbox){.peer = peer, .tag = tag};
    list_init(&mailbox->receives);
    list_init(&mailbox->messages);
    insert(matcher, mailbox);
    matcher->count++;
    return mailbox;
}

static struct half *first_receive(const struct mailbox *mailbox)
{
    if (!mailbox || list_is_empty(&mailbox->receives))
        return NULL;
    return OWNER(mailbox->receives.next, struct half, node);
}

struct half *matcher_take_receive(struct matcher *matcher, struct mailbox *mailbox)
{
    struct half *oldest = first_receive(mailbox);
    struct half *any =
        matcher->any_receives ? first_receive(matcher_find(matcher, ANY_PEER, mailbox->tag)) : NULL;
    if (any && (!oldest || any->number < oldest->number))
        oldest = any;
    if (oldest)
        matcher_remove_receive(matcher, oldest);
    return oldest;
}

static struct early_message *message_at(const struct mailbox *mailbox, struct node *node)
{
    return mailbox->peer == ANY_PEER ? OWNER(node, struct early_message, of_any)
                                     : OWNER(node, struct early_message, of_sender);
}

/* The node before which it belongs. */
static struct node *successor_in(struct mailbox *mailbox, const struct early_message *message)
{
    struct node *last = mailbox->messages.previous;
    if (!message->order || last == &mailbox->messages)
        return &mailbox->messages;
    if (!message_at(mailbox, last)->order || message_at(mailbox, last)->order > message->order)
        EACH(at, &mailbox->messages)
            if (!message_at(mailbox, at)->order || message_at(mailbox, at)->order > message->order)
                return at;
    return &mailbox->messages;
}

struct early_message *matcher_take_message(struct mailbox *mailbox)
{
    if (list_is_empty(&mailbox->messages))
        return NULL;
    struct early_message *message = message_at(mailbox, mailbox->messages.next);
    list_remove(&message->of_sender);
    list_remove(&message->of_any);
    return message;
}

void matcher_add_receive(struct matcher *matcher, struct mailbox *mailbox, struct half *receive)
{
    list_append(&mailbox->receives, &receive->node);
    matcher->any_receives += receive->peer == ANY_PEER;
}

void matcher_remove_receive(struct matcher *matcher, struct half *receive)
{
    list_remove(&receive->node);
    matcher->any_receives -= receive->peer == ANY_PEER;
}

bool matcher_add_message(struct matcher *matcher, struct mailbox *mailbox,
                         struct early_message *message)
{
    struct mailbox *any = mailbox_of(matcher, ANY_PEER, mailbox->tag);
    if (any) {
        list_append(successor_in(mailbox, message), &message->of_sender);
        list_append(successor_in(any, message), &message->of_any);
    }
    return any;
}

void matcher_free(struct matcher *matcher)
{
    for (size_t index = 0; index < matcher->bucket_count; index++) {
        for (struct mailbox *mailbox = matcher->buckets[index], *next; mailbox; mailbox = next) {
            next = mailbox->next;
            for (struct early_message *message; (message = matcher_take_message(mailbox));)
                free(message);
            free(mailbox);
        }
    }
    free(matcher->buckets);
    *matcher = (struct matcher){0};
}
