"""Recognises torch's module wrappers without importing the packages that define them."""

import sys
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

# The attributes under which compile, FSDP1 and activation checkpointing keep what they wrap.
WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class whose import is costly: if it was not imported, none exists."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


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
