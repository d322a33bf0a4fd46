"""The FFT, the particles and the sort of examples/, against NumPy in one process."""

import re
from pathlib import Path

import pytest
from jobs import run_script

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

# Groups of the first ranks stand for jobs of each size.
PROGRAM = """
    import runpy, sys
    import numpy as np
    import mpicoll

    world = mpicoll.init()
    fft, particles, sort = (
        runpy.run_path(f"{sys.argv[1]}/{name}.py") for name in ("fft3d", "particles", "sample_sort")
    )

    def check_fft(group, shape):
        random = np.random.default_rng(1)
        cube = random.normal(size=shape) + 1j * random.normal(size=shape)
        slab = np.array_split(cube, group.size)[group.rank]
        spectrum = fft["fft3"](group, slab)
        wanted = np.array_split(np.fft.fftn(cube), group.size, 1)[group.rank]
        np.testing.assert_allclose(spectrum, wanted, atol=1e-10, strict=True)
        np.testing.assert_allclose(fft["ifft3"](group, spectrum), slab, atol=1e-10, strict=True)

    def check_particles(group, count):
        everyone = particles["at_random"](count)
        start = {name: array[group.rank :: group.size] for name, array in everyone.items()}
        mine = particles["simulate"](group, start, 10, 0.05)
        for _ in range(10):
            everyone["position"] = (everyone["position"] + 0.05 * everyone["velocity"]) % 1
        is_mine = np.floor(everyone["position"][:, 0] * group.size) == group.rank
        for name, array in everyone.items():
            assert np.array_equal(mine[name][np.argsort(mine["id"])], array[is_mine]), name

    def check_sort(group, keys):
        uneven = np.split(keys, np.arange(1, group.size) ** 2 * len(keys) // 10)
        block = sort["sample_sort"](group, uneven[group.rank])
        assert np.array_equal(block, np.array_split(np.sort(keys), group.size)[group.rank])

    for size in range(1, world.size + 1):
        if group := world.subgroup(range(size)):
            for shape in (9, 7, 4), (2, 3, 5):
                check_fft(group, shape)
            for count in 2, 1000:
                check_particles(group, count)
            for count in 0, 3, 5000:
                check_sort(group, np.random.default_rng(2).exponential(size=count))
                check_sort(group, np.arange(count) % 3)
            group.close()
            if world.rank == 0:
                print(f"right on {size}")
    for example in fft, particles, sort:
        example["main"]()
"""


@pytest.mark.parametrize("ranks", [4, pytest.param((3, 1), marks=pytest.mark.full)], ids=str)
def test_the_recipes_give_numpys_results_on_1_to_4_ranks(ranks):
    job = run_script(PROGRAM, EXAMPLES, ranks=ranks, timeout=120)
    assert job.returncode == 0, job
    assert re.findall(r"right on (\d)", job.stdout) == ["1", "2", "3", "4"], job
    errors = re.search(r"error (\S+) against np.fft.fftn, (\S+) there and back", job.stdout)
    assert errors and max(map(float, errors.groups())) < 1e-10, job
    assert re.search(r"10000 particles, by rank \[2\d{3}(, 2\d{3}){3}\]", job.stdout), job
    ends = [float(end) for pair in re.findall(r"from (\S+) to (\S+)", job.stdout) for end in pair]
    assert len(ends) == 8 and ends == sorted(ends), job
