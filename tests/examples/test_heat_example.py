"""examples/heat.py, run as a user runs it, against NumPy on the whole plate."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import run_job

HEAT = Path(__file__).resolve().parents[2] / "examples" / "heat.py"


def serial(size, steps):
    field = runpy.run_path(str(HEAT))["hot_bars"](size)
    for _ in range(steps):
        sides = np.pad(field, [(0, 0), (1, 1)])
        around = np.roll(field, 1, 0) + np.roll(field, -1, 0) + sides[:, :-2] + sides[:, 2:]
        field = field + 0.2 * (around - 4 * field)
    return field


@pytest.mark.parametrize(
    "ranks",
    [pytest.param(1, marks=pytest.mark.wide), 2, pytest.param(3, marks=pytest.mark.wide), 4],
)
def test_the_plate_has_the_bits_of_a_serial_run(tmp_path, ranks):
    job = run_job([HEAT, "--size", 23, "--steps", 40, "--save", tmp_path / "end.npy"], ranks=ranks)
    assert job.returncode == 0, job
    expected = serial(23, 40)
    assert expected.min() > 0 and (np.load(tmp_path / "end.npy") == expected).all()
    assert job.stdout.count(f"hottest {expected.max():.6f}") == 1


@pytest.mark.wide
def test_the_picture_has_the_start_beside_the_end(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    job = run_job([HEAT, "--size", 32, "--steps", 9, "--picture", tmp_path / "heat.png"], ranks=2)
    assert job.returncode == 0, job
    pixels = image.imread(tmp_path / "heat.png")
    assert pixels.shape == (32, 68, 4)
    start, end = (
        len(np.unique(h.reshape(-1, 4), axis=0)) for h in (pixels[:, :32], pixels[:, 36:])
    )
    assert start == 2 and end > 20
