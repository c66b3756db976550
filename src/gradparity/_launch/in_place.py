"""Runs a job on the process group that the caller is part of, as under torchrun.

Rank 0 leads, through the group's store, and the others follow. The ranks move in lock-step, only
while the work waits for them.
"""

from __future__ import annotations

import contextvars
import math
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradparity._errors import WorkerError
from gradparity._launch import compat
from gradparity._launch.contract import Job, Launcher, Program, Ranks
from gradparity._launch.devices import callers_device
from gradparity._launch.failures import (
    START_UP_SECONDS,
    RankFailure,
    describe_stacks,
    describe_timeout,
    paragraphs,
)
from gradparity._launch.isolation import keeping_environment, keeping_generators, on_device
from gradparity._launch.pickling import unpicklable
from gradparity._launch.processes import private_folders, remove_folders
from gradparity._launch.rank import Done
from gradparity._launch.store_channel import StoreChannel, open_channel, polling
from gradparity._launch.transport import (
    Message,
    as_copy,
    as_original,
    from_bytes,
    open_messages,
    seal,
    to_bytes,
    unpack,
    unseal,
)
from gradparity._mesh import Context, Layout
from gradparity._randomness import RandomState, random_state, set_random_state
from gradparity._wording import name_ranks

T = TypeVar("T")
_Reply = Message | Done | RankFailure

# After one rank has raised, how long the others may take to do so too, or to reach a message.
_STRAGGLER_SECONDS = 2.0
_BLOCKED = (
    "A rank that is blocked in a collective cannot be stopped, so the process group is out of "
    "step. Set it up anew before it is used again."
)

# Both by default group. A mesh's groups are reused, not destroyed: DTensor's caches keep the mesh.
_meshes: WeakKeyDictionary[Any, dict[object, DeviceMesh]] = WeakKeyDictionary()
_abandoned: WeakKeyDictionary[Any, threading.Thread] = WeakKeyDictionary()


def launch_in_place(job: Job, work: Callable[[Launcher], T]) -> T:
    """Only rank 0 calls `work`. Every rank gets its result or its exception."""
    __tracebackhide__ = True
    _require_fit(job)
    compat.settle_device_guard()  # Here, since the thread of each program ends.
    with on_device(device := callers_device(job.device)):
        flags = compat.read_flags()
        compiler = compat.read_compiler_settings()
    try:
        with (
            keeping_environment(),
            on_device(device),
            keeping_generators(device),
            open_channel() as channel,
        ):
            os.environ.update(job.options.env)
            if dist.get_rank() != 0:
                return _follow(job, device, channel)  # type: ignore[no-any-return]
            return _Leader(job, device, channel).lead(work)
    except dist.DistNetworkError as error:
        raise WorkerError("The process group's store is gone: its host has died.") from error
    finally:
        compat.write_flags(flags)
        compat.write_compiler_settings(compiler)


