/* Any number of ranks arranged as a hypercube, for the exchanges that take log N rounds.
 *
 * The corners are a power of two. The first ranks pair up to make it so: one of each pair is a
 * guest, which hands its part to the other, its host. Corners keep the ranks' order. */
#ifndef MPICOLL_CUBE_H
#define MPICOLL_CUBE_H

struct cube {
    int root; /* never a guest */
    int corners, pairs, corner;
    int guest, host; /* this rank's, or -1 */
};

static inline int cube_corner_of(const struct cube *cube, int rank)
{
    return rank < 2 * cube->pairs ? rank / 2 : rank - cube->pairs;
}

/* With corner = corners, the number of ranks. */
static inline int cube_first_rank(const struct cube *cube, int corner)
{
    return corner < cube->pairs ? 2 * corner : corner + cube->pairs;
}

static inline int cube_rank_at(const struct cube *cube, int corner)
{
    return corner < cube->pairs && cube->root / 2 == corner ? cube->root
                                                            : cube_first_rank(cube, corner);
}

static inline struct cube cube_of(int rank, int size, int root)
{
    struct cube cube = {.root = root, .corners = 1 << (31 - __builtin_clz((unsigned)size))};
    cube.pairs = size - cube.corners;
    cube.corner = cube_corner_of(&cube, rank);
    int is_corner = cube_rank_at(&cube, cube.corner) == rank;
    cube.guest = is_corner && rank < 2 * cube.pairs ? rank ^ 1 : -1;
    cube.host = is_corner ? -1 : rank ^ 1;
    return cube;
}

#endif
