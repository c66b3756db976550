"""Where one of torch's functions takes its values from, and which storages it writes them to.

A mark on a storage can so follow values through a program. One on a tensor would be saved with it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from gradparity._drivers import compat
from gradparity._nested import tensors_in
from gradparity._shards.compat import local_part

_OVERWRITING = ("copy_", "fill_", "zero_", "constant_")
_KEEPING_VALUES = ("requires_grad_", "detach_", "share_memory_")


class Flow(NamedTuple):
    inputs: list[Tensor]
    written: list[Any]


def flow_of(func: Any, args: Any, kwargs: Any, result: Any, is_draw: bool) -> Flow:
    name = getattr(func, "__name__", "")
    outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
    if not outputs or compat.is_transforming():
        return Flow([], [])
    # The second argument of `__deepcopy__` holds all that has been copied before.
    inputs = tensors_in(args[0] if name == "__deepcopy__" else (args, kwargs))
    if name == "__get__":
        return Flow(inputs, [])
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    is_in_place &= name not in _KEEPING_VALUES
    is_overwriting = name in _OVERWRITING or (is_draw and is_in_place)
    if name.endswith("_like") or name.startswith("new_"):
        inputs = []
    elif is_overwriting and _is_all_of_its_storage(outputs[0]):
        inputs = [tensor for tensor in inputs if tensor is not outputs[0]]
    read = set() if is_in_place else {id(storage_of(tensor)) for tensor in inputs}
    storages = (storage for storage in map(storage_of, outputs) if storage is not None)
    return Flow(inputs, [storage for storage in storages if id(storage) not in read])


def storage_of(tensor: Tensor) -> Any:
    local = local_part(tensor)
    return local.untyped_storage() if compat.is_ordinary(local) else None


def _is_all_of_its_storage(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and local_part(tensor).nbytes == storage.nbytes()