class _Leader:
    """Rank 0's launcher."""

    are_ahead = False
    notes = ("The check ran in place, on the ranks of the caller's process group.",)

    def __init__(self, job: Job, device: torch.device, channel: StoreChannel) -> None:
        self.arguments = job.arguments
        self.device = device
        self.threads = torch.get_num_threads()
        self._job = job
        self._channel = channel
        self._followers = list(range(1, job.layout.world_size))
        self._thread: _RankThread | None = None
        self._done = False

    def lead(self, work: Callable[[Launcher], T]) -> T:
        __tracebackhide__ = True
        try:
            self._meet()
            result = work(self)
            verdict = seal(result, same_program=True)
        except BaseException as error:
            self._announce("raise", seal(sendable(error), same_program=True))
            raise
        self._announce("return", verdict)
        return result

    @contextmanager
    def start(self, program: Program, payloads: Sequence[Any]) -> Iterator[Ranks]:
        __tracebackhide__ = True
        try:
            tasks = [seal((program, payload), same_program=True) for payload in payloads]
        except Exception as error:
            raise unpicklable("inputs", error) from None
        for rank in self._followers:
            self._channel.send(rank, ("start", tasks[rank]))
        self._thread = _RankThread(self._job, self.device, from_bytes(to_bytes(tasks[0])))
        self._done = False
        try:
            yield self
        finally:
            self._stop()

    def gather(self) -> list[Any]:
        __tracebackhide__ = True
        messages = self._advance()
        if not messages:
            raise WorkerError("The program returned too early.")
        return [unpack(packed) for packed in open_messages(messages)]

    def finish(self) -> None:
        __tracebackhide__ = True
        while self._advance():
            pass

    def _meet(self) -> None:
        __tracebackhide__ = True
        self._tell("hello")
        blocked = self._answers(bool, _patience_at_entry(self._job))
        if absent := [rank for rank in self._followers if rank not in blocked]:
            self._followers = list(blocked)
            raise WorkerError(_describe_absence(absent))
        if _is_blocked() or any(blocked.values()):
            raise WorkerError(f"An earlier check failed and left a rank waiting. {_BLOCKED}")

    def _advance(self) -> list[Message]:
        """Every rank's next message; none once the programs have returned."""
        __tracebackhide__ = True
        if self._done or self._thread is None:
            return []
        self._tell("advance")
        self._thread.advance()
        replies = self._replies(self._thread)
        size = self._job.layout.world_size
        if raised := [reply for reply in replies.values() if isinstance(reply, RankFailure)]:
            blocked = any(self._stop().values())
            raise WorkerError(paragraphs(str(min(raised)), _BLOCKED if blocked else ""))
        if awaited := [rank for rank in range(size) if rank not in replies]:
            headline = describe_timeout(self._job.options.timeout, awaited)
            stacks = describe_stacks(self._stop())
            raise WorkerError(paragraphs(headline, stacks, _BLOCKED))
        messages = [reply for _, reply in sorted(replies.items()) if isinstance(reply, Message)]
        self._done = len(messages) < size
        if self._done and messages:
            raise WorkerError("The program returned too early on some ranks.")
        return messages

    def _replies(self, thread: _RankThread) -> dict[int, _Reply]:
        replies: dict[int, _Reply] = {}
        deadline = timeout = self._job.options.timeout
        for elapsed in polling(math.inf):
            count = len(replies)
            if (leaders := thread.reply()) is not None:
                replies[0] = leaders
            for rank in self._followers:
                if rank not in replies and self._channel.has_message(rank):
                    replies[rank] = self._channel.read(rank)
            if len(replies) > count:
                failed = any(isinstance(reply, RankFailure) for reply in replies.values())
                deadline = elapsed + (_STRAGGLER_SECONDS if failed else timeout)
            if len(replies) > len(self._followers) or elapsed > deadline:
                break
        return replies

    def _stop(self) -> dict[int, str]:
        """Stops the programs, and returns the stacks of those that are still busy."""
        thread = self._thread
        self._thread = None
        if thread is None:
            return {}
        self._tell("stop")
        stacks = {0: thread.stop(), **self._answers(str, self._job.options.timeout)}
        return dict(sorted(stacks.items()))

    def _announce(self, command: str, verdict: Message) -> None:
        self._tell(command, verdict)
        # This process may host the store, and must not take it away before all have read.
        self._answers(type(None), self._job.options.timeout)

    def _tell(self, command: str, content: Message | None = None) -> None:
        for rank in self._followers:
            self._channel.send(rank, (command, content))

    def _answers(self, kind: type[T], seconds: float) -> dict[int, T]:
        """Each follower's next answer of one kind, past any reply that came too late."""
        answers: dict[int, T] = {}
        for _ in polling(seconds):
            for rank in self._followers:
                while rank not in answers and self._channel.has_message(rank):
                    if isinstance(answer := self._channel.read(rank), kind):
                        answers[rank] = answer
            if len(answers) == len(self._followers):
                break
        return answers


def _follow(job: Job, device: torch.device, channel: StoreChannel) -> Any:
    __tracebackhide__ = True
    if not channel.wait(0, _patience_at_entry(job)):
        raise WorkerError(_describe_absence([0]))
    while True:
        channel.wait(0, math.inf)  # Rank 0 may judge for any length of time.
        command, content = channel.read(0)
        if command == "hello":
            channel.send(0, _is_blocked())
        elif command == "start":
            _follow_until_stopped(_RankThread(job, device, content), channel)
        else:
            channel.send(0, None)
            verdict = unseal(content, as_copy)
            if command == "raise":
                raise verdict
            return verdict


def _follow_until_stopped(thread: _RankThread, channel: StoreChannel) -> None:
    try:
        while channel.wait(0, math.inf) and channel.read(0)[0] == "advance":
            thread.advance()
            for _ in polling(math.inf):
                if (reply := thread.reply()) is not None:
                    channel.send(0, reply)
                if reply is not None or channel.has_message(0):
                    break
    finally:
        stack = thread.stop()
    channel.send(0, stack)


def sendable(error: BaseException) -> BaseException:
    """The error itself if it survives pickling, and otherwise its text."""
    try:
        unseal(seal(error, same_program=True))
    except Exception:
        return WorkerError(str(RankFailure.of(error, 0)))
    return error


def _patience_at_entry(job: Job) -> float:
    return max(job.options.timeout, START_UP_SECONDS)


def _describe_absence(ranks: list[int]) -> str:
    return (
        f"Timed out waiting for {name_ranks(ranks)} to join the check. Where a process "
        "group exists, every rank of it must make the same call."
    )


