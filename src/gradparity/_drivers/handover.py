"""In the reference: gives the program the ranks' samples and draws in place of its own.

[Note: Handing over]
Each source is a queue of rows, since the two sides cut and prefetch differently. The program's own
code makes its inputs, labels and counts from those rows. Where the inputs of its models then equal
the ranks', that has worked. Where they do not, the models are given the ranks' inputs.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler

from gradparity._drivers import loaders
from gradparity._drivers.loaders import LoaderPass
from gradparity._nested import Place, leaves, map_leaves
from gradparity._reference.following import Link, Width, link_rows
from gradparity._shards.assemble import same_bits
from gradparity._shards.digests import row_digests
from gradparity._sources import Batch, Draw, DrawId, Epoch, Handed, Reads, distinct_epochs

Row = tuple[Batch, int]


@dataclass(eq=False)
class _EpochStream:
    """The rows of one epoch of the ranks, in turns."""

    first: Epoch
    """That of the first rank."""
    epochs: dict[int, Epoch]
    """By rank, and only the first of ranks that read the same."""
    everyones: dict[int, Epoch]
    rows: deque[Row] = field(default_factory=deque)
    arrived: int = 0

    def is_complete(self) -> bool:
        epochs = self.epochs.values()
        planned = sum(len(epoch.order or ()) for epoch in epochs)
        return all(epoch.is_whole_order for epoch in epochs) and self.arrived >= planned


@dataclass(eq=False)
class _Following:
    """One of the reference's own epochs."""

    epoch: Epoch
    stream: _EpochStream | None
    asked: int = 0
    taken: set[int] = field(default_factory=set)


@dataclass
class LoaderHandover:
    width: Width
    handed: Handed = field(default_factory=Handed)
    _begun: list[_EpochStream] = field(default_factory=list)
    _following: dict[int, _Following] = field(default_factory=dict)
    _latest: _EpochStream | None = None
    """The latest that trains."""

    def take_in(self, by_rank: Sequence[Reads], is_restart: bool) -> None:
        self._begun = _streams(by_rank)
        self._latest = next((s for s in reversed(self._begun) if s.first.trains), self._latest)
        if is_restart:
            self._following = {n: f for n, f in self._following.items() if f.stream is not None}
            for following in self._following.values():
                following.stream = None
        running = [f.stream for f in self._following.values() if f.stream is not None]
        for stream in {*running, *self._begun}:
            by_turn = [
                [batch for batch in by_rank[rank].batches if batch.epoch == epoch.number]
                for rank, epoch in stream.epochs.items()
            ]
            batches = [batch for batch in chain(*zip_longest(*by_turn)) if batch]
            stream.rows.extend((batch, row) for batch in batches for row in range(batch.rows))
            stream.arrived += sum(batch.rows for batch in batches)

    def drop_rows(self) -> None:
        for following in self._following.values():
            if following.stream is not None:
                following.stream.rows.clear()

    def widen(self, loader: Any) -> None:
        """Where a rank's batch is a constant, the reference's loader takes the rows of all."""
        sampler = loader.batch_sampler
        stream = self._latest
        if self.width is Width.OWN or stream is None or type(sampler) is not BatchSampler:
            return
        epochs = stream.epochs.values()
        sizes = [epoch.data.size or 0 for epoch in epochs]
        is_same_data = (loaders.size_of(loader.dataset) or 0) in (sizes[0], sum(sizes))
        is_same_data &= loaders.kind_of(loader.dataset) == stream.first.data.kind
        if is_same_data and len(epochs) > 1 and sampler.batch_size == stream.first.batch_size:
            sampler.batch_size *= len(epochs)
            self.handed.widened = stream.first.batch_size, sampler.batch_size

    def batch(self, running: LoaderPass, indices: list[int] | None, loaded: Any) -> Any:
        """The batch that the program gets in place of the one that it has `loaded`."""
        if running.batches == 1:
            self._begin(running, indices, loaded)
        following = self._following.get(running.number)
        if following is None:
            return loaded
        if following.stream is None:
            self._resume(following)
        stream = following.stream
        count = loaders.count_rows(indices, loaded)
        if stream is None or not count:
            return loaded
        data = following.epoch.data
        is_shown = indices is not None and all(
            epoch.data.has_samples_of(data) for epoch in stream.epochs.values()
        )
        following.asked += count
        if not is_shown and _take_equal_rows(stream, loaded):
            return loaded
        rows = _take(stream, following, count)
        if not rows:
            self.handed.is_incomplete = True
            return loaded
        theirs = [batch.indices[row] for batch, row in rows if batch.indices is not None]
        following.taken.update(theirs)
        self.handed.has_batches |= is_shown
        self.handed.is_unshown |= not is_shown
        self.handed.has_changed |= not is_shown or sorted(theirs) != sorted(indices or ())
        sizes = {epoch.data.whole_size for epoch in stream.epochs.values()}
        can_read = len(theirs) == len(rows) and indices is not None and sizes == {data.whole_size}
        if not can_read:
            if len(rows) != count:
                return loaded
            return self._overlaid(loaded, rows, has_their_samples=False)
        read = loaded if theirs == indices else running.read(theirs)
        if is_shown and not data.is_random:
            return read
        self.handed.has_changed = True
        return self._overlaid(read, rows, has_their_samples=True)

    def _begin(self, running: LoaderPass, indices: list[int] | None, loaded: Any) -> None:
        data = loaders.outline(running).data
        alike = [stream for stream in self._begun if stream.first.data.kind == data.kind]
        same_size = [stream for stream in alike if stream.first.data.size == data.size]
        if same_size or not torch.is_grad_enabled():
            alike = same_size
        else:
            # In training, a data set of another size may be a rank's part of this one.
            alike = [stream for stream in alike if stream.first.trains]
        if not alike:
            return
        stream = alike[0]
        self._begun.remove(stream)
        if stream.first.trains:
            epoch = loaders.describe(running, indices, loaded)
            ended = [n for n, f in self._following.items() if f.stream and _is_spent(f.stream)]
            for number in ended:
                del self._following[number]
            self._following[running.number] = _Following(epoch, stream)
            self.handed.epochs.append((epoch, stream.everyones))

    def _resume(self, following: _Following) -> None:
        """Restarted ranks may read the start of their epoch again, and throw it away."""
        kind = following.epoch.data.kind
        stream = next(
            (s for s in self._begun if s.first.trains and s.first.data.kind == kind), None
        )
        if stream is None:
            return
        self._begun.remove(stream)
        following.stream = stream
        while stream.rows and _index(stream.rows[0]) in following.taken:
            stream.rows.popleft()

    def _overlaid(self, loaded: Any, rows: Sequence[Row], has_their_samples: bool) -> Any:
        """`loaded` with the ranks' values, or as it is if they do not cover all of it.

        Only a batch of their samples may be padded to another length than theirs.
        """
        values = {}
        for place, tensor in loaders.tensors_of(loaded).items():
            joined = _joined(tensor, place, rows, has_their_samples)
            if joined is not None:
                values[place] = joined
        others = [leaf for place, leaf in leaves(loaded).items() if place not in values]
        others = [leaf for leaf in others if isinstance(leaf, Tensor) or not has_their_samples]
        if any(leaf is not None for leaf in others):
            self.handed.is_incomplete = True
            return loaded
        return map_leaves(lambda place, leaf: values.get(place, leaf), loaded)


