"""Runs a job on the process group that the caller is part of. Rank 0 leads; the others obey."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradparity._errors import WorkerError
from gradparity._launch import failures
from gradparity._launch.contract import Job, Launcher, Program, Ranks
from gradparity._launch.failures import Failure
from gradparity._launch.mailbox import Mailbox, from_bytes, polling, to_bytes
from gradparity._launch.parcels import as_copy, pack, unpack
from gradparity._launch.performer import Performer, Reply, is_blocked
from gradparity._launch.pickling import unpicklable
from gradparity._launch.shipping import Shipment, collect, ship
from gradparity._wording import name_ranks

T = TypeVar("T")

# After one rank has raised, how long the others may take to do so too, or to reach a message.
_STRAGGLER_SECONDS = 2.0
_BLOCKED = (
    "A rank that is blocked in a collective cannot be stopped, so the process group is out of "
    "step. Set it up anew before it is used again."
)


def conduct_in_place(job: Job, work: Callable[[Launcher], T]) -> T:
    __tracebackhide__ = True
    _require_fit(job)
    rank = dist.get_rank()
    with _variables(job.options.env):
        try:
            mailbox = Mailbox(rank)
            result: T = _Leader(job, mailbox).lead(work) if rank == 0 else _follow(job, mailbox)
        except dist.DistNetworkError as error:
            raise WorkerError("The process group's store is gone: its host has died.") from error
    return result


class _Leader:
    """Rank 0's launcher. The ranks move in lock-step, only while `work` waits for them."""

    def __init__(self, job: Job, mailbox: Mailbox) -> None:
        self.threads = torch.get_num_threads()
        self.notes = ("The check ran in place, on the ranks of the caller's process group.",)
        self._job = job
        self.arguments, self.shares_process = job.arguments, True
        self.device = torch.device(
            f"cuda:{torch.cuda.current_device()}" if job.device == "cuda" else "cpu"
        )
        self._mailbox = mailbox
        self._followers = list(range(1, job.layout.world_size))
        self._performer: Performer | None = None
        self._done = False

    def lead(self, work: Callable[[Launcher], T]) -> T:
        __tracebackhide__ = True
        try:
            self._meet()
            result = work(self)
            verdict = _seal(result)
        except BaseException as error:
            self._announce("raise", _seal_error(error))
            raise
        self._announce("return", verdict)
        return result

    @contextmanager
    def start(self, program: Program, payloads: Sequence[Any]) -> Iterator[Ranks]:
        __tracebackhide__ = True
        try:
            tasks = [_seal((program, payload)) for payload in payloads]
        except Exception as error:
            raise unpicklable("inputs", error) from None
        for rank in self._followers:
            self._mailbox.send(rank, ("start", tasks[rank]))
        self._performer, self._done = Performer(self._job, from_bytes(to_bytes(tasks[0]))), False
        try:
            yield self
        finally:
            self._stop()

    def gather(self) -> list[Any]:
        __tracebackhide__ = True
        shipments = self._advance()
        if not shipments:
            raise WorkerError("The program returned too early.")
        return [unpack(parcel) for parcel in collect(shipments)]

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
        if is_blocked() or any(blocked.values()):
            raise WorkerError(f"An earlier check failed and left a rank waiting. {_BLOCKED}")

    def _advance(self) -> list[Shipment]:
        """Every rank's next message; none once the programs have returned."""
        __tracebackhide__ = True
        if self._done or self._performer is None:
            return []
        self._tell("advance")
        self._performer.advance()
        replies, size = self._replies(self._performer), self._job.layout.world_size
        if raised := [reply for reply in replies.values() if isinstance(reply, Failure)]:
            blocked = any(self._stop().values())
            raise WorkerError(failures.paragraphs(str(min(raised)), _BLOCKED if blocked else ""))
        if awaited := [rank for rank in range(size) if rank not in replies]:
            headline = failures.describe_timeout(self._job.options.timeout, awaited)
            stacks = failures.describe_stacks(self._stop())
            raise WorkerError(failures.paragraphs(headline, stacks, _BLOCKED))
        shipments = [reply for _, reply in sorted(replies.items()) if isinstance(reply, Shipment)]
        self._done = len(shipments) < size
        if self._done and shipments:
            raise WorkerError("The program returned too early on some ranks.")
        return shipments

    def _replies(self, performer: Performer) -> dict[int, Reply]:
        replies: dict[int, Reply] = {}
        deadline = timeout = self._job.options.timeout
        for elapsed in polling(math.inf):
            count = len(replies)
            if (own := performer.reply()) is not None:
                replies[0] = own
            for rank in self._followers:
                if rank not in replies and self._mailbox.has_mail(rank):
                    replies[rank] = self._mailbox.read(rank)
            if len(replies) > count:
                failed = any(isinstance(reply, Failure) for reply in replies.values())
                deadline = elapsed + (_STRAGGLER_SECONDS if failed else timeout)
            if len(replies) > len(self._followers) or elapsed > deadline:
                break
        return replies

    def _stop(self) -> dict[int, str]:
        """Stops the programs, and returns the stacks of those that are still busy."""
        performer, self._performer = self._performer, None
        if performer is None:
            return {}
        self._tell("stop")
        stacks = {0: performer.stop(), **self._answers(str, self._job.options.timeout)}
        return dict(sorted(stacks.items()))

    def _announce(self, command: str, verdict: Shipment) -> None:
        self._tell(command, verdict)
        # This process may host the store, and must not take it away before all have read.
        self._answers(type(None), self._job.options.timeout)

    def _tell(self, command: str, content: Shipment | None = None) -> None:
        for rank in self._followers:
            self._mailbox.send(rank, (command, content))

    def _answers(self, kind: type[T], seconds: float) -> dict[int, T]:
        """Each follower's next answer of one kind, past any reply that came too late."""
        answers: dict[int, T] = {}
        for _ in polling(seconds):
            for rank in self._followers:
                while rank not in answers and self._mailbox.has_mail(rank):
                    if isinstance(answer := self._mailbox.read(rank), kind):
                        answers[rank] = answer
            if len(answers) == len(self._followers):
                break
        return answers


