"""Finds the rows of the reference's own calls among the ranks' calls, and carries values across."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from gradparity._events import BackwardDone, Call, ModelKey, Naming
from gradparity._launch.pickling import loads
from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered
from gradparity._shards.digests import digest, row_digests
from gradparity._shards.shard import Shards
from gradparity._sources import Reads
from gradparity._tolerance.noise import Tensors

# An input that the program computes may be rounded by the size of the batch.
_ROUNDED_INPUT = 1e-5
_MOST_COMPARED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class RankCall:
    """One data rank's call, with what the ranks that share its rows hold of it."""

    call: Call
    dp_rank: int
    outputs: Gathered
    output_grads: Gathered
    input_grads: Gathered

    @property
    def key(self) -> tuple[int, int]:
        return self.dp_rank, self.call.number

    def arguments(self) -> Any:
        """A fresh copy, since a model may write to them."""
        assert self.call.arguments is not None
        return loads(self.call.arguments)


@dataclass(frozen=True)
class Lead:
    """What the ranks did in the update that the program is about to make."""

    namings: Mapping[ModelKey, Naming]
    values: Tensors
    """Their weights and buffers when its pass began."""
    constants: Sequence[Mapping[str, Tensor]]
    calls: Sequence[Sequence[RankCall]]
    reads: Sequence[Reads]
    data_ranks: Sequence[int]
    """The first rank of each."""
    is_restart: bool


class Width(Enum):
    """Where the reference takes the rows of all ranks, if each has as many as it asks for.

    It cannot know beforehand whether it will make up for them by accumulating, or whether its code
    has the size as a constant too. So a run that chose wrongly is followed by one with another.
    """

    LOADERS = auto()
    DRAWS = auto()
    OWN = auto()


class OtherWidth(Exception):
    def __init__(self, width: Width) -> None:
        super().__init__(width)
        self.width = width


def inputs_digest(event: BackwardDone) -> str:
    """Of the calls that train. Empty if they are given no tensor."""
    calls = [call for call in event.calls or () if call.output_grads]
    tensors = [tensor for call in calls for tensor in call.inputs.values()]
    return digest(*tensors) if tensors else ""


def infer_layout(events: Sequence[BackwardDone]) -> Layout:
    """A program's mesh is its own affair. Ranks share their rows if they share the work on them."""
    firsts: dict[str, int] = {}
    groups = [firsts.setdefault(inputs_digest(event), len(firsts)) for event in events]
    size = len(firsts)
    peers = len(events) // size
    if peers > 1 and any(call.communicates for call in events[0].calls or ()):
        for axes in ({"dp": size, "tp": peers}, {"tp": peers, "dp": size}):
            layout = Layout(axes, ("dp",))
            if [layout.dp_rank(rank) for rank in range(layout.world_size)] == groups:
                return layout
    return Layout({"dp": len(events)}, ("dp",))


def data_ranks(layout: Layout) -> list[int]:
    """The first rank of each."""
    return [rank for rank in range(layout.world_size) if not layout.model_rank(rank)]


def _is_same_call(peer: Call, call: Call) -> bool:
    """Ranks that train on the same rows may still evaluate on rows of their own."""
    if peer.module != call.module:
        return False
    if peer is call or call.output_grads:
        return True
    return digest(*peer.inputs.values()) == digest(*call.inputs.values())


def gather_calls(events: Sequence[BackwardDone], layout: Layout) -> list[list[RankCall]]:
    """By data rank."""
    by_dp_rank = []
    for dp_rank in range(layout.dp_size):
        ranks = [rank for rank in range(len(events)) if layout.dp_rank(rank) == dp_rank]
        calls = []
        for index, call in enumerate(events[ranks[0]].calls or ()):
            same = {
                rank: peer
                for rank in ranks
                for peer in (events[rank].calls or ())[index : index + 1]
                if _is_same_call(peer, call)
            }

            def gathered(
                read: Callable[[Call], Shards], same: Mapping[int, Call] = same
            ) -> Gathered:
                return Gathered({rank: read(peer) for rank, peer in same.items()}, layout)

            calls.append(
                RankCall(
                    call=call,
                    dp_rank=dp_rank,
                    outputs=gathered(lambda peer: peer.outputs),
                    output_grads=gathered(lambda peer: peer.output_grads),
                    input_grads=gathered(lambda peer: peer.input_grads),
                )
            )
        by_dp_rank.append(calls)
    return by_dp_rank


def first_replica(gathered: Gathered, place: str) -> Tensor | None:
    if place not in gathered or not gathered[place].replicas:
        return None
    return gathered[place].replicas[0].tensor


