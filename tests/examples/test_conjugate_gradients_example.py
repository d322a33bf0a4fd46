"""examples/conjugate_gradients.py, against the same steps in NumPy alone."""

import math
from pathlib import Path

import numpy as np
import pytest
from jobs import run_job

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "conjugate_gradients.py"


def serial_run(unknowns):
    b = np.random.default_rng(0).normal(size=unknowns)
    x, r, p, steps = np.zeros(unknowns), b, b, 0
    while (rr := math.fsum(r * r)) > 1e-10**2 * math.fsum(b * b):
        ap = 2.01 * p - np.append(0, p[:-1]) - np.append(p[1:], 0)
        alpha = rr / math.fsum(p * ap)
        x, r = x + alpha * p, r - alpha * ap
        p, steps = r + math.fsum(r * r) / rr * p, steps + 1
    matrix = 2.01 * np.eye(unknowns) - np.eye(unknowns, k=1) - np.eye(unknowns, k=-1)
    np.testing.assert_allclose(x, np.linalg.solve(matrix, b), atol=1e-6)
    return f"{steps} steps, residual {math.sqrt(rr)}, sum of x {math.fsum(x)}\n"


@pytest.mark.parametrize(
    ("ranks", "unknowns"),
    [
        (2, 501),
        *(
            pytest.param(*case, marks=pytest.mark.wide)
            for case in [(1, 501), (3, 501), (4, 501), (4, 2)]
        ),
    ],
)
def test_every_digit_is_that_of_a_serial_run(ranks, unknowns):
    job = run_job([EXAMPLE, unknowns], ranks=ranks)
    assert (job.returncode, job.stdout) == (0, serial_run(unknowns)), job
