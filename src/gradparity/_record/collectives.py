"""Pairs each collective that this process launches with its wait, and records both."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradparity._compat import TorchChanged
from gradparity._options import require_callable
from gradparity._record import stack
from gradparity._record.compat import collectives, frames, sharding
from gradparity._record.compat.collectives import Call
from gradparity._record.compat.frames import Role
from gradparity._record.events import CollectiveEvent, Issued
from gradparity._record.hooks import OnMissed, Position, SharedHook, fail, position_from_stack, tick
from gradparity._shards.names import module_names
from gradparity._wording import name_dtype

# DDP's waits cannot be seen, so its launches would pile up without a bound.
_MOST_PENDING = 4096


@dataclass(eq=False)
class Launch:
    """A collective, without its tensors."""

    index: int
    issued: Issued
    dtype: torch.dtype | None
    in_bytes: int
    out_bytes: int
    on_cpu: bool
    is_async: bool
    waited_at: int | None = None


class Listener:
    """Each method is called on the thread that acts, and does nothing unless overridden."""

    def missed(self, error: TorchChanged) -> None:
        """A change in torch has hidden a launch."""

    def launching(self, launch: Launch) -> None:
        """Comes before the launch, which may hang or abort the process."""

    def launched(self, launch: Launch) -> None:
        """The backend has accepted the call."""

    def refused(self, launch: Launch) -> None:
        """The backend has raised instead."""

    def waiting(self, launch: Launch, timed: bool) -> None:
        """The first wait for a launch begins."""

    def waited(self, launch: Launch, failed: bool) -> None:
        """That wait has ended. On CUDA a success only means that the stream will wait."""


class _Coalescing(threading.local):
    """This thread's launches that have no work yet. The end of a coalesced batch gives one."""

    def __init__(self) -> None:
        self.launches: deque[Launch] = deque(maxlen=_MOST_PENDING)
        self.is_open = False


class _Matcher:
    """Finds a launch again by its work, or for functional collectives by its output's storage."""

    def __init__(self) -> None:
        self._by_work: dict[int, list[Launch]] = {}
        # Not a WeakKeyDictionary: dynamo would try to compile its callback when a storage dies.
        self._by_storage: dict[weakref.ref[torch.UntypedStorage], deque[Launch]] = {}
        self._coalescing = _Coalescing()
        self._lock = threading.Lock()

    def launch(self, call: Call, run: Callable[[], int | None]) -> None:
        launch = _summarize(call)
        listeners = COLLECTIVES.listeners
        for listener in listeners:
            listener.launching(launch)
        try:
            work = run()
        except BaseException:
            for listener in listeners:
                listener.refused(launch)
            raise
        for listener in listeners:
            try:
                listener.launched(launch)
            except TorchChanged as error:
                listener.missed(error)
        if work is None and not call.is_async:
            with _announce_wait([launch], timed=False):  # the backend has waited by itself
                return
        if self._coalescing.is_open:  # torch 2.16's NCCL returns works that nobody waits for.
            work = None
        self._remember(launch, work, call.outputs or call.inputs)

    def missed(self, error: TorchChanged) -> None:
        for listener in COLLECTIVES.listeners:
            listener.missed(error)

    def coalescing(self) -> None:
        self._coalescing.is_open = True

    def coalesced(self, work: int | None) -> None:
        self._coalescing.is_open = False
        launches = list(self._coalescing.launches)
        self._coalescing.launches.clear()
        if work is not None:
            with self._lock:
                self._by_work[work] = launches

    @contextmanager
    def waiting(self, works: list[int], tensors: list[torch.Tensor], timed: bool) -> Iterator[None]:
        with self._lock:
            found = [launch for work in works for launch in self._by_work.pop(work, ())]
            for storage in _storages(tensors):
                found += self._by_storage.pop(storage, ())
        pending = [launch for launch in dict.fromkeys(found) if launch.waited_at is None]
        with _announce_wait(pending, timed):
            yield

    def _remember(self, launch: Launch, work: int | None, tensors: list[torch.Tensor]) -> None:
        with self._lock:
            if work is None:
                self._coalescing.launches.append(launch)
            else:
                self._by_work.pop(work, None)  # a finished work's address, used again
                self._by_work[work] = [launch]
            for storage in _storages(tensors):
                launches = self._by_storage.pop(storage, None) or deque(maxlen=_MOST_PENDING)
                launches.append(launch)
                self._by_storage[storage] = launches
            for table in (self._by_work, self._by_storage):
                _drop_oldest(table)


