"""The caller's side of the fork servers: starting them, keeping them, and their ranks."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import IO

from gradparity._launch.fork_server import KILL, Request, Started, main
from gradparity._launch.preloading import ALWAYS, are_related, import_settings, in_use
from gradparity._launch.processes import (
    PATIENCE,
    Ends,
    import_path,
    kill_family,
    python_command,
    receive,
    send,
)

_LOG_TAIL = 4000
_SERVERS_KEPT = 4
_SERVER_VARIABLES = {
    # NumPy's BLAS would start threads as it is imported.
    "OPENBLAS_NUM_THREADS": "1",
    # Many imports ask whether there is a GPU. This way of answering leaves CUDA uninitialised.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class ForkServer:
    """A fork server, as the caller sees it. Starting one does not wait for its imports."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        control: socket.socket,
        log: IO[bytes],
        settings: frozenset[tuple[str, str]],
    ) -> None:
        self.process = process
        self._control = control
        self._log = log
        self.settings = settings
        self.has_served = False
        self.is_spent = False
        self._seen: set[str] = set()
        self._count = 0
        self._requested: set[str] = set()

    @classmethod
    def start(cls, environment: Mapping[str, str]) -> ForkServer:
        control, theirs = socket.socketpair()
        log = _open_log()
        with theirs:
            process = subprocess.Popen(
                python_command(main.__module__, main.__name__, theirs.fileno(), os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env={**environment, **_SERVER_VARIABLES},
                pass_fds=(theirs.fileno(),),
                start_new_session=True,  # Ctrl-C is for the caller alone.
            )
        return cls(process, control, log, import_settings(environment))

    def fork(self, ends: Ends, folders: list[str]) -> ForkedProcess:
        modules = self._news()
        status = self._connect(ends.channel.fileno(), ends.stdout, ends.stderr)
        try:
            with suppress(OSError):  # The fork server has died, which the process's fate will say.
                send(status, Request(modules, import_path(), folders))
        except BaseException:
            status.close()
            raise
        return ForkedProcess(self, status)

    def is_usable(self) -> bool:
        if self.is_spent or self.process.poll() is not None:
            return False
        if not self.has_served:
            return True
        # One that was killed a moment ago cannot be told from a live one but by asking it.
        with self._connect() as status:
            status.settimeout(PATIENCE)
            try:
                receive(status)
            except OSError:
                return False
        return True

    def last_words(self) -> str:
        """What it wrote, if it failed by itself."""
        with suppress(subprocess.TimeoutExpired, ValueError):
            if self.process.wait(1) > 0:
                size = os.fstat(self._log.fileno()).st_size
                tail = os.pread(self._log.fileno(), _LOG_TAIL, max(0, size - _LOG_TAIL))
                return tail.decode(errors="replace").strip()
        return ""

    def release(self) -> None:
        """Lets it exit, once the ranks that it has forked are no longer wanted."""
        self.is_spent = True
        self._control.close()
        self._log.close()

    def _connect(self, *descriptors: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        with theirs, suppress(OSError):
            socket.send_fds(self._control, [b"."], [theirs.fileno(), *descriptors])
        return ours

    def _news(self) -> list[str]:
        """The modules to preload that it has not been asked for yet."""
        with _pool.lock:
            modules = sys.modules.copy() if len(sys.modules) != self._count else ()
            unseen = list(filterfalse(self._seen.__contains__, modules))
            self._count = len(sys.modules)
            self._seen.update(unseen)
            wanted = [m for m in (*in_use(unseen), *_pool.learned) if m not in self._requested]
            self._requested.update(wanted)
            return [name for name in wanted if not _pool.breaks_fork(name)]


def _open_log() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:  # A full temporary folder is reported when ranks need it.
        return open(os.devnull, "r+b", buffering=0)


class ForkedProcess:
    def __init__(self, parent: ForkServer, status: socket.socket) -> None:
        self._parent = parent
        self._status = status
        self._pid: int | None = None
        self._fate: str | None = None

    def fate(self) -> str | None:
        self._listen(0)
        return self._fate

    def request_stack(self) -> None:
        if self.fate() is None and self._pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR2)

    def kill(self) -> None:
        with suppress(OSError):
            self._status.send(KILL)

    def close(self) -> None:
        with self._status:
            # A fork server that is still importing is not waited for: it finds the socket closed.
            if self.fate() is None and (self._pid is not None or self._parent.has_served):
                self._listen(PATIENCE)

    def _listen(self, seconds: float) -> None:
        """Takes in the fork server's replies until the rank has ended, or the time is up."""
        deadline = time.monotonic() + seconds
        while self._fate is None:
            try:
                self._status.settimeout(max(0, deadline - time.monotonic()))
                self._status.recv(1, socket.MSG_PEEK)
                self._status.setblocking(True)
                self._note(receive(self._status))
            except (BlockingIOError, TimeoutError):
                return
            except ConnectionError:
                self._note_server_death()

    def _note(self, reply: Started | str) -> None:
        if isinstance(reply, str):
            self._fate = reply
            return
        self._pid = reply.pid
        self._parent.has_served = True
        if reply.unsafe_import is not None:
            self._parent.is_spent = True
            _pool.unsafe_imports.add(reply.unsafe_import)

    def _note_server_death(self) -> None:
        self._parent.is_spent = True
        if self._pid is not None:
            kill_family(self._pid)
        self._fate = (
            "was lost with the fork server that ranks are forked from. The next check will "
            f"start a new fork server.\n\n{self._parent.last_words()}"
        ).strip()


class _Pool:
    """This process's fork servers, most recently used last, and what they have taught it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.servers: list[ForkServer] = []
        self.retired: list[ForkServer] = []
        self.learned: dict[str, None] = {}
        self.unsafe_imports: set[str] = set()

    def get(self, environment: Mapping[str, str]) -> ForkServer:
        settings = import_settings(environment)
        with self.lock:
            self.retired = [old for old in self.retired if old.process.poll() is None]
            found = next((kept for kept in self.servers if kept.settings == settings), None)
            if found is not None and found.is_usable():
                self.servers.sort(key=lambda kept: kept is found)
                return found
            if found is not None or len(self.servers) == _SERVERS_KEPT:
                self._retire(found or self.servers[0])
            self.servers.append(ForkServer.start(environment))
            return self.servers[-1]

    def breaks_fork(self, module: str) -> bool:
        return any(are_related(module, other) for other in tuple(self.unsafe_imports))

    def close(self) -> None:
        for kept in (*self.servers, *self.retired):
            kept.release()
            kept.process.kill()
            kept.process.wait()

    def disown(self) -> None:
        """In a fork of the caller, which needs fork servers of its own."""
        for kept in self.servers:
            kept.release()
        for kept in (*self.servers, *self.retired):
            kept.process.poll()  # Finds that it is no child of this process, and stops minding it.
        self.lock = threading.RLock()
        self.servers = []
        self.retired = []

    def _retire(self, old: ForkServer) -> None:
        self.servers.remove(old)
        self.retired.append(old)
        old.release()


_pool = _Pool()
if sys.platform == "linux":
    atexit.register(_pool.close)
    os.register_at_fork(after_in_child=_pool.disown)


def with_hash_seed(environment: Mapping[str, str], seed: int) -> dict[str, str]:
    """Under torchrun each rank has its own, and so its own order of a set, unless one is set."""
    if environment.get("PYTHONHASHSEED", "random") not in ("", "random"):
        return dict(environment)
    return {**environment, "PYTHONHASHSEED": str(seed)}


def start_fork_servers(environment: Mapping[str, str], world_size: int) -> list[ForkServer | None]:
    """By rank, one whose imports fit `environment`, or `None` where fork is unsafe or missing."""
    if sys.platform != "linux" or not _pool.unsafe_imports.isdisjoint(ALWAYS):
        return [None] * world_size
    by_seed: dict[str, ForkServer] = {}
    servers: list[ForkServer | None] = []
    for rank in range(world_size):
        # A fork has its server's seed. With two, neighbours along each axis of a mesh differ.
        seeded = with_hash_seed(environment, 1 + rank.bit_count() % 2)
        seed = seeded["PYTHONHASHSEED"]
        if seed not in by_seed:
            by_seed[seed] = _pool.get(seeded)
        servers.append(by_seed[seed])
    return servers


def preload_next_time(modules: Iterable[str]) -> None:
    with _pool.lock:
        _pool.learned.update(dict.fromkeys(modules))
