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
    BatchRows,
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
_SPLIT_ADVICE = "If dim 0 is not the batch, pass Options(split=lambda batch, n: ...)."

_IGNORED_LABEL = -100  # the default of torch's losses
_MOST_FILLS = 6  # each guess costs the checker a forward pass for each rank


@dataclass(frozen=True)
class _Division:
    """How many data ranks and micro-batches a step's batch is divided over."""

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
    """Reads `inputs` into the batches of each step.

    `on_cpu` allows guesses of padding that would abort a GPU if they were wrong. Without `move`,
    each tensor stays on the device that it came on.
    """
    copy = partial(fresh_copy, device=_CPU if move else None)
    feed = _read(inputs, steps, _Division(dp_size, accumulate), split, copy, on_cpu)
    if move:
        return feed
    return replace(feed, steps=[left_in_place(step) for step in feed.steps])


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
    """Cuts each step's global batch. Also returns remarks for the report on how that went."""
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
            f"of batches, which may be cut unevenly. {_SPLIT_ADVICE}"
        )
    by_step = []
    for rows in found:
        filled = _filled(rows, division.parts)
        parts = filled.split(division.dp_size)
        micro = [part.split(division.accumulate) for part in parts]
        across = [join_rows(same) for same in zip(*micro, strict=True)]
        by_step.append(StepBatches(_rank_batches(parts, micro), [Join(filled.batch, across)]))
    return by_step, _remarks([[rows] for rows in found], division.parts)


def _gather(
    drawn: Sequence[Sequence[Any]], accumulate: int, split: Split | None, on_cpu: bool
) -> tuple[list[StepBatches], str]:
    """Joins the ranks' batches of each step. Also returns remarks for the report."""
    dp_size = len(drawn[0])
    if split is not None or dp_size * accumulate == 1:
        return [_unjoined_parts(parts, accumulate, split, None) for parts in drawn], ""
    if accumulate == 1:
        return [_join_whole(parts, on_cpu) for parts in drawn], ""
    found = _rows_to_split([batch for parts in drawn for batch in parts], _Division(1, accumulate))
    by_step = [found[start : start + dp_size] for start in range(0, len(found), dp_size)]
    batches = []
    for by_rank in by_step:
        parts = [_filled(rows, accumulate) for rows in by_rank]
        batches.append(_join(parts, [part.split(accumulate) for part in parts], on_cpu))
    return batches, _remarks(by_step, accumulate)


def _split_by(split: Split | None, batch: Any, parts: int) -> list[Any]:
    pieces = [batch]
    if split is not None and parts != 1:
        pieces = list(split(batch, parts))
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


def _rows_to_split(batches: Sequence[Any], division: _Division) -> list[BatchRows]:
    try:
        found = find_rows(batches)
    except UnclearRows as unclear:
        raise ValueError(
            f"A batch of inputs cannot be split over {division}: {unclear}. {_SPLIT_ADVICE}"
        ) from None
    if not all(map(len, found)):
        raise ValueError(f"A batch of inputs has no rows to split over {division}. Leave it out.")
    return found


def _filled(rows: BatchRows, parts: int) -> BatchRows:
    """Repeats rows until there is one for each part, as DistributedSampler does.

    A rank with fewer passes would hang the others.
    """
    return rows if len(rows) >= parts else rows.take([row % len(rows) for row in range(parts)])


def _remarks(by_step: Sequence[Sequence[BatchRows]], parts: int) -> str:
    """What may surprise the user in how the rows were cut, with `; ` before each remark."""
    short = []
    uneven = []
    for step, batches in enumerate(by_step):
        counts = [len(rows) for rows in batches]
        if min(counts) < parts:
            short.append(step)
        if any(count > parts and count % parts for count in counts):
            uneven.append(step)
    rows = by_step[0][0]
    found = rows.leaves()
    lists = [name_place(at) for at in rows.columns if isinstance(found[at], list | tuple)]
    texts = [
        name_place(at) for at, v in found.items() if isinstance(v, str) and len(v) == len(rows)
    ]
    remarks = ""
    if short:
        remarks += f"; rows are repeated at step {runs_of(short)}, so that no part is empty"
    if uneven:
        remarks += f"; the parts are uneven at step {runs_of(uneven)}"
    if lists:
        remarks += f"; one item a row in {some(lists)}"
    if texts:
        remarks += f"; {some(texts)} is not cut (for one letter a row, pass a list)"
    return remarks


def _rank_batches(
    parts: Sequence[BatchRows], micro: Sequence[Sequence[BatchRows]]
) -> list[RankBatch]:
    batches = []
    for part, pieces in zip(parts, micro, strict=True):
        if len(pieces) == 1:
            pieces = [part]  # the same object, and not a copy of its rows
        batches.append(RankBatch(part.batch, [rows.batch for rows in pieces]))
    return batches


def _join_whole(batches: Sequence[Any], on_cpu: bool) -> StepBatches:
    try:
        parts = rows_to_join(batches)
    except UnclearRows as unclear:
        return StepBatches([RankBatch(batch, [batch]) for batch in batches], [], _obstacle(unclear))
    return _join(parts, [[part] for part in parts], on_cpu)


