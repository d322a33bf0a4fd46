import importlib.util

import pytest
from faults import check


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_a_rank_with_no_rows_takes_part_in_backward_or_is_named():
    check(
        """
        import pytest, torch, mpicoll

        world = mpicoll.init()
        for join in (world.allgatherv, lambda x: world.alltoallv([x, x])[0]):
            rows = torch.ones(2, 3, dtype=torch.float64, requires_grad=True)
            join(torch.tensor([], requires_grad=True) if world.rank else rows).sum().backward()
            joined = join([] if world.rank else rows)
            if world.rank == 0:
                assert rows.grad.tolist() == [[2, 2, 2]] * 2
                with pytest.raises(mpicoll.MismatchError, match="rank 1's result does not"):
                    joined.sum().backward()
            world.barrier()
        """,
        ranks=2,
    )
