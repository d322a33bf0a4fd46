/* Small things that every part of the core uses. The core knows nothing of Python. */
#ifndef MPICOLL_COMMON_H
#define MPICOLL_COMMON_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { LINE = 64 };

/* A small call is bound by its jumps. So the compiler is to make its road one straight function,
 * without what a healthy call never needs, or only a longer one. */
#define STRAIGHT __attribute__((flatten))
#define RARE __attribute__((cold, noinline))
#define APART __attribute__((noinline))

/* What a poll achieved. Nothing in the core waits: its caller polls again. */
enum status { BLOCKED, MOVED, FINISHED };

struct piece {
    char *data;
    size_t bytes;
};

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t round_down(size_t a, size_t unit) { return a / unit * unit; }
static inline size_t round_up(size_t a, size_t unit) { return round_down(a + unit - 1, unit); }

/* At most `most` bytes of the piece, from `at`. */
static inline struct piece part_of(struct piece piece, size_t at, size_t most)
{
    if (at >= piece.bytes)
        return (struct piece){NULL, 0};
    return (struct piece){piece.data + at, smaller(most, piece.bytes - at)};
}

static inline bool overlap(struct piece a, struct piece b)
{
    uintptr_t first = (uintptr_t)a.data, second = (uintptr_t)b.data;
    return a.bytes && b.bytes && first < second + b.bytes && second < first + a.bytes;
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A circular list, whose head is a node too. A node that is in no list has no `next`. */
struct node {
    struct node *previous, *next;
};

#define OWNER(node, type, field) ((type *)(void *)((char *)(node) - offsetof(type, field)))
/* The body may remove the node that it is given. */
#define EACH(at, list)                                                                           \
    for (struct node *at = (list)->next, *at##_next = at->next; at != (list);                    \
         at = at##_next, at##_next = at->next)

static inline void list_init(struct node *list) { list->previous = list->next = list; }
static inline bool list_is_empty(const struct node *list) { return list->next == list; }

static inline void list_append(struct node *list, struct node *node)
{
    *node = (struct node){list->previous, list};
    list->previous = list->previous->next = node;
}

static inline void list_remove(struct node *node)
{
    if (node->next) {
        node->previous->next = node->next;
        node->next->previous = node->previous;
        node->next = NULL;
    }
}

/* Algorithms are coroutines: a poll goes on at the line where the last one returned. Local
 * variables do not survive AWAIT, YIELD or RUN. */
#define BEGIN(line)                                                                              \
    int *const resume_at = &(line);                                                              \
    enum status so_far = BLOCKED;                                                                \
    switch (*resume_at) {                                                                        \
    case 0:                                                                                      \
        so_far = MOVED;
#define RESUME_HERE                                                                              \
    *resume_at = __LINE__;                                                                       \
    __attribute__((fallthrough));                                                                \
    case __LINE__:
#define AWAIT(condition)                                                                         \
    do {                                                                                         \
        RESUME_HERE if (!(condition)) return so_far;                                             \
        so_far = MOVED;                                                                          \
    } while (0)
/* Lets the caller look at signals and other groups in a long transfer. */
#define YIELD()                                                                                  \
    do {                                                                                         \
        *resume_at = __LINE__;                                                                   \
        return MOVED;                                                                            \
    case __LINE__:                                                                               \
        so_far = MOVED;                                                                          \
    } while (0)
#define RUN(coroutine)                                                                           \
    do {                                                                                         \
        RESUME_HERE;                                                                             \
        enum status inner = (coroutine);                                                         \
        if (inner != FINISHED)                                                                   \
            return inner == MOVED ? MOVED : so_far;                                              \
        so_far = MOVED;                                                                          \
    } while (0)
#define FINISH() return (*resume_at = 0, FINISHED)
#define END                                                                                      \
    }                                                                                            \
    FINISH()

#endif
