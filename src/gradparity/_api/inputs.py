"""Reads every form of `inputs`, once, into the batches of each step and data rank."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradparity._base.wording import counted
from gradparity._train.batches import fresh_copy, is_record, join_rows, split_rows, tensors_in
from gradparity._train.feed import Feed, RankBatch, StepBatches

Split = Callable[[Any, int], Sequence[Any]]
_CPU = torch.device("cpu")


def read_inputs(
    inputs: Any, steps: int, dp_size: int, accumulate: int, split: Split | None
) -> Feed:
    def for_ranks(parts: Sequence[Any], joined: Any) -> StepBatches:
        micro = f"{accumulate} micro-batches (accumulate={accumulate})"
        return StepBatches([RankBatch(p, _cut(p, accumulate, micro, split)) for p in parts], joined)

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
