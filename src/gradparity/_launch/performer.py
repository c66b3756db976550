"""Runs a program on a rank that the user started, one message at a time."""

from __future__ import annotations

import contextvars
import os
import queue
import random
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradparity._launch.contract import Job
from gradparity._launch.failures import Failure
from gradparity._launch.folders import private_folders, remove
from gradparity._launch.mailbox import from_bytes, to_bytes
from gradparity._launch.orders import Done
from gradparity._launch.parcels import as_original, pack, unpack
from gradparity._launch.shipping import Shipment, collect, ship
from gradparity._mesh import Context, Layout

Reply = Shipment | Done | Failure

# Both by default group. A mesh's groups are reused, not destroyed: DTensor's caches keep the mesh.
_meshes: WeakKeyDictionary[Any, dict[object, DeviceMesh]] = WeakKeyDictionary()
_abandoned: WeakKeyDictionary[Any, threading.Thread] = WeakKeyDictionary()


class _Stopped(BaseException):
    """Unwinds a program that is no longer wanted."""


class Performer:
    """The program gets a thread of its own.

    So the rank can still report a peer's failure while it is blocked in a collective, and on rank 0
    the program's autocast, grad and dispatch modes stay apart from the reference's.
    """

    def __init__(self, job: Job, task: Shipment) -> None:
        self._job = job
        self._rank = dist.get_rank()
        self._device = _own_device(job.device)
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._is_busy = False
        self._paths: list[str] = []
        self._restore_random = _save_random(self._device)
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._perform, task), daemon=True
        )
        self._thread.start()

    def advance(self) -> None:
        self._is_busy = True
        self._swap_random()
        self._go_on.put(True)

    def reply(self) -> Reply | None:
        """What came of the last `advance`, once; `None` while the program is still at it."""
        if self._replies.empty():
            return None
        self._is_busy = False
        self._swap_random()
        return self._replies.get()

    def stop(self) -> str:
        """Ends the program at its next message. Returns its stack if it is not there yet."""
        self._go_on.put(False)
        if self._is_busy and self.reply() is None:
            self._swap_random()
            _abandoned[dist.group.WORLD] = self._thread
            remove(self._paths)
            return _format_stack(self._thread)
        self._thread.join(self._job.options.timeout)
        return ""

    def _swap_random(self) -> None:
        """The program and its caller share the process's generators, but not their states."""
        restore, self._restore_random = self._restore_random, _save_random(self._device)
        restore()

    def _perform(self, task: Shipment) -> None:
        if not self._go_on.get():
            return
        try:
            self._run(task)
        except BaseException as error:
            self._replies.put(Failure.of(error, self._rank))
        else:
            self._replies.put(Done([]))

    def _run(self, task: Shipment) -> None:
        context, monitor = self._context(), self._job.monitor
        program, payload = unpack(collect([task])[0], as_original)
        with (
            private_folders() as folders,
            monitor.on_rank(folders.run, self._rank) if monitor else nullcontext(),
            suppress(_Stopped),
        ):
            self._paths = folders.paths
            program(context, self._job.arguments, payload, self._emit)

    def _emit(self, event: object) -> None:
        # Copied, since rank 0 judges its own event while the tensors live on.
        self._replies.put(from_bytes(to_bytes(ship(pack(event, same_program=True)))))
        if not self._go_on.get():
            raise _Stopped

    def _context(self) -> Context:
        rank, layout, device = self._rank, self._job.layout, self._device
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.init()
        mesh = _mesh_for(layout, device.type)
        return Context(rank, layout.world_size, layout.dp_rank(rank), layout.dp_size, device, mesh)


def is_blocked() -> bool:
    """Whether an earlier program is still stuck on this rank, probably in a collective."""
    thread = _abandoned.get(dist.group.WORLD)
    return thread is not None and thread.is_alive()


def _own_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _mesh_for(layout: Layout, device_type: str) -> DeviceMesh:
    if dist.group.WORLD not in _meshes:
        _meshes.clear()  # A mesh may refer to its default group, and so keep its own key alive.
    meshes = _meshes.setdefault(dist.group.WORLD, {})
    key = (device_type, *layout.axes.items())
    if key not in meshes:
        shape, names = tuple(layout.axes.values()), tuple(layout.axes)
        meshes[key] = init_device_mesh(device_type, shape, mesh_dim_names=names)
    return meshes[key]


def _save_random(device: torch.device) -> Callable[[], None]:
    """Returns what brings the generators back to their present state."""
    states: list[tuple[Callable[[Any], object], Any]] = [
        (random.setstate, random.getstate()),
        (torch.set_rng_state, torch.get_rng_state()),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        states.append((numpy_random.set_state, numpy_random.get_state()))
    if device.type == "cuda":
        state = torch.cuda.get_rng_state(device)
        states.append((lambda saved: torch.cuda.set_rng_state(saved, device), state))

    def restore() -> None:
        for put_back, saved in states:
            put_back(saved)

    return restore


def _format_stack(thread: threading.Thread) -> str:
    """In faulthandler's format, like the stack of a rank that the launcher started."""
    frame = sys._current_frames().get(thread.ident or 0)
    return "\n".join(
        f'  File "{at.f_code.co_filename}", line {line} in {at.f_code.co_name}'
        for at, line in (traceback.walk_stack(frame) if frame else ())
    )
