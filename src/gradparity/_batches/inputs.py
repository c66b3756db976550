"""Reads the `inputs` of a check into each step's batches: for each data rank, padded and joined."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from gradparity._batches.batches import (
    Feed,
    Join,
    RankBatch,
    StepBatches,
    fresh_copy,
    is_array,
    is_numpy,
    left_in_place,
    name_place,
)
from gradparity._batches.rows import (
    Rows,
    UnclearRows,
    find_rows,
    is_adjacency,
    join_rows,
    line_up,
    rows_to_join,
)
from gradparity._nested import Place, is_record
from gradparity._wording import counted, runs_of, some

Split = Callable[[Any, int], Sequence[Any]]

_CPU = torch.device("cpu")
_OWN_SPLIT = "If dim 0 is not the batch, pass Options(split=lambda batch, n: ...)."

_IGNORED_LABEL = -100  # the default of torch's losses
_MOST_FILLS = 6  # each guess costs the checker a forward pass for each rank


@dataclass(frozen=True)
class _Division:
    """Into what a step's batch is divided."""

    dp_size: int
    accumulate: int

    @property
    def parts(self) -> int:
        return self.dp_size * self.accumulate

    def __str__(self) -> str:
        ranks = counted(self.dp_size, "data rank")
        micro = f"{self.accumulate} micro-batches (accumulate={self.accumulate})"
        if self.accumulate == 1:
            return ranks
        return micro if self.dp_size == 1 else f"{ranks} of {micro} each"


def read_inputs(
    inputs: Any,
    steps: int,
    dp_size: int,
    accumulate: int,
    split: Split | None,
    *,
    on_cpu: bool = False,
    move: bool = True,
) -> Feed:
    """`on_cpu` allows guesses of padding that would abort a GPU if they were wrong."""
    copy = partial(fresh_copy, device=_CPU if move else None)
    feed = _read(inputs, steps, _Division(dp_size, accumulate), split, copy, on_cpu)
    return feed if move else replace(feed, steps=list(map(left_in_place, feed.steps)))


def _read(
    inputs: Any,
    steps: int,
    division: _Division,
    split: Split | None,
    copy: Callable[[Any], Any],
    on_cpu: bool,
) -> Feed:
    dp_size = division.dp_size
    accumulate = division.accumulate
    how = "split by Options.split" if split else "split along dim 0"
    over = f"{how} over {counted(dp_size, 'data rank')}"
    if isinstance(inputs, Tensor | tuple | Mapping) or is_record(inputs):
        [batches], remarks = _divide([copy(inputs)], division, split, evenly=True)
        return Feed([batches] * steps, f"one global batch, used at each step, {over}{remarks}")
    if callable(inputs):
        drawn = [[copy(inputs(step, rank)) for rank in range(dp_size)] for step in range(steps)]
        by_step, remarks = _gather(drawn, accumulate, split, on_cpu)
        how = "a function of (step, rank), called for each data rank's own batch"
        return Feed(by_step, how + remarks)
    by_step, remarks = _divide(_first_batches(inputs, steps, copy), division, split, evenly=False)
    kind = type(inputs).__name__
    return Feed(by_step, f"a {kind} of global batches, one a step, {over}{remarks}")


def _first_batches(inputs: Any, steps: int, copy: Callable[[Any], Any]) -> list[Any]:
    is_one_array = hasattr(inputs, "__array_interface__")
    if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes) or is_one_array:
        advice = " If it is one batch, pass (array,)." if is_one_array else ""
        raise TypeError(
            "inputs must be a batch (a tensor, or a tuple, mapping or dataclass of tensors, arrays "
            f"and lists), a list or DataLoader of batches, or f(step, rank); got "
            f"{type(inputs).__name__}.{advice}"
        )
    bare = isinstance(inputs, list) and all(isinstance(item, Tensor) for item in inputs)
    if bare and len({(item.dtype, item.dim()) for item in inputs}) > 1:
        raise ValueError(
            "inputs is a list of tensors that differ in dtype or number of dimensions, so it may "
            "be one [x, y] batch rather than one batch a step. For one batch, pass a tuple: "
            "(x, y). For one batch a step, put each in a tuple of its own: [(a,), (b,)]."
        )
    # Copied as they come, since a loader may reuse its memory.
    batches = [copy(batch) for batch in islice(inputs, steps)]
    if len(batches) < steps:
        raise ValueError(
            f"inputs has only {len(batches)} of the {steps} batches that steps={steps} needs. Give "
            "more batches or fewer steps. To use one batch at each step, pass it as a tensor, "
            "tuple, mapping or dataclass, not as a list."
        )
    return batches