def _drop_oldest(table: dict[Any, Any]) -> None:
    while len(table) > _MOST_PENDING:
        del table[next(iter(table))]


@contextmanager
def _announce_wait(launches: list[Launch], timed: bool) -> Iterator[None]:
    """Tells the listeners when the wait for `launches` begins, and how it ends."""
    listeners = COLLECTIVES.listeners
    for launch in launches:
        launch.waited_at = tick()
        for listener in listeners:
            listener.waiting(launch, timed)
    failed = True
    try:
        yield
        failed = False
    finally:
        for launch in launches:
            for listener in listeners:
                listener.waited(launch, failed)


def _storages(tensors: list[torch.Tensor]) -> list[weakref.ref[torch.UntypedStorage]]:
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    return [weakref.ref(tensor.untyped_storage()) for tensor in dense]


def _summarize(call: Call) -> Launch:
    tensors = call.inputs + call.outputs
    # An empty tensor may have any dtype, such as that of a rank with nothing to exchange.
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors if tensor.numel())
    dtype = next(iter(dtypes), None)
    if dtype is None and tensors:
        dtype = tensors[0].dtype
    issued = Issued(
        kind=call.kind,
        group=call.group,
        ranks=call.ranks,
        dtype="/".join(map(name_dtype, dtypes)) or None,
        sizes=_agreed_sizes(call),
        expects=call.expected,
        op=call.op,
        peer=call.peer,
        tag=call.tag,
        source=stack.source_line(),
        moves_rows=call.kind == "all_to_all" and stack.is_in_forward(),
    )
    return Launch(
        index=tick(),
        issued=issued,
        dtype=dtype,
        in_bytes=sum(map(collectives.payload_bytes, call.inputs)),
        out_bytes=sum(map(collectives.payload_bytes, call.outputs)),
        on_cpu=call.on_cpu,
        is_async=call.is_async,
    )


def _agreed_sizes(call: Call) -> tuple[int, ...]:
    """The sizes that are the same on every rank, whichever form of the call it uses."""
    if call.kind == "all_to_all":
        return call.sent
    if call.kind in ("all_gather", "reduce_scatter"):  # NCCL lets the ranks' own parts differ
        whole = call.outputs if call.kind == "all_gather" else call.inputs
        return (sum(tensor.numel() for tensor in whole),)
    tensors = call.outputs if call.kind in ("scatter", "recv") else call.inputs
    return tuple(tensor.numel() for tensor in tensors)


COLLECTIVES: SharedHook[Listener] = SharedHook(lambda: collectives.intercept(_Matcher()))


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
    recorder = CollectiveRecorder(position_from_stack, on_event)
    with COLLECTIVES.listening(recorder):
        yield recorder.events


class CollectiveRecorder(Listener):
    def __init__(
        self,
        position: Position,
        on_event: Callable[[CollectiveEvent], object] | None = None,
        on_missed: OnMissed = fail,
    ) -> None:
        self._on_missed = on_missed
        self.events: list[CollectiveEvent] = []
        self._position = position
        self._on_event = on_event
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._learns_names = True
        self._lock = threading.Lock()

    def use_names(self, names: Mapping[nn.Module, str]) -> None:
        """Sets the modules' names. By default they are relative to the outermost one called."""
        self._names = weakref.WeakKeyDictionary(names)
        self._learns_names = False

    def missed(self, error: TorchChanged) -> None:
        self._on_missed(error)

    def launched(self, launch: Launch) -> None:
        issued = launch.issued
        phase, step = self._position()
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
                event = self.events[at]
                if event.index == launch.index:
                    self.events[at] = dataclasses.replace(event, waited_at=launch.waited_at)
                    return

    def take(self) -> tuple[CollectiveEvent, ...]:
        with self._lock:
            events = self.events
            self.events = []
        return tuple(events)

    def _current_module(self) -> str | None:
        """The FSDP unit that communicates, or else the innermost module being called."""
        callers = [(role, frame) for role, frame in stack.roles() if role in _CALLERS]
        if not callers:
            return None
        role, outermost = callers[-1]
        if self._learns_names and role is Role.MODULE_CALL:
            root = frames.subject(outermost)
            if root not in self._names:
                self._names.update(module_names(root))
        role, innermost = callers[0]
        subject = frames.subject(innermost)
        modules = (subject,) if role is Role.MODULE_CALL else sharding.unit_modules(subject)
        if not all(module in self._names for module in modules):
            return None
        return ", ".join(self._names[module] for module in modules)
