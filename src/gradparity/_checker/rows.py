"""The rows that a program gives its models: compared between the sides and the updates."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradparity._events import Call, list_of
from gradparity._shards.digests import digest
from gradparity._wording import counted, name_ranks

Row = bytes

# Rows that are drawn at random collide now and then, but not this share of them.
_MANY_REPEATS = 0.25
_ROUNDED_INPUT = 1e-5
_MOST_REMEMBERED_ROWS = 100_000


@dataclass(frozen=True)
class ComparedRows:
    """One input of one update, row by row, as digests that ignore padding."""

    by_rank: Sequence[Sequence[Row]]
    reference: Sequence[Row]
    has_same_elements: bool
    """Whether the ranks have the reference's values, however they cut them into rows."""

    @property
    def distinct_ranks(self) -> list[int]:
        """The first of each set of ranks that share all their rows, as under tensor parallel."""
        firsts = {tuple(rows): rank for rank, rows in reversed(list(enumerate(self.by_rank)))}
        return sorted(firsts.values())

    @property
    def together(self) -> list[Row]:
        return [row for rank in self.distinct_ranks for row in self.by_rank[rank]]

    @property
    def agree(self) -> bool:
        everyones = Counter(row for rows in self.by_rank for row in rows)
        return self.has_same_elements or Counter(self.reference) in (
            Counter(self.together),
            everyones,
        )

    def overlap(self) -> int:
        return len(set(self.together) & set(self.reference))

    def duplication(self) -> str:
        """Says so if ranks read the same rows in place of others."""
        together = self.together
        wanted = len(self.reference)
        twins = [rank for rank, rows in enumerate(self.by_rank) if self.by_rank.count(rows) > 1]
        if twins and len(together) < wanted:
            return (
                f"{name_ranks(twins)} read the same rows, so the ranks have "
                f"{counted(len(together), 'row')} in an update and the reference has {wanted}"
            )
        extra = _repeats(together) - _repeats(self.reference)
        is_padded = set(together) == set(self.reference)
        if extra > 0 and (is_padded or extra >= _MANY_REPEATS * len(together)):
            return f"{extra} of the ranks' {len(together)} rows repeat another of the same update"
        return ""

    def other_size(self) -> str:
        if len(self.together) == len(self.reference):
            return ""
        return (
            f"an update has {counted(len(self.together), 'row')} on the ranks together, and "
            f"{len(self.reference)} in the reference"
        )

    def is_one_ranks_share(self) -> bool:
        sizes = {len(self.by_rank[rank]) for rank in self.distinct_ranks}
        return len(self.distinct_ranks) > 1 and sizes == {len(self.reference)}

    def strangers(self) -> list[int]:
        """The ranks that have none of the reference's rows, if all others have only such."""
        known = set(self.reference)
        strangers = [rank for rank, rows in enumerate(self.by_rank) if known.isdisjoint(rows)]
        others = [rows for rank, rows in enumerate(self.by_rank) if rank not in strangers]
        return strangers if others and all(map(known.issuperset, others)) else []

    def difference(self) -> str:
        lost = sum((Counter(self.reference) - Counter(self.together)).values())
        if not lost:
            return self.other_size()
        return f"the ranks lack {lost} of the reference's {counted(len(self.reference), 'row')}"


def read_rows(
    by_rank: Sequence[Sequence[Call] | None], reference: Sequence[Call] | None
) -> ComparedRows | None:
    """Goes by the input that tells the reference's rows apart best. `None` if there is none."""
    if not reference or any(calls is None for calls in by_rank):
        return None
    lists = _lists_of_samples([*reference, *(call for calls in by_rank for call in calls or ())])
    ranks = [_by_input(calls or (), lists) for calls in by_rank]
    expected = _by_input(reference, lists)
    shared = [key for key in expected if all(key in inputs for inputs in ranks)]
    if not shared:
        # A wrapper on the ranks may be called where the reference calls the model's parts.
        offered = [key for key in ranks[0] if all(key in inputs for inputs in ranks)]
        pairs = (_read([each[a] for each in ranks], expected[b]) for a in offered for b in expected)
        return max(filter(ComparedRows.overlap, pairs), key=ComparedRows.overlap, default=None)
    readings = [_read([inputs[key] for inputs in ranks], expected[key]) for key in shared]
    # A mask or a label can be alike in rows that are not, so those that differ come first.
    return max(readings, key=lambda rows: (not rows.agree, len(set(rows.reference))))


def rows_of(calls: Sequence[Call] | None) -> Counter[Row]:
    """Of every input, padding and all: for comparing one rank with itself."""
    return Counter(
        row for tensors in _by_input(calls or ()).values() for row in _rows(tensors, None)
    )


def _lists_of_samples(calls: Sequence[Call]) -> set[tuple[str, str]]:
    """Arguments that are longer in some calls than in others, as a detector's list of images."""
    lengths = {(call.module, *item) for call in calls for item in call.lengths().items()}
    kinds = Counter((module, name) for module, name, _ in lengths)
    return {key for key, count in kinds.items() if count > 1}