def _join(
    parts: Sequence[BatchRows], micro: Sequence[Sequence[BatchRows]], on_cpu: bool
) -> StepBatches:
    """Collects the ways to join the ranks' rows: as graphs, with padding, or as they are."""
    by_rank = _rank_batches(parts, micro)
    joins = []
    try:
        if len(micro[0]) == 1 and any(map(is_adjacency, parts[0].leaves().values())):
            whole = join_rows(parts, as_graphs=True)
            joins.append(Join(whole, [whole]))
        for padding in _guess_paddings(parts, on_cpu=on_cpu):
            padded = [padding.applied(part) for part in parts]
            padded_micro = [[padding.applied(rows) for rows in pieces] for pieces in micro]
            joins.append(Join(*_joined(padded, padded_micro), _rank_batches(padded, padded_micro)))
        if not any(join.padded for join in joins):
            joins.append(Join(*_joined(parts, micro)))
    except UnclearRows as unclear:
        if not joins:
            return StepBatches(by_rank, [], _obstacle(unclear))
    return StepBatches(by_rank, joins)


def _joined(
    parts: Sequence[BatchRows], micro: Sequence[Sequence[BatchRows]]
) -> tuple[Any, list[Any]]:
    whole = join_rows(parts)
    if len(micro[0]) == 1:
        return whole, [whole]
    return whole, [join_rows(same) for same in zip(*micro, strict=True)]


def _obstacle(unclear: UnclearRows) -> str:
    return f"they do not line up along dim 0: {unclear}"


@dataclass(frozen=True)
class _Padding:
    shapes: Mapping[Place, Sequence[int]]
    """The shape that one row of each column is padded to."""
    fills: Mapping[Place, float]
    on_left: bool

    def applied(self, rows: BatchRows) -> BatchRows:
        found = rows.leaves()
        return rows.replaced({place: self._pad(found[place], place) for place in self.shapes})

    def _pad(self, column: Any, place: Place) -> Any:
        tensor = _as_tensor(column)
        amounts: list[int] = []
        for size, wanted in reversed(list(zip(tensor.shape[1:], self.shapes[place], strict=True))):
            amounts += [wanted - size, 0] if self.on_left else [0, wanted - size]
        padded = torch.nn.functional.pad(tensor, amounts, value=self.fills[place])
        return padded.numpy() if is_numpy(column) else padded.requires_grad_(column.requires_grad)


def _guess_paddings(parts: Sequence[BatchRows], *, on_cpu: bool) -> Iterator[_Padding]:
    """Yields the ways in which the batches may be padded, likeliest first.

    There is none if they need no padding, or if the model could not tell padding from data.
    """
    ragged = {}
    for place, values in line_up(parts).items():
        if place not in parts[0].columns or not _can_pad(values):
            continue
        if len({value.shape[1:] for value in values}) > 1:
            ragged[place] = [_as_tensor(value) for value in values]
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
    # A way has one fill for each column. The earlier its fills stand in their lists, the likelier.
    ways = sorted(product(*map(enumerate, choices)), key=lambda way: sum(at for at, _ in way))
    for on_left in (False, True):
        for way in ways[:_MOST_FILLS]:
            fills = [fill for _, fill in way]
            yield _Padding(shapes, dict(zip(ragged, fills, strict=True)), on_left)


def _can_pad(values: Sequence[Any]) -> bool:
    """Whether all are dense arrays of numbers, with the same number of dimensions."""
    if not all(map(is_array, values)) or len({value.ndim for value in values}) != 1:
        return False
    return all(v.dtype.kind in "biuf" if is_numpy(v) else v.layout == torch.strided for v in values)


def _as_tensor(column: Any) -> Tensor:
    tensor: Tensor = torch.from_numpy(column.copy()) if is_numpy(column) else column.detach()
    return tensor


def _fills(
    place: Place, tensors: Sequence[Tensor], inputs: Sequence[Tensor], on_cpu: bool
) -> list[float]:
    """What this column may be padded with, likeliest first.

    `inputs` is the first column that needs padding, which is taken for the model's input.
    """
    values = torch.cat([tensor.flatten() for tensor in tensors])
    if values.is_floating_point() or values.is_complex() or not len(values):
        return [0]
    if ((values == 0) | (values == 1)).all() and not _is_named_label(place):
        return [0, 1]  # a mask of what counts, or of what does not
    lowest = int(values.min())
    if lowest < 0:
        return [lowest, 0]  # probably the value that marks labels to ignore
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
    """Whether a key on the way to the column has "label" in it.

    Values cannot always tell: labels may look like a mask, or like ids. The name only steers the
    guesses, and the checker takes none that changes a rank's loss.
    """
    return any("label" in str(key).lower() for key in place)


def _follows(labels: Tensor, ids: Tensor) -> bool:
    """Whether `labels` are the ids themselves, or each position's next one."""
    if labels.shape != ids.shape or labels.dtype != ids.dtype or labels.device != ids.device:
        return False
    return torch.equal(labels, ids) or torch.equal(labels[..., :-1], ids[..., 1:])


def _repeated_at_an_end(tensors: Sequence[Tensor]) -> list[int]:
    """The padding token, if some rows are padded already."""
    repeated = []
    for tensor in tensors:
        if tensor.shape[-1] < 2:
            continue
        for end in (tensor[..., -2:], tensor[..., :2]):
            is_repeated = end[..., 0] == end[..., 1]
            repeated += end[..., 0][is_repeated].tolist()
    return [max(repeated, key=repeated.count)] if repeated else []
