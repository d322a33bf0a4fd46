/* What the parts of the stress test share. Only the main thread draws random numbers. */
#ifndef STRESS_H
#define STRESS_H

#include <stdio.h>

#include "engine.h"

enum { MOST_RANKS = 320 };

extern int group_size;
extern struct engine engines[MOST_RANKS];

uint64_t random_word(void);
static inline size_t below(size_t limit) { return random_word() % limit; }
static inline bool one_in(size_t count) { return below(count) == 0; }
static inline int random_rank(void) { return (int)below((size_t)group_size); }

void require(bool holds, const char *what);
void *zeroed(size_t bytes);
/* Of `length` elements in a row. One that is too long to ride needs `bytes` to say so. */
struct note *new_note(enum element, size_t length, size_t bytes);

/* Runs a thread for each rank, to its end. */
void run_ranks(void (*run_rank)(struct engine *));
void nap(void);
/* Polls for a moment, and ends any work that is held, as Python would. */
void advance(struct engine *);
void await_work(struct engine *, const struct work *);

void stress_collectives(long steps);
void stress_messages(long steps);

/* fake_mpi.c. A rank's communicator is its own number. */
void fake_mpi_start(void);
bool fake_mpi_is_quiet(void);

#endif
