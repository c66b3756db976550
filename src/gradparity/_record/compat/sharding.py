"""One view of an FSDP unit: FSDP1's `FlatParamHandle` or FSDP2's `FSDPParamGroup`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from gradparity._compat import is_instance, moved, patched, require, uncompiled

_FSDP = "torch.distributed.fsdp"
_FSDP1 = f"{_FSDP}._flat_param"
_FSDP2 = f"{_FSDP}._fully_shard._fsdp_param_group"

Around = Callable[[Any], AbstractContextManager[None]]


@contextmanager
def intercept(around: Around) -> Iterator[None]:
    """Enters `around(unit)` for each call that may gather or free a unit. Does not nest."""
    handle = require(_import(_FSDP1), "FlatParamHandle")
    group = require(_import(_FSDP2), "FSDPParamGroup")
    # These two are not patched, but a prefetch is recognised by their names on the stack.
    require(_import(f"{_FSDP}._runtime_utils"), "_prefetch_handle")
    require(group, "_prefetch_unshard")
    methods = [(handle, "unshard"), (handle, "reshard"), (group, "unshard"), (group, "reshard")]
    methods.append((group, "finalize_backward"))  # drops a prefetch that nothing used
    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(patched(owner, name, functools.partial(_surround, around)))
        yield


def is_fsdp_imported() -> bool:
    return _FSDP in sys.modules


def is_gathered(unit: Any) -> bool:
    """Whether the full parameters take up memory. Never, for a unit that is not sharded."""
    if _shard_count(unit) == 1:
        return False
    if _is_fsdp1(unit):
        return not require(unit, "needs_unshard")()
    return bool(require(unit, "is_unsharded") or require(unit, "_all_gather_result") is not None)


def unit_modules(unit: Any) -> tuple[nn.Module, ...]:
    if _is_fsdp1(unit):
        return (require(unit, "_fully_sharded_module"),)
    return tuple(require(unit, "modules"))


def unit_parameters(unit: Any) -> list[list[tuple[nn.Module, str]]]:
    """For each parameter, the modules that hold it and its name in each."""
    if not _is_fsdp1(unit):
        infos = [require(param, "_module_info") for param in require(unit, "fsdp_params")]
        return [
            [(i.module, i.param_name), *zip(i.shared_modules, i.shared_param_names, strict=True)]
            for i in infos
        ]
    infos = require(unit, "flat_param._param_infos")
    places = {(i.module, i.param_name): [(i.module, i.param_name)] for i in infos}
    for tie in require(unit, "flat_param._shared_param_infos"):
        places[tie.prim_module, tie.prim_param_name].append((tie.module, tie.param_name))
    return list(places.values())


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise moved(name) from None


def _surround(around: Around, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(unit: Any, *args: Any, **kwargs: Any) -> Any:
        with around(unit):
            return original(unit, *args, **kwargs)

    return uncompiled(method)


def _is_fsdp1(unit: Any) -> bool:
    return is_instance(unit, _FSDP1, "FlatParamHandle")


def _shard_count(unit: Any) -> int:
    if _is_fsdp1(unit):
        return int(unit.world_size) if require(unit, "uses_sharded_strategy") else 1
    return int(getattr(require(unit, "mesh_info"), "shard_mesh_size", 1))
