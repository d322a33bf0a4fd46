"""Throughput of mpicoll.data's Loader beside torch's DataLoader, with the same workers.

    python benchmarks/loader.py [--workers 2] [--rounds 3] [--case NAME ...]

Both get the same function to make an item, and both deliver the same type. An epoch is timed whole,
from the start of its workers to their end, and the consumer reads one value of each page. The
loaders take turns, and the median of the rounds is shown.
"""

import argparse
import statistics
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from mpicoll.data import Loader, Pipe

MIB = 1 << 18  # in float32 elements
PAGE = 1 << 10
PACKED = zlib.compress(np.random.default_rng(0).integers(64, size=3 * 224 * 224, dtype=np.uint8))


class Case(NamedTuple):
    make: Callable[[int], Any]
    items: int
    batch: int | None = None
    is_data_set: bool = False  # the pipeline shuffles the data set itself, not a range of numbers


def decode(n: int) -> torch.Tensor:
    """As for an image file: inflates 3 x 224 x 224 bytes, and scales them."""
    pixels = np.frombuffer(zlib.decompress(PACKED), np.uint8) / np.float32(255)
    pixels[::PAGE] = n
    return torch.from_numpy(pixels)


CASES = {
    "integers": Case(int, 4000),
    "arrays of 64 bytes": Case(lambda n: np.full(16, n, np.float32), 4000),
    "the same, stacked by 32": Case(lambda n: np.full(16, n, np.float32), 32_000, batch=32),
    "arrays of 1 MiB": Case(lambda n: np.full(MIB, n, np.float32), 300),
    "tensors of 1 MiB": Case(lambda n: torch.full((MIB,), float(n)), 500),
    "the same, stacked by 16": Case(lambda n: torch.full((MIB,), float(n)), 960, batch=16),
    "decoded images, shuffled and stacked by 32": Case(decode, 1920, 32, is_data_set=True),
}


class Items(Dataset[Any]):
    def __init__(self, case: Case) -> None:
        self.case = case

    def __len__(self) -> int:
        return self.case.items

    def __getitem__(self, index: int) -> Any:
        return self.case.make(index)


def loaders(case: Case, workers: int) -> dict[str, Iterable[Any]]:
    is_tensor = isinstance(case.make(0), torch.Tensor)
    # torch's own collate stacks tensors straight into shared memory. Arrays are left as arrays,
    # since turning small ones into tensors makes it slower.
    collate = None if is_tensor else np.stack if case.batch else lambda item: item
    data = Items(case)
    made: dict[str, Iterable[Any]] = {
        "torch": DataLoader(
            data, case.batch, shuffle=case.is_data_set, num_workers=workers, collate_fn=collate
        )
    }
    numbers = Pipe(range(case.items))
    pipes = {"shard": numbers.shard().map(case.make), "dispatch": numbers.dispatch().map(case.make)}
    if case.is_data_set:
        pipes["shard"] = Pipe(data).shuffle().shard()
        pipes["dispatch"] = numbers.shuffle().dispatch().map(data.__getitem__)
    for name, pipe in pipes.items():
        if case.batch:
            pipe = pipe.batch(case.batch).map(torch.stack if is_tensor else np.stack)
        made[name] = Loader(pipe, workers=workers)
    return made


def items_a_second(loader: Iterable[Any], case: Case) -> float:
    start, total = time.perf_counter(), 0.0
    for item in loader:
        values = np.asarray(item).reshape(case.batch or 1, -1)[:, ::PAGE]
        total += values.sum(dtype=np.float64) / values.shape[1]
    elapsed = time.perf_counter() - start
    if total != sum(range(case.items)):
        raise RuntimeError("an item was lost or repeated")
    return case.items / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    print("| Items | DataLoader, items/s | `shard` | `dispatch` |\n|---|---|---|---|")
    for name in options.case or CASES:
        case = CASES[name]
        contenders = loaders(case, options.workers)
        rounds = [
            [items_a_second(loader, case) for loader in contenders.values()]
            for _ in range(options.rounds)
        ]
        peer, *own = map(statistics.median, zip(*rounds, strict=True))
        ratios = " | ".join(f"{rate / peer:.2f}\N{MULTIPLICATION SIGN}" for rate in own)
        print(f"| {name} | {peer:,.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
