/* The link between the ranks of one node. */
#ifndef MPICOLL_SHM_H
#define MPICOLL_SHM_H

#include "link.h"

enum { MOST_LOCAL_RANKS = 2048 };

/* Where a rank's part of the segment starts. With rank = size, the size of the segment. */
size_t shm_offset(int rank, int size);

/* `segment` is zeroed, page-aligned, and shared by all ranks. Packets name this one as `source`.
 * NULL when out of memory. */
struct link *shm_link(void *segment, int rank, int size, int source);

/* Once all ranks have their links: whether this one may read the memory of each. */
bool shm_tries_reading(struct link *);

size_t shm_chunk(int size, size_t longest, bool per_peer, bool is_rooted);
size_t shm_body_bytes(const struct link *, int rank);

/* Where `put` would copy to, in the round that is open. */
char *shm_slot_for(struct link *, int peer);

/* From now on no rank starts a meeting or sends a packet. */
void shm_break(struct link *link);

/* Whether the current meeting or round is seen to wait for this rank. */
bool shm_is_behind(const struct link *link, int rank);

#endif
