"""What all hooks of a process share: one clock, and one installation however many listen."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

from gradparity._compat import TorchChanged
from gradparity._record import stack

ListenerT = TypeVar("ListenerT")

Position = Callable[[], tuple[str, int | None]]
"""Returns the phase and the step that an event made now belongs to."""

OnMissed = Callable[[TorchChanged], None]
"""Told when a change in torch costs a recorder an event."""

tick = itertools.count().__next__


def fail(error: TorchChanged) -> None:
    """Raises. Outside a check the recording is the only result, so it must not lack events."""
    raise error


def position_from_stack() -> tuple[str, None]:
    """The `Position` outside a check, where the steps are not known."""
    return stack.current_phase(), None


class SharedHook(Generic[ListenerT]):
    """Installs an interception for its first listener and removes it after its last."""

    def __init__(self, install: Callable[[], AbstractContextManager[object]]) -> None:
        self.listeners: tuple[ListenerT, ...] = ()
        self._install = install
        self._installed = ExitStack()
        self._lock = threading.Lock()

    @contextmanager
    def listening(self, listener: ListenerT) -> Iterator[None]:
        with self._lock:
            if not self.listeners:
                self._installed.enter_context(self._install())
            self.listeners += (listener,)
        try:
            yield
        finally:
            with self._lock:
                self.listeners = tuple(other for other in self.listeners if other is not listener)
                if not self.listeners:
                    self._installed.close()