def _streams(by_rank: Sequence[Reads]) -> list[_EpochStream]:
    """In the order in which the first rank began them. Only that rank may have evaluated."""
    training = [deque(epoch for epoch in reads.epochs if epoch.trains) for reads in by_rank]
    streams = []
    for first in by_rank[0].epochs:
        everyones = {}
        if first.trains:
            everyones = {rank: epochs.popleft() for rank, epochs in enumerate(training) if epochs}
        streams.append(_EpochStream(first, distinct_epochs(everyones), everyones))
    return streams


def _is_spent(stream: _EpochStream) -> bool:
    return stream.is_complete() and not stream.rows


def _index(row: Row) -> int | None:
    batch, place = row
    return None if batch.indices is None else batch.indices[place]


def _take(stream: _EpochStream, following: _Following, count: int) -> list[Row]:
    """The next `count` rows of the ranks, or none if they have fewer."""
    epoch = following.epoch
    # The last batch of an epoch has what is left, with the copies that a sampler pads it with.
    is_last = epoch.is_whole_order and following.asked == len(epoch.order or ())
    slack = len(stream.epochs) * stream.first.batch_size
    if is_last and stream.is_complete() and abs(len(stream.rows) - count) < slack:
        count = len(stream.rows)
    if len(stream.rows) < count:
        return []
    return [stream.rows.popleft() for _ in range(count)]


def _take_equal_rows(stream: _EpochStream, loaded: Any) -> bool:
    """Whether the ranks have read the reference's own rows, which then stay as they are."""
    tensors = {place: t for place, t in loaders.tensors_of(loaded).items() if t.dim() and t.numel()}
    if not tensors:
        return False
    waiting = defaultdict(list)
    digests: dict[Batch, list[Any]] = {}
    for batch, row in stream.rows:
        if batch not in digests:
            digests[batch] = _whole_rows(batch.tensors, tensors)
        if row < len(digests[batch]):
            waiting[digests[batch][row]].append((batch, row))
    wanted = _whole_rows(tensors, tensors)
    found = {waiting[key].pop() for key in wanted if waiting[key]}
    if len(found) < len(wanted):
        return False
    stream.rows = deque(row for row in stream.rows if row not in found)
    return True