@dataclass(frozen=True)
class Part:
    """Some rows of a rank's call, and where they lie in the reference's."""

    source: Any
    """A `RankCall`, or a batch of a rank's loader."""
    rows: Sequence[int]
    rank_rows: Sequence[int]
    rank_count: int


@dataclass(frozen=True)
class Link:
    """Where each row of one of the reference's calls is on the ranks."""

    parts: Sequence[Part]
    count: int
    is_ragged: bool = False
    """Whether the two sides pad their rows to other lengths."""
    pads_left: bool = False

    def join(self, own: Tensor, read: Callable[[Any], Tensor | None]) -> Tensor | None:
        """A copy of `own` with the ranks' values. `None` if it has no entry for each row."""
        joined = own.clone()
        for part in self.parts:
            theirs = read(part.source)
            if theirs is not None and self._is_same_call(own, theirs):
                return joined.copy_(theirs)
            views = None if theirs is None else self._by_row(joined, theirs, part)
            if views is None:
                return None
            rows = views[1][list(part.rank_rows)]
            views[0][list(part.rows)] = rows.to(own.device, own.dtype)
        return joined

    def cut(self, own: Tensor, part: Part, into: Tensor) -> None:
        """The inverse of `join`, for one part."""
        if self._is_same_call(own, into):
            into.copy_(own)
            return
        views = self._by_row(own, into, part)
        assert views is not None
        views[1][list(part.rank_rows)] = views[0][list(part.rows)].to(into.device, into.dtype)

    def _is_same_call(self, own: Tensor, theirs: Tensor) -> bool:
        """Then even a loss, which has no rows, is the same on both sides."""
        first = self.parts[0]
        is_whole = list(first.rank_rows) == list(range(first.rank_count))
        return len(self.parts) == 1 and is_whole and own.shape == theirs.shape

    def _by_row(self, own: Tensor, theirs: Tensor, part: Part) -> tuple[Tensor, Tensor] | None:
        """Views that have the rows first, and leave out the padding that only one side has."""
        dims = [
            dim
            for dim in range(own.dim() if own.dim() == theirs.dim() else 0)
            if own.size(dim) and own.size(dim) % self.count == 0
            if own.size(dim) * part.rank_count == theirs.size(dim) * self.count
        ]
        if not dims:
            return None
        ours = own.movedim(dims[0], 0).unflatten(0, (self.count, -1))
        theirs = theirs.movedim(dims[0], 0).unflatten(0, (part.rank_count, -1))
        if ours.shape[1:] != theirs.shape[1:] and not self.is_ragged:
            return None
        return _overlap(ours, theirs, self.pads_left), _overlap(theirs, ours, self.pads_left)


def _overlap(tensor: Tensor, other: Tensor, pads_left: bool) -> Tensor:
    for dim in range(1, tensor.dim()):
        size = min(tensor.size(dim), other.size(dim))
        tensor = tensor.narrow(dim, tensor.size(dim) - size if pads_left else 0, size)
    return tensor


Row = tuple[RankCall, int]