def _require_fit(job: Job) -> None:
    __tracebackhide__ = True
    wanted = job.layout.world_size
    size = dist.get_world_size()
    remedy = "To start new ranks instead, call dist.destroy_process_group() first."
    if wanted != size:
        raise ValueError(
            f"This process is already in a process group of world size {size}, on which the check "
            f"runs in place, but world_size or mesh asks for {wanted} ranks. Make it {size}, or "
            f"leave both out. {remedy}"
        )
    backends = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
    backend = job.options.backend
    if job.device not in backends or backend not in (
        None,
        backends[job.device],
        dist.get_backend(),
    ):
        raise ValueError(
            f"This process is already in a {dist.get_backend()} process group, on which the check "
            f"runs in place, but it asks for device={job.device!r} and backend={backend!r}. "
            f"Choose what the group offers. {remedy}"
        )


class _Stopped(BaseException):
    """Unwinds a program that is no longer wanted."""


class _RankThread:
    """Runs a program, one message at a time, in a thread of its own.

    So the rank can still report a peer's failure while it is blocked in a collective, and on rank 0
    the program's autocast, grad and dispatch modes stay apart from the work's.
    """

    def __init__(self, job: Job, device: torch.device, task: Message) -> None:
        self._job = job
        self._device = device
        self._task = task
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
        self._is_busy = False
        self._paths: list[str] = []
        self._thread: threading.Thread | None = None
        self._parked: tuple[RandomState, Mapping[str, Any]] | None = None

    def advance(self) -> None:
        self._is_busy = True
        self._swap_state()
        if self._thread is not None:
            self._go_on.put(True)
            return
        arguments = self._attempt, dist.get_rank(), compat.read_default_device()
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=arguments, daemon=True)
        self._thread.start()

    def reply(self) -> _Reply | None:
        """What came of the last `advance`, once; `None` while the program is still at it."""
        if self._replies.empty():
            return None
        self._is_busy = False
        self._swap_state()
        return self._replies.get()

    def stop(self) -> str:
        """Ends the program at its next message. Returns its stack if it is not there yet."""
        if self._thread is None:
            return ""
        self._go_on.put(False)
        if self._is_busy and self.reply() is None:
            self._swap_state()
            _abandoned[dist.group.WORLD] = self._thread
            remove_folders(self._paths)
            return _format_stack(self._thread)
        self._thread.join(self._job.options.timeout)
        return ""

    def _swap_state(self) -> None:
        """The program and its caller take turns with the process's generators and flags."""
        parked = self._parked
        self._parked = (random_state(self._device), compat.read_flags())
        if parked is not None:
            set_random_state(parked[0], self._device)
            compat.write_flags(parked[1])

    def _attempt(self, rank: int, default_device: str | None) -> None:
        try:
            with keeping_environment():
                self._run(rank, default_device)
        except BaseException as error:
            self._replies.put(RankFailure.of(error, rank))
        else:
            self._replies.put(Done([]))

    def _run(self, rank: int, default_device: str | None) -> None:
        layout = self._job.layout
        monitor = self._job.monitor
        device = self._device
        # Both of these belong to a thread.
        if device.type == "cuda":
            torch.cuda.set_device(device)
        mesh = _mesh_for(layout, device.type)
        compat.write_default_device(default_device)
        ctx = Context(rank, layout.world_size, layout.dp_rank(rank), layout.dp_size, device, mesh)
        program, payload = unseal(self._task, as_original)
        with (
            private_folders() as folders,
            monitor.on_rank(folders.run, rank) if monitor else nullcontext(),
            suppress(_Stopped),
        ):
            self._paths = folders.paths
            program(ctx, self._job.arguments, payload, self._emit)

    def _emit(self, event: object) -> None:
        # Copied, since rank 0 judges its own event while the tensors live on.
        self._replies.put(from_bytes(to_bytes(seal(event, same_program=True))))
        if not self._go_on.get():
            raise _Stopped


def _is_blocked() -> bool:
    """Whether an earlier program is still stuck on this rank, probably in a collective."""
    thread = _abandoned.get(dist.group.WORLD)
    return thread is not None and thread.is_alive()


def _mesh_for(layout: Layout, device_type: str) -> DeviceMesh:
    if dist.group.WORLD not in _meshes:
        _meshes.clear()  # A mesh may refer to its default group, and so keep its own key alive.
    meshes = _meshes.setdefault(dist.group.WORLD, {})
    key = (device_type, *layout.axes.items())
    if key not in meshes:
        shape = tuple(layout.axes.values())
        names = tuple(layout.axes)
        meshes[key] = init_device_mesh(device_type, shape, mesh_dim_names=names)
    return meshes[key]


def _format_stack(thread: threading.Thread) -> str:
    """In faulthandler's format, like the stack of a rank that the launcher started."""
    frame = sys._current_frames().get(thread.ident or 0)
    return "\n".join(
        f'  File "{at.f_code.co_filename}", line {line} in {at.f_code.co_name}'
        for at, line in (traceback.walk_stack(frame) if frame else ())
    )
