"""Pairs each launch with its wait, and tells every listener about both."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradparity._record import stack
from gradparity._record.compat import collectives
from gradparity._record.compat.collectives import Call
from gradparity._record.events import Issued
from gradparity._record.shared import Tap, tick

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


class _Batch(threading.local):
    def __init__(self) -> None:
        self.launches: deque[Launch] = deque(maxlen=_MOST_PENDING)


class _Matcher:
    """Finds a launch again by its work, or for functional collectives by its output's storage."""

    def __init__(self) -> None:
        self._by_work: dict[int, list[Launch]] = {}
        # Not a WeakKeyDictionary: dynamo would try to compile its callback when a storage dies.
        self._by_storage: dict[weakref.ref[torch.UntypedStorage], deque[Launch]] = {}
        self._coalescing = _Batch()
        self._lock = threading.Lock()

    def launch(self, call: Call, run: Callable[[], int | None]) -> None:
        launch, listeners = _summarize(call), TRAFFIC.listeners
        for listener in listeners:
            listener.launching(launch)
        try:
            work = run()
        except BaseException:
            for listener in listeners:
                listener.refused(launch)
            raise
        for listener in listeners:
            listener.launched(launch)
        if work is None and not call.is_async:
            with _announce([launch], timed=False):  # the backend has waited by itself
                return
        self._remember(launch, work, call.outputs or call.inputs)

    def coalesced(self, work: int | None) -> None:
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
        with _announce([each for each in dict.fromkeys(found) if each.waited_at is None], timed):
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
def _announce(launches: list[Launch], timed: bool) -> Iterator[None]:
    listeners = TRAFFIC.listeners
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
    return [weakref.ref(each.untyped_storage()) for each in tensors if each.layout == torch.strided]


def _summarize(call: Call) -> Launch:
    tensors = call.inputs + call.outputs
    # An empty tensor may have any dtype, such as that of a rank with nothing to exchange.
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors if tensor.numel())
    issued = Issued(
        kind=call.kind,
        group=call.group,
        ranks=call.ranks,
        dtype="/".join(str(dtype).removeprefix("torch.") for dtype in dtypes) or None,
        sizes=_agreed_sizes(call),
        expects=call.expected,
        op=call.op,
        peer=call.peer,
        tag=call.tag,
        source=stack.source_line(),
    )
    return Launch(
        index=tick(),
        issued=issued,
        dtype=next(iter(dtypes), tensors[0].dtype if tensors else None),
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
    own = call.outputs if call.kind in ("scatter", "recv") else call.inputs
    return tuple(tensor.numel() for tensor in own)


TRAFFIC: Tap[Listener] = Tap(lambda: collectives.intercept(_Matcher()))
