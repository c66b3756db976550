"""Finds the rows of the reference's own calls among the ranks' calls, and carries values across."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from gradparity._events import BackwardDone, Call, ModelKey, Naming
from gradparity._launch.pickling import loads
from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered
from gradparity._shards.digests import digest, row_digests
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
    """The first rank of each data rank."""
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
    """A digest of the inputs of the calls that train. Empty if they are given no tensor."""
    calls = [call for call in event.calls or () if call.output_grads]
    tensors = [tensor for call in calls for tensor in call.inputs.values()]
    return digest(*tensors) if tensors else ""


def infer_layout(events: Sequence[BackwardDone]) -> Layout:
    """Infers the ranks' layout, since we do not know a program's mesh.

    Ranks are one data rank if they train on the same inputs, and communicate inside their calls.
    """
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
    """The first rank of each data rank."""
    return [rank for rank in range(layout.world_size) if not layout.model_rank(rank)]


def _is_same_call(peer: Call, call: Call) -> bool:
    """Ranks that train on the same rows may still evaluate on rows of their own."""
    if peer.module != call.module:
        return False
    if peer is call or call.output_grads:
        return True
    return digest(*peer.inputs.values()) == digest(*call.inputs.values())


def gather_calls(events: Sequence[BackwardDone], layout: Layout) -> list[list[RankCall]]:
    """For each data rank, its calls, with the shards that all its ranks hold of them."""
    by_dp_rank = []
    for dp_rank in range(layout.dp_size):
        ranks = [rank for rank in range(len(events)) if layout.dp_rank(rank) == dp_rank]
        calls = []
        for index, call in enumerate(events[ranks[0]].calls or ()):
            same = {}
            for rank in ranks:
                peers = events[rank].calls or ()
                if index < len(peers) and _is_same_call(peers[index], call):
                    same[rank] = peers[index]
            outputs = {rank: peer.outputs for rank, peer in same.items()}
            output_grads = {rank: peer.output_grads for rank, peer in same.items()}
            input_grads = {rank: peer.input_grads for rank, peer in same.items()}
            calls.append(
                RankCall(
                    call=call,
                    dp_rank=dp_rank,
                    outputs=Gathered(outputs, layout),
                    output_grads=Gathered(output_grads, layout),
                    input_grads=Gathered(input_grads, layout),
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

    def join(self, ours: Tensor, read: Callable[[Any], Tensor | None]) -> Tensor | None:
        """A copy of `ours` with the ranks' values. `None` if it has no entry for each row."""
        joined = ours.clone()
        for part in self.parts:
            theirs = read(part.source)
            if theirs is None:
                return None
            if self._is_same_call(ours, theirs):
                return joined.copy_(theirs)
            views = self._by_row(joined, theirs, part)
            if views is None:
                return None
            rows = views[1][list(part.rank_rows)]
            views[0][list(part.rows)] = rows.to(ours.device, ours.dtype)
        return joined

    def cut(self, ours: Tensor, part: Part, into: Tensor) -> None:
        """The inverse of `join`, for one part."""
        if self._is_same_call(ours, into):
            into.copy_(ours)
            return
        views = self._by_row(ours, into, part)
        assert views is not None
        views[1][list(part.rank_rows)] = views[0][list(part.rows)].to(into.device, into.dtype)

    def _is_same_call(self, ours: Tensor, theirs: Tensor) -> bool:
        """Whether the rows are those of one rank's call. Then even a loss can be taken over."""
        first = self.parts[0]
        is_whole = list(first.rank_rows) == list(range(first.rank_count))
        return len(self.parts) == 1 and is_whole and ours.shape == theirs.shape

    def _by_row(self, ours: Tensor, theirs: Tensor, part: Part) -> tuple[Tensor, Tensor] | None:
        """Views that have the rows first, and leave out the padding that only one side has."""
        if ours.dim() != theirs.dim():
            return None
        # The rows lie along the first dim whose two sizes are in the ratio of the two counts.
        for dim, size in enumerate(ours.shape):
            is_in_ratio = size * part.rank_count == theirs.size(dim) * self.count
            if size and size % self.count == 0 and is_in_ratio:
                break
        else:
            return None
        ours = ours.movedim(dim, 0).unflatten(0, (self.count, -1))
        theirs = theirs.movedim(dim, 0).unflatten(0, (part.rank_count, -1))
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
class RankRows:
    """The rows of the ranks' calls in one update. Each is given out once."""

    calls: Sequence[RankCall]
    _orders: list[tuple[list[Row], list[Row]]] = field(default_factory=list)
    """For each call of the reference, the rows that it had, and those that were next."""
    _taken: set[Row] = field(default_factory=set)

    @classmethod
    def of(cls, by_dp_rank: Sequence[Sequence[RankCall]], step: int) -> RankRows:
        """Takes the ranks' calls in turns, so that all their first micro-batches come first."""
        calls = []
        for turn in zip_longest(*by_dp_rank):
            calls += [source for source in turn if source is not None and source.call.step == step]
        return cls(calls)

    def find(self, call: Call) -> Link | None:
        """Finds the rows of a call of the reference, by the input that tells them apart best."""
        batch = call.batch()
        distinct = {place: len(set(row_digests(tensor))) for place, tensor in batch.items()}
        for place, tensor in batch.items():
            if distinct[place] < max(distinct.values()):
                continue
            sources = [source for source in self._like(call) if place in source.call.batch()]
            sources = [s for s in sources if s.call.inputs[place].dim() == tensor.dim()]
            inputs = [source.call.inputs[place] for source in sources]
            is_ragged = any(theirs.shape[1:] != tensor.shape[1:] for theirs in inputs)
            sides = (False, True) if is_ragged else (False,)
            for pads_left in sides:
                values = [_padded(theirs, tensor, pads_left) for theirs in inputs]
                if rows := self._matching(tensor, sources, values):
                    self._orders.append((rows, self._free(sources)[: len(rows)]))
                    return self._take(rows, is_ragged, pads_left)
        return None

    def deal(self, call: Call) -> Link | None:
        """The next rows in order, for a call whose own rows no rank has."""
        batch = call.batch()
        shapes = {place: tensor.shape[1:] for place, tensor in batch.items()}
        sources = self._like(call)
        trained = [source for source in sources if source.call.output_grads]
        sources = [
            source
            for source in trained or sources
            if {place: t.shape[1:] for place, t in source.call.batch().items()} == shapes
        ]
        count = _count(call)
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
        return not self._free(source for source in self.calls if source.call.output_grads)

    def dry_runs(self, call: Call) -> int:
        """How many calls like this a rank made, and left unused, before the first that trains."""
        sources = [source for source in self._like(call) if source.dp_rank == 0]
        return next((i for i, source in enumerate(sources) if source.call.output_grads), 0)

    def _like(self, call: Call) -> list[RankCall]:
        lengths = call.lengths()
        alike = []
        for source in self.calls:
            if source.call.module != call.module or source.call.has_graph != call.has_graph:
                continue
            # Where each sample is an item of a list, the rows of its tensors are no samples.
            if all(lengths.get(name, n) == n for name, n in source.call.lengths().items()):
                alike.append(source)
        return alike

    def _free(self, sources: Iterable[RankCall]) -> list[Row]:
        rows = ((source, row) for source in sources for row in range(_count(source.call)))
        return [row for row in rows if row not in self._taken]

    def _matching(
        self, wanted: Tensor, sources: Sequence[RankCall], values: Sequence[Tensor]
    ) -> list[Row] | None:
        """A free row for each of `wanted`: an equal one, or else one that differs by rounding."""
        pairs = zip(sources, values, strict=True)
        digests = {source: row_digests(tensor) for source, tensor in pairs}
        free = self._free(sources)
        by_digest = defaultdict(list)
        for source, row in reversed(free):
            by_digest[digests[source][row]].append((source, row))
        found = [by_digest[key].pop() for key in row_digests(wanted) if by_digest[key]]
        if len(found) == len(wanted):
            return found
        if not wanted.is_floating_point() or not len(wanted) <= len(free) <= _MOST_COMPARED_ROWS:
            return None
        by_source = dict(zip(sources, values, strict=True))
        theirs = torch.stack([by_source[source][row] for source, row in free]).to(wanted.device)
        ours = wanted.reshape(len(wanted), -1).double()
        nearest = torch.cdist(ours, theirs.reshape(len(free), -1).double()).min(1)
        is_near = bool((nearest.values <= _ROUNDED_INPUT * ours.norm(dim=1)).all())
        indices = nearest.indices.tolist()
        if not is_near or len(set(indices)) != len(wanted):
            return None
        return [free[index] for index in indices]

    def _take(self, rows: Sequence[Row], is_ragged: bool = False, pads_left: bool = False) -> Link:
        self._taken.update(rows)
        counts = {source: _count(source.call) for source, _ in rows}
        return link_rows(rows, counts, is_ragged, pads_left)


