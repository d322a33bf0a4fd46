"""What torch.compile needs of a process group that is written in Python."""

from __future__ import annotations

from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

T = TypeVar("T")

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def untraced(target: T) -> T:
    """For a function, or a class's methods. Dynamo runs them, and all that they call, as written.

    `torch.compiler.disable` would add a second to each rank's start, and a wrapper to each call.
    """
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function, FunctionType):
            eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
            vars(function)["_torchdynamo_disable"] = True
    return target


@cache
def serve_all_gather_out(ours: type) -> Any:
    """Inductor's bucketing emits this op, whose kernel asks the process group for a C++ backend.

    Returns the library, whose kernels last as long as it does.
    """
    op = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    @untraced
    def kernel(x: Tensor, size: int, name: Any, *, out: Tensor) -> Tensor:
        group = c10d._resolve_process_group(name) if isinstance(name, str) else name
        if isinstance(group, ours):
            c10d._register_work(out, group._allgather_base(out, x))  # type: ignore[attr-defined]
        else:
            op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, x, size, name, out=out)
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in ("CPU", "CUDA"):
        library.impl(op, kernel, key)
    return library
