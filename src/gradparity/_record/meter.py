"""Measures memory from one reading to the next, for any number of readers at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradparity._record.compat import memory
from gradparity._record.shared import Tap


class Meter:
    """Counts from what was allocated when it was opened."""

    def __init__(self, allocator: _Allocator) -> None:
        self._allocator = allocator
        self._baseline = self._peak = self._live = 0

    def read(self) -> tuple[int, int]:
        """The peak since the last reading, and the bytes that are live now."""
        self._allocator.poll()
        peak, self._peak = self._peak, self._live
        return max(peak - self._baseline, 0), max(self._live - self._baseline, 0)

    def zero(self) -> None:
        self.read()
        self._baseline = self._live

    def exclude(self, count: int) -> None:
        """Raises the baseline by bytes that belong to someone else, or lowers it again."""
        self._baseline += count

    def observe(self, peak: int, live: int) -> None:
        self._peak, self._live = max(self._peak, peak), live


class _Allocator:
    """Sampling resets the allocator's one peak, so every sample goes to all meters."""

    def __init__(self, device: torch.device) -> None:
        self.meters: Tap[Meter] = Tap(self._install)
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
