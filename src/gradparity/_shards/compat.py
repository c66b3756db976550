"""Private names of torch behind wrappers, DTensors and flat parameters. Nothing here communicates.

Wrappers are recognised without importing the packages that define them.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradparity._compat import is_instance

# The attributes under which compile, FSDP1 and activation checkpointing keep what they wrap.
WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
FLAT_PARAM = "_flat_param"

_WRAPPERS = (
    ("DDP", "torch.nn.parallel", "DistributedDataParallel"),
    ("replicate", "torch.distributed._composable.replicate", "DDP"),
    ("replicate", "torch.distributed._composable.replicate_with_fsdp", "ReplicateModule"),
    ("FSDP1", "torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("FSDP2", "torch.distributed.fsdp", "FSDPModule"),
)


def is_wrapper_edge(parent: nn.Module, child: str) -> bool:
    """Whether `parent` is a wrapper that keeps the module it wraps under this name."""
    is_ddp = isinstance(parent, DistributedDataParallel)
    return child in WRAPPER_SEGMENTS or (is_ddp and child == "module")


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, lists a child once for each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those that are registered on the module itself. Wrappers override `named_parameters`."""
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


def broadcast_buffers(model: nn.Module) -> dict[int, int]:
    """By id, the buffers that DDP overwrites before a forward, and the rank that they come from."""
    sources = {}
    for module in model.modules():
        ddp = _ddp_of(module)
        if ddp is None:
            continue
        if hasattr(ddp, "forward_sync_buffers"):  # its name in torch 2.13
            broadcasts = ddp.forward_sync_buffers
        else:
            broadcasts = ddp.broadcast_buffers
        if broadcasts:
            source = torch.distributed.get_global_rank(ddp.process_group, 0)
            for name, buffer in ddp.module.named_buffers():
                if name not in ddp.parameters_to_ignore:
                    sources[id(buffer)] = source
    return sources


def wrapper_of(module: nn.Module) -> str | None:
    """The name of the wrapper of torch's that `module` is, or that was applied to it."""
    return next((name for name, *kind in _WRAPPERS if is_instance(module, *kind)), None)


def is_fsdp_unit(module: nn.Module) -> bool:
    kinds = ("FSDPModule", "FullyShardedDataParallel")
    return any(is_instance(module, "torch.distributed.fsdp", kind) for kind in kinds)


def is_fsdp2_module(module: nn.Module) -> bool:
    """Unlike the other wrappers, FSDP2 keeps the user's module and swaps its class."""
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def input_dtype(module: nn.Module, is_root: bool) -> torch.dtype | None:
    """The dtype to which FSDP casts the floating inputs of this unit, if it does."""
    unit: Any = module
    if is_fsdp2_module(module):
        policy = unit._get_fsdp_state()._mp_policy
        casts = policy.cast_forward_inputs
    else:
        policy = unit.mixed_precision
        casts = policy.cast_forward_inputs or (is_root and policy.cast_root_forward_inputs)
    return policy.param_dtype if casts else None


def _ddp_of(module: nn.Module) -> Any:
    """The module if it is a DDP, or the DDP that the older `replicate` has made for it."""
    if isinstance(module, DistributedDataParallel):
        return module
    if not is_instance(module, "torch.distributed._composable.replicate", "DDP"):
        return None
    replicate = sys.modules["torch.distributed._composable.replicate"].replicate
    return getattr(replicate.state(module), "_ddp", None)  # from the first forward on


@dataclass(frozen=True)
class Wrapper:
    """What a wrapper for data parallel does with one parameter."""

    param: Tensor
    """The parameter that the optimizer steps."""
    groups: tuple[Any, ...]
    """The process groups over which it is replicated or sharded."""
    flat_cut: Any = None
    """The group that FSDP1 shards it over, which no placement shows."""
    is_ignored: bool = False


