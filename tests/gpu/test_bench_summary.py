import pytest
from bench_summary import summary


def document(*cells):
    """Each cell is its bytes, our time, and raw NCCL's."""
    rows = [
        {"collective": "allreduce", "piece_bytes": size, "time_us": ours, "baseline_us": raw}
        | {"speedup": raw and raw / ours, "cupyx_us": 5.0, "torch_us": None}
        for size, ours, raw in cells
    ]
    return {"setting": {"ranks": 2}, "results": rows}


@pytest.mark.parametrize(("raw", "verdict"), [(98, "is met"), (97, "is MISSED")])
def test_the_bar_is_for_the_worst_cell_from_a_mebibyte(raw, verdict):
    text = "\n".join(summary(document((8, 100, 10), (1 << 20, 100, raw), (1 << 24, 100, 150))))
    assert verdict in text and f"least {raw}.0% at allreduce of 1048576 B" in text
    assert "did not run: torch" in text


def test_a_run_without_its_baseline_fails():
    with pytest.raises(SystemExit, match="raw NCCL did not run"):
        list(summary(document((8, 100, None))))
