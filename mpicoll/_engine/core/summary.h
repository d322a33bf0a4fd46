/* What some ranks have posted to a meeting, in the form in which it crosses the network: their
 * merged signature, and their bodies end to end or folded into one. */
#ifndef MPICOLL_SUMMARY_H
#define MPICOLL_SUMMARY_H

#include "signature.h"

enum {
    SUMMARY_BYTES = 4096 + 128, /* of all the bodies of a sound call, but for a root's */
    LONGEST_SUMMARY = 3 * SUMMARY_BYTES + LONGEST_RIDING_NOTE,
};

/* Each body has one of these before it, and is padded to their size. */
struct label {
    alignas(16) int32_t rank;
    uint32_t bytes;
};

struct summary {
    struct signature signature;
    alignas(16) char bodies[LONGEST_SUMMARY];
};

static inline size_t labelled(size_t bytes)
{
    return bytes ? sizeof(struct label) + round_up(bytes, 16) : 0;
}

static inline char *summary_first_body(struct summary *summary)
{
    return summary->bodies + sizeof(struct label);
}

/* With no bodies yet. */
static inline void summary_start(struct summary *summary, const struct signature *signature,
                                 const struct reducer *fold)
{
    summary->signature = *signature;
    summary->signature.flags |= fold ? FOLDS : 0;
    summary->signature.body_bytes = 0;
}

/* Returns where the body lies. */
static inline char *summary_label(struct summary *summary, int rank, size_t bytes)
{
    char *at = summary->bodies + summary->signature.body_bytes;
    if (bytes)
        memcpy(at, &(struct label){rank, (uint32_t)bytes}, sizeof(struct label));
    summary->signature.body_bytes += (uint32_t)labelled(bytes);
    return at + sizeof(struct label);
}

/* Drops all bodies once no data will move. Only ranks that differ can overfill it. */
static inline bool summary_takes(struct summary *summary, size_t bytes)
{
    struct signature *all = &summary->signature;
    if (all->body_bytes + bytes > LONGEST_SUMMARY)
        all->flags |= FAULTY;
    if (all->flags & (FAULTY | IN_PYTHON))
        all->body_bytes = 0;
    return bytes && !(all->flags & (FAULTY | IN_PYTHON));
}

/* In the same order on both sides, for the same bits. */
static inline void summary_fold(struct summary *summary, const struct reducer *fold,
                                const char *theirs, bool is_from_lower)
{
    char *mine = summary_first_body(summary);
    fold->combine(mine, is_from_lower ? theirs : mine, is_from_lower ? mine : theirs,
                  ((const struct label *)(const void *)summary->bodies)->bytes);
}

/* One more rank's body. Its signature has been merged. */
static inline void summary_add(struct summary *summary, const struct reducer *fold, int rank,
                               const char *body, size_t bytes)
{
    if (!summary_takes(summary, labelled(bytes)))
        return;
    if (fold && summary->signature.body_bytes)
        summary_fold(summary, fold, body, false);
    else
        memcpy(summary_label(summary, rank, bytes), body, bytes);
}

static inline void summary_merge(struct summary *summary, const struct reducer *fold,
                                 struct summary *other, bool is_from_lower)
{
    uint32_t bytes = other->signature.body_bytes;
    signature_merge(&summary->signature, &other->signature);
    if (!summary_takes(summary, bytes))
        return;
    if (fold) {
        summary_fold(summary, fold, summary_first_body(other), is_from_lower);
    } else {
        memcpy(summary->bodies + summary->signature.body_bytes, other->bodies, bytes);
        summary->signature.body_bytes += bytes;
    }
}

/* Notes where each rank's body lies. A folded one counts as rank 0's. */
static inline void index_bodies(const char *bodies, size_t bytes, uint16_t flags,
                                const char **places)
{
    for (size_t at = 0; at < bytes;) {
        const struct label *label = (const void *)(bodies + at);
        places[flags & FOLDS ? 0 : label->rank] = (const char *)(label + 1);
        at += labelled(label->bytes);
    }
}

#endif
