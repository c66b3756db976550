"""Records every collective that this process launches."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from gradparity._options import require_callable
from gradparity._record import stack
from gradparity._record.compat import frames, sharding
from gradparity._record.compat.frames import Role
from gradparity._record.events import CollectiveEvent
from gradparity._record.shared import Position, own_loop
from gradparity._record.traffic import TRAFFIC, Launch, Listener
from gradparity._shards.names import module_names

_CALLERS = (Role.MODULE_CALL, Role.FSDP_GATHER, Role.FSDP_REDUCE)


@contextmanager
def record_collectives(
    on_event: Callable[[CollectiveEvent], object] | None = None,
) -> Iterator[list[CollectiveEvent]]:
    """Yields a list that gains an event for each collective, whoever issues it on any thread.

    `on_event` is called right after the launch. The event in the list is replaced by one with
    `waited_at` once the wait is seen.
    """
    require_callable("on_event", on_event, optional=True)
    recorder = CollectiveRecorder(own_loop, on_event)
    with TRAFFIC.listening(recorder):
        yield recorder.events


class CollectiveRecorder(Listener):
    def __init__(
        self, position: Position, on_event: Callable[[CollectiveEvent], object] | None = None
    ) -> None:
        self.events: list[CollectiveEvent] = []
        self._position = position
        self._on_event = on_event
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._learns_names = True
        self._lock = threading.Lock()

    def use_names(self, names: Mapping[nn.Module, str]) -> None:
        """Without them, modules are named from the outermost one that is being called."""
        self._names = weakref.WeakKeyDictionary(names)
        self._learns_names = False

    def launched(self, launch: Launch) -> None:
        issued, (phase, step) = launch.issued, self._position()
        event = CollectiveEvent(
            kind=issued.kind,
            dtype=launch.dtype,
            in_bytes=launch.in_bytes,
            out_bytes=launch.out_bytes,
            ranks=issued.ranks,
            op=issued.op,
            phase=phase,
            module=self._current_module(),
            peer=issued.peer,
            step=step,
            index=launch.index,
            source=issued.source,
        )
        with self._lock:
            self.events.append(event)
        if self._on_event:
            self._on_event(event)

    def waiting(self, launch: Launch, timed: bool) -> None:
        with self._lock:
            # The list is the user's, who may have emptied it, so no position is kept.
            for at in reversed(range(len(self.events))):
                if (event := self.events[at]).index == launch.index:
                    self.events[at] = dataclasses.replace(event, waited_at=launch.waited_at)
                    return

    def take(self) -> tuple[CollectiveEvent, ...]:
        with self._lock:
            events, self.events = self.events, []
        return tuple(events)

    def _current_module(self) -> str | None:
        """The FSDP unit that communicates, or else the innermost module being called."""
        callers = [pair for pair in stack.roles() if pair[0] in _CALLERS]
        if not callers:
            return None
        role, outermost = callers[-1]
        if self._learns_names and role is Role.MODULE_CALL:
            self._learn(frames.subject(outermost))
        role, innermost = callers[0]
        subject = frames.subject(innermost)
        modules = (subject,) if role is Role.MODULE_CALL else sharding.unit_modules(subject)
        if not all(module in self._names for module in modules):
            return None
        return ", ".join(self._names[module] for module in modules)

    def _learn(self, root: nn.Module) -> None:
        if root not in self._names:
            self._names.update(module_names(root))
