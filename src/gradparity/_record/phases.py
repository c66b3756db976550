"""Follows a training loop from phase to phase, without a module hook or an optimizer hook.

dynamo traces those hooks and guards on them. A profile function is invisible to it, and is set
only while one of the cheap stretches of a step waits for the next phase to begin.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from gradparity import _compat as interception
from gradparity._record.compat import frames, memory
from gradparity._record.compat.frames import Role
from gradparity._record.shared import Tap

BETWEEN = "between"


class _Follower:
    def __init__(self, phase: str, on_change: Callable[[str, str], None]) -> None:
        self.thread = threading.get_ident()
        self.phase = phase
        self.optimizer_frame: FrameType | None = None
        self._on_change = on_change

    def enter(self, phase: str) -> None:
        ended, self.phase = self.phase, phase
        self._on_change(ended, phase)

    def see(self, role: Role, frame: FrameType, event: str) -> None:
        if self.phase == "optimizer":
            if event == "return" and frame is self.optimizer_frame:
                self.optimizer_frame = None
                self.enter(BETWEEN)
        elif self.phase in ("setup", BETWEEN) and event == "call":
            if role is Role.OPTIMIZER_STEP:
                self.optimizer_frame = frame
                self.enter("optimizer")
            elif role in (Role.MODULE_CALL, Role.COMPILED_CALL):
                self.enter("forward")


@contextmanager
def follow_phases(first: str, on_change: Callable[[str, str], None]) -> Iterator[None]:
    """Calls `on_change(ended, begun)` at each change on this thread; the last begins `BETWEEN`."""
    if sys.getprofile() not in (None, _on_profile_event):
        raise RuntimeError(
            "Memory cannot be split into phases under a Python profiler such as cProfile, since "
            "both need sys.setprofile. Run without the profiler."
        )
    frames.require_phase_roles()
    follower = _Follower(first, on_change)
    try:
        with _FOLLOWERS.listening(follower):
            _update_profile()
            yield
    finally:
        _update_profile()
        follower.enter(BETWEEN)


def _own_followers() -> list[_Follower]:
    return [each for each in _FOLLOWERS.listeners if each.thread == threading.get_ident()]


def _update_profile() -> None:
    if any(each.phase not in ("forward", "backward") for each in _own_followers()):
        sys.setprofile(_on_profile_event)
    elif sys.getprofile() is _on_profile_event:
        sys.setprofile(None)


@interception.uncompiled
def _on_profile_event(frame: FrameType, event: str, _: object) -> None:
    if event in ("call", "return") and (role := frames.role(frame.f_code)):
        for follower in _own_followers():
            follower.see(role, frame, event)
        _update_profile()


@contextmanager
def _around_backward() -> Iterator[None]:
    # Reentrant checkpoints run a backward inside backward, and closures inside the optimizer.
    followers = [each for each in _own_followers() if each.phase not in ("backward", "optimizer")]
    _enter_all(followers, "backward")
    try:
        yield
    finally:
        _enter_all(followers, BETWEEN)


def _enter_all(followers: list[_Follower], phase: str) -> None:
    if followers:
        sys.setprofile(None)
        for follower in followers:
            follower.enter(phase)
        _update_profile()


_FOLLOWERS: Tap[_Follower] = Tap(lambda: memory.intercept_backward(_around_backward))
