"""Watches each `DataLoader` of a program, and on a rank logs what it has read for training."""

from __future__ import annotations

import copy
import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import count, islice
from operator import index as as_index
from operator import length_hint
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from gradparity._batches.batches import is_numpy
from gradparity._compat import uncompiled
from gradparity._drivers import compat
from gradparity._events import Call
from gradparity._launch.isolation import keeping_generators
from gradparity._nested import Place, leaves
from gradparity._randomness import (
    RandomState,
    drew_numbers,
    random_state,
    seed_all,
    set_random_state,
)
from gradparity._shards.digests import digest
from gradparity._sources import Batch, DataSet, Draw, Epoch, Reads

_PROBED_SAMPLES = 8
_MOST_BATCHES_IN_AN_ORDER = 20_000
_MOST_INDICES_IN_AN_ORDER = 50_000
_CPU = torch.device("cpu")

# Beyond this, as when a program lists a whole epoch, only the indices are sent.
_MOST_BYTES = 1 << 28


@dataclass(eq=False)
class LoaderPass:
    """One pass over a loader, while it runs."""

    number: int
    dataset: Any
    has_batches: bool
    """Whether its sampler gives lists of indices."""
    collate: Callable[[Any], Any]
    pending: deque[Any] = field(default_factory=deque)
    """What the sampler has given for batches that workers are still reading."""
    sampler: tuple[Any, RandomState] | None = None
    """A copy from before its first index."""
    batches: int = 0

    def in_whole(self, given: Any) -> list[int] | None:
        """The sampler's indices, mapped through any `Subset`s. `None` unless they are integers."""
        if not self.has_batches or isinstance(self.dataset, IterableDataset):
            return None
        try:
            return _in_whole(self.dataset, [as_index(index) for index in given])
        except TypeError:
            return None

    def read(self, indices: Sequence[int]) -> Any:
        """The batch of these samples of the whole."""
        return compat.fetch(_parts(self.dataset)[-1], list(indices), self.collate)


class LoaderListener(Protocol):
    def is_reading(self) -> bool: ...

    def reading(self) -> AbstractContextManager[None]:
        """Around a loader's own work, whose draws are no part of the program's loop."""

    def on_loader(self, loader: Any) -> None: ...

    def on_batch(self, running: LoaderPass, indices: list[int] | None, batch: Any) -> Any:
        """Returns the batch that the program gets."""


