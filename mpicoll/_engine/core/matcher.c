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

/* The wider ones first, so that none is missing if memory runs out. */
RARE static struct mailbox *new_mailbox(struct matcher *matcher, int peer, int tag)
{
    struct mailbox made = {.peer = peer, .tag = tag}, *mailbox;
    if (peer != ANY_PEER && tag != ANY_TAG) {
        if (!(made.wider[OF_TAG] = mailbox_of(matcher, ANY_PEER, tag)) ||
            (tag <= LAST_TAG && (!(made.wider[OF_PEER] = mailbox_of(matcher, peer, ANY_TAG)) ||
                                 !(made.wider[OF_ALL] = mailbox_of(matcher, ANY_PEER, ANY_TAG)))))
            return NULL;
    }
    if ((matcher->count == matcher->bucket_count && !grow(matcher)) ||
        !(mailbox = malloc(sizeof *mailbox)))
        return NULL;
    *mailbox = made;
    mailbox->wider[OF_BOTH] = mailbox;
    list_init(&mailbox->receives);
    list_init(&mailbox->messages);
    insert(matcher, mailbox);
    matcher->count++;
    return mailbox;
}

struct mailbox *mailbox_of(struct matcher *matcher, int peer, int tag)
{
    struct mailbox *mailbox = matcher_find(matcher, peer, tag);
    return mailbox ? mailbox : new_mailbox(matcher, peer, tag);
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
    for (int scope = OF_TAG; matcher->any_receives && scope < SCOPES; scope++) {
        struct half *any = first_receive(mailbox->wider[scope]);
        if (any && (!oldest || any->number < oldest->number))
            oldest = any;
    }
    if (oldest)
        matcher_remove_receive(matcher, oldest);
    return oldest;
}

static struct early_message *message_at(const struct mailbox *mailbox, struct node *node)
{
    int scope = (mailbox->peer == ANY_PEER) * OF_TAG + (mailbox->tag == ANY_TAG) * OF_PEER;
    return OWNER(node - scope, struct early_message, nodes);
}

/* The node before which it belongs: the end, unless it is put back. */
static struct node *successor_in(struct mailbox *mailbox, const struct early_message *message)
{
    struct node *last = mailbox->messages.previous;
    if (last != &mailbox->messages && message_at(mailbox, last)->order > message->order)
        EACH(at, &mailbox->messages)
            if (message_at(mailbox, at)->order > message->order)
                return at;
    return &mailbox->messages;
}

struct early_message *matcher_first_message(struct mailbox *mailbox)
{
    return list_is_empty(&mailbox->messages) ? NULL : message_at(mailbox, mailbox->messages.next);
}

void matcher_remove_message(struct early_message *message)
{
    for (int scope = 0; scope < SCOPES; scope++)
        list_remove(&message->nodes[scope]);
}

static bool is_wide(const struct half *receive)
{
    return receive->peer == ANY_PEER || receive->tag == ANY_TAG;
}

void matcher_add_receive(struct matcher *matcher, struct mailbox *mailbox, struct half *receive)
{
    list_append(&mailbox->receives, &receive->node);
    matcher->any_receives += is_wide(receive);
}

void matcher_remove_receive(struct matcher *matcher, struct half *receive)
{
    list_remove(&receive->node);
    matcher->any_receives -= is_wide(receive);
}

void matcher_add_message(struct mailbox *mailbox, struct early_message *message)
{
    for (int scope = 0; scope < SCOPES; scope++) {
        message->nodes[scope] = (struct node){0};
        if (mailbox->wider[scope])
            list_append(successor_in(mailbox->wider[scope], message), &message->nodes[scope]);
    }
}

void matcher_free(struct matcher *matcher)
{
    for (size_t index = 0; index < matcher->bucket_count; index++) {
        for (struct mailbox *mailbox = matcher->buckets[index], *next; mailbox; mailbox = next) {
            next = mailbox->next;
            for (struct early_message *message; (message = matcher_first_message(mailbox));) {
                matcher_remove_message(message);
                free(message);
            }
            free(mailbox);
        }
    }
    free(matcher->buckets);
    *matcher = (struct matcher){0};
}