@dataclass
class Rows:
    """The rows of the ranks' calls in one update. Each is given out once."""

    calls: Sequence[RankCall]
    _orders: list[tuple[list[Row], list[Row]]] = field(default_factory=list)
    """For each call of the reference, the rows that it had, and those that were next."""
    _taken: set[Row] = field(default_factory=set)

    @classmethod
    def of(cls, by_dp_rank: Sequence[Sequence[RankCall]], step: int) -> Rows:
        """In turns, so that the first micro-batches of all ranks come first."""
        turns = range(max(map(len, by_dp_rank)))
        calls = [own[turn] for turn in turns for own in by_dp_rank if turn < len(own)]
        return cls([each for each in calls if each.call.step == step])

    def find(self, own: Call) -> Link | None:
        """Goes by the inputs that tell the rows apart best."""
        batch = own.batch()
        distinct = {place: len(set(row_digests(tensor))) for place, tensor in batch.items()}
        for place, tensor in batch.items():
            if distinct[place] < max(distinct.values()):
                continue
            sources = [each for each in self._like(own) if place in each.call.batch()]
            sources = [each for each in sources if each.call.inputs[place].dim() == tensor.dim()]
            is_ragged = any(s.call.inputs[place].shape[1:] != tensor.shape[1:] for s in sources)
            for pads_left in (False, True)[: 1 + is_ragged]:
                values = [_padded(each.call.inputs[place], tensor, pads_left) for each in sources]
                if rows := self._matching(tensor, sources, values):
                    self._orders.append((rows, self._free(sources)[: len(rows)]))
                    return self._take(rows, is_ragged, pads_left)
        return None

    def deal(self, own: Call) -> Link | None:
        """The next rows in order, for a call whose own rows no rank has."""
        batch = own.batch()
        shapes = {place: tensor.shape[1:] for place, tensor in batch.items()}
        sources = self._like(own)
        trained = [each for each in sources if each.call.output_grads]
        sources = [
            each
            for each in trained or sources
            if {place: t.shape[1:] for place, t in each.call.batch().items()} == shapes
        ]
        count = _count(own)
        rows = self._free(sources)[:count]
        return self._take(rows) if count and len(rows) == count else None

    def fit_draws_of(self, count: int) -> bool:
        """Whether the reference had the rows in the order in which draws of this size are joined.

        That is rank after rank or, in a call that stacks several views of a batch, view after view.
        """
        turn = {call: index for index, call in enumerate(self.calls)}

        def by_view(row: Row) -> tuple[int, int]:
            return row[1] // count, turn[row[0]]

        return all(had in (free, sorted(free, key=by_view)) for had, free in self._orders)

    def are_all_taken(self) -> bool:
        return not self._free(each for each in self.calls if each.call.output_grads)

    def dry_runs(self, own: Call) -> int:
        """How many calls like this a rank made, and left unused, before the first that trains."""
        calls = [each.call for each in self._like(own) if each.dp_rank == 0]
        return next((i for i, call in enumerate(calls) if call.output_grads), 0)

    def _like(self, own: Call) -> list[RankCall]:
        kind = own.module, own.has_graph
        lengths = own.lengths()
        return [
            each
            for each in self.calls
            if (each.call.module, each.call.has_graph) == kind
            # Where each sample is an item of a list, the rows of its tensors are no samples.
            if all(lengths.get(name, n) == n for name, n in each.call.lengths().items())
        ]

    def _free(self, sources: Iterable[RankCall]) -> list[Row]:
        rows = ((source, row) for source in sources for row in range(_count(source.call)))
        return [row for row in rows if row not in self._taken]

    def _matching(
        self, own: Tensor, sources: Sequence[RankCall], values: Sequence[Tensor]
    ) -> list[Row] | None:
        pairs = zip(sources, values, strict=True)
        digests = {source: row_digests(tensor) for source, tensor in pairs}
        free = self._free(sources)
        by_digest = defaultdict(list)
        for source, row in reversed(free):
            by_digest[digests[source][row]].append((source, row))
        found = [by_digest[each].pop() for each in row_digests(own) if by_digest[each]]
        if len(found) == len(own):
            return found
        if not own.is_floating_point() or not len(own) <= len(free) <= _MOST_COMPARED_ROWS:
            return None
        by_source = dict(zip(sources, values, strict=True))
        theirs = torch.stack([by_source[source][row] for source, row in free]).to(own.device)
        ours = own.reshape(len(own), -1).double()
        nearest = torch.cdist(ours, theirs.reshape(len(free), -1).double()).min(1)
        is_near = bool((nearest.values <= _ROUNDED_INPUT * ours.norm(dim=1)).all())
        indices = nearest.indices.tolist()
        return [free[i] for i in indices] if is_near and len(set(indices)) == len(own) else None

    def _take(self, rows: Sequence[Row], is_ragged: bool = False, pads_left: bool = False) -> Link:
        self._taken.update(rows)
        return link_rows(
            rows, {source: _count(source.call) for source, _ in rows}, is_ragged, pads_left
        )


def link_rows(
    rows: Sequence[tuple[Any, int]],
    counts: Mapping[Any, int],
    is_ragged: bool = False,
    pads_left: bool = False,
) -> Link:
    """`rows` are the reference's, each as a source and its row there. `counts` are by source."""
    by_source: dict[Any, dict[int, int]] = defaultdict(dict)
    for own_row, (source, row) in enumerate(rows):
        by_source[source][own_row] = row
    parts = [
        Part(source, list(places), list(places.values()), counts[source])
        for source, places in by_source.items()
    ]
    return Link(parts, len(rows), is_ragged, pads_left)


def is_same_input(own: Tensor, theirs: Tensor) -> bool:
    close = _ROUNDED_INPUT if own.is_floating_point() else 0.0
    return bool(torch.isclose(own, theirs, close, close, equal_nan=True).all())


def _count(call: Call) -> int:
    return len(next(iter(call.batch().values()), ()))


def _padded(theirs: Tensor, own: Tensor, pads_left: bool) -> Tensor:
    """With the length of the reference's rows, and the value that it pads them with."""
    theirs = theirs.to(own.device, own.dtype)
    if theirs.shape[1:] == own.shape[1:]:
        return theirs
    edge = own.reshape(len(own), -1)[:, 0 if pads_left else -1].tolist()
    padded = own.new_full((len(theirs), *own.shape[1:]), max(edge, key=edge.count))
    _overlap(padded, theirs, pads_left).copy_(_overlap(theirs, padded, pads_left))
    return padded
