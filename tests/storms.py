"""Every kind of call, each checking its own result, for jobs that are disturbed at random."""

import numpy as np

import mpicoll

LENGTHS = (1, 300, 3000, 40_000, 300_000)


def calls(world, length, turn):
    """By name: what starts it, and what it has to give. A blocking call gives that at once."""
    rank, size = world.rank, world.size
    after, before = (rank + 1) % size, (rank - 1) % size
    each = [np.arange(length) + 1000 * peer + turn for peer in range(size)]
    x, total, stack = each[rank], sum(each), np.stack(each)
    uneven = [piece[: length * (peer + 1) // size] for peer, piece in enumerate(each)]
    columns, swapped = np.zeros((length, 2), int), x.astype(">i8")
    arrays = {
        "allreduce": ((x,), {}, total),
        "allreduce strided": ((np.repeat(x, 2)[::2],), {"out": columns[:, 1]}, total),
        "allreduce adapted": ((swapped,), {"out": swapped.copy()}, total),
        "reduce_scatter": ((stack,), {}, size * x),
        "scan": ((x,), {}, sum(each[: rank + 1])),
        "broadcast": ((None if rank else x,), {}, each[0]),
        "gather": ((x,), {}, None if rank else stack),
        "scatter": ((stack,), {}, x),
        "alltoall": ((stack,), {}, np.stack([x] * size)),
        "allgatherv": ((uneven[rank],), {}, np.concatenate(uneven)),
        "scatterv": ((uneven,), {}, uneven[rank]),
        "alltoallv": ((uneven,), {}, [uneven[rank]] * size),
        "allreduce_many": (([x, x[:3], x],), {}, [total, total[:3], total]),
        "sendrecv": ((x, after, before), {}, each[before]),
        "barrier": ((), {}, None),
    }
    found = {}
    for name, (arguments, options, wanted) in arrays.items():
        for prefix in ("", "i"):
            method = getattr(world, prefix + name.split()[0])
            found[prefix + name] = lambda m=method, a=arguments, o=options: m(*a, **o), wanted
    found["allgather_object"] = lambda: world.allgather_object(x), each
    found["broadcast_object"] = lambda: world.broadcast_object(x), each[0]
    return found


def assert_gives(outcome, wanted, name):
    result = outcome.wait() if isinstance(outcome, mpicoll.Work) else outcome
    pairs = zip(result, wanted, strict=True) if type(wanted) is list else [(result, wanted)]
    # Not np.array_equal, which takes an exception from a signal handler for a difference.
    for got, right in pairs:
        assert np.shape(got) == np.shape(right), name
        assert np.all(got == right), name