def _whole_rows(tensors: Mapping[Place, Tensor], places: Collection[Place]) -> list[Any]:
    if not all(place in tensors and tensors[place].dim() for place in places):
        return []
    return list(zip(*(row_digests(tensors[place]) for place in places), strict=False))


def _joined(ours: Tensor, place: Place, rows: Sequence[Row], may_be_ragged: bool) -> Tensor | None:
    def join(link: Link) -> Tensor | None:
        return link.join(ours, lambda batch: batch.tensors.get(place))

    counts = {batch: batch.rows for batch, _ in rows}
    joined = join(link_rows(rows, counts))
    if joined is not None or not may_be_ragged:
        return joined
    # The side that is padded is the one on which more elements agree.
    either = [join(link_rows(rows, counts, True, pads_left)) for pads_left in (False, True)]
    found = [tensor for tensor in either if tensor is not None]
    return max(found, key=lambda tensor: int((tensor == ours).sum()), default=None)


@dataclass
class _Turn:
    """What each data rank drew at one line, and how many of their joined rows have been taken."""

    draws: list[Draw]
    taken: int = 0
    is_carried: bool = False

    def distinct(self) -> list[Draw]:
        return list({draw.id: draw for draw in self.draws}.values())

    def rows(self) -> int:
        return sum(len(draw.values) for draw in self.draws)


@dataclass
class DrawHandover:
    width: Width
    handed: Handed = field(default_factory=Handed)
    _turns: dict[Any, deque[_Turn]] = field(default_factory=dict)
    _asked: set[Any] = field(default_factory=set)
    _seen: set[DrawId] = field(default_factory=set)
    _seen_in_reference: set[DrawId] = field(default_factory=set)

    def take_in(self, by_dp_rank: Sequence[Reads], is_restart: bool) -> None:
        if is_restart:
            self._turns = {}
            self._seen = set()
        kinds = dict.fromkeys(draw.kind for reads in by_dp_rank for draw in reads.draws)
        for kind in kinds:
            by_turn = zip_longest(*([d for d in r.draws if d.kind == kind] for r in by_dp_rank))
            turns = (_Turn([draw for draw in turn if draw]) for turn in by_turn)
            self._turns.setdefault(kind, deque()).extend(turns)

    def end_update(self) -> None:
        """Only what was drawn for the next update is kept."""
        self.handed.has_spare_draws = any(self._turns.get(kind) for kind in self._asked)
        self._asked = set()
        for kind, turns in self._turns.items():
            ahead = [turn for turn in turns if turn.draws[0].is_ahead and not turn.is_carried]
            self._turns[kind] = deque(ahead)
            for turn in ahead:
                turn.is_carried = True

    def draw(self, asked: Draw, has_any_size: bool) -> Tensor | None:
        """The values that the program is to have, or `None` if the ranks have none for it."""
        self._asked.add(asked.kind)
        turns = self._turns.get(asked.kind)
        if not turns:
            return None
        count = len(asked.values)
        first = turns[0]
        distinct = first.distinct()
        if not first.taken and sum(len(draw.values) for draw in distinct) == count:
            # Ranks that agree on all the rows of a seed of their own must agree with one process.
            if len(distinct) == 1 and len(first.draws) > 1 and not asked.id.is_global:
                turns.popleft()
                return asked.values
            first.draws = distinct
        elif has_any_size and self.width is Width.DRAWS and len(first.draws[0].values) == count:
            self.handed.widened = count, first.rows()
            count = first.rows()
        if sum(turn.rows() for turn in turns) - first.taken < count:
            return None
        values, *given = self._take(turns, asked, count)
        # Numbers that were drawn from other probabilities would hide that those are wrong.
        if not all(map(same_bits, given, asked.given)):
            return None
        self.handed.has_changed |= not same_bits(values, asked.values)
        return values.to(asked.values.device)

    def _take(self, turns: deque[_Turn], asked: Draw, count: int) -> list[Tensor]:
        line = asked.kind[0]
        parts = []
        while count:
            turn = turns[0]
            if not turn.taken:
                ids = {draw.id for draw in turn.draws}
                if len(ids) < len(turn.draws):
                    self.handed.shared.append(line)
                if not self._seen.isdisjoint(ids) and asked.id not in self._seen_in_reference:
                    self.handed.repeated.append(line)
                if len(turn.draws) > 1:
                    self.handed.joined_draws.add(len(turn.draws[0].values))
                self._seen |= ids
            columns = zip(*([draw.values, *draw.given] for draw in turn.draws), strict=True)
            part = [torch.cat(column)[turn.taken :][:count] for column in columns]
            parts.append(part)
            turn.taken += len(part[0])
            count -= len(part[0])
            if turn.taken == turn.rows():
                turns.popleft()
        self._seen_in_reference.add(asked.id)
        return [torch.cat(column) for column in zip(*parts, strict=True)]