def link_rows(
    rows: Sequence[tuple[Any, int]],
    counts: Mapping[Any, int],
    is_ragged: bool = False,
    pads_left: bool = False,
) -> Link:
    """`rows` are the reference's, each as a source and its row there. `counts` are by source."""
    by_source: dict[Any, dict[int, int]] = defaultdict(dict)
    for our_row, (source, row) in enumerate(rows):
        by_source[source][our_row] = row
    parts = [
        Part(source, list(places), list(places.values()), counts[source])
        for source, places in by_source.items()
    ]
    return Link(parts, len(rows), is_ragged, pads_left)


def is_same_input(ours: Tensor, theirs: Tensor) -> bool:
    close = _ROUNDED_INPUT if ours.is_floating_point() else 0.0
    return bool(torch.isclose(ours, theirs, close, close, equal_nan=True).all())


def _count(call: Call) -> int:
    return len(next(iter(call.batch().values()), ()))


def _padded(theirs: Tensor, ours: Tensor, pads_left: bool) -> Tensor:
    """`theirs` with the length of the reference's rows, and the value that it pads them with."""
    theirs = theirs.to(ours.device, ours.dtype)
    if theirs.shape[1:] == ours.shape[1:]:
        return theirs
    edge = ours.reshape(len(ours), -1)[:, 0 if pads_left else -1].tolist()
    padded = ours.new_full((len(theirs), *ours.shape[1:]), max(edge, key=edge.count))
    _overlap(padded, theirs, pads_left).copy_(_overlap(theirs, padded, pads_left))
    return padded
