"""What a batch is: tensors, arrays and plain values, nested in sequences, mappings and records."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Place = tuple[Any, ...]
"""The keys, indices and field names that lead to a part of a batch."""


@dataclass(frozen=True)
class RankBatch:
    """One data rank's batch for one step, whole and in micro-batches."""

    whole: Any
    micro: Sequence[Any]


@dataclass(frozen=True)
class Join:
    """The data ranks' batches of one step, as one process would get them."""

    whole: Any
    across: Sequence[Any]
    """For each micro-batch, the rows of all ranks. Empty if those cannot be joined."""
    padded: Sequence[RankBatch] = ()
    """Each rank's batch with the padding that was added to join them, if any was.

    Padding is a guess, which the checker takes only if it changes no rank's loss.
    """


@dataclass(frozen=True)
class StepBatches:
    by_rank: Sequence[RankBatch]
    joins: Sequence[Join]
    """The ways in which the batches may be joined, likeliest first."""
    obstacle: str = ""
    """Why there is none."""

    @property
    def joined(self) -> Any:
        return next((join.whole for join in self.joins if not join.padded), None)


@dataclass(frozen=True)
class Feed:
    steps: Sequence[StepBatches]
    description: str
    """How `inputs` was read."""


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")  # not a dependency: if nobody imported it, there is no array
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_numpy(value)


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
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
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


def name_place(place: Place) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in place)


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    return map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value).values() if isinstance(leaf, Tensor)]


def fresh_copy(batch: Any, device: torch.device) -> Any:
    """A copy on `device`, which the model may change in place without harm to the next pass."""

    def copied(_: Place, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        return leaf.copy() if is_numpy(leaf) else leaf

    return map_leaves(copied, batch)


def same_batch(left: Any, right: Any) -> bool:
    """Whether two batches hold data, and the same.

    A lone number or string beside the data, such as the name of a shard, is not data. If it were,
    ranks with equal rows would count as having their own.
    """
    ours, theirs = _data_in(left), _data_in(right)
    return bool(ours) and len(ours) == len(theirs) and all(map(same_value, ours, theirs))


def _data_in(value: Any) -> list[Any]:
    found = list(leaves(value).values())
    if isinstance(value, list | tuple) and not any(map(is_array, found)):
        return found
    if is_array(value):
        return [value]
    return [data for item in (children(value) or {}).values() for data in _data_in(item)]


def same_value(left: Any, right: Any) -> bool:
    """Whether two leaves are equal. NaN equals itself."""
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        if left.layout != right.layout or left.shape != right.shape:
            return False
        if left.layout != torch.strided:
            ours, theirs = left.to_sparse_coo().coalesce(), right.to_sparse_coo().coalesce()
            return same_batch((ours.indices(), ours.values()), (theirs.indices(), theirs.values()))
    elif is_numpy(left) and is_numpy(right):
        if left.shape != right.shape:
            return False
    elif is_array(left) or is_array(right):
        return False
    try:
        equal = (left == right) | ((left != left) & (right != right))
        return bool(equal.all() if is_array(equal) else equal)
    except (TypeError, ValueError, RuntimeError):  # an object whose `==` gives no plain answer
        return left is right
