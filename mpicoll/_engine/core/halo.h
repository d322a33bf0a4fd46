/* A halo exchange: a collective in the group's order, in which a rank hears only its neighbours. */
#ifndef MPICOLL_HALO_H
#define MPICOLL_HALO_H

#include "boxes.h"
#include "link.h"

/* Which cells go where. grid_layout.py writes it. */
struct halo_table {
    uint64_t key; /* of the grid and the widths; 0 on a rank whose arguments are bad */
    int64_t rank, size, axes, neighbours, copies;
    /* The array's length on each axis; a `face_table` for each neighbour; and for each copy within
     * this rank, the box that is written and the one that is read. */
    int64_t words[];
};

struct face_table {
    int64_t rank, cells_out, cells_in, boxes_out, boxes_in;
    int64_t boxes[];
};

struct engine;
struct work;

/* FINISHED with FAULTY in `work->met`, and nothing written, if some neighbour differs. An inner
 * work leaves `met` alone. */
enum status run_halo(struct engine *, struct work *);
/* For a FACE packet. */
void halo_take(struct engine *, const struct packet *);
void halo_free(struct engine *);

/* Of the last exchange: the neighbours that differed, into room for all ranks; and how many
 * exchanges had failed here before it, since the last collective of another kind. */
size_t halo_dissenters(const struct engine *, int *ranks, uint64_t *failures);
/* A neighbour whose face shows that it has made another call than this rank, or -1; and the number
 * of the call in which they differ. */
int halo_stray(const struct engine *, bool turn_is_exchange, uint64_t *number);

#endif
