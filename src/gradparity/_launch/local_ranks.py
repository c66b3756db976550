"""Waits for ranks that run on this machine, and explains it when they do not deliver."""

from __future__ import annotations

import os
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gradparity._errors import WorkerError
from gradparity._launch.contract import Job
from gradparity._launch.cuda_ipc import Blocks
from gradparity._launch.failures import (
    START_UP_SECONDS,
    Output,
    RankFailure,
    describe_output,
    describe_stacks,
    describe_timeout,
    describe_warnings,
    paragraphs,
)
from gradparity._launch.forking import preload_next_time
from gradparity._launch.processes import (
    PATIENCE,
    Ends,
    Folders,
    Process,
    deferring_ctrl_c,
    is_full,
    private_folders,
    receive,
    remove_folders,
    send,
)
from gradparity._launch.rank import (
    Done,
    Missed,
    Ready,
    Reserve,
    Reserved,
    Reusable,
    is_too_far_ahead,
)
from gradparity._launch.transport import (
    Message,
    Round,
    open_messages,
    pack,
    to_message,
    unpack,
)
from gradparity._wording import name_ranks, some

NOT_SENT = "Not sent"
"""Starts the note on what the caller has in its modules and the ranks have not."""

_POLL_SECONDS = 0.1
_EXIT_POLL_SECONDS = 0.005
# How long a failure that lies ahead is held back, for the other ranks to complete the round.
_STRAGGLER_SECONDS = 5.0
# How much sooner than a rank's death the exceptions that it causes in its peers may arrive.
_DEATH_SECONDS = 0.02
_STACK_SECONDS = 2.0
_DEATHS_SHOWN = 2
_NAMES_SHOWN = 8

_Block = tuple[torch.Tensor, bytes]
"""Room on the GPU, and its handle."""


@dataclass
class _Connection:
    """One rank as the caller sees it. A thread does the talking, so the caller need not wait."""

    rank: int
    process: Process
    channel: socket.socket
    stdout: Output
    stderr: Output
    blocks: Blocks
    inbox: deque[tuple[Message, _Block | None]] = field(default_factory=deque)
    """Each message with its block on the GPU."""
    missed: list[str] = field(default_factory=list)
    is_ready: bool = False
    is_done: bool = False
    is_cut: bool = False
    failure: RankFailure | None = None
    death: str | None = None
    reusable: Reusable | None = None
    _block: _Block | None = None
    _reader: threading.Thread = field(init=False)

    @classmethod
    def open(
        cls,
        rank: int,
        start: Callable[[Ends], Process],
        label: str | None,
        blocks: Blocks,
        is_quiet: bool,
    ) -> _Connection:
        """With no `label`, what the rank prints is not shown."""
        with ExitStack() as ranks_ends, ExitStack() as on_error:
            channel, theirs = socket.socketpair()
            ranks_ends.enter_context(theirs)
            on_error.enter_context(channel).setblocking(True)
            outputs = []
            pipes = []
            for stream in ("stdout", "stderr"):
                reading, writing = os.pipe()
                ranks_ends.callback(os.close, writing)
                pipes.append(writing)
                outputs.append(Output(label or "", stream if label else None, reading, is_quiet))
                outputs[-1].start()
            process = start(Ends(theirs, *pipes))
            on_error.pop_all()
        return cls(rank, process, channel, stdout=outputs[0], stderr=outputs[1], blocks=blocks)

    def converse(self, spec: bytes, on_news: Callable[[], None]) -> None:
        self._reader = threading.Thread(target=self._converse, args=([spec], on_news), daemon=True)
        self._reader.start()

    @property
    def has_failed(self) -> bool:
        return self.failure is not None or self.death is not None

    @property
    def is_held_back(self) -> bool:
        return is_too_far_ahead([message.nbytes for message, _ in tuple(self.inbox)])

    def take(self) -> tuple[Message, _Block | None]:
        self.tell(None)
        return self.inbox.popleft()

    def tell(self, message: Message | Reserved | None) -> None:
        with suppress(OSError):  # The rank has died, which the next wait will say.
            send(self.channel, message)

    def refresh(self) -> None:
        """Shows new output, and notices a death once all that the rank had sent has been read."""
        self.stdout.relay()
        self.stderr.relay()
        if self.death is None and (fate := self.process.fate()) is not None:
            self._reader.join(1)
            if not self.is_done and self.failure is None:
                self.death = fate

    def close(self) -> None:
        """For a process that has been killed."""
        with self.channel:
            self.process.close()
            with suppress(OSError):
                self.channel.shutdown(socket.SHUT_RDWR)
            self._reader.join()
        self.inbox.clear()
        self._block = None
        self.stdout.close()
        self.stderr.close()

    def _converse(self, spec: list[bytes], on_news: Callable[[], None]) -> None:
        """`spec` is boxed so that its batches are freed once they are sent."""
        with suppress(OSError):
            self.channel.sendall(spec.pop())
            while True:
                self._note(receive(self.channel))
                on_news()
        self.is_cut = True
        on_news()

    def _note(
        self, reply: Ready | Reserve | Message | Missed | Done | Reusable | RankFailure
    ) -> None:
        if isinstance(reply, Ready):
            self.is_ready = True
        elif isinstance(reply, Reserve):
            self._block = self.blocks.allocate(reply.size)
            self.tell(Reserved(self._block[1] if self._block else None))
        elif isinstance(reply, Message):
            self.inbox.append((reply, self._block))
            self._block = None
        elif isinstance(reply, Missed):
            self.missed.append(reply.name)
        elif isinstance(reply, Reusable):
            self.reusable = reply
        elif isinstance(reply, Done):
            preload_next_time(reply.imported)
            self.is_done = True
        else:
            self.failure = reply


