"""NCCL between real processes. `calls` is its C interface, in Python."""

CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE = range(1, 7)


class Failure(Exception):
    """A call's status, when that is not success."""

    def __init__(self, status):
        super().__init__(status)
        self.status = status
