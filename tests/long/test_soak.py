"""Mixed calls, with ranks falling behind at random."""

import collections
import os
import random
import time

import numpy as np
import pytest
import reference

import mpicoll

pytestmark = pytest.mark.mpi

CALLS = [call for call in reference.CALLS if call not in reference.RAGGED] + ["allgatherv"]
LENGTHS = [1, 2, 4, 5, 60, 513, 1100] * 30 + [4100, 4100, 20_000, 70_000]


def test_soak(world):
    rank, size = world.rank, world.size
    shared, own = random.Random(1), random.Random(100 + rank)
    ramp, ranks = np.arange(max(LENGTHS)), np.arange(size)[:, None]
    pending = collections.deque()

    def check(work, wanted, turn):
        result = work.wait() if isinstance(work, mpicoll.Work) else work
        assert result is None if wanted is None else np.array_equal(result, wanted), turn

    for turn in range(int(os.environ["TEST_CALLS"])):
        call, length, root = shared.choice(CALLS), shared.choice(LENGTHS), shared.randrange(size)
        base = ramp[:length] + (turn + 7 * ranks if call in reference.STACKED_INPUT else turn)
        inputs = [base + 1000 * peer for peer in range(size)]
        options = {"root": root} if call in reference.ROOTED else {}
        if own.random() < 0.002:
            time.sleep(own.choice([0, 1e-4, 3e-3, 0.02]))
        if shared.random() < 0.001:
            with pytest.raises(mpicoll.MismatchError):
                world.allreduce(np.ones(length + (rank == root)))

        x = inputs[rank] if own.random() < 0.9 else inputs[rank].astype(">i8")
        if call in ("broadcast", "scatter") and rank != root and own.random() < 0.5:
            x = None
        is_blocking = own.random() < 0.85
        outcome = getattr(world, call if is_blocking else f"i{call}")(x, **options)
        pending.append((outcome, reference.expected(call, inputs, rank, "sum", root), turn))
        while pending and (is_blocking or len(pending) > 4):
            check(*pending.popleft())
    while pending:
        check(*pending.popleft())