class LocalRanks:
    def __init__(self, job: Job, home: Folders, cleanup: ExitStack) -> None:
        self._job = job
        self._home = self._folders = home
        self._cleanup = cleanup
        self._may_be_kept = False
        self._connections: list[_Connection] = []
        self._news = threading.Event()

    @classmethod
    def open(cls, job: Job) -> LocalRanks:
        cleanup = ExitStack()
        return cls(job, cleanup.enter_context(private_folders()), cleanup)

    def begin(self, job: Job, device: torch.device, may_be_kept: bool) -> Folders:
        """Returns the program's folders. Those of the first one hold the store, and so stay."""
        self._job = job
        self._may_be_kept = may_be_kept
        self._blocks = Blocks(device, job.layout.world_size)
        if self._connections:
            if self._folders is not self._home:
                remove_folders([str(self._folders.run)])
            self._folders = replace(self._home, run=Path(tempfile.mkdtemp(dir=self._home.run)))
        for each in self._connections:
            each.is_ready = False
            each.is_done = False
            each.reusable = None
            each.missed = []
            each.blocks = self._blocks
        return self._folders

    def send(self, rank: int, spec: bytes) -> None:
        with suppress(OSError):  # The rank has died, which the next wait will say.
            self._connections[rank].channel.sendall(spec)

    def rest(self) -> None:
        for each in self._connections:
            each.stdout.flush()
            each.stderr.flush()

    def are_reusable(self) -> bool:
        """Waits for the ranks to have looked for what their last program left behind."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            self._news.clear()
            if any(each.is_cut or each.process.fate() for each in self._connections):
                return False
            if all(each.reusable is not None for each in self._connections):
                return all(each.reusable == Reusable(None) for each in self._connections)
            self._news.wait(_POLL_SECONDS)
        return False

    @property
    def are_ahead(self) -> bool:
        return all(each.inbox for each in self._connections)

    @property
    def are_done(self) -> bool:
        return all(each.is_done and not each.inbox for each in self._connections)

    @property
    def are_ready(self) -> bool:
        """Whether all have rebuilt their arguments, and begun their program."""
        return all(each.is_ready for each in self._connections)

    def add(self, spec: bytes, start: Callable[[Ends], Process], label: str | None) -> None:
        with deferring_ctrl_c():
            rank = len(self._connections)
            connection = _Connection.open(rank, start, label, self._blocks, self._job.is_quiet)
            self._connections.append(connection)
            self._connections[-1].converse(spec, self._on_news)

    def gather(self, is_timed: bool = True) -> list[Any]:
        __tracebackhide__ = True
        messages, blocks = self._take(is_timed)
        tensors = [block[0] if block else None for block in blocks]
        return [unpack(packed) for packed in open_messages(messages, self._folders.shared, tensors)]

    @contextmanager
    def forwarding(self) -> Iterator[Round]:
        """The next round for another process, which must open it before the block ends."""
        __tracebackhide__ = True
        messages, blocks = self._take(is_timed=True)
        handles = [(block[1], len(block[0])) if block else None for block in blocks]
        yield Round(messages, self._folders.shared, handles)

    def _take(self, is_timed: bool) -> tuple[Sequence[Message], Sequence[_Block | None]]:
        __tracebackhide__ = True
        if not self.are_ahead:
            self._wait(is_timed)
        if silent := [each.rank for each in self._connections if not each.inbox]:
            raise self._error(f"The program on {name_ranks(silent)} returned too early.")
        self._blocks.make_room()
        messages, blocks = zip(*(each.take() for each in self._connections), strict=True)
        return messages, blocks

    def answer(self, value: object) -> None:
        """For programs that wait in `emit.ask`, whose question was the last to be gathered."""
        for each in self._connections:
            each.tell(to_message(pack(value), self._folders.shared))

    def finish(self) -> None:
        __tracebackhide__ = True
        self._wait()
        while any(each.inbox for each in self._connections):
            self.gather()
            self._wait()

    def show_held_output(self) -> None:
        """When they are stopped."""
        for each in self._connections:
            each.stdout.is_held = False
            each.stderr.is_held = False

    def stop(self) -> None:
        with deferring_ctrl_c(), self._cleanup, ExitStack() as closing:
            self._kill()  # All at once: a rank that outlived a peer would log errors about it.
            while self._connections:
                closing.callback(self._connections.pop().close)

    def describe_missed(self) -> list[str]:
        names = dict.fromkeys(name for each in self._connections for name in each.missed)
        if not names:
            return []
        return [
            f"{NOT_SENT}: {some(names, _NAMES_SHOWN)}. The other processes had these as a fresh "
            "import leaves them, without what was set or patched here. Set them inside the "
            "functions that you pass."
        ]

    def _kill(self) -> None:
        for each in tuple(self._connections):
            each.process.kill()

    def _on_news(self) -> None:
        """Called by the connections' threads."""
        done = sum(each.is_done for each in tuple(self._connections))
        if done == self._job.layout.world_size and not self._may_be_kept:
            self._kill()  # They can be dying while the caller judges their last messages.
        self._news.set()

    def _wait(self, is_timed: bool = True) -> None:
        """Returns when each rank has a message waiting, or has returned."""
        __tracebackhide__ = True
        state = None
        since = 0.0
        while awaited := self._awaited():
            # A rank that runs ahead is no sign of life from the one that is awaited.
            if state != (now := [(each.rank, each.is_ready) for each in awaited]):
                state = now
                since = time.monotonic()
            self._raise_if_stuck(awaited, time.monotonic() - since if is_timed else 0.0)
            # An exit code follows the end of a channel closely, and brings no news of its own.
            self._news.wait(
                _EXIT_POLL_SECONDS if any(each.is_cut for each in awaited) else _POLL_SECONDS
            )

    def _awaited(self) -> list[_Connection]:
        self._news.clear()
        for each in self._connections:
            each.refresh()
        return [each for each in self._connections if not (each.is_done or each.inbox)]

    def _raise_if_stuck(self, awaited: list[_Connection], idle: float) -> None:
        __tracebackhide__ = True
        timeout = self._job.options.timeout
        monitor = self._job.monitor
        if any(each.has_failed for each in self._connections):
            # The failure is read first: it follows a message that may have arrived just now.
            is_final = any(each.has_failed and not each.inbox for each in awaited)
            if is_final or idle > min(timeout, _STRAGGLER_SECONDS):
                raise self._error(self._first_failure())
            return
        if not self.are_ready:
            timeout = max(timeout, START_UP_SECONDS)
        elif monitor and idle > _POLL_SECONDS:
            folder = self._folders.run
            held = [each.rank for each in self._connections if each.is_held_back]
            proof = monitor.deadlock(folder) or (held and monitor.out_of_step(folder, held))
            if proof:
                raise self._error(f"The ranks cannot go on. {proof}", self._stacks())
        if idle > timeout:
            headline = describe_timeout(timeout, (each.rank for each in awaited))
            raise self._error(headline, self._stacks())

    def _first_failure(self) -> str:
        """A death comes before any exception, since it makes the other ranks raise."""
        deadline = time.monotonic() + _STACK_SECONDS
        time.sleep(_DEATH_SECONDS)
        self._awaited()
        while time.monotonic() < deadline and any(map(_is_dying, self._connections)):
            time.sleep(_EXIT_POLL_SECONDS)
            self._awaited()
        if dead := [each for each in self._connections if each.death]:
            return paragraphs(*map(self._describe_death, dead[:_DEATHS_SHOWN]))
        return str(min(each.failure for each in self._connections if each.failure))

    def _describe_death(self, each: _Connection) -> str:
        return paragraphs(
            f"Rank {each.rank} {each.death}",
            describe_stacks({each.rank: self._read_stack(each)}),
            describe_output(f"Rank {each.rank}", each.stderr.last_lines()),
        )

    def _stacks(self) -> str:
        # The handler is installed just after the file is made. Until then the signal is fatal.
        asked = [each for each in self._connections if self._folders.stack_file(each.rank).exists()]
        for each in asked:
            each.process.request_stack()
        deadline = time.monotonic() + _STACK_SECONDS
        stacks = None
        while True:
            time.sleep(_POLL_SECONDS / 2)
            earlier = stacks
            stacks = {each.rank: self._read_stack(each) for each in asked}
            if (stacks == earlier and all(stacks.values())) or time.monotonic() > deadline:
                return describe_stacks(stacks)

    def _read_stack(self, each: _Connection) -> str:
        with suppress(OSError):
            return self._folders.stack_file(each.rank).read_text(errors="replace")
        return ""

    def _error(self, *parts: str) -> WorkerError:
        folder = self._folders.run
        monitor = self._job.monitor
        activity = monitor.describe(folder) if monitor else ""
        advice = ""
        if folder.exists() and is_full(folder):
            advice = (
                f"The temporary folder {folder.parent} is full. Free some space in it, or point "
                "TMPDIR at another folder."
            )
        return WorkerError(
            paragraphs(
                *parts, activity, *self.describe_missed(), *describe_warnings(folder), advice
            )
        )


def _is_dying(each: _Connection) -> bool:
    return each.is_cut and not (each.has_failed or each.is_done)
