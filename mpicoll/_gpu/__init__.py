"""CUDA devices, streams and memory. Nothing here imports CuPy until a GPU is asked for."""
