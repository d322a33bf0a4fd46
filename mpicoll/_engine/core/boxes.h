/* Copies out of and into boxes of an array of any strides. A box is read in C order. */
#ifndef MPICOLL_BOXES_H
#define MPICOLL_BOXES_H

#include "common.h"

enum { MOST_AXES = 64 };

/* A box is a start for each of the first `axes`, and then a length for each. It is never empty, and
 * has all of any later axis. */
struct field {
    char *data;
    size_t itemsize;
    int axes, ndim;
    const int64_t *shape, *strides;
};

/* A place in a list of boxes. */
struct walk {
    const int64_t *box;
    size_t at;
};

/* Each goes on for that many bytes, through as many boxes as it takes. */
void boxes_pack(const struct field *, struct walk *, char *to, size_t bytes);
void boxes_unpack(const struct field *, struct walk *, const char *from, size_t bytes);

/* Between two boxes of one shape that do not meet. */
void box_copy(const struct field *, const int64_t *to, const int64_t *from);

#endif
