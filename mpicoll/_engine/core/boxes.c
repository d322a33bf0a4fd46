#include "boxes.h"

#include "copy.h"

/* A box as loops over runs of bytes, the innermost first. */
struct loops {
    char *data;
    size_t run, bytes;
    int depth;
    size_t counts[MOST_AXES];
    ptrdiff_t steps[MOST_AXES];
};

enum direction { PACK, UNPACK, WITHIN };

static char *corner_of(const struct field *field, const int64_t *box)
{
    char *data = field->data;
    for (int axis = 0; axis < field->axes; axis++)
        data += box[axis] * field->strides[axis];
    return data;
}

static void find_loops(struct loops *loops, const struct field *field, const int64_t *box)
{
    size_t run = field->itemsize, bytes = run;
    int depth = 0;
    loops->counts[0] = 1, loops->steps[0] = 0;
    for (int axis = field->ndim - 1; axis >= 0; axis--) {
        size_t count = (size_t)(axis < field->axes ? box[field->axes + axis] : field->shape[axis]);
        ptrdiff_t step = field->strides[axis];
        bytes *= count;
        if (count == 1)
            continue;
        if (!depth && step == (ptrdiff_t)run)
            run *= count;
        else if (depth && step == (ptrdiff_t)loops->counts[depth - 1] * loops->steps[depth - 1])
            loops->counts[depth - 1] *= count;
        else
            loops->counts[depth] = count, loops->steps[depth++] = step;
    }
    loops->data = corner_of(field, box);
    loops->run = run, loops->bytes = bytes, loops->depth = depth;
}

#define EACH_RUN(copy, bytes)                                                                    \
    for (; count; count--, to += to_step, from += from_step)                                     \
        copy(to, from, bytes);                                                                   \
    break

/* Across the last axis a run is a cell or two, for which a call would cost the most. */
static void copy_runs(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step,
                      size_t count, size_t run)
{
    switch (run) {
    case 1: EACH_RUN(memcpy, 1);
    case 2: EACH_RUN(memcpy, 2);
    case 4: EACH_RUN(memcpy, 4);
    case 8: EACH_RUN(memcpy, 8);
    case 16: EACH_RUN(memcpy, 16);
    default: EACH_RUN(copy_cached, run);
    }
}

/* `bytes` of the box from `at`. `other` is flat memory; or for WITHIN, the target's corner. */
static inline void move(const struct loops *loops, enum direction direction, size_t at, char *other,
                        size_t bytes)
{
    size_t run = loops->run, places[MOST_AXES], before = at ? at / run : 0;
    size_t within = at - before * run;
    ptrdiff_t offset = 0, step = loops->steps[0];
    places[0] = 0;
    for (int level = 0; level < loops->depth; level++) {
        places[level] = before ? before % loops->counts[level] : 0;
        before = before ? before / loops->counts[level] : 0;
        offset += (ptrdiff_t)places[level] * loops->steps[level];
    }
    for (;;) {
        size_t count = loops->counts[0] - places[0], length = run;
        if (within || bytes < run)
            count = 1, length = smaller(run - within, bytes);
        else if (count * run > bytes)
            count = bytes / run;
        char *own = loops->data + offset + within;
        if (direction == PACK)
            copy_runs(other, (ptrdiff_t)run, own, step, count, length);
        else if (direction == UNPACK)
            copy_runs(own, step, other, (ptrdiff_t)run, count, length);
        else
            copy_runs(other + offset, step, own, step, count, length);
        if (!(bytes -= count * length))
            return;
        other += direction == WITHIN ? 0 : count * length;
        within = 0;
        places[0] += count, offset += (ptrdiff_t)count * step;
        for (int level = 0; places[level] == loops->counts[level]; level++) {
            offset += loops->steps[level + 1] - (ptrdiff_t)places[level] * loops->steps[level];
            places[level] = 0, places[level + 1]++;
        }
    }
}

static inline void go_on(const struct field *field, struct walk *walk, enum direction direction,
                         char *flat, size_t bytes)
{
    struct loops loops;
    while (bytes) {
        find_loops(&loops, field, walk->box);
        size_t part = smaller(loops.bytes - walk->at, bytes);
        move(&loops, direction, walk->at, flat, part);
        flat += part, bytes -= part;
        if ((walk->at += part) == loops.bytes)
            *walk = (struct walk){walk->box + 2 * field->axes, 0};
    }
}

APART STRAIGHT void boxes_pack(const struct field *field, struct walk *walk, char *to, size_t bytes)
{
    go_on(field, walk, PACK, to, bytes);
}

APART STRAIGHT void boxes_unpack(const struct field *field, struct walk *walk, const char *from,
                                 size_t bytes)
{
    go_on(field, walk, UNPACK, (char *)(uintptr_t)from, bytes);
}

APART STRAIGHT void box_copy(const struct field *field, const int64_t *to, const int64_t *from)
{
    struct loops loops;
    find_loops(&loops, field, from);
    if (loops.bytes)
        move(&loops, WITHIN, 0, corner_of(field, to), loops.bytes);
}
