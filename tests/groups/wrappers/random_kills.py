"""Jobs of 4 ranks under Managed, in which one is killed at a random moment.

For the figures: `python tests/groups/wrappers/random_kills.py RUNS [RANKS,RANKS]`.
"""

import json
import random
import statistics
import sys
from pathlib import Path

STEPS, TIMEOUT = 150, 10

PROGRAM = """
import json
victim, start, delay, steps, timeout = json.loads(sys.argv[1])
world = mpicoll.init()
group = mpicoll.Managed(world)
state, applied, recovered = np.zeros(50_000, np.int64), [], None

def record_and_die(*_):
    os.write(1, f"<death {time.monotonic()}>".encode())
    die()

while group.step < steps:
    group.begin_step()
    group.timeout = timeout
    step = group.step
    if world.rank == victim and step == start:
        signal.signal(signal.SIGALRM, record_and_die)
        signal.setitimer(signal.ITIMER_REAL, delay)
    if world.rank == victim and step == steps - 1:
        record_and_die()
    large = group.iallreduce(np.full(state.size, 1 << world.rank))
    small = group.allreduce(1 << world.rank)
    before = group.sendrecv(step, (group.rank + 1) % group.size, (group.rank - 1) % group.size)
    gathered = group.allgather_object(world.rank)
    if group.should_commit():
        mask = sum(1 << rank for rank in group.world_ranks)
        assert (small, before, gathered) == (mask, step, list(group.world_ranks))
        state += large.wait()
        applied.append([step, mask])
        if group.size < world.size and recovered is None:
            recovered = time.monotonic()
assert (state == sum(mask for _, mask in applied)).all()
os.write(1, f"<report {json.dumps([applied, recovered])}>".encode())
"""


def kill_one(seed, ranks):
    """Checks one run, and returns the seconds from the death to every survivor's next commit."""
    from faults import check

    chance = random.Random(seed)
    victim = chance.randrange(4)
    plan = [victim, chance.randrange(STEPS // 2), chance.uniform(1e-5, 5e-3), STEPS, TIMEOUT]
    job = check(PROGRAM, json.dumps(plan), ranks=ranks, lost=1)

    def marked(word):
        return [json.loads(part.split(">")[0]) for part in job.stdout.split(f"<{word} ")[1:]]

    histories, recoveries = zip(*marked("report"), strict=True)
    assert list(histories) == [histories[0]] * 3, job
    steps, masks = zip(*histories[0], strict=True)
    assert list(steps) == list(range(STEPS)), job
    assert list(masks) == [15] * masks.count(15) + [15 - (1 << victim)] * (STEPS - masks.count(15))
    return max(recoveries) - marked("death")[0]


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    placement = tuple(map(int, (sys.argv[2:] or ["4"])[0].split(",")))
    seconds = [kill_one(seed, placement) for seed in range(int(sys.argv[1]))]
    print(
        f"{len(seconds)} runs: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s"
    )