def _divide(
    batches: Sequence[Any], division: _Division, split: Split | None, *, evenly: bool
) -> tuple[list[StepBatches], str]:
    """Each step's batches from its global one, and what the user should know of how."""
    if split is not None or division.parts == 1:
        by_step = []
        for batch in batches:
            parts = _split_by(split, batch, division.dp_size)
            by_step.append(_unjoined_parts(parts, division.accumulate, split, batch))
        return by_step, ""
    found = _rows_to_split(batches, division)
    if evenly and len(found[0]) % division.parts:
        raise ValueError(
            f"A batch of {counted(len(found[0]), 'row')} in inputs does not divide over "
            f"{division}. Use a batch size that is a multiple of {division.parts}, or pass a list "
            f"of batches, which may be cut unevenly. {_OWN_SPLIT}"
        )
    by_step = []
    for rows in (_filled(rows, division.parts) for rows in found):
        parts = rows.split(division.dp_size)
        micro = [part.split(division.accumulate) for part in parts]
        across = [join_rows(same) for same in zip(*micro, strict=True)]
        by_step.append(StepBatches(_rank_batches(parts, micro), [Join(rows.batch, across)]))
    return by_step, _remarks([[rows] for rows in found], division.parts)


def _gather(
    drawn: Sequence[Sequence[Any]], accumulate: int, split: Split | None, on_cpu: bool
) -> tuple[list[StepBatches], str]:
    """Each step's batches from the ranks' own, and what the user should know of how."""
    dp_size = len(drawn[0])
    if split is not None or dp_size * accumulate == 1:
        return [_unjoined_parts(parts, accumulate, split, None) for parts in drawn], ""
    if accumulate == 1:
        return [_join_whole(parts, on_cpu) for parts in drawn], ""
    found = _rows_to_split([batch for parts in drawn for batch in parts], _Division(1, accumulate))
    by_step = [found[start : start + dp_size] for start in range(0, len(found), dp_size)]
    batches = []
    for parts in ([_filled(rows, accumulate) for rows in ranks] for ranks in by_step):
        batches.append(_join(parts, [part.split(accumulate) for part in parts], on_cpu))
    return batches, _remarks(by_step, accumulate)


def _split_by(split: Split | None, batch: Any, parts: int) -> list[Any]:
    pieces = [batch] if split is None or parts == 1 else list(split(batch, parts))
    if len(pieces) != parts:
        raise ValueError(
            f"Options(split=...) was asked for {parts} parts and returned {len(pieces)}."
        )
    return pieces


def _unjoined_parts(
    parts: Sequence[Any], accumulate: int, split: Split | None, whole: Any
) -> StepBatches:
    """For batches whose rows we need not, or cannot, find. `whole` is the global one, if given."""
    by_rank = [RankBatch(part, _split_by(split, part, accumulate)) for part in parts]
    if len(parts) == 1:
        return StepBatches(by_rank, [Join(parts[0], by_rank[0].micro)])
    if whole is None:
        return StepBatches(by_rank, [], "with Options(split=...), they do not line up along dim 0")
    return StepBatches(by_rank, [Join(whole, [whole] if accumulate == 1 else [])])


