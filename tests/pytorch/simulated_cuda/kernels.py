"""Every op on CUDA tensors: torch's CPU kernel, queued on the double's current stream."""

import functools
import math

import torch
from simulated_gpu import devices, memory, operations, scheduler, streams
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import runtime
from .cuda import current_stream

aten = torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _allocated(op, *arguments, device, pin_memory=None, **options):
    tensor = op(*arguments, device="meta", **options)
    index = devices.current() if device.index is None else device.index
    runtime.library.materialize(tensor._cdata, index)
    return tensor


def _region(tensor):
    size = tensor.element_size()
    strides = [step * size for step in tensor.stride()]
    return operations.device_region(tensor.data_ptr(), tensor.shape, f"V{size}", strides)


def _on_host(tensor):
    """The same bytes. It keeps no allocation from being freed, as a kernel would not."""
    if not tensor.is_cuda:
        return tensor.clone()  # the driver reads the host's memory during the call
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    allocation = memory.find(tensor.data_ptr())
    rest = torch.from_numpy(allocation.storage[tensor.data_ptr() - allocation.ptr :])
    return rest.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _queue(name, compute, tensors, written):
    """`compute` runs on whichever thread needs its result."""

    def step():
        with torch.inference_mode():
            compute()

    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    stream = streams.resolve(current_stream(on_gpu[0].device).cuda_stream, on_gpu[0].device.index)
    reads, writes = ([_region(tensor) for tensor in some] for some in (on_gpu, written))
    for region in reads:
        operations.check_placement(name, region, stream)
    return scheduler.entry_point(scheduler.enqueue)(stream, name, step, reads, writes)


def _run_now(name, compute, tensors):
    results = []
    clock = _queue(name, lambda: results.append(compute()), tensors, [])
    scheduler.entry_point(scheduler.synchronize)(clock, name)
    return results[0]


def _copy(target, source, non_blocking=False):
    seen = _on_host(source)
    if target.is_cuda:
        _queue("copy_", functools.partial(_on_host(target).copy_, seen), [target, source], [target])
    else:
        target.copy_(_run_now("a copy to the host", seen.clone, [source]))
    return target


def _resize(tensor, size, memory_format=None):
    assert not tensor.numel() or math.prod(size) == tensor.numel(), "storage cannot grow"
    return tensor.set_(tensor.view(size) if tensor.numel() else tensor.new_empty(size))


def _fallback(op, *arguments, **options):
    schema = op._schema
    given = dict(zip((a.name for a in schema.arguments), arguments, strict=False)) | options
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return op.redispatch(_CPU_KERNEL, *arguments, **options)
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    arguments, options = tree_map_only(torch.Tensor, _on_host, (arguments, options))
    compute = functools.partial(op, *arguments, **options)
    if not all(result.alias_info for result in schema.returns):  # only the kernel knows its size
        result, device = _run_now(str(op), compute, tensors), tensors[0].device
        return tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, result)
    if "out" in given and not given["out"].numel():  # the kernel resizes it
        return given["out"].set_(_run_now(str(op), compute, tensors).to(given["out"].device))
    _queue(str(op), compute, tensors, [x for x in tree_leaves(written) if x is not None])
    return tuple(written) if len(schema.returns) > 1 else written[0] if schema.returns else None


_all_ops, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_all_ops.fallback(_fallback, "CUDA")
_aten.impl("copy_", _copy, "CUDA")
_aten.impl("resize_", _resize, "CUDA")
for _op in aten.empty.memory_format, aten.empty_strided.default:
    _aten.impl(_op, functools.partial(_allocated, _op), "CUDA")
