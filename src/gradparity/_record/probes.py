"""The hooks as one rank of a check runs them."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from gradparity._compat import TorchChanged
from gradparity._record import stack
from gradparity._record.collectives import COLLECTIVES, CollectiveRecorder, Launch, Listener
from gradparity._record.compat import frames
from gradparity._record.compat.frames import Role
from gradparity._record.compat.sharding import is_fsdp_imported, unit_modules
from gradparity._record.events import Issued, MemoryEvent, Recorded
from gradparity._record.hooks import OnMissed
from gradparity._record.memory import MemoryRecorder, Meter, follow_phases, open_meter
from gradparity._record.sharding import SHARDING, ShardingRecorder
from gradparity._shards.names import Names

PROBES = ("sharding", "collectives", "memory")

_ISSUED = "issued"
_NOTE_IF_LOST = {
    _ISSUED: "The ranks' collectives were not compared, so a mismatch shows only by its effects",
    **{probe: f"The {probe!r} probe may lack events" for probe in PROBES},
}


class RankProbes:
    """Always notes which collectives were issued, and records the `kinds` that were asked for.

    What a change in torch makes impossible is left out, with a note. The check goes on.
    """

    def __init__(self, kinds: Collection[str], device: torch.device) -> None:
        self._kinds = kinds
        self._device = device
        self._phase = "setup"
        self._step: int | None = None
        self._hooks = ExitStack()
        self._lost: set[str] = set()
        self._notes: deque[str] = deque()
        self._issued = _IssuedLog(partial(self._note, _ISSUED))
        self._collectives = CollectiveRecorder(
            self._position, on_missed=partial(self._note, "collectives")
        )
        self._sharding: ShardingRecorder | None = None
        self._memory: _StepMemory | None = None

    def __enter__(self) -> RankProbes:
        with ExitStack() as hooks:
            with self._noting(_ISSUED):
                hooks.enter_context(COLLECTIVES.listening(self._issued))
            if "collectives" in self._kinds:
                with self._noting("collectives"):
                    hooks.enter_context(COLLECTIVES.listening(self._collectives))
            if "memory" in self._kinds:
                with self._noting("memory"):
                    self._memory = _StepMemory(hooks.enter_context(open_meter(self._device)))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def watch(self, model: nn.Module, names: Names) -> None:
        """Called once, with the wrapped model."""
        self._issued.names = names.of_modules(model)
        self._collectives.use_names(self._issued.names)
        if "sharding" in self._kinds and is_fsdp_imported():
            on_missed = partial(self._note, "sharding")
            self._sharding = ShardingRecorder(model, names, self._position, on_missed=on_missed)
            with self._noting("sharding"):
                self._hooks.enter_context(SHARDING.listening(self._sharding))

    @contextmanager
    def phase(self, name: str, step: int | None) -> Iterator[None]:
        """`name` is setup, forward, backward, forward_backward or optimizer."""
        self._phase = name
        self._step = step
        with ExitStack() as measuring:
            if self._memory is not None:
                with self._noting("memory"):
                    measuring.enter_context(self._memory.measure(name, step))
            yield

    def drain(self, *, last: bool = False) -> Recorded:
        """What was recorded since the last call. A step's memory comes once the step is over."""
        return Recorded(
            sharding=self._sharding.take() if self._sharding else (),
            collectives=self._collectives.take(),
            memory=self._memory.take(last) if self._memory else (),
            issued=self._issued.take(),
            notes=tuple(self._notes.popleft() for _ in range(len(self._notes))),
            watched=_ISSUED not in self._lost,
        )

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        """Turns a change in torch into a note that `what` is incomplete."""
        try:
            yield
        except TorchChanged as error:
            self._note(what, error)

    def _note(self, what: str, error: TorchChanged) -> None:
        if what not in self._lost:
            self._lost.add(what)
            self._notes.append(f"{_NOTE_IF_LOST[what]}: {error}")

    def _position(self) -> tuple[str, int | None]:
        if self._phase != "forward_backward":
            return self._phase, self._step
        return stack.current_phase(), self._step


class _IssuedLog(Listener):
    def __init__(self, on_missed: OnMissed) -> None:
        self.names: Mapping[nn.Module, str] = {}
        self._calls: deque[Issued] = deque()
        self._on_missed = on_missed

    def missed(self, error: TorchChanged) -> None:
        self._on_missed(error)

    def launched(self, launch: Launch) -> None:
        self._calls.append(launch.issued._replace(unit=self._current_unit()))

    def _current_unit(self) -> str | None:
        """The name of the FSDP unit that makes this launch, if one does."""
        role, frame = next(stack.roles(), (None, None))
        if frame is None or role not in (Role.FSDP_GATHER, Role.FSDP_REDUCE):
            return None
        try:
            return ", ".join(self.names[module] for module in unit_modules(frames.subject(frame)))
        except (TorchChanged, KeyError):  # the other aspects are still compared
            return None

    def take(self) -> tuple[Issued, ...]:
        return tuple(self._calls.popleft() for _ in range(len(self._calls)))


class _StepMemory:
    """One event for each phase and step, without what the checker allocates between phases."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._events: dict[tuple[str, int | None], MemoryEvent] = {}
        self._step: int | None = None
        self._live = 0
        self._checker_bytes = 0

    @contextmanager
    def measure(self, phase: str, step: int | None) -> Iterator[None]:
        self._step = step
        self._exclude_checkers_bytes()
        if phase == "forward_backward":
            recorder = MemoryRecorder(self._meter)
            with follow_phases("forward", recorder.change_phase):
                yield
            for event in recorder.events:
                self._merge(event.phase, event.peak_bytes, event.live_bytes)
        else:
            yield
            self._merge(phase, *self._meter.read())
        self._live = self._meter.read()[1]

    def take(self, last: bool) -> tuple[MemoryEvent, ...]:
        done = [key for key in self._events if last or key[1] != self._step]
        return tuple(self._events.pop(key) for key in done)

    def _exclude_checkers_bytes(self) -> None:
        """Takes what was allocated between the phases out of the readings, as the checker's.

        What was freed between them is deducted from the checker's bytes, down to zero.
        """
        self._meter.exclude(-self._checker_bytes)
        self._checker_bytes = max(self._meter.read()[1] - self._live, 0)
        self._meter.exclude(self._checker_bytes)

    def _merge(self, phase: str, peak: int, live: int) -> None:
        if earlier := self._events.get((phase, self._step)):
            peak = max(peak, earlier.peak_bytes)
        self._events[phase, self._step] = MemoryEvent(phase, peak, live, self._step)
