"""Records peak and live memory for each phase of a training loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from gradparity._options import require_callable
from gradparity._record.events import MemoryEvent
from gradparity._record.meter import Meter, open_meter
from gradparity._record.phases import BETWEEN, follow_phases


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
        if ended != BETWEEN or begun == "backward":  # a forward need not call a module
            self._emit(MemoryEvent("forward" if ended == BETWEEN else ended, peak, live))
        elif self.events and peak > self.events[-1].peak_bytes:
            self.events[-1] = dataclasses.replace(self.events[-1], peak_bytes=peak)

    def _emit(self, event: MemoryEvent) -> None:
        self.events.append(event)
        if self._on_event:
            self._on_event(event)


def _default_device() -> torch.device:
    on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    return torch.device("cuda" if torch.cuda.is_available() and not on_gloo else "cpu")
