"""The fork server: a process that only imports, and forks a fresh rank on request.

Each request brings a socket of its own, which lasts as long as the rank is wanted. So requests from
several threads, or one that Ctrl-C cut short, cannot get each other's replies, and a caller that
dies closes them all.
"""

from __future__ import annotations

import ctypes
import gc
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from gradparity._launch.preloading import ALWAYS
from gradparity._launch.processes import (
    adopt_orphans,
    describe_exit,
    kill_group,
    python_command,
    reached_cpu_limit,
    receive,
    remove_folders,
    run_rank,
    send,
)

KILL = b"k"
_PR_SET_PDEATHSIG = 1
# jemalloc, which Arrow brings along, restarts its own threads after a fork.
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_CALLER_POLL_SECONDS = 1.0

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_NEW_MODULES_WORTH_A_PASS = 50


class Request(NamedTuple):
    """Follows the descriptors of the rank's channel, stdout and stderr."""

    modules: list[str]
    path: list[str]
    folders: list[str]


class Started(NamedTuple):
    """The first reply; the second says how the rank ended. `unsafe_import` has ruled out fork."""

    pid: int
    unsafe_import: str | None


@dataclass
class _Child:
    pid: int
    folders: list[str]
    running: bool = True


def main(control: int, caller: int) -> None:
    _Server(socket.socket(fileno=control), caller).serve()


class _Server:
    def __init__(self, control: socket.socket, caller: int) -> None:
        self._control: socket.socket | None = control
        self._caller = caller
        self._huge_pages = HugePages()
        self._children: dict[socket.socket, _Child] = {}
        self._unsafe_import: str | None = None
        self._exits, self._exit_signal = socket.socketpair()

    def serve(self) -> None:
        self._exit_signal.setblocking(False)
        signal.set_wakeup_fd(self._exit_signal.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        adopt_orphans()
        gc.disable()
        for name in ALWAYS:
            import_module(name)
            self._inspect(name)
        while self._control or self._children:
            readable = self._wait()
            # A process that the caller forked may keep the sockets open after the caller's death.
            if not readable and os.getppid() != self._caller:
                break
            for ready in readable:
                if ready is self._exits:
                    ready.recv(4096)
                elif self._control is not None and ready is self._control:
                    self._accept(self._control)
                else:
                    self._obey(ready)
            self._report_exits()
        for status in tuple(self._children):
            self._forget(status)

    def _sockets(self) -> list[socket.socket]:
        return [self._exits, *self._children, *([self._control] if self._control else [])]

    def _wait(self) -> list[Any]:
        # Not select(), which fails on the descriptors above 1,023 that a busy caller passes on.
        with selectors.PollSelector() as selector:
            for each in self._sockets():
                selector.register(each, selectors.EVENT_READ)
            while not selector.select(0) and self._huge_pages.step():
                pass
            return [key.fileobj for key, _ in selector.select(_CALLER_POLL_SECONDS)]

    def _accept(self, control: socket.socket) -> None:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 4)
        if not descriptors:
            control.close()
            self._control = None
            return
        status = socket.socket(fileno=descriptors[0])
        ends = descriptors[1:]
        status.setblocking(True)
        with suppress(ConnectionError):
            if ends:
                self._start(status, receive(status), ends)
            else:
                send(status, None)  # The caller only asks whether this process is alive.
        for end in ends:
            os.close(end)
        if status not in self._children:
            status.close()

    def _start(self, status: socket.socket, request: Request, ends: list[int]) -> None:
        sys.path[:] = request.path
        self._preload(request.modules)
        # A collection in a rank would otherwise visit, and so copy, every page of the imports.
        gc.freeze()
        server = os.getpid()
        pid = os.fork()
        if pid == 0:
            status.close()
            self._become_rank(server, *ends)
        with suppress(OSError):  # Both sides set it, since either may run first.
            os.setpgid(pid, pid)
        self._children[status] = _Child(pid, request.folders)
        send(status, Started(pid, self._unsafe_import))

    def _preload(self, modules: list[str]) -> None:
        for name in modules:
            if name not in sys.modules and self._unsafe_import is None:
                # A rank that needs the module will meet the same error, and report it.
                with suppress(Exception):
                    import_module(name)
                self._inspect(name)

    def _inspect(self, imported: str) -> None:
        """A fork lacks its parent's other threads, and cannot use a CUDA that the parent began."""
        cuda = sys.modules["torch"].cuda
        if self._unsafe_import is None and (cuda.is_initialized() or _count_threads() > 1):
            self._unsafe_import = imported

    def _become_rank(self, server: int, channel: int, stdout: int, stderr: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == server:
                self._close_server_parts(stdout, stderr)
                if self._unsafe_import is not None:
                    os.set_inheritable(channel, True)
                    command = python_command(run_rank.__module__, run_rank.__name__, channel)
                    os.execv(command[0], command)
                run_rank(channel)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _close_server_parts(self, stdout: int, stderr: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (*self._sockets(), self._exit_signal):
            inherited.close()
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        gc.enable()

    def _obey(self, status: socket.socket) -> None:
        with suppress(ConnectionError):
            if status.recv(1) == KILL:
                if self._children[status].running:
                    kill_group(self._children[status].pid)
                return
        self._forget(status)

    def _report_exits(self) -> None:
        for status, child in self._children.items():
            # Not reaped yet, so that its id still names its group and no one else's.
            if child.running and os.waitid(
                os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
            ):
                with suppress(ConnectionError):
                    send(status, self._reap(child))

    def _forget(self, status: socket.socket) -> None:
        child = self._children.pop(status)
        status.close()
        if child.running:
            self._reap(child)
        if all(other.folders != child.folders for other in self._children.values()):
            remove_folders(child.folders)

    def _reap(self, child: _Child) -> str:
        kill_group(child.pid)
        cpu_limit = reached_cpu_limit(child.pid)
        code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        child.running = False
        # What a rank had started has become a child of this process with the rank's death.
        ranks = {other.pid for other in self._children.values() if other.running}
        while orphans := {each.pid for each in psutil.Process().children()} - ranks:
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)
        return describe_exit(code, cpu_limit)


def _count_threads() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            count += (task / "comm").read_text().strip() not in _FORK_SAFE_THREADS
    return count


@dataclass
class HugePages:
    """Moves this process's heap into huge pages, one at a time so that no request waits long.

    Most of a fork, and of an exit, goes on page tables. Without this, each further check in
    `benchmarks/speed.py` takes about a quarter longer.
    """

    _pages: list[int] = field(default_factory=list)
    _modules: int = 0

    def step(self) -> bool:
        """Whether there was anything left to do. The kernel may decline, which does no harm."""
        if len(sys.modules) > self._modules + _NEW_MODULES_WORTH_A_PASS:
            self._modules = len(sys.modules)
            self._pages = list(_heap_pages())
        if not self._pages:
            return False
        page = ctypes.c_void_p(self._pages.pop())
        ctypes.CDLL(None).madvise(page, ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
        return True


def _heap_pages() -> Iterator[int]:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            yield from range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE)
