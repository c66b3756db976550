"""Records peak and live memory for each phase of a training loop.

The phases are followed with `sys.setprofile`, which dynamo cannot see. It would trace a module hook
or an optimizer hook, and guard on it. A profile function slows down every Python call, so none is
set during forward and backward.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
import torch.distributed as dist

from gradparity import _compat
from gradparity._options import require_callable
from gradparity._record.compat import frames, memory
from gradparity._record.compat.frames import Role
from gradparity._record.events import MemoryEvent
from gradparity._record.hooks import SharedHook


class Meter:
    """Counts from what was allocated when it was opened."""

    def __init__(self, allocator: _Allocator) -> None:
        self._allocator = allocator
        self._baseline = 0
        self._peak = 0
        self._live = 0

    def read(self) -> tuple[int, int]:
        """The peak since the last reading, and the bytes that are live now."""
        self._allocator.poll()
        peak = self._peak
        self._peak = self._live
        return max(peak - self._baseline, 0), max(self._live - self._baseline, 0)

    def zero(self) -> None:
        self.read()
        self._baseline = self._live

    def exclude(self, count: int) -> None:
        """Raises the baseline by bytes that belong to someone else, or lowers it again."""
        self._baseline += count

    def observe(self, peak: int, live: int) -> None:
        self._peak = max(self._peak, peak)
        self._live = live


class _Allocator:
    """Sampling resets the allocator's one peak, so every sample goes to all meters."""

    def __init__(self, device: torch.device) -> None:
        self.meters: SharedHook[Meter] = SharedHook(self._install)
        self._device = device

    def poll(self) -> None:
        peak, live = self._sample()
        for meter in self.meters.listeners:
            meter.observe(peak, live)

    @contextmanager
    def _install(self) -> Iterator[None]:
        with memory.sample_allocator(self._device) as self._sample:
            yield


_ALLOCATORS: dict[torch.device, _Allocator] = {}


@contextmanager
def open_meter(device: torch.device) -> Iterator[Meter]:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    elif device.type == "cpu":
        device = torch.device("cpu")
    allocator = _ALLOCATORS.setdefault(device, _Allocator(device))
    meter = Meter(allocator)
    with allocator.meters.listening(meter):
        meter.zero()
        yield meter


BETWEEN = "between"
"""The phase after backward or the optimizer's step, until the next one begins."""


class _PhaseTracker:
    def __init__(self, phase: str, on_change: Callable[[str, str], None]) -> None:
        self.thread = threading.get_ident()
        self.phase = phase
        self.optimizer_frame: FrameType | None = None
        self._on_change = on_change

    def enter(self, phase: str) -> None:
        ended = self.phase
        self.phase = phase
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
    """Calls `on_change(ended, begun)` whenever this thread's phase changes.

    Leaving the block ends the last phase, and begins `BETWEEN`.
    """
    if sys.getprofile() not in (None, _on_profile_event):
        raise RuntimeError(
            "Memory cannot be split into phases under a Python profiler such as cProfile, since "
            "both need sys.setprofile. Run without the profiler."
        )
    frames.require_phase_roles()
    tracker = _PhaseTracker(first, on_change)
    try:
        with _TRACKERS.listening(tracker):
            _update_profile()
            yield
    finally:
        _update_profile()
        tracker.enter(BETWEEN)


def _thread_trackers() -> list[_PhaseTracker]:
    return [tracker for tracker in _TRACKERS.listeners if tracker.thread == threading.get_ident()]


def _update_profile() -> None:
    if any(tracker.phase not in ("forward", "backward") for tracker in _thread_trackers()):
        sys.setprofile(_on_profile_event)
    elif sys.getprofile() is _on_profile_event:
        sys.setprofile(None)


@_compat.uncompiled
def _on_profile_event(frame: FrameType, event: str, _: object) -> None:
    if event in ("call", "return") and (role := frames.role(frame.f_code)):
        for tracker in _thread_trackers():
            tracker.see(role, frame, event)
        _update_profile()


@contextmanager
def _around_backward() -> Iterator[None]:
    # Reentrant checkpoints run a backward inside backward, and closures inside the optimizer.
    trackers = [
        tracker for tracker in _thread_trackers() if tracker.phase not in ("backward", "optimizer")
    ]
    _enter_all(trackers, "backward")
    try:
        yield
    finally:
        _enter_all(trackers, BETWEEN)


def _enter_all(trackers: list[_PhaseTracker], phase: str) -> None:
    if trackers:
        sys.setprofile(None)
        for tracker in trackers:
            tracker.enter(phase)
        _update_profile()


_TRACKERS: SharedHook[_PhaseTracker] = SharedHook(
    lambda: memory.intercept_backward(_around_backward)
)


@contextmanager
def record_memory(
    on_event: Callable[[MemoryEvent], object] | None = None,
    *,
    device: torch.device | str | None = None,
) -> Iterator[list[MemoryEvent]]:
    """Yields a list that gains an event as each phase ends, in bytes above those held at entry.

    `"setup"` lasts until the first call of a module, `"forward"` from there until `"backward"`,
    and `"optimizer"` until the end of `optimizer.step()`. `device` defaults to the current GPU,
    but to the CPU if there is none or if the default process group is gloo's.
    """
    require_callable("on_event", on_event, optional=True)
    with open_meter(_default_device() if device is None else torch.device(device)) as meter:
        recorder = MemoryRecorder(meter, on_event)
        with follow_phases("setup", recorder.change_phase):
            yield recorder.events


class MemoryRecorder:
    def __init__(
        self, meter: Meter, on_event: Callable[[MemoryEvent], object] | None = None
    ) -> None:
        self.events: list[MemoryEvent] = []
        self._meter = meter
        self._on_event = on_event

    def change_phase(self, ended: str, begun: str) -> None:
        if ended == BETWEEN and begun == "optimizer":
            return  # what came after backward, such as clipping, is part of the update
        peak, live = self._meter.read()
        if ended != BETWEEN:
            self._emit(MemoryEvent(ended, peak, live))
        elif begun == "backward":  # there was a forward that called no module
            self._emit(MemoryEvent("forward", peak, live))
        elif self.events and peak > self.events[-1].peak_bytes:
            # A peak between two phases counts for the earlier one.
            self.events[-1] = dataclasses.replace(self.events[-1], peak_bytes=peak)

    def _emit(self, event: MemoryEvent) -> None:
        self.events.append(event)
        if self._on_event:
            self._on_event(event)


def _default_device() -> torch.device:
    on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    return torch.device("cuda" if torch.cuda.is_available() and not on_gloo else "cpu")
