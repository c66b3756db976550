"""Walks values that are nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Place = tuple[Any, ...]
"""The keys, indices and field names that lead to a part of a batch."""


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or field name. `None` for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_record(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _refilled(container: Any, items: dict[Any, Any]) -> Any:
    if isinstance(container, list | tuple):
        kind = type(container)
        # `_make` leaves out a `__new__` that inspects the items, as PackedSequence's does.
        return getattr(kind, "_make", kind)(items.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return items
    refilled: Any = copy.copy(container)
    for key, item in items.items():
        if isinstance(container, Mapping):
            refilled[key] = item
        else:
            object.__setattr__(refilled, key, item)  # the record may be frozen
    return refilled


def map_leaves(
    function: Callable[[Place, Any], Any],
    batch: Any,
    whole: Collection[Place] = (),
    place: Place = (),
) -> Any:
    """`batch` with `function(place, leaf)` for each leaf. Containers at `whole` count as leaves."""
    items = None if place in whole else children(batch)
    if items is None:
        return function(place, batch)
    mapped = {key: map_leaves(function, item, whole, (*place, key)) for key, item in items.items()}
    return _refilled(batch, mapped)


def leaves(batch: Any, whole: Collection[Place] = (), place: Place = ()) -> dict[Place, Any]:
    items = None if place in whole else children(batch)
    if items is None:
        return {place: batch}
    found: dict[Place, Any] = {}
    for key, item in items.items():
        found |= leaves(item, whole, (*place, key))
    return found


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    return map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value).values() if isinstance(leaf, Tensor)]
