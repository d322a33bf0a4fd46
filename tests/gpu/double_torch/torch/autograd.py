"""Grad mode, versions and custom functions. There is no engine: a test applies one node itself."""

import itertools
import threading
from contextlib import contextmanager
from types import SimpleNamespace

_numbers = itertools.count()
_thread = threading.local()


def is_grad_enabled():
    return getattr(_thread, "is_enabled", True)


@contextmanager
def _grad_mode(is_enabled):
    before, _thread.is_enabled = is_grad_enabled(), is_enabled
    try:
        yield
    finally:
        _thread.is_enabled = before


def no_grad():
    return _grad_mode(False)


def enable_grad():
    return _grad_mode(True)


def inference_mode(mode=True):
    return _grad_mode(not mode)


class Node:
    def __init__(self, backward=None):
        self._backward, self._number = backward, next(_numbers)

    def apply(self, *gradients):
        with no_grad():
            return self._backward(self, *gradients)

    def _sequence_nr(self):
        return self._number

    def _set_sequence_nr(self, number):
        self._number = number


class Function:
    @classmethod
    def apply(cls, *arguments):
        node = Node(cls.backward)
        with no_grad():
            outputs = cls.forward(node, *arguments)
        if is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments):
            for output in outputs:
                output.requires_grad, output.grad_fn = True, node
        return outputs


def _increment_version(tensors):
    for tensor in tensors:
        tensor._versions[0] += 1


graph = SimpleNamespace(increment_version=_increment_version)
