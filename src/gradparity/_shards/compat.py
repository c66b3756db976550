"""Recognises torch's module wrappers without importing the packages that define them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradparity._compat import is_instance

# The attributes under which compile, FSDP1 and activation checkpointing keep what they wrap.
WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def is_wrapper_edge(parent: nn.Module, child: str) -> bool:
    is_ddp = isinstance(parent, DistributedDataParallel)
    return child in WRAPPER_SEGMENTS or (is_ddp and child == "module")


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, lists a child once for each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Unlike `named_parameters`, is overridden by no wrapper."""
    return {name: value for name, value in module._parameters.items() if value is not None}


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in module._buffers.items() if value is not None}


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """The buffers, with those that are registered as `None`."""
    return dict(module._buffers)


def put_buffer(module: nn.Module, name: str, value: Any) -> None:
    """Unlike `register_buffer`, keeps the buffer's persistence and calls no hook."""
    module._buffers[name] = value


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def broadcasts_buffers(model: nn.Module) -> bool:
    """Whether each synchronised forward starts by copying rank 0's buffers to the other ranks."""
    for module in model.modules():
        ddp = module if isinstance(module, DistributedDataParallel) else _replicate_ddp(module)
        if ddp is not None:
            renamed = hasattr(ddp, "forward_sync_buffers")  # in torch 2.13
            return bool(ddp.forward_sync_buffers if renamed else ddp.broadcast_buffers)
    return False


def _replicate_ddp(module: nn.Module) -> Any:
    """The DDP inside the older `replicate`, which exists from the first forward on."""
    if not is_instance(module, "torch.distributed._composable.replicate", "DDP"):
        return None
    replicate = sys.modules["torch.distributed._composable.replicate"].replicate
    return getattr(replicate.state(module), "_ddp", None)


def compiled_graphs() -> int:
    """How many graphs this process has compiled, forward or backward."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0
    counters = utils.counters
    return int(counters["stats"]["unique_graphs"] + counters["compiled_autograd"]["captures"])


FLAT_PARAM = "_flat_param"


def is_dtensor(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def sharding_spec(tensor: Tensor) -> Any:
    """The `mesh`, `placements` and whole `shape` of a DTensor, or `None` for a plain tensor."""
    if is_dtensor(tensor):
        return tensor._spec  # type: ignore[attr-defined]
    # DDP over tensor parallel swaps each DTensor for its local tensor, and leaves this on it.
    return getattr(tensor, "_st_info", None)


def sharded_dim(placement: Any) -> tuple[int, int] | None:
    """`(dim, split factor)` if the placement shards. The factor is 1 unless it is strided."""
    if not hasattr(placement, "dim"):
        return None
    return placement.dim, int(getattr(placement, "split_factor", 1))


def plain_data(tensor: Tensor) -> Tensor:
    """The dense values that this rank holds. Shares their memory wherever they are stored so."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    if hasattr(tensor, "__tensor_flatten__"):
        return plain_data(_inside_subclass(tensor))
    data = tensor.detach()
    if type(data) is not Tensor:
        data = data.as_subclass(Tensor)
    return data.to_dense() if data.is_sparse else data


def _inside_subclass(tensor: Any) -> Tensor:
    for attribute in tensor.__tensor_flatten__()[0]:
        inner: Tensor = getattr(tensor, attribute)
        if inner.shape == tensor.shape and inner.dtype == tensor.dtype:
            return inner
    values: Tensor = tensor.dequantize()
    if type(values) is type(tensor):
        raise TypeError(
            f"Cannot read the values of a {type(tensor).__name__}. Return them as plain tensors "
            "from Setup(read_params=...) or Setup(read_grads=...)."
        )
    return values


@dataclass(frozen=True)
class FlatEntry:
    """One original parameter inside an FSDP1 flat parameter, as far as this rank holds it."""

    places: tuple[tuple[nn.Module, str], ...]
    shape: tuple[int, ...]
    spec: Any
    span: tuple[int, int]
    trained: Tensor
    value: Tensor
    grad: Tensor | None


def flat_entries(module: nn.Module) -> Iterator[FlatEntry]:
    """The parameters that `module` manages, if it is an FSDP1 unit."""
    if not is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return
    handle: Any = module._handle
    for index in range(len(handle.flat_param._param_infos) if handle else 0):
        yield _flat_entry(handle, index)


def _flat_entry(handle: Any, index: int) -> FlatEntry:
    flat = handle.flat_param
    info, shard = flat._param_infos[index], flat._shard_param_infos[index]
    count, start = shard.numel_in_shard or 0, shard.intra_param_start_idx or 0
    local = slice(shard.offset_in_shard or 0, (shard.offset_in_shard or 0) + count)
    trained, value = flat, getattr(flat, "_local_shard", flat).detach()[local]
    if handle._use_orig_params:
        trained = flat._params[index]
        grad = trained.grad if count else None
        # A hook may have given the parameter new storage, which FSDP adopts at the next forward.
        if trained.numel() == count and trained.dtype == value.dtype:
            value = plain_data(trained).flatten()
    else:
        grad = None if flat.grad is None else handle.sharded_grad[local]
    ties = [
        (tie.module, tie.param_name)
        for tie in flat._shared_param_infos
        if tie.prim_module is info.module and tie.prim_param_name == info.param_name
    ]
    return FlatEntry(
        places=((info.module, info.param_name), *ties),
        shape=tuple(flat._shapes[index]),
        spec=flat._param_extensions[index],
        span=(start, start + count),
        trained=trained,
        value=value,
        grad=None if grad is None else plain_data(grad).flatten(),
    )


def dtypes_in_graph(loss: Tensor) -> set[torch.dtype]:
    """The dtypes of all the activations that backward will pass through."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return {metadata.dtype for node in seen for metadata in node._input_metadata}
