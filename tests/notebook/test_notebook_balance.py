"""Which calls count as unmatched, and how tables are cut short."""

from collections import Counter

import pytest

pytest.importorskip("ipyparallel")

from mpicoll import _tables as tables
from mpicoll._engine._native import ANY_TAG
from mpicoll.notebook.balance import unmatched_calls
from mpicoll.notebook.reports import GroupKey, Status, Tally

GROUP = GroupKey("g", (7, 5, 3), (0, 0))  # so that the group's ranks are not the world's
ANY = None


def rank(collectives=0, sends=(), receives=(), *, tag=0, is_broken=False, is_waiting=False):
    counts = (Counter((peer, tag) for peer in peers) for peers in (sends, receives))
    return Status({GROUP: Tally(collectives, *counts, is_broken)}, is_waiting=is_waiting)


@pytest.mark.parametrize(
    ("ranks", "ended", "absent"),
    [
        ([rank(2), rank(2), rank(2)], {7, 5, 3}, None),
        ([rank(2), rank(1), rank(1)], {7}, None),
        ([rank(2), rank(1), rank(1)], {5}, (5,)),
        ([rank(2), rank(1), rank(1, is_broken=True)], {7, 5, 3}, None),
        ([rank(2), rank(1), Status({})], {7, 5, 3}, None),
        ([rank(sends=[1]), rank(), rank()], {7, 3}, None),
        ([rank(sends=[1]), rank(), rank()], {5}, (5,)),
        ([rank(sends=[1]), rank(receives=[0]), rank()], {7, 5, 3}, None),
        ([rank(sends=[1]), rank(receives=[0], tag=1), rank()], {7}, (7,)),
        ([rank(sends=[1], tag=4), rank(receives=[0], tag=ANY_TAG), rank()], {7, 5, 3}, None),
        ([rank(), rank(receives=[0], tag=ANY_TAG), rank()], {7}, (7,)),
        ([rank(sends=[1]), rank(receives=[0, 0]), rank()], {5, 3}, None),
        ([rank(sends=[1]), rank(receives=[ANY, ANY]), rank(sends=[1])], {7, 5, 3}, None),
        ([rank(sends=[1]), rank(receives=[ANY]), rank(sends=[1])], {5}, (5,)),
        ([rank(), rank(receives=[ANY], is_waiting=True), rank()], {7}, None),
        ([rank(), rank(receives=[ANY]), rank()], {7, 3}, None),
        ([rank(), rank(receives=[ANY], is_waiting=True), rank()], {7, 3}, (3, 7)),
    ],
)
def test_only_what_can_never_be_answered(ranks, ended, absent):
    found = unmatched_calls(dict(zip(GROUP.world_ranks, ranks, strict=True)), ended)
    assert [call.absent for call in found] == ([absent] if absent else [])


def test_tables_stay_short_at_any_size():
    html = tables.table("<", ["&"], [[number] for number in range(10_000)])
    assert html.count("<tr>") == 18 and "9984 more" in html and "<td>9999</td>" in html
    assert "&lt;</caption>" in html and "<th>&amp;</th>" in html
    assert tables.in_order([4, 5, 6, 0, 2, 1]) == "4-6, 0, 2, 1"
    assert tables.in_order(range(0, 200, 2)).endswith("12, 14 and 92 more")
