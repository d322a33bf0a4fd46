"""Readies torch's models for the next cell, after one that failed. Importing it imports torch.

A step that is cut short leaves DDP and FSDP waiting for its end. An interrupt may also find one
rank before its optimizer's step and another after it, and DDP would never notice.
"""

from __future__ import annotations

import gc
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from mpicoll.errors import logger, name_ranks
from mpicoll.torch.process_group import ProcessGroup


def _instances(*kinds: type) -> list[Any]:
    """By the type alone, since `isinstance` would run the code of proxies."""
    return [item for item in gc.get_objects() if issubclass(type(item), kinds)]


def reset_models() -> None:
    """Makes no calls, since ranks may hold different models."""
    if not dist.is_initialized():
        return
    dist.distributed_c10d._world.pg_coalesce_state.clear()
    for module in _instances(DistributedDataParallel, FSDPModule):
        if isinstance(module, DistributedDataParallel):
            _reset_replica(module)
        elif hasattr(module, "reset_iter_state") and module._get_fsdp_state()._is_root:  # from 2.13
            _reset_shards(module)


def _reset_shards(root: Any) -> None:
    root.reset_iter_state()
    # That leaves the gradients which were not yet reduced, for the next step to add to.
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for weight in (w for group in state._fsdp_param_groups for w in group.fsdp_params):
            weight.unsharded_accumulated_grad = None
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None


def _reset_replica(model: Any) -> None:
    if "reducer" not in vars(model) or not isinstance(model.process_group, ProcessGroup):
        return
    model._has_rebuilt_buckets = False
    model.require_forward_param_sync = True
    model.reducer._reset_state()
    if _realign_once not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_realign_once)


def _realign_once(model: Any, _inputs: object) -> None:
    """At the next training step, which all of the model's ranks take."""
    if not torch.is_grad_enabled():
        return
    _realign(model)
    hooks = model._forward_pre_hooks
    del hooks[next(key for key, hook in hooks.items() if hook is _realign_once)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _realign(model: Any) -> None:
    group, weights = model.process_group.group, [w.detach() for w in model._module_parameters]
    sums = group.allgather_object(str([w.abs().sum(dtype=torch.float64).item() for w in weights]))
    if not (apart := [rank for rank, own in enumerate(sums) if own != sums[0]]):
        return
    group.broadcast_many(weights, out=weights)
    optimizers, states = _optimizers_of(model), None
    if group.rank == 0:
        states = {key: Optimizer.state_dict(found) for key, found in optimizers.items()}
        states = tree_map_only(torch.Tensor, torch.Tensor.cpu, states)
        logger.warning(
            "mpicoll: the failed cell left %s with other weights than rank 0. All ranks go on "
            "from rank 0's weights and optimizer state.",
            name_ranks(apart),
        )
    for key, state in group.broadcast_object(states).items():
        if group.rank != 0 and key in optimizers:
            Optimizer.load_state_dict(optimizers[key], state)


def _optimizers_of(model: Any) -> dict[object, Any]:
    """By their class and their weights' places in the model, if that tells them apart."""
    places = {id(weight): place for place, weight in enumerate(model._module_parameters)}
    gc.collect()  # of those that earlier runs of a cell made
    found = []
    for optimizer in _instances(Optimizer):
        groups = getattr(optimizer, "param_groups", ())
        own = [places.get(id(weight)) for group in groups for weight in group["params"]]
        if own and None not in own:
            found.append(((type(optimizer).__name__, *own), optimizer))
    counts = Counter(key for key, _ in found)
    return {key: optimizer for key, optimizer in found if counts[key] == 1}
