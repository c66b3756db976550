"""On a rank: keeps what its program has read for training, until the update's events are sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradparity._drivers import loaders
from gradparity._drivers.loaders import Pass
from gradparity._events import Call
from gradparity._sources import Batch, Draw, Epoch, Reads

# Beyond this, as when a program lists a whole epoch, only the indices are sent.
_MOST_BYTES = 1 << 28


@dataclass
class _Fetched:
    running: Pass
    batch: Batch
    has_graph: bool
    calls: list[Call]
    """The calls of models that came next. Batches that were fetched in a row share this list."""


@dataclass
class ReadLog:
    """A loader trains if a call that gets a gradient comes after a batch, and before the next."""

    _begun: list[Pass] = field(default_factory=list)
    _fetched: list[_Fetched] = field(default_factory=list)
    _firsts: dict[int, tuple[list[int] | None, Any]] = field(default_factory=dict)
    _training: set[int] = field(default_factory=set)
    _trained_on: set[int] = field(default_factory=set)
    """The ids of the data sets."""
    _next_calls: list[Call] = field(default_factory=list)
    _draws: list[Draw] = field(default_factory=list)
    _bytes: int = 0

    def add_batch(self, running: Pass, indices: list[int] | None, value: Any) -> None:
        if self._next_calls:
            self._forget_an_evaluation()
            self._next_calls = []
        tensors = loaders.tensors_of(value)
        has_graph = torch.is_grad_enabled()
        if not has_graph or not self._has_room(list(tensors.values())):
            tensors = {}
        copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in tensors.items()}
        batch = Batch(running.number, loaders.count_rows(indices, value), indices, copies)
        if running.batches == 1:
            self._begun.append(running)
            self._firsts[running.number] = indices, copies
        self._fetched.append(_Fetched(running, batch, has_graph, self._next_calls))

    def add_draw(self, draw: Draw) -> None:
        if self._has_room([draw.values, *draw.given]):
            given = [tensor.clone() for tensor in draw.given]
            self._draws.append(
                replace(draw, values=draw.values.clone(), given=given, is_ahead=True)
            )

    def add_call(self, call: Call) -> None:
        self._next_calls.append(call)
        for index in reversed(range(len(self._draws))):
            if not self._draws[index].is_ahead:
                break
            self._draws[index] = replace(self._draws[index], is_ahead=False)

    def take(self) -> Reads:
        for each in self._fetched:
            dataset = id(each.running.dataset)
            is_ahead = not each.calls and dataset in self._trained_on
            if each.has_graph and (is_ahead or any(call.output_grads for call in each.calls)):
                self._training.add(each.running.number)
                self._trained_on.add(dataset)
        reads = Reads(
            epochs=list(map(self._describe, self._begun)),
            batches=[each.batch for each in self._fetched if each.batch.epoch in self._training],
            draws=self._draws,
        )
        self._begun = []
        self._fetched = []
        self._firsts = {}
        self._next_calls = []
        self._draws = []
        self._bytes = 0
        return reads

    def _describe(self, running: Pass) -> Epoch:
        if running.number in self._training:
            return loaders.describe(running, *self._firsts[running.number])
        return loaders.outline(running)

    def _has_room(self, tensors: Sequence[torch.Tensor]) -> bool:
        size = sum(tensor.nbytes for tensor in tensors)
        has_room = self._bytes + size <= _MOST_BYTES
        self._bytes += size if has_room else 0
        return has_room

    def _forget_an_evaluation(self) -> None:
        """Or a long one would be held whole."""
        if any(call.has_graph for call in self._next_calls):
            return
        while self._fetched and self._fetched[-1].calls is self._next_calls:
            if self._fetched[-1].running.number in self._training:
                return
            self._bytes -= sum(t.nbytes for t in self._fetched.pop().batch.tensors.values())
