"""A 3-D FFT of a cube that is split into slabs, by one transpose. And its inverse.

mpicoll run -n 4 examples/fft3d.py
"""

import numpy as np
from numpy.typing import NDArray

import mpicoll

Cube = NDArray[np.complex128]


def fft3(world: mpicoll.Group, slab: Cube) -> Cube:
    """From this rank's slab along axis 0 to its slab of the spectrum, along axis 1."""
    planes = np.fft.fft2(slab, axes=(1, 2))
    return np.fft.fft(world.redistribute(planes, 0, 1), axis=0)


def ifft3(world: mpicoll.Group, spectrum: Cube) -> Cube:
    lines = np.fft.ifft(spectrum, axis=0)
    return np.fft.ifft2(world.redistribute(lines, 1, 0), axes=(1, 2))


def main() -> None:
    world = mpicoll.init()
    cube = np.random.default_rng(0).normal(size=(30, 25, 16)) + 0j if world.rank == 0 else None
    slab = world.scatterv(cube)

    spectrum = fft3(world, slab)
    there_and_back = world.allreduce(np.abs(ifft3(world, spectrum) - slab).max(initial=0), op="max")

    whole = world.gatherv(spectrum, axis=1)
    if whole is not None and cube is not None:
        error = np.abs(whole - np.fft.fftn(cube)).max()
        print(f"error {error:.1e} against np.fft.fftn, {there_and_back:.1e} there and back")


if __name__ == "__main__":
    main()
