"""The hooks as one rank of a check runs them."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from gradparity._record import stack
from gradparity._record.collectives import CollectiveRecorder
from gradparity._record.compat.sharding import is_fsdp_imported
from gradparity._record.events import Issued, MemoryEvent, Recorded
from gradparity._record.memory import MemoryRecorder
from gradparity._record.meter import Meter, open_meter
from gradparity._record.phases import follow_phases
from gradparity._record.sharding import SHARDING, ShardingRecorder
from gradparity._record.traffic import TRAFFIC, Launch, Listener
from gradparity._shards.names import Names

PROBES = ("sharding", "collectives", "memory")


class RankProbes:
    """Always notes which collectives were issued, and records the `kinds` that were asked for."""

    def __init__(self, kinds: Collection[str], device: torch.device) -> None:
        self._kinds = kinds
        self._device = device
        self._phase = "setup"
        self._step: int | None = None
        self._hooks = ExitStack()
        self._issued = _IssuedLog()
        self._collectives = CollectiveRecorder(self._position)
        self._sharding: ShardingRecorder | None = None
        self._memory: _StepMemory | None = None

    def __enter__(self) -> RankProbes:
        with ExitStack() as hooks:
            hooks.enter_context(TRAFFIC.listening(self._issued))
            if "collectives" in self._kinds:
                hooks.enter_context(TRAFFIC.listening(self._collectives))
            if "memory" in self._kinds:
                self._memory = _StepMemory(hooks.enter_context(open_meter(self._device)))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def watch(self, model: nn.Module, names: Names) -> None:
        """Called once, with the wrapped model."""
        if "collectives" in self._kinds:
            self._collectives.use_names(names.of_modules(model))
        if "sharding" in self._kinds and is_fsdp_imported():
            self._sharding = ShardingRecorder(model, names, self._position)
            self._hooks.enter_context(SHARDING.listening(self._sharding))

    @contextmanager
    def phase(self, name: str, step: int | None) -> Iterator[None]:
        """`name` is setup, forward, backward, forward_backward or optimizer."""
        self._phase, self._step = name, step
        if self._memory is None:
            yield
        else:
            with self._memory.measure(name, step):
                yield

    def drain(self, *, last: bool = False) -> Recorded:
        """What was recorded since the last call. A step's memory comes once the step is over."""
        return Recorded(
            sharding=self._sharding.take() if self._sharding else (),
            collectives=self._collectives.take(),
            memory=self._memory.take(last) if self._memory else (),
            issued=self._issued.take(),
        )

    def _position(self) -> tuple[str, int | None]:
        if self._phase != "forward_backward":
            return self._phase, self._step
        return stack.current_phase(), self._step


class _IssuedLog(Listener):
    def __init__(self) -> None:
        self._calls: deque[Issued] = deque()

    def launched(self, launch: Launch) -> None:
        self._calls.append(launch.issued)

    def take(self) -> tuple[Issued, ...]:
        return tuple(self._calls.popleft() for _ in range(len(self._calls)))


class _StepMemory:
    """One event for each phase and step, without what the checker allocates between phases."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._events: dict[tuple[str, int | None], MemoryEvent] = {}
        self._step: int | None = None
        self._live = self._checkers = 0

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
        """What was freed between phases counts as the checker's, as far as it held any."""
        self._meter.exclude(-self._checkers)
        self._checkers = max(self._meter.read()[1] - self._live, 0)
        self._meter.exclude(self._checkers)

    def _merge(self, phase: str, peak: int, live: int) -> None:
        if earlier := self._events.get((phase, self._step)):
            peak = max(peak, earlier.peak_bytes)
        self._events[phase, self._step] = MemoryEvent(phase, peak, live, self._step)
