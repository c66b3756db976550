"""Looks inside DTensors, FSDP1's flat parameters and tensor subclasses, with no collective."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._base.compat.wrappers import is_instance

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
