"""In a program's reference: the ranks' events, which the caller passes on when it is asked."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch

from gradparity._diagnosis.trace import TracedPass
from gradparity._drivers.program import Refusal
from gradparity._errors import CannotCheck, WorkerError
from gradparity._events import (
    AfterBackwardDone,
    AfterStepDone,
    BackwardDone,
    Ended,
    SetupDone,
    UpdateDone,
)
from gradparity._launch.in_place import sendable
from gradparity._launch.preloading import worth_preloading
from gradparity._mesh import Layout
from gradparity._reference.following import Lead, data_ranks, gather_calls, infer_layout
from gradparity._shards.assemble import Gathered
from gradparity._shards.shard import Shard, Shards
from gradparity._wording import name_ranks, some

NOT_WHOLE = (
    "{}. That is so in a pipeline, with DeepSpeed's flat partitions, and with shards that are "
    "plain tensors. Use check_parity, with gradparity.pipelined, Setup(read_params=..., "
    "read_grads=...) or Setup(layouts=...)."
)


class Gather(NamedTuple):
    """Asks for the next round of the ranks that are running."""


class Relaunch(NamedTuple):
    """Has the ranks killed and new ones started, whose `Task` has these changes."""

    changes: dict[str, Any]


class Turn(NamedTuple):
    is_programs: bool
    step: int


class Finished(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    trace: str = ""
    imported: Sequence[str] = ()
    """What the fork server could have imported."""


@dataclass
class Relay:
    """Fills in the tensors that the ranks have not sent again, so that each event is whole."""

    emit: Any
    device: torch.device
    restart_at: int | None
    layout: Layout | None = None
    killed: Sequence[BackwardDone] = ()
    """The last passes of the ranks before the restart."""
    step: int = 0
    are_ahead: bool = True
    _queue: deque[list[Any]] = field(default_factory=deque)
    _params: list[dict[str, Shard]] = field(default_factory=list)
    _buffers: list[dict[str, Shard]] = field(default_factory=list)
    _lead: Lead | None = None

    def gather(self) -> list[Any]:
        events = self._queue.popleft() if self._queue else self._fetch()
        if isinstance(events[0], BackwardDone):
            self._lead = None
        return events

    def upcoming(self, kind: type) -> list[Any]:
        """The next events of this kind, or the ranks' `Ended`. They stay in the queue."""
        while not self._queue or not isinstance(self._queue[-1][0], BackwardDone | Ended):
            self._read_ahead()
        return next(events for events in self._queue if isinstance(events[0], kind | Ended))

    def lead(self) -> Lead | None:
        if self._lead is not None:
            return self._lead
        setups = self.upcoming(SetupDone)
        if isinstance(setups[0], Ended):
            return None
        passes = self.upcoming(BackwardDone)
        self.layout = self.layout or infer_layout(passes)
        by_rank = {rank: {**each.params, **each.buffers} for rank, each in enumerate(setups)}
        values = Gathered(by_rank, self.layout, device=self.device)
        self._lead = Lead(
            namings={key: n for each in reversed(setups) for key, n in each.namings.items()},
            values=values.tensors(),
            constants=[each.constants for each in setups],
            calls=gather_calls(passes, self.layout),
            reads=[each.reads for each in passes],
            data_ranks=data_ranks(self.layout),
            is_restart=passes[0].step == self.restart_at,
        )
        return self._lead

    def latest(self) -> list[Shards]:
        """Each rank's weights and buffers."""
        return [{**p, **b} for p, b in zip(self._params, self._buffers, strict=True)]

    def trace(self, step: int, compiles: bool) -> list[TracedPass]:
        self.emit.ask(Relaunch({"traced_step": step, "compiles": compiles, "probes": ()}))
        for _ in range(step + 1):
            reply = self.emit.ask(Gather())
            if isinstance(reply, WorkerError):
                raise reply
            events: list[Any] = reply.open(self.device)
        return events if all(isinstance(each, TracedPass) for each in events) else []

    def announce(self, is_programs_turn: bool) -> None:
        self.emit(Turn(is_programs_turn, self.step))

    def refuse(self, reason: str) -> NoReturn:
        self.end(
            error=CannotCheck(
                f"{reason}. Or give the step to check_parity, through gradparity.Setup."
            )
        )

    def end(
        self, value: Any = None, error: BaseException | None = None, trace: str = ""
    ) -> NoReturn:
        """From either thread. An exception could be caught by the program, so this waits to die."""
        self.emit.ask(
            Finished(
                value,
                None if error is None else sendable(error),
                trace,
                worth_preloading(tuple(sys.modules)),
            )
        )
        raise AssertionError

    def _read_ahead(self) -> None:
        events = self._fetch()
        first = events[0]
        if isinstance(first, BackwardDone) and first.step == self.restart_at and not self.killed:
            self.killed = [replace(event, grads={}) for event in events]
            namings = self._queue.pop()[0].namings
            self.emit.ask(
                Relaunch({"first_step": first.step, "restarted": True, "namings": namings})
            )
            self.layout = None
            self._params = []
            self._buffers = []
            return
        self._queue.append(events)

    def _fetch(self) -> list[Any]:
        events = self.emit.ask(Gather()).open(self.device)
        for event in events:
            if isinstance(event, Refusal):
                self.refuse(event.reason)
        ended = [rank for rank, event in enumerate(events) if _has_ended(event)]
        if ended and len(ended) < len(events):
            text = f"On the ranks, the program ended on {name_ranks(ended)}, but not on the others."
            self.end(error=WorkerError(text))
        if not self._params:
            self._params = [{} for _ in events]
            self._buffers = [{} for _ in events]
        if isinstance(events[0], SetupDone):
            self._require_whole([event.params for event in events])
        # If one rank has changed a weight, the checker needs those of all.
        has_params = any(getattr(event, "params", None) is not None for event in events)
        return [self._whole(rank, event, has_params) for rank, event in enumerate(events)]

    def _whole(self, rank: int, event: Any, has_params: bool) -> Any:
        if has_params and isinstance(
            event, SetupDone | AfterBackwardDone | UpdateDone | AfterStepDone
        ):
            self._params[rank].update(event.params or {})
            event = replace(event, params=dict(self._params[rank]))
        if isinstance(event, SetupDone | AfterStepDone):
            self._buffers[rank].update(event.buffers)
            event = replace(event, buffers=dict(self._buffers[rank]))
        return event

    def _require_whole(self, by_rank: Sequence[Shards]) -> None:
        names = {name for shards in by_rank for name in shards}
        shapes = {n: {shards[n].shape for shards in by_rank if n in shards} for n in sorted(names)}
        if uneven := [name for name, found in shapes.items() if len(found) > 1]:
            reason = f"the ranks hold {some(uneven, 2)} in different shapes"
            self.end(error=CannotCheck(NOT_WHOLE.format(reason)))


def _has_ended(event: Any) -> bool:
    return isinstance(event, Ended) or (isinstance(event, AfterStepDone) and event.is_last)
