"""What holds for a group's receives holds through every wrapper."""

import numpy as np
import pytest

from mpicoll import Dummy, ErrorSwallowing, Managed, RoundRobin


def in_a_step(group):
    managed = Managed(group)
    managed.begin_step()
    return managed


WRAPS = {
    "RoundRobin": lambda group: RoundRobin([group, group.dup()]),
    "ErrorSwallowing": ErrorSwallowing,
    "Managed": in_a_step,
    "nested": lambda group: ErrorSwallowing(RoundRobin([ErrorSwallowing(group)])),
}


@pytest.mark.parametrize("out", [None, np.zeros((), int)], ids=["no out", "out"])
@pytest.mark.parametrize("name", WRAPS)
def test_a_receive_that_is_dropped_after_its_wait_timed_out_takes_no_message(name, out, caplog):
    group = WRAPS[name](Dummy(timeout=600))
    for _ in range(3):
        with pytest.raises(TimeoutError):
            group.irecv(0, out=out).wait(0)
    group.send(7, 0)
    assert group.irecv(0).wait(30) == 7
    assert getattr(group, "error", None) is None and not caplog.records
    assert name != "Managed" or group.should_commit()