def _by_input(
    calls: Sequence[Call], lists: Collection[tuple[str, str]] = ()
) -> dict[tuple[str, str], list[Tensor]]:
    found: dict[tuple[str, str], list[Tensor]] = {}
    for call in calls:
        batch = call.batch()
        for place, tensor in call.inputs.items():
            if place in call.differentiable or not tensor.numel():  # An activation is no data.
                continue
            if (key := (call.module, list_of(place))) in lists:
                found.setdefault(key, []).append(tensor.cpu().reshape(1, -1))
            elif place in batch:
                found.setdefault((call.module, place), []).append(tensor.cpu())
    return found


def _read(by_rank: Sequence[Sequence[Tensor]], reference: Sequence[Tensor]) -> ComparedRows:
    everything = [*reference, *(tensor for tensors in by_rank for tensor in tensors)]
    paddings: list[Any] = [None]
    if len({tensor.shape[1:] for tensor in everything}) > 1:
        matrices = [tensor.reshape(len(tensor), -1) for tensor in everything]
        ends = (Counter(v for rows in matrices for v in rows[:, end].tolist()) for end in (-1, 0))
        paddings = [*(end.most_common(1)[0][0] for end in ends), 0]
    readings = [
        ComparedRows(
            [_rows(tensors, padding) for tensors in by_rank], _rows(reference, padding), False
        )
        for padding in dict.fromkeys(paddings)
    ]
    best = max(readings, key=ComparedRows.overlap)
    if best.agree or reference[0].is_complex():
        return best
    # Under context parallel, or with time as the first dimension, a row is no sample.
    sides = [t for rank in best.distinct_ranks for t in by_rank[rank]], reference
    ours, theirs = (torch.cat([t.flatten().double() for t in side]).sort().values for side in sides)
    # An input may be another model's output, which is rounded by the size of the batch.
    close = _ROUNDED_INPUT if reference[0].is_floating_point() else 0.0
    is_same = ours.shape == theirs.shape and torch.allclose(ours, theirs, close, close, True)
    return ComparedRows(best.by_rank, best.reference, is_same)


def _rows(tensors: Sequence[Tensor], padding: Any) -> list[Row]:
    rows = (row for tensor in tensors for row in tensor.reshape(len(tensor), -1))
    return [bytes.fromhex(digest(row if padding is None else row[row != padding])) for row in rows]


def _repeats(rows: Sequence[Row]) -> int:
    return len(rows) - len(set(rows))


@dataclass
class History:
    """The rows of earlier updates, up to a limit, so that memory stays flat."""

    _updates: dict[bytes, int] = field(default_factory=dict)
    _first_read: dict[Row, int] = field(default_factory=dict)
    _on_ranks: Counter[Row] = field(default_factory=Counter)
    _in_reference: Counter[Row] = field(default_factory=Counter)
    had_same_rows: bool = False
    """Whether the two sides have read the same rows in any update."""
    hands_over: bool = False
    """Whether the reference draws other rows, and so gets the ranks'."""
    has_other_inputs: bool = False
    """Whether, even so, its own code has not made the inputs of the ranks' models."""
    had_same_rate: bool = False
    """Whether the two sides have stepped at one learning rate above zero."""
    follows_some_ranks: bool = False
    """Whether each rank has as many rows as the reference, which cannot take them all."""

    def add(self, step: int, rows: ComparedRows, are_the_ranks: bool) -> int | None:
        """Returns the earlier update, if any, in which the ranks had these very rows.

        `are_the_ranks` says that the reference has been given rows that it would not have repeated.
        """
        earlier = self.first_with(rows)
        if self._on_ranks.total() < _MOST_REMEMBERED_ROWS:
            self._updates.setdefault(_key(rows), step)
            for row in rows.together:
                self._first_read.setdefault(row, step)
            self._on_ranks.update(set(rows.together))
            self._in_reference.update(() if are_the_ranks else set(rows.reference))
        return earlier

    def start_over(self) -> None:
        """After a difference that was waived, so that it is not found again as another."""
        self.hands_over = True
        self._on_ranks.clear()
        self._in_reference.clear()

    def first_with(self, rows: ComparedRows) -> int | None:
        return self._updates.get(_key(rows))

    def first_to_have(self, rows: ComparedRows) -> int | None:
        """The earlier update that had many of these rows, if they were all new until now."""
        steps = Counter(self._first_read[row] for row in rows.together if row in self._first_read)
        if self._on_ranks.total() > len(self._on_ranks) or not steps:
            return None
        step, shared = steps.most_common(1)[0]
        return step if shared >= _MANY_REPEATS * len(rows.together) else None

    def rereading(self) -> str:
        """Says so if the ranks come back to rows while the reference still finds new ones."""
        total = self._on_ranks.total()
        again = total - len(self._on_ranks)
        if self._in_reference.total() > len(self._in_reference) or again < _MANY_REPEATS * total:
            return ""
        return f"the ranks have read {again} of their {total} rows before, and the reference none"


def _key(rows: ComparedRows) -> bytes:
    return hashlib.sha256(b"".join(sorted(rows.together))).digest()