def data_parallel_groups(model: nn.Module) -> dict[int, Wrapper]:
    """The `Wrapper` of each parameter, by the parameter's id. The innermost wrapper counts."""
    found: dict[int, Wrapper] = {}
    for module in model.modules():
        ddp = _ddp_of(module)
        if ddp is not None:
            groups = (ddp.process_group,)
            for param in module.parameters():
                found[id(param)] = Wrapper(param, groups, is_ignored=True)
            found |= {id(param): Wrapper(param, groups) for param in ddp._module_parameters}
        elif is_fsdp2_module(module):
            found |= _of_fsdp2(module)
        elif is_fsdp_unit(module):
            found |= _of_fsdp1(module)
    return found


def _of_fsdp1(unit: Any) -> dict[int, Wrapper]:
    groups = [unit.process_group]
    if replicas := getattr(unit, "_inter_node_pg", None):
        groups.append(replicas)
    is_cut = unit._handle is not None and unit._handle.uses_sharded_strategy
    cut = unit.process_group if is_cut else None
    trained = [entry.trained for entry in flat_entries(unit)]
    return {id(param): Wrapper(param, tuple(groups), cut) for param in trained}


def _of_fsdp2(unit: Any) -> dict[int, Wrapper]:
    state = unit._get_fsdp_state()
    # torch 2.11 has one group of parameters for a unit.
    param_groups = vars(state).get("_fsdp_param_groups") or filter(None, [state._fsdp_param_group])
    kinds = ("replicate_process_group", "shard_process_group")
    found = {}
    for param_group in param_groups:
        for param in param_group.fsdp_params:
            groups = tuple(filter(None, (getattr(param.mesh_info, kind, None) for kind in kinds)))
            wrapper = Wrapper(param.sharded_param, groups)
            found[id(param.sharded_param)] = wrapper
            if (gathered := getattr(param, "_unsharded_param", None)) is not None:
                found[id(gathered)] = wrapper
    return found


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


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


def is_linear(partial: Any) -> bool:
    """Whether a partial placement is a sum or a mean. That of a norm calls itself a sum too."""
    return partial.reduce_op in ("sum", "avg") and not hasattr(partial, "norm_type")


def is_plain(tensor: Tensor) -> bool:
    """Whether it is of no subclass, apart from a DTensor around it."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
    return type(local) in (Tensor, nn.Parameter)


def local_part(tensor: Any, waits: bool = True) -> Any:
    """What this rank holds, still of its own subclass. It `waits` for a collective's result."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.trigger_wait() if waits else tensor.elem
    return tensor


def plain_data(tensor: Tensor) -> Tensor:
    """The dense values that this rank holds. Shares their memory wherever they are stored so."""
    tensor = local_part(tensor)
    if _is_wrapper(tensor):
        inner = _wrapped_values(tensor)
        return plain_data(_computed_values(tensor) if inner is None else inner)
    data: Tensor = tensor.detach()
    if type(data) is not Tensor:
        data = data.as_subclass(Tensor)
    return data.to_dense() if data.is_sparse else data


class Unreadable(TypeError):
    """A tensor subclass gives its values in none of the usual ways."""


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that has no memory of its own."""
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    if hasattr(tensor, "__tensor_flatten__"):
        return True
    with torch._C.DisableTorchFunctionSubclass():
        has_dispatch = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        return has_dispatch and not tensor.data_ptr()


def inner_tensors(tensor: Any) -> dict[str, Any]:
    """The tensors inside a subclass, by attribute. Only a traceable one lists them itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
    else:
        names = [*vars(tensor), *getattr(tensor, "__slots__", ())]
    found = {name: getattr(tensor, name, None) for name in names}
    return {name: inner for name, inner in found.items() if isinstance(inner, Tensor)}


def _computed_values(tensor: Any) -> Tensor:
    # A quantized tensor offers its values in one of these ways, and may raise anything in the rest.
    for read in (
        lambda: tensor.dequantize(),
        lambda: tensor.to(tensor.dtype),
        lambda: tensor * 1,
        lambda: torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor),
    ):
        with suppress(Exception), torch.no_grad():
            values = read()
            if type(values) is Tensor and values.shape == tensor.shape:
                return values.to(tensor.dtype) if tensor.is_floating_point() else values
    raise Unreadable(
        f"Cannot read the values of a {type(tensor).__name__}: neither dequantize() nor copy_ "
        "gives a plain tensor. On the ranks, return them as plain tensors from "
        "Setup(read_params=...) or Setup(read_grads=...)."
    )


