"""A child process without torch: its channel, its folders, and how to start it afresh."""

from __future__ import annotations

import ctypes
import os
import pickle
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import psutil

from gradparity._errors import WorkerError

PATIENCE = 30.0
"""Seconds to wait for a killed process. Releasing a large CUDA context takes a few."""

CHILD_MODULE = "gradparity._launch.rank"
"""Its `serve(channel)` is what a child runs."""

SHARED_MEMORY = Path("/dev/shm")
_PR_SET_CHILD_SUBREAPER = 36
_ROOM_NEEDED = 1 << 20
_HEADER = struct.Struct("!QQ")
_LARGE_BUFFER = 1 << 16


# Frames on a stream socket: a pickle, then the large buffers that it refers to.


def encode(value: object) -> list[bytes | memoryview]:
    """The pieces of one frame. Large buffers are not copied, so they must not change until sent."""
    large: list[memoryview] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _LARGE_BUFFER:
            large.append(view)
        return view.nbytes < _LARGE_BUFFER

    body = pickle.dumps(value, protocol=5, buffer_callback=stays_in_band)
    sizes = struct.pack(f"!{len(large)}Q", *(view.nbytes for view in large))
    return [_HEADER.pack(len(body), len(large)) + sizes + body, *large]


def decode(read: Callable[[int], bytearray]) -> Any:
    length, count = _HEADER.unpack(read(_HEADER.size))
    sizes = struct.unpack(f"!{count}Q", read(8 * count))
    body = read(length)
    return pickle.loads(body, buffers=[read(size) for size in sizes])


def send(channel: socket.socket, value: object) -> None:
    for piece in encode(value):
        channel.sendall(piece)


def receive(channel: socket.socket) -> Any:
    """The next frame. Raises `ConnectionError` when the other end has gone."""
    return decode(lambda size: read_exactly(channel, size))


def read_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if count == 0:
            raise ConnectionError("The other end closed the channel.")
        rest = rest[count:]
    return data


# The private folders of one run.


@dataclass(frozen=True)
class Folders:
    """`run` holds the store, the stacks and the monitor's files; `shared` has large tensors."""

    run: Path
    shared: Path | None

    @property
    def paths(self) -> list[str]:
        return [str(folder) for folder in (self.run, self.shared) if folder is not None]

    def stack_file(self, rank: int) -> Path:
        return self.run / f"stack-{rank}"


@contextmanager
def private_folders() -> Iterator[Folders]:
    with ExitStack() as stack:
        run = _make_folder(stack, None) or _make_folder(stack, SHARED_MEMORY)
        if run is None:
            raise WorkerError(
                "The ranks cannot start, since the temporary folder is full or cannot be written "
                "to. Free some space in it, or point TMPDIR at another folder."
            )
        yield Folders(run, _make_folder(stack, SHARED_MEMORY))


def is_full(folder: Path, needed: int = _ROOM_NEEDED) -> bool:
    usage = shutil.disk_usage(folder)
    # A file system with no limit reports a size of zero.
    return usage.total > 0 and usage.free < needed


def remove_folders(paths: list[str]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


def _make_folder(stack: ExitStack, parent: Path | None) -> Path | None:
    with suppress(OSError):
        folder = tempfile.mkdtemp(prefix="gradparity-", dir=parent)
        stack.callback(remove_folders, [folder])
        if not is_full(Path(folder)):
            return Path(folder).absolute()
    return None


# Processes.


class Ends(NamedTuple):
    """The rank's ends of its channel and of its output pipes."""

    channel: socket.socket
    stdout: int
    stderr: int


class Process(Protocol):
    def fate(self) -> str | None:
        """How it ended, as the rest of a sentence that starts "Rank 1"; `None` while it lives."""

    def request_stack(self) -> None: ...

    def kill(self) -> None:
        """Kills it and its children, without waiting."""

    def close(self) -> None:
        """Waits until the killed process has gone."""


def python_command(module: str, function: str, *arguments: object) -> list[str]:
    """Calls a function in a new interpreter that finds modules where this one does."""
    code = (
        f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
        f"from {module} import {function}; {function}(*{arguments!r})"
    )
    return [sys.executable, "-u", *["-O"] * sys.flags.optimize, "-c", code, *import_path()]


def adopt_orphans() -> None:
    """Keeps every descendant below this process, where `kill_family` finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_family(pid: int) -> None:
    """Also kills the descendants that have left its group, as a helper in its own session has."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if pid != os.getpid():
            process.suspend()  # Or it could start another meanwhile, as its descendants still can.
        killed: set[psutil.Process] = set()
        while living := set(process.children(recursive=True)) - killed:
            killed |= living
            for descendant in living:
                with suppress(psutil.Error):
                    descendant.kill()
    kill_group(pid)


class FreshProcess:
    """A new interpreter. It dies when its stdin is closed, as it is when the caller dies."""

    def __init__(self, process: subprocess.Popen[bytes], lifeline: IO[bytes]) -> None:
        self._process = process
        self._lifeline = lifeline
        self._killed = False

    @classmethod
    def start(cls, environment: Mapping[str, str], paths: list[str], ends: Ends) -> FreshProcess:
        process = subprocess.Popen(
            python_command(__name__, run_fresh.__name__, ends.channel.fileno(), paths),
            stdin=subprocess.PIPE,
            stdout=ends.stdout,
            stderr=ends.stderr,
            env=environment,
            pass_fds=(ends.channel.fileno(),),
            start_new_session=True,
            bufsize=0,
        )
        assert process.stdin is not None
        return cls(process, process.stdin)

    def fate(self) -> str | None:
        cpu_limit = reached_cpu_limit(self._process.pid)
        code = self._process.poll()
        if code is None:
            return None
        self._killed = True
        kill_group(self._process.pid)  # Its children would keep its channel open.
        return describe_exit(code, cpu_limit)

    def request_stack(self) -> None:
        self._process.send_signal(signal.SIGUSR2)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            kill_family(self._process.pid)

    def close(self) -> None:
        with self._lifeline, suppress(subprocess.TimeoutExpired):
            self._process.wait(PATIENCE)


def run_fresh(descriptor: int, paths: list[str]) -> None:
    """The entry point of a `FreshProcess`."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Not a daemon: if the caller dies, the rank may notice first, and this must still clean up.
    threading.Thread(target=_die_with_caller, args=(lifeline, paths)).start()
    try:
        run_rank(descriptor)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run_rank(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    channel.setblocking(True)
    import_module(CHILD_MODULE).serve(channel)


def _die_with_caller(lifeline: int, paths: list[str]) -> None:
    os.read(lifeline, 1)
    remove_folders(paths)
    kill_family(os.getpid())


def reached_cpu_limit(pid: int) -> int | None:
    """Its limit on CPU time, if it has used that up. A process that was reaped has none."""
    if sys.platform != "linux":
        return None
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        limit: int = process.rlimit(psutil.RLIMIT_CPU)[0]
        used = process.cpu_times()
        if limit != psutil.RLIM_INFINITY and round(used.user + used.system) >= limit:
            return limit
    return None


def describe_exit(code: int, cpu_limit: int | None) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished."
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if cpu_limit is not None:
        return (
            f"was killed by {name}, at its limit of {cpu_limit} s of CPU time. Raise the limit, "
            "as with ulimit -t, or check fewer steps."
        )
    if name == "SIGKILL":
        return "was killed by SIGKILL. If nobody sent it, the system ran out of memory."
    return f"was killed by {name}."


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def free_port() -> int:
    """For a framework that sets up a store of its own; the ranks' store is a file."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Raises `KeyboardInterrupt` only after the block, so that no process is left half started."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
