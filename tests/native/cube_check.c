/* The hypercube, at sizes that no job here can have. */
#include <stdio.h>

#include "common.h"
#include "cube.h"

static int size, root;

static void require(bool holds, const char *what, int rank)
{
    if (!holds) {
        fprintf(stderr, "rank %d of %d, root %d: %s\n", rank, size, root, what);
        exit(1);
    }
}

static void check_edges(const struct cube *cube, int rank)
{
    int edges = 0;
    for (int bit = 1; bit < cube->corners; bit *= 2, edges++) {
        int peer = cube_rank_at(cube, cube->corner ^ bit);
        require(peer >= 0 && peer < size, "an edge leads to no rank", rank);
        struct cube other = cube_of(peer, size, root);
        require(other.host < 0 && cube_rank_at(&other, other.corner ^ bit) == rank,
                "an edge does not lead back", rank);
    }
    require(1 << edges <= size, "more than log N edges", rank);
}

static void check_cube(void)
{
    int corners = 0;
    require(cube_of(root, size, root).host < 0, "the root is a guest", root);
    for (int rank = 0; rank < size; rank++) {
        struct cube cube = cube_of(rank, size, root);
        if (cube.host >= 0) {
            require(cube_of(cube.host, size, root).guest == rank, "not its host's guest", rank);
            continue;
        }
        require(cube.corner == corners++, "corners are out of order", rank);
        check_edges(&cube, rank);
    }
    require(corners == cube_of(0, size, root).corners, "a corner has no rank", 0);
}

int main(void)
{
    const int sizes[] = {1, 2, 3, 5, 6, 7, 12, 255, 1000};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        size = sizes[index];
        for (root = 0; root < size; root++)
            check_cube();
        printf("%d ranks: correct\n", size);
    }
    return 0;
}