def _rows_to_split(batches: Sequence[Any], division: _Division) -> list[Rows]:
    try:
        found = find_rows(batches)
    except UnclearRows as unclear:
        raise ValueError(
            f"A batch of inputs cannot be split over {division}: {unclear}. {_OWN_SPLIT}"
        ) from None
    if not all(map(len, found)):
        raise ValueError(f"A batch of inputs has no rows to split over {division}. Leave it out.")
    return found


def _filled(rows: Rows, parts: int) -> Rows:
    """Repeats rows, as DistributedSampler does. A rank with fewer passes would hang the others."""
    return rows if len(rows) >= parts else rows.take([row % len(rows) for row in range(parts)])


def _remarks(by_step: Sequence[Sequence[Rows]], parts: int) -> str:
    counts = [[len(rows) for rows in step] for step in by_step]
    remarks = []
    if short := [step for step, sizes in enumerate(counts) if min(sizes) < parts]:
        remarks.append(f"rows are repeated at step {runs_of(short)}, so that no part is empty")
    if uneven := [
        s for s, sizes in enumerate(counts) if any(n > parts and n % parts for n in sizes)
    ]:
        remarks.append(f"the parts are uneven at step {runs_of(uneven)}")
    rows = by_step[0][0]
    found = rows.leaves()
    if lists := [name_place(at) for at in rows.columns if isinstance(found[at], list | tuple)]:
        remarks.append(f"one item a row in {some(lists)}")
    if texts := [
        name_place(at) for at, v in found.items() if isinstance(v, str) and len(v) == len(rows)
    ]:
        remarks.append(f"{some(texts)} is not cut (for one letter a row, pass a list)")
    return "".join(f"; {remark}" for remark in remarks)


def _rank_batches(parts: Sequence[Rows], micro: Sequence[Sequence[Rows]]) -> list[RankBatch]:
    return [
        RankBatch(part.batch, [part.batch] if len(own) == 1 else [rows.batch for rows in own])
        for part, own in zip(parts, micro, strict=True)
    ]


def _join_whole(batches: Sequence[Any], on_cpu: bool) -> StepBatches:
    try:
        parts = rows_to_join(batches)
    except UnclearRows as unclear:
        return StepBatches([RankBatch(batch, [batch]) for batch in batches], [], _obstacle(unclear))
    return _join(parts, [[part] for part in parts], on_cpu)


def _join(parts: Sequence[Rows], micro: Sequence[Sequence[Rows]], on_cpu: bool) -> StepBatches:
    by_rank = _rank_batches(parts, micro)
    joins = []
    obstacle = ""
    try:
        if len(micro[0]) == 1 and any(map(is_adjacency, parts[0].leaves().values())):
            whole = join_rows(parts, as_graphs=True)
            joins.append(Join(whole, [whole]))
        for padding in guess_paddings(parts, on_cpu=on_cpu):
            padded = [padding.applied(part) for part in parts]
            padded_micro = [[padding.applied(rows) for rows in own] for own in micro]
            joins.append(Join(*_joined(padded, padded_micro), _rank_batches(padded, padded_micro)))
        if not any(join.padded for join in joins):
            joins.append(Join(*_joined(parts, micro)))
    except UnclearRows as unclear:
        obstacle = _obstacle(unclear)
    return StepBatches(by_rank, joins, "" if joins else obstacle)


def _joined(parts: Sequence[Rows], micro: Sequence[Sequence[Rows]]) -> tuple[Any, list[Any]]:
    whole = join_rows(parts)
    return whole, [whole] if len(micro[0]) == 1 else list(map(join_rows, zip(*micro, strict=True)))


def _obstacle(unclear: UnclearRows) -> str:
    return f"they do not line up along dim 0: {unclear}"


@dataclass(frozen=True)
class Padding:
    shapes: Mapping[Place, Sequence[int]]
    """Of one row."""
    fills: Mapping[Place, float]
    on_left: bool

    def applied(self, rows: Rows) -> Rows:
        found = rows.leaves()
        return rows.replaced({place: self._pad(found[place], place) for place in self.shapes})

    def _pad(self, column: Any, place: Place) -> Any:
        tensor = _as_tensor(column)
        amounts: list[int] = []
        for size, wanted in reversed(list(zip(tensor.shape[1:], self.shapes[place], strict=True))):
            amounts += [wanted - size, 0] if self.on_left else [0, wanted - size]
        padded = torch.nn.functional.pad(tensor, amounts, value=self.fills[place])
        return padded.numpy() if is_numpy(column) else padded.requires_grad_(column.requires_grad)


