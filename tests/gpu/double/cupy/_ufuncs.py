"""Elementwise functions, and the array operators built on them."""

import numpy as np
from simulated_gpu import operations

from ._array import check_on_current_device, ndarray
from .cuda import get_current_stream


def _operands(arguments):
    """The regions read, the values for a kernel, and empty samples that give the result's type."""
    for argument in arguments:
        if not isinstance(argument, ndarray | int | float | complex | np.number | np.bool_):
            raise TypeError(f"Unsupported type {type(argument)}")
    arrays = [argument for argument in arguments if isinstance(argument, ndarray)]
    check_on_current_device(*arrays)
    values = [each._region.view if isinstance(each, ndarray) else each for each in arguments]
    samples = [np.empty(0, each.dtype) if isinstance(each, ndarray) else each for each in arguments]
    return [array._region for array in arrays], values, samples


def _apply(function, arguments, out=None, casting="same_kind", **options):
    reads, values, samples = _operands(arguments)
    shape = np.broadcast_shapes(*map(np.shape, values))
    dtype = function(*samples, **options).dtype
    if out is None:
        out = ndarray(shape, dtype)
    elif not isinstance(out, ndarray):
        raise TypeError("Output arguments type must be cupy.ndarray")
    elif np.broadcast_shapes(shape, out.shape) != out.shape:
        raise ValueError("Out shape is mismatched")
    elif not np.can_cast(dtype, out.dtype, casting):
        raise TypeError(f"cannot cast {dtype} to {out.dtype} by the rule {casting!r}")
    check_on_current_device(out)
    target = out._region

    def compute():
        np.copyto(target.view, function(*values, **options), casting="unsafe")

    operations.launch(function.__name__, compute, reads, target, get_current_stream().ptr)
    return out


def _binary(function):
    def ufunc(x1, x2, /, out=None, *, casting="same_kind", dtype=None):
        return _apply(function, (x1, x2), out, casting, dtype=dtype)

    ufunc.__name__ = function.__name__
    return ufunc


add = _binary(np.add)
multiply = _binary(np.multiply)
divide = _binary(np.divide)
minimum = _binary(np.minimum)
maximum = _binary(np.maximum)
bitwise_and = _binary(np.bitwise_and)
bitwise_or = _binary(np.bitwise_or)
bitwise_xor = _binary(np.bitwise_xor)
logical_and = _binary(np.logical_and)
logical_or = _binary(np.logical_or)
logical_xor = _binary(np.logical_xor)
not_equal = _binary(np.not_equal)


def isnan(x, /, out=None, *, casting="same_kind", dtype=None):
    return _apply(np.isnan, (x,), out, casting, dtype=dtype)


def where(condition, x=None, y=None):
    if x is None or y is None:
        raise ValueError("the double needs both x and y")
    return _apply(np.where, (condition, x, y))


_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


def _add_operator(name, function):
    setattr(ndarray, f"__{name}__", lambda *operands: _apply(function, operands))
    if name in _ARITHMETIC:
        setattr(ndarray, f"__r{name}__", lambda self, other: _apply(function, (other, self)))
        setattr(ndarray, f"__i{name}__", lambda self, other: _apply(function, (self, other), self))


for _name, _function in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
    _add_operator(_name, _function)
