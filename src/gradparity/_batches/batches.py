"""What a batch is: tensors, arrays and plain values, nested in sequences, mappings and records."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradparity._nested import Place, children, leaves, map_leaves, map_tensors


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


@dataclass(frozen=True)
class Feed:
    steps: Sequence[StepBatches]
    description: str
    """How `inputs` was read."""


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")  # not a dependency: if nobody imported it, there is no array
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_numpy(value)


def name_place(place: Place) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in place)


class _OnCpu:
    """Marks a tensor that `fresh_copy` leaves on the CPU.

    The tensor's device cannot say so, since all tensors arrive at a rank on the CPU.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def left_in_place(step: StepBatches) -> StepBatches:
    """Marks the step's CPU tensors, so that `fresh_copy` does not move them."""

    def marked(tensor: Tensor) -> Any:
        return _OnCpu(tensor) if tensor.is_cpu else tensor

    unmoved: StepBatches = map_tensors(marked, step)
    return unmoved


def fresh_copy(batch: Any, device: torch.device | None) -> Any:
    """A copy on `device`, which the model may change in place without harm to the next pass."""

    def copied(_: Place, leaf: Any) -> Any:
        if isinstance(leaf, _OnCpu):
            return fresh_copy(leaf.tensor, None)
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        return leaf.copy() if is_numpy(leaf) else leaf

    return map_leaves(copied, batch)


def same_batch(left: Any, right: Any) -> bool:
    """Whether two batches hold the same data, and hold any at all.

    A lone number or string beside the data, such as the name of a shard, is not data. If it were,
    ranks with equal rows would count as having their own.
    """
    ours = _data_in(map_leaves(_unmarked, left))
    theirs = _data_in(map_leaves(_unmarked, right))
    return bool(ours) and len(ours) == len(theirs) and all(map(same_value, ours, theirs))


def _unmarked(_: Place, leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, _OnCpu) else leaf


def _data_in(value: Any) -> list[Any]:
    """The arrays in `value`, and the items of those lists and tuples that hold no array."""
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
            ours = left.to_sparse_coo().coalesce()
            theirs = right.to_sparse_coo().coalesce()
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
