"""Trains a classifier of scikit-learn's digits with DistributedDataParallel, fed by mpicoll.data.

mpicoll run -n 2 examples/train_ddp.py
mpicoll run -n 2 examples/train_ddp.py --epochs 20 --save weights.pt
"""

import argparse
import sys

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import mpicoll
import mpicoll.torch
from mpicoll.data import Loader, Pipe

HELD_OUT = 297  # of 1797 images


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a digit classifier on MPI ranks.")
    parser.add_argument("--epochs", type=int, default=10, help="default: 10")
    parser.add_argument("--workers", type=int, default=1, help="for each rank (default: 1)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--save", metavar="FILE", help="where to write the weights")
    parser.add_argument("--gloo", metavar="FILE", help="use gloo, meeting in this new file")
    args = parser.parse_args()

    world = mpicoll.init()
    if args.device == "cuda" and (world.device is None or not torch.cuda.is_available()):
        parser.error("--device cuda needs a GPU, CuPy and a CUDA build of torch")
    if args.gloo:
        store = dist.FileStore(args.gloo, world.size)
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    else:
        dist.init_process_group("mpicoll")  # No address, port or environment variable.
    if args.device == "cuda":
        torch.cuda.set_device(world.device)
    torch.set_num_threads(1)  # The ranks share the cores.

    images, labels = load_digits(return_X_y=True)
    samples = list(zip((images / 16).astype(np.float32), labels, strict=True))
    # fullsync stops all ranks at the same step, so that none is left waiting in backward().
    pipe = Pipe(samples[HELD_OUT:]).shuffle().shard().batch(32).map(collate).fullsync()
    held_out = collate(samples[:HELD_OUT])

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10)).to(args.device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with Loader(pipe, group=world, workers=args.workers, seed=7) as loader:
        for epoch in range(1, args.epochs + 1):
            for batch in loader:
                x, y = (torch.as_tensor(part, device=args.device) for part in batch)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            if world.rank == 0:
                x, y = (torch.as_tensor(part, device=args.device) for part in held_out)
                accuracy = (network(x).argmax(dim=1) == y).float().mean().item()
                print(f"epoch {epoch}: held-out accuracy {accuracy:.3f} over {dist.get_backend()}")

    if args.save and world.rank == 0:
        torch.save(network.state_dict(), args.save)
    dist.destroy_process_group()
    return 0


def collate(samples: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, np.ndarray]:
    images, labels = zip(*samples, strict=True)
    return np.stack(images), np.array(labels)


if __name__ == "__main__":
    sys.exit(main())
