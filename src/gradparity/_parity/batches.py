"""Splits, joins and moves batches: tensors in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradparity._wording import counted


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
        for key, value in batch.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if is_record(batch):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_tensors(function, getattr(batch, field.name))
            object.__setattr__(record, field.name, value)  # it may be frozen
        return record
    return batch


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_record(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def fresh_copy(batch: Any, device: torch.device) -> Any:
    """A copy on `device`, which the model may change in place without harm to the next pass."""
    return map_tensors(
        lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad), batch
    )


def split_rows(batch: Any, parts: int) -> list[Any]:
    """Equal parts along dim 0. Every part gets the scalars."""

    def part(index: int) -> Any:
        return map_tensors(lambda t: t.unflatten(0, (parts, -1))[index] if t.dim() else t, batch)

    return [part(index) for index in range(parts)]


def same_batch(left: Any, right: Any) -> bool:
    ours, theirs = tensors_in(left), tensors_in(right)
    return bool(ours) and len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def join_rows(batches: Sequence[Any]) -> Any | None:
    """The batches joined along dim 0, or `None` if they do not line up."""
    columns = [tensors_in(batch) for batch in batches]
    if not columns[0] or any(len(column) != len(columns[0]) for column in columns):
        return None
    joined = []
    for first, *rest in zip(*columns, strict=True):
        if any(t.dim() != first.dim() or t.shape[1:] != first.shape[1:] for t in rest):
            return None
        if not first.dim() and any(t != first for t in rest):
            return None
        joined.append(torch.cat([first, *rest]) if first.dim() else first)
    remaining = iter(joined)
    return map_tensors(lambda _: next(remaining), batches[0])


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
        return self.joins[0].whole if self.joins else None


@dataclass(frozen=True)
class Feed:
    steps: Sequence[StepBatches]
    description: str
    """How `inputs` was read."""


Split = Callable[[Any, int], Sequence[Any]]
_CPU = torch.device("cpu")


def read_inputs(
    inputs: Any, steps: int, dp_size: int, accumulate: int, split: Split | None
) -> Feed:
    def for_ranks(parts: Sequence[Any], joined: Any) -> StepBatches:
        micro = f"{accumulate} micro-batches (accumulate={accumulate})"
        by_rank = [RankBatch(p, _cut(p, accumulate, micro, split)) for p in parts]
        if joined is None:
            return StepBatches(by_rank, [], "they do not line up along dim 0")
        across = [_joined(row, split) for row in zip(*(b.micro for b in by_rank), strict=True)]
        return StepBatches(
            by_rank, [Join(joined, [] if any(a is None for a in across) else across)]
        )

    def from_global(batch: Any) -> StepBatches:
        return for_ranks(_cut(batch, dp_size, f"{dp_size} data ranks", split), batch)

    how = "split by Options.split" if split else "split along dim 0"
    over = f"{how} over {counted(dp_size, 'data rank')}"
    if isinstance(inputs, Tensor | tuple | Mapping) or is_record(inputs):
        batches = [from_global(fresh_copy(inputs, _CPU))] * steps
        return Feed(batches, f"one global batch, used at each step, {over}")
    if callable(inputs):
        drawn = [
            [fresh_copy(inputs(step, rank), _CPU) for rank in range(dp_size)]
            for step in range(steps)
        ]
        batches = [for_ranks(parts, _joined(parts, split)) for parts in drawn]
        return Feed(batches, "a function of (step, rank), called for each data rank's own batch")
    batches = [from_global(batch) for batch in _first_batches(inputs, steps)]
    return Feed(batches, f"a {type(inputs).__name__} of global batches, one a step, {over}")


def _joined(parts: Sequence[Any], split: Split | None) -> Any:
    if len(parts) == 1:
        return parts[0]
    return None if split else join_rows(parts)  # with `split`, dim 0 is not the batch


def _first_batches(inputs: Any, steps: int) -> list[Any]:
    if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes) or _is_array(inputs):
        raise TypeError(
            "inputs must be a batch (a tensor, or a tuple, mapping or dataclass of tensors), a "
            f"list or DataLoader of batches, or f(step, rank); got {type(inputs).__name__}."
        )
    bare = isinstance(inputs, list) and all(isinstance(item, Tensor) for item in inputs)
    if bare and len({(item.dtype, item.dim()) for item in inputs}) > 1:
        raise ValueError(
            "inputs is a list of tensors that differ in dtype or number of dimensions, so it may "
            "be one [x, y] batch rather than one batch a step. For one batch, pass a tuple: "
            "(x, y). For one batch a step, put each in a tuple of its own: [(a,), (b,)]."
        )
    # Copied as they come, since a loader may reuse its memory.
    batches = [fresh_copy(batch, _CPU) for batch in islice(inputs, steps)]
    if len(batches) < steps:
        raise ValueError(
            f"inputs has only {len(batches)} of the {steps} batches that steps={steps} needs. Give "
            "more batches or fewer steps. To use one batch at each step, pass it as a tensor, "
            "tuple, mapping or dataclass, not as a list."
        )
    return batches


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__")


def _cut(batch: Any, parts: int, over: str, split: Split | None) -> Sequence[Any]:
    if parts == 1:
        return [batch]
    if split is not None:
        pieces = list(split(batch, parts))
        if len(pieces) != parts:
            raise ValueError(
                f"Options(split=...) was asked for {parts} parts and returned {len(pieces)}."
            )
        return pieces
    remedy = "If dim 0 is not the batch, pass Options(split=lambda batch, n: ...)."
    rows = sorted({len(tensor) for tensor in tensors_in(batch) if tensor.dim()})
    if len(rows) != 1:
        what = f"its tensors have {rows} rows" if rows else "it holds no tensor with a dim 0"
        raise ValueError(f"A batch of inputs cannot be split over {over}: {what}. {remedy}")
    if rows[0] % parts or not rows[0]:
        raise ValueError(
            f"A batch of {counted(rows[0], 'row')} in inputs does not divide over {over}. Use a "
            f"batch size that is a multiple of {parts}. {remedy}"
        )
    return split_rows(batch, parts)
