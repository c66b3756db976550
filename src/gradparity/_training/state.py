"""What the checker holds for the whole of one check of a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gradparity._errors import WorkerError
from gradparity._findings import Finding
from gradparity._mesh import Layout
from gradparity._options import Options, Precision
from gradparity._parity.inbox import Recordings
from gradparity._parity.scorecard import Mismatch, Scorecard
from gradparity._restart import Restart
from gradparity._shards.assemble import Gathered
from gradparity._shards.names import matching
from gradparity._shards.shard import Shards
from gradparity._training.data import History
from gradparity._training.events import (
    BeforeUpdate,
    Ended,
)
from gradparity._training.runs import Replays, Run
from gradparity._wording import counted, name_ranks


@dataclass(frozen=True)
class RankState:
    """Every weight and buffer of each rank, at one moment."""

    by_rank: Sequence[Shards]

    @property
    def layout(self) -> Layout:
        return data_layout(len(self.by_rank))

    def updated(self, changes: Iterable[Shards]) -> RankState:
        return RankState([{**old, **new} for old, new in zip(self.by_rank, changes, strict=True)])

    def only(self, names: Collection[str]) -> list[Shards]:
        return [{n: shard for n, shard in own.items() if n in names} for own in self.by_rank]

    def gathered(self, names: Collection[str] | None = None) -> Gathered:
        return gather(self.by_rank if names is None else self.only(names))

    def __contains__(self, name: str) -> bool:
        return any(name in own for own in self.by_rank)


def data_layout(world_size: int) -> Layout:
    """A program's mesh is its own affair. As data ranks, its replicas must be equal to the bit."""
    return Layout({"dp": world_size}, ("dp",))


def gather(by_rank: Sequence[Shards]) -> Gathered:
    return Gathered(dict(enumerate(by_rank)), data_layout(len(by_rank)))


def names_in(by_rank: Iterable[Shards]) -> dict[str, None]:
    return {name: None for own in by_rank for name in own}


@dataclass(kw_only=True)
class ProgramCheck:
    options: Options
    precision: Precision
    card: Scorecard
    reference: Run
    replays: Replays
    history: History = field(default_factory=History)
    had_same_rows: bool = False
    """Whether the two sides have read the same rows in any update."""
    hands_over: bool = False
    """Whether the reference draws other rows, and so a replay with the ranks' is judged."""
    unit: float = 0.0
    """The relative size of one rounding in forward and backward."""
    has_moved: bool = False
    update_caveats: Mapping[str, str] = field(default_factory=dict)
    matched_patterns: set[str] = field(default_factory=set)

    def tolerances(self, names: Collection[str]) -> dict[str, float]:
        """The user's own. A program's names come to light one by one."""
        found: dict[str, float] = {}
        for pattern, bound in self.options.tolerances.items():
            with suppress(ValueError):
                found |= dict.fromkeys(matching("", pattern, names), float(bound))
                self.matched_patterns.add(pattern)
        return found


def mismatch(
    stage: str, step: int, name: str, ranks: Iterable[int], cause: str, detail: str
) -> Mismatch:
    """For what differs in kind, and so has no error to measure."""
    return Mismatch([Finding(stage, step, name, tuple(ranks), math.inf, 0.0, cause, None, detail)])


@dataclass(frozen=True, kw_only=True)
class ProgramPlan:
    """What the user asked for."""

    functions: Mapping[str, Callable[..., Any]]
    """`train`, and `against` if it was given."""
    steps: int | None
    world_size: int
    restart: Restart | None
    device: Any
    precision: Precision
    probes: tuple[str, ...]
    options: Options


@dataclass
class Ranks:
    """The running ranks, and what they have reported."""

    run: Run
    recordings: Recordings
    state: RankState
    latest: Sequence[BeforeUpdate] = ()
    digests: dict[int, str] = field(default_factory=dict)

    def receive(self, step: int, is_last: bool = False) -> list[Any]:
        events = self.run.gather()
        if ended := [rank for rank, event in enumerate(events) if isinstance(event, Ended)]:
            if len(ended) < len(events):
                raise WorkerError(
                    f"{self.run.side}: the program ended on {name_ranks(ended)} after "
                    f"{counted(step, 'update')}, and went on on the others."
                )
            is_last = True
        recorded = [event.recorded for event in events]
        self.recordings.add(step, recorded, is_setup=False, is_last=is_last)
        return events


def state_at_start(state: RankState, events: Sequence[BeforeUpdate]) -> RankState:
    """A wrapper such as `replicate` makes the first weights equal only inside its first forward."""
    at_start = state.updated(event.at_start for event in events)
    changed = names_in(event.since_start for event in events)
    first = at_start.gathered([n for n in changed if n not in state and n in events[0].facts])
    late = {name for name in first if first[name].unequal_replicas}
    return at_start.updated(RankState([event.since_start for event in events]).only(late))