@dataclass
class Loaders:
    listener: LoaderListener
    _numbers: Iterator[int] = field(default_factory=count)

    def install(self) -> None:
        compat.wrap(DataLoader, "__init__", self._around_making)
        compat.wrap(DataLoader, "__iter__", self._around_starting)
        compat.around_loading(self._before_index, self._around_batch)

    def _around_making(self, initialise: Any) -> Any:
        @wraps(initialise)
        def watched(loader: Any, *args: Any, **kwargs: Any) -> None:
            initialise(loader, *args, **kwargs)
            if self.listener.is_reading():
                self.listener.on_loader(loader)

        return watched

    def _around_starting(self, start: Any) -> Any:
        @wraps(start)
        def watched(loader: Any) -> Any:
            if not self.listener.is_reading():
                return start(loader)
            with self.listener.reading():
                return start(loader)

        return watched

    def _before_index(self, state: compat.LoaderState) -> Callable[[Any], None]:
        if state.running is None:
            state.running = LoaderPass(
                next(self._numbers), state.dataset, state.is_batched, state.collate
            )
            state.running.sampler = _copy_of(state.sampler, state.dataset)
        return state.running.pending.append  # type: ignore[no-any-return]

    @uncompiled
    def _around_batch(self, state: compat.LoaderState, load: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            is_watched = self.listener.is_reading()
            if is_watched:
                stack.enter_context(self.listener.reading())
            batch = load()
            running: LoaderPass | None = state.running
            if running is None or not running.pending:
                return batch
            given = running.pending.popleft()
            running.batches += 1
            if not is_watched:
                return batch
            indices = running.in_whole(given) if state.is_in_order else None
            return self.listener.on_batch(running, indices, batch)


def _copy_of(sampler: Any, dataset: Any) -> tuple[Any, RandomState] | None:
    """Copies a sampler, but not its data set, with the random state that it will start from.

    The sampler itself must not be run ahead, since a checkpoint may hold its position.
    """
    if isinstance(dataset, IterableDataset):
        return None
    try:
        shared = {id(part): part for part in _parts(dataset)}
        return copy.deepcopy(sampler, shared), random_state(_CPU)
    except (TypeError, RuntimeError):  # It holds a lock, a file or a process group.
        return None


def outline(running: LoaderPass) -> Epoch:
    """The epoch of a pass that trains nothing, which is only counted."""
    return Epoch(number=running.number, data=_outside_of(running.dataset), trains=False)


def describe(running: LoaderPass, indices: list[int] | None, batch: Any) -> Epoch:
    """The epoch of a pass that trains, given its first `indices` and `batch`."""
    data = _outside_of(running.dataset)
    order = None
    is_whole = False
    planned = None
    if indices is not None and data.size is not None:
        data = _with_contents(data, running)
        if running.sampler is not None:
            order, is_whole = _order_of(running, *running.sampler)
            planned = len(order) if is_whole else length_hint(running.sampler[0]) * len(indices)
    running.sampler = None
    if order is not None and order[: len(indices or ())] != indices:
        order = None
    first = (data.whole(), indices) if indices is not None else digest(*tensors_of(batch).values())
    return Epoch(
        number=running.number,
        data=data,
        trains=True,
        batch_size=count_rows(indices, batch),
        first_batch=_digest_of(first),
        order=order,
        is_whole_order=is_whole and order is not None,
        planned=planned or None,
    )


def tensors_of(batch: Any) -> dict[Place, Tensor]:
    found = leaves(batch).items()
    return {place: leaf for place, leaf in found if compat.is_ordinary(leaf)}


def count_rows(indices: Sequence[int] | None, batch: Any) -> int:
    if indices is not None:
        return len(indices)
    return next((len(tensor) for tensor in tensors_of(batch).values() if tensor.dim()), 0)


def size_of(dataset: Any) -> int | None:
    has_indices = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    return len(dataset) if has_indices else None


def kind_of(dataset: Any) -> str:
    return type(_parts(dataset)[-1]).__name__


def _outside_of(dataset: Any) -> DataSet:
    return DataSet(kind_of(dataset), size_of(dataset), size_of(_parts(dataset)[-1]))


def _parts(dataset: Any) -> list[Any]:
    """From the data set inwards to the whole. A subclass of `Subset` may change the samples."""
    parts = [dataset]
    while type(parts[-1]) is Subset:
        parts.append(parts[-1].dataset)
    return parts


def _in_whole(dataset: Any, indices: list[int]) -> list[int]:
    for subset in _parts(dataset)[:-1]:
        indices = [int(subset.indices[index]) for index in indices]
    return indices


def _with_contents(data: DataSet, running: LoaderPass) -> DataSet:
    """Adds digests of a few samples, which are read twice to see whether they are steady."""
    assert data.size is not None and data.whole_size is not None
    spread = sorted({data.whole_size * i // _PROBED_SAMPLES for i in range(_PROBED_SAMPLES)})
    places = list(range(0, data.size, 1 + data.size // _MOST_INDICES_IN_AN_ORDER))
    members = _digest_of(_in_whole(running.dataset, places))
    readings = set()
    with keeping_generators(_CPU):
        try:
            for _ in range(2):
                seed_all(0, _CPU)
                before = random_state(_CPU)
                readings.add(_digest_of(list(map(_as_text, leaves(running.read(spread)).items()))))
        except Exception:  # The user's code may need a worker, or a batch of its sampler's.
            readings = set()
        is_random = drew_numbers(before, random_state(_CPU))
    contents = readings.pop() if len(readings) == 1 else None
    return DataSet(data.kind, data.size, data.whole_size, members, contents, is_random)


def _as_text(item: tuple[Place, Any]) -> str:
    place, leaf = item
    if compat.is_ordinary(leaf):
        return f"{place} {digest(leaf)}"
    if is_numpy(leaf):
        return f"{place} {leaf.tolist()}"
    if isinstance(leaf, str | bytes | int | float | None):
        return f"{place} {leaf!r}"
    raise TypeError("Equal objects of this type cannot be told from others.")


def _order_of(running: LoaderPass, sampler: Any, random: RandomState) -> tuple[list[int], bool]:
    """The first indices in the whole, and whether they are all."""
    order: list[int] = []
    with keeping_generators(_CPU):
        set_random_state(random, _CPU)
        batches = iter(sampler)
        for given in islice(batches, _MOST_BATCHES_IN_AN_ORDER):
            order += running.in_whole(given) or ()
            if len(order) >= _MOST_INDICES_IN_AN_ORDER:
                break
        return order, next(batches, None) is None


def _digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()


@dataclass
class _Fetched:
    running: LoaderPass
    batch: Batch
    has_graph: bool
    calls: list[Call]
    """The calls of models that came next. Batches that were fetched in a row share this list."""


@dataclass
class ReadLog:
    """A loader trains if a call that gets a gradient comes after a batch, and before the next."""

    _begun: list[LoaderPass] = field(default_factory=list)
    _fetched: list[_Fetched] = field(default_factory=list)
    _firsts: dict[int, tuple[list[int] | None, Any]] = field(default_factory=dict)
    _training: set[int] = field(default_factory=set)
    _trained_on: set[int] = field(default_factory=set)
    """The ids of the data sets."""
    _next_calls: list[Call] = field(default_factory=list)
    _draws: list[Draw] = field(default_factory=list)
    _bytes: int = 0

    def add_batch(self, running: LoaderPass, indices: list[int] | None, value: Any) -> None:
        if self._next_calls:
            self._forget_an_evaluation()
            self._next_calls = []
        tensors = tensors_of(value)
        has_graph = torch.is_grad_enabled()
        if not has_graph or not self._reserve(list(tensors.values())):
            tensors = {}
        copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in tensors.items()}
        batch = Batch(running.number, count_rows(indices, value), indices, copies)
        if running.batches == 1:
            self._begun.append(running)
            self._firsts[running.number] = indices, copies
        self._fetched.append(_Fetched(running, batch, has_graph, self._next_calls))

    def add_draw(self, draw: Draw) -> None:
        if self._reserve([draw.values, *draw.given]):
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
        for fetched in self._fetched:
            dataset = id(fetched.running.dataset)
            is_ahead = not fetched.calls and dataset in self._trained_on
            if fetched.has_graph and (is_ahead or any(call.output_grads for call in fetched.calls)):
                self._training.add(fetched.running.number)
                self._trained_on.add(dataset)
        batches = [fetched.batch for fetched in self._fetched]
        reads = Reads(
            epochs=list(map(self._describe, self._begun)),
            batches=[batch for batch in batches if batch.epoch in self._training],
            draws=self._draws,
        )
        self._begun = []
        self._fetched = []
        self._firsts = {}
        self._next_calls = []
        self._draws = []
        self._bytes = 0
        return reads

    def _describe(self, running: LoaderPass) -> Epoch:
        if running.number in self._training:
            return describe(running, *self._firsts[running.number])
        return outline(running)

    def _reserve(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Counts these tensors towards the limit, and says whether they fit."""
        size = sum(tensor.nbytes for tensor in tensors)
        if self._bytes + size > _MOST_BYTES:
            return False
        self._bytes += size
        return True

    def _forget_an_evaluation(self) -> None:
        """Drops the batches that only an evaluation has used, or a long one would be held whole."""
        if any(call.has_graph for call in self._next_calls):
            return
        while self._fetched and self._fetched[-1].calls is self._next_calls:
            if self._fetched[-1].running.number in self._training:
                return
            self._bytes -= sum(t.nbytes for t in self._fetched.pop().batch.tensors.values())
