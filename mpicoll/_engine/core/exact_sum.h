/* Sums with no rounding. A sum is a row of int64 words, and adding two rows word by word adds the
 * sums, so an allreduce of them does not depend on its order.
 *
 * The first word counts the ranks that had NaN or an infinity. The others are digits to base 2^32,
 * which may be negative, and have room for carries. */
#ifndef MPICOLL_EXACT_SUM_H
#define MPICOLL_EXACT_SUM_H

#include <stdint.h>

#include "kernels.h"

/* In place of an element. */
enum { LONG_DOUBLE = ELEMENT_COUNT };

/* The powers of 2^32 that the first and the last digit stand for. */
struct window {
    int low, high;
};

/* It holds any sum of any type but long double. */
enum { LOWEST_DIGIT = -34, HIGHEST_DIGIT = 33 };

static inline size_t words_in(struct window window)
{
    return (size_t)(window.high - window.low + 2);
}

/* Aligned values, of which those in a row lie end to end. */
struct table {
    const char *data;
    int element;
    size_t itemsize, rows, columns, row_bytes;
};

/* One that holds any sum of these values. With none but zeros, `high` is below `low`. */
struct window exact_window(const char *data, int element, size_t itemsize, size_t count);

/* Adds each column to a sum of its own. */
void exact_add(int64_t *sums, struct window, const struct table *);

/* The nearest double, ties to even. It uses the sum up. */
double exact_round(int64_t *sum, struct window);

#endif