def _follow(job: Job, mailbox: Mailbox) -> Any:
    __tracebackhide__ = True
    if not mailbox.wait(0, _patience_at_entry(job)):
        raise WorkerError(_describe_absence([0]))
    while True:
        mailbox.wait(0, math.inf)  # Rank 0 may judge for any length of time.
        command, content = mailbox.read(0)
        if command == "hello":
            mailbox.send(0, is_blocked())
        elif command == "start":
            _obey_until_stopped(Performer(job, content), mailbox)
        else:
            mailbox.send(0, None)
            verdict = unpack(collect([content])[0], as_copy)
            if command == "raise":
                raise verdict
            return verdict


def _obey_until_stopped(performer: Performer, mailbox: Mailbox) -> None:
    try:
        while mailbox.wait(0, math.inf) and mailbox.read(0)[0] == "advance":
            performer.advance()
            for _ in polling(math.inf):
                if (reply := performer.reply()) is not None:
                    mailbox.send(0, reply)
                if reply is not None or mailbox.has_mail(0):
                    break
    finally:
        stack = performer.stop()
    mailbox.send(0, stack)


def _seal(value: object) -> Shipment:
    return ship(pack(value, same_program=True))


def _seal_error(error: BaseException) -> Shipment:
    try:
        unpack(pack(error, same_program=True))
    except Exception:
        return _seal(WorkerError(str(Failure.of(error, 0))))
    return _seal(error)


def _patience_at_entry(job: Job) -> float:
    return max(job.options.timeout, failures.START_UP_SECONDS)


def _describe_absence(ranks: list[int]) -> str:
    return (
        f"Timed out waiting for {name_ranks(ranks)} to join the check. Where a process "
        "group exists, every rank of it must make the same call."
    )


def _require_fit(job: Job) -> None:
    __tracebackhide__ = True
    wanted, size = job.layout.world_size, dist.get_world_size()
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


@contextmanager
def _variables(env: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)