def _wrapped_values(tensor: Any) -> Tensor | None:
    """The values of a subclass that merely wraps them, as float8 training's weights do."""
    inner = inner_tensors(tensor).values()
    alike = [t for t in inner if t.shape == tensor.shape and t.dtype == tensor.dtype]
    if not alike:
        return None
    # Any other inner tensor may be a cache, or a part of the value, as a scale is. If the values
    # are merely wrapped, a view of the subclass shares their memory.
    try:
        with torch.no_grad():
            view = tensor.unsqueeze(0)
    except Exception:  # a subclass may raise anything for an operation that it lacks
        view = None
    if type(view) is Tensor:
        return next((t for t in alike if not _is_wrapper(t) and _same_memory(t, view)), None)
    return alike[0] if len(inner) == 1 and type(tensor).dequantize is Tensor.dequantize else None


def _same_memory(left: Tensor, right: Tensor) -> bool:
    return left.untyped_storage() is right.untyped_storage()


def is_quantized(tensor: Tensor) -> bool:
    """Whether `plain_data` gives a copy, so that writing to that changes nothing."""
    local = local_part(tensor)
    if not _is_wrapper(local):
        return False
    inner = _wrapped_values(local)
    return inner is None or is_quantized(inner)


def memory_of(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold this rank's part of a tensor of any subclass."""
    local = local_part(tensor)
    if not is_quantized(local):
        return [plain_data(local)]
    return [part for inner in inner_tensors(local).values() for part in memory_of(inner)]


def cloned(tensor: Any) -> Any:
    """A detached copy, also of a subclass that has no `clone`."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.detach().clone()
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    inner |= {name: cloned(part) for name, part in inner_tensors(tensor).items()}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def in_dtype(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts `data`, unless the cast would lose its subclass, as it does with NF4."""
    result = data.to(dtype)
    return result if type(result) is type(data) else data


def set_data(param: Tensor, data: Tensor) -> None:
    """`param.data = data`, which by itself leaves a subclass its old inner tensors."""
    param.data = data
    if _is_wrapper(param):
        for name, inner in inner_tensors(data).items():
            setattr(param, name, inner)


@dataclass(frozen=True)
class FlatEntry:
    """One original parameter inside an FSDP1 flat parameter, as far as this rank holds it."""

    places: tuple[tuple[nn.Module, str], ...]
    """Each module that has it, with its name there."""
    shape: tuple[int, ...]
    spec: Any
    span: tuple[int, int]
    order: tuple[int, ...] | None
    local: slice
    """Where it lies in this rank's shard of the flat parameter."""
    trained: Tensor
    value: Tensor
    grad: Tensor | None


def flat_entries(module: nn.Module) -> Iterator[FlatEntry]:
    """The parameters that `module` manages, if it is an FSDP1 unit."""
    if not is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return
    handle: Any = module._handle
    if not handle:
        return
    for index in range(len(handle.flat_param._param_infos)):
        yield _flat_entry(handle, index)


def _flat_entry(handle: Any, index: int) -> FlatEntry:
    flat = handle.flat_param
    info = flat._param_infos[index]
    shard = flat._shard_param_infos[index]
    count = shard.numel_in_shard or 0
    start = shard.intra_param_start_idx or 0
    offset = shard.offset_in_shard or 0
    local = slice(offset, offset + count)
    # FSDP1 flattens in the order of memory, which for channels_last is not that of the indices.
    strides = flat._strides[index]
    order = None
    if not flat._contiguities[index]:
        order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))

    def flattened(tensor: Tensor) -> Tensor:
        data = plain_data(tensor)
        return (data.permute(order) if order and data.dim() > 1 else data).flatten()

    trained = flat
    value = getattr(flat, "_local_shard", flat).detach()[local]
    if handle._use_orig_params:
        trained = flat._params[index]
        grad = trained.grad if count else None
        # A hook may have given the parameter new storage, which FSDP adopts at the next forward.
        if trained.numel() == count and trained.dtype == value.dtype:
            value = flattened(trained)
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
        order=order,
        local=local,
        trained=trained,
        value=value,
        grad=None if grad is None else flattened(grad),
    )
