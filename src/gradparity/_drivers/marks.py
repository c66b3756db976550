"""Where one of torch's functions takes its values from, and which storages it writes them to.

A mark on a storage can so follow values through a program. One on a tensor would be saved with it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from gradparity._drivers import compat
from gradparity._shards.compat import local_part

_OVERWRITING = ("copy_", "fill_", "zero_", "constant_")
_KEEPING_VALUES = ("requires_grad_", "detach_", "share_memory_")


class Flow(NamedTuple):
    inputs: list[Tensor]
    written: list[Any]


def flow_of(func: Any, args: Any, kwargs: Any, result: Any, is_draw: bool) -> Flow:
    name = getattr(func, "__name__", "")
    outputs = [args[0]] if name == "__setitem__" else _tensors([result])
    if not outputs or compat.is_transforming():
        return Flow([], [])
    inputs = _tensors([*args, *kwargs.values()])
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
    # A wait of ours could block ranks that launch their collectives in different orders.
    local = local_part(tensor, waits=False)
    return local.untyped_storage() if compat.has_storage(local) else None


def _tensors(values: list[Any]) -> list[Tensor]:
    """torch takes them singly or in flat lists. What is nested deeper may be a whole data set."""
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, Tensor)]


def _is_all_of_its_storage(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and local_part(tensor, waits=False).nbytes == storage.nbytes()
