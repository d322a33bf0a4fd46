/* The link between the ranks of one node. */
#ifndef MPICOLL_SHM_H
#define MPICOLL_SHM_H

#include "link.h"

enum { MOST_LOCAL_RANKS = 2048 };

/* Where a rank's part of the segment starts. With rank = size, the size of the segment. */
size_t shm_offset(int rank, int size);

/* `segment` is zeroed, page-aligned, and shared by all ranks. NULL when out of memory. */
struct link *shm_link(void *segment, int rank, int size);

/* From now on no rank starts a meeting or sends a packet. */
void shm_break(struct link *link);

/* Whether the current meeting or round is seen to wait for this rank. */
bool shm_is_behind(const struct link *link, int rank);

#endif
