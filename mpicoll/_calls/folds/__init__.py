"""Reductions that NCCL lacks. They run on the host, to which GPU arrays are copied."""