def guess_paddings(parts: Sequence[Rows], *, on_cpu: bool) -> Iterator[Padding]:
    """The likeliest first. None if the batches need no padding, or if none could hide."""
    columns = {place: values for place, values in line_up(parts).items() if _can_pad(values)}
    ragged = {
        place: [_as_tensor(value) for value in values]
        for place, values in columns.items()
        if place in parts[0].columns and len({value.shape[1:] for value in values}) > 1
    }
    if not ragged:
        return
    first = next(iter(ragged.values()))
    if len(parts[0].columns) == 1 and first[0].is_floating_point():
        return  # with no mask, lengths or padding token, a model cannot tell padding from data
    shapes = {
        place: [max(sizes) for sizes in zip(*(t.shape[1:] for t in tensors), strict=True)]
        for place, tensors in ragged.items()
    }
    choices = [_fills(place, tensors, first, on_cpu) for place, tensors in ragged.items()]
    ranked = sorted(product(*map(enumerate, choices)), key=lambda way: sum(n for n, _ in way))
    for on_left in (False, True):
        for way in islice(ranked, _MOST_FILLS):
            yield Padding(shapes, dict(zip(ragged, (f for _, f in way), strict=True)), on_left)


def _can_pad(values: Sequence[Any]) -> bool:
    return (
        all(map(is_array, values))
        and len({value.ndim for value in values}) == 1
        and all(
            v.dtype.kind in "biuf" if is_numpy(v) else v.layout == torch.strided for v in values
        )
    )


def _as_tensor(column: Any) -> Tensor:
    tensor: Tensor = torch.from_numpy(column.copy()) if is_numpy(column) else column.detach()
    return tensor


def _fills(
    place: Place, tensors: Sequence[Tensor], inputs: Sequence[Tensor], on_cpu: bool
) -> list[float]:
    """What this column may be padded with. `inputs` is the first column that needs padding."""
    values = torch.cat([tensor.flatten() for tensor in tensors])
    if values.is_floating_point() or values.is_complex() or not len(values):
        return [0]
    if ((values == 0) | (values == 1)).all() and not _is_named_label(place):
        return [0, 1]  # a mask of what counts, or of what does not
    if (lowest := int(values.min())) < 0:
        return [lowest, 0]
    fills: list[float] = [*_repeated_at_an_end(tensors), 0]
    if values.dtype.is_signed:
        is_other = tensors is not inputs
        if _is_named_label(place) or (is_other and all(map(_follows, tensors, inputs))):
            fills.insert(0, _IGNORED_LABEL)
        elif is_other and on_cpu:
            # If these are ids after all, a GPU would abort on the index and stay unusable.
            fills.append(_IGNORED_LABEL)
    return list(dict.fromkeys(fills))


def _is_named_label(place: Place) -> bool:
    return any("label" in str(key).lower() for key in place)


def _follows(labels: Tensor, ids: Tensor) -> bool:
    """Whether `labels` are the ids themselves, or each position's next one."""
    if labels.shape != ids.shape or labels.dtype != ids.dtype or labels.device != ids.device:
        return False
    return torch.equal(labels, ids) or torch.equal(labels[..., :-1], ids[..., 1:])


def _repeated_at_an_end(tensors: Sequence[Tensor]) -> list[int]:
    """The padding token, if some rows are padded already."""
    ends = [end for t in tensors if t.shape[-1] > 1 for end in (t[..., -2:], t[..., :2])]
    repeated = [value for end in ends for value in end[..., 0][end[..., 0] == end[..., 1]].tolist()]
    return [max(repeated, key=repeated.count)] if repeated else []
