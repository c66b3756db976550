"""Takes in the ranks' events, and checks their collectives: the `collectives` stage."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from gradparity._checker import health
from gradparity._checker.scorecard import Mismatch, Scorecard
from gradparity._events import AfterStepDone, BackwardDone, Event, SetupDone
from gradparity._findings import Finding
from gradparity._mesh import Layout
from gradparity._record.events import CollectiveEvent, MemoryEvent, Recorded, ShardingEvent
from gradparity._record.ledger import CollectiveLedger

E = TypeVar("E", bound=Event)


class EventSource(Protocol):
    @property
    def are_ahead(self) -> bool:
        """Whether `gather` would return at once."""

    def gather(self) -> list[Any]:
        """The next event of every rank."""


@dataclass
class Recordings:
    """What the ranks' probes saw, by rank."""

    layout: Layout
    card: Scorecard
    sharding: list[list[ShardingEvent]] = field(default_factory=list)
    collectives: list[list[CollectiveEvent]] = field(default_factory=list)
    memory: list[list[MemoryEvent]] = field(default_factory=list)
    _ledger: CollectiveLedger = field(default_factory=CollectiveLedger)
    _axes_used: set[str] = field(default_factory=set)
    _is_watched: bool = True

    def add(self, step: int, by_rank: Sequence[Recorded], *, is_setup: bool, is_last: bool) -> None:
        """Raises `Mismatch` if the ranks' collectives disagree."""
        for rank, recorded in enumerate(by_rank):
            if rank == len(self.sharding):
                self.sharding.append([])
                self.collectives.append([])
                self.memory.append([])
            self.sharding[rank] += recorded.sharding
            self.collectives[rank] += recorded.collectives
            self.memory[rank] += recorded.memory
            self._is_watched &= recorded.watched
            for note in recorded.notes:
                self.card.note(note)
            if not is_setup and not self._axes_used >= self.layout.axes.keys():
                self._axes_used |= health.axes_used(self.layout, rank, recorded.issued)
        if not self._is_watched:
            return
        mismatch = self._ledger.add([recorded.issued for recorded in by_rank])
        if mismatch := mismatch or (self._ledger.close() if is_last else None):
            finding = Finding(
                stage="collectives",
                step=step,
                name=mismatch.name,
                ranks=mismatch.ranks,
                error=math.inf,
                tolerance=0.0,
                cause="collective_mismatch",
                detail=mismatch.detail,
            )
            self.card.fail(Mismatch([finding]))

    def start_over(self, layout: Layout) -> None:
        """For new ranks, whose collectives do not go on from those of the killed ones."""
        self.layout = layout
        self._ledger = CollectiveLedger()

    def remark_on_axes(self) -> None:
        if self._is_watched:
            health.remark_on_axes(self.card, self.layout, self._axes_used)


@dataclass
class Inbox:
    ranks: EventSource
    recordings: Recordings
    isolated: Callable[[], AbstractContextManager[None]]
    line: str = ""
    """Where in a program the stage of the latest event was run."""
    has_broadcast: bool = False
    """Whether the ranks have broadcast anything since their last backward."""
    _turn: ExitStack | None = None

    @contextmanager
    def receive(self, kind: type[E]) -> Iterator[list[E]]:
        """Each rank's next event. The block is in the reference's turn with the global state.

        Taking turns is slow, so one goes on for as long as the ranks are ahead.
        """
        with ExitStack() as unless_the_check_goes_on:
            unless_the_check_goes_on.callback(self.end_turn)
            if not self.ranks.are_ahead:
                self.end_turn()
            events = self._take(kind)
            if self._turn is None:
                self._turn = ExitStack()
                self._turn.enter_context(self.isolated())
            yield events
            if not _is_last(events[0]):
                unless_the_check_goes_on.pop_all()
        events.clear()  # or the caller's name for them would keep their tensors for the whole step

    def _take(self, kind: type[E]) -> list[E]:
        events: list[E] = self.ranks.gather()
        step = events[0].step
        recorded = [event.recorded for event in events]
        assert all(type(event) is kind and event.step == step for event in events)
        self.line = events[0].line
        is_last = _is_last(events[0])
        self.recordings.add(step, recorded, is_setup=kind is SetupDone, is_last=is_last)
        broadcasts = any(call.kind == "broadcast" for record in recorded for call in record.issued)
        self.has_broadcast = kind is not BackwardDone and (self.has_broadcast or broadcasts)
        return events

    def end_turn(self) -> None:
        turn = self._turn
        self._turn = None
        if turn is not None:
            turn.close()


def _is_last(event: Event) -> bool:
    return isinstance(event, AfterStepDone) and event.is_last
