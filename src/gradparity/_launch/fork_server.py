"""The fork server: a process that only imports, and forks a fresh rank on request.

Each request brings a socket of its own, which lasts as long as the rank is wanted. So requests from
several threads, or one that Ctrl-C cut short, cannot get each other's replies, and a caller that
dies closes them all.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from gradparity._launch.huge_pages import HugePages
from gradparity._launch.processes import (
    CHILD_MODULE,
    PATIENCE,
    Ends,
    describe_exit,
    import_path,
    kill_group,
    python_command,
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
_LOG_TAIL = 4000
_SERVERS_KEPT = 2
_SERVER_VARIABLES = {
    # NumPy's BLAS would start threads as it is imported.
    "OPENBLAS_NUM_THREADS": "1",
    # Many imports ask whether there is a GPU. This way of answering leaves CUDA uninitialised.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}

# DDP and the first use of an optimizer import Dynamo, so nearly every check needs it.
ALWAYS = (CHILD_MODULE, "torch._dynamo")

# Other packages may read RANK or touch CUDA as they are imported, so each rank imports its own.
_PACKAGES = frozenset(
    {"gradparity", "torch", "torchao", "transformers", "numpy", "sympy", "pytest", "_pytest"}
)
_HAS_SIDE_EFFECTS = ("torch.testing._internal", "torchao.prototype", "readline", "rlcompleter")

_READ_AT_IMPORT = (
    *("TORCH", "PYTORCH", "ATEN_", "C10_", "AOT", "INDUCTOR", "TRITON_", "GLOG_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "DNNL_", "ONEDNN_", "NPY_"),
    *("CUDA_", "HIP_", "ROCR_", "HF_", "TRANSFORMERS_", "PYTHON", "LD_", "MALLOC_"),
)
# torch and its neighbours set these in the caller as they run, and read them only on use.
_READ_ON_USE = frozenset(
    {
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
        "TRITON_PTXAS_PATH",
        "TRITON_LIBDEVICE_PATH",
        "CUDA_MODULE_LOADING",
        "KMP_DUPLICATE_LIB_OK",
        "KMP_INIT_AT_FORK",
    }
)


# What is imported ahead.


def worth_preloading(modules: Iterable[str]) -> list[str]:
    """Those of a rank's imports that a fork server can safely make in its place."""
    return [
        name
        for name in modules
        if (package_of(name) in _PACKAGES or package_of(name) in sys.stdlib_module_names)
        and not name.startswith(_HAS_SIDE_EFFECTS)
        and not name.endswith("__main__")
    ]


def in_use(modules: Iterable[str]) -> list[str]:
    """Those of the caller's imports that its ranks are likely to repeat."""
    return worth_preloading(name for name in modules if package_of(name) in _PACKAGES)


def are_related(module: str, other: str) -> bool:
    """Whether one is likely to import the other, so that they must be left out together."""
    depth = 2 if package_of(module) == "torch" else 1
    return module.split(".")[:depth] == other.split(".")[:depth]


def package_of(module: str) -> str:
    return module.partition(".")[0]


def import_settings(environment: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """The variables that a forked rank is too late to change."""
    return frozenset(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_READ_AT_IMPORT) and name not in _READ_ON_USE
    )


# The server's side.


class Request(NamedTuple):
    """Follows the descriptors of the rank's channel, stdout and stderr."""

    modules: list[str]
    path: list[str]
    folders: list[str]


class Started(NamedTuple):
    """The first reply; the second is the exit code. `unsafe_import` has ruled out fork."""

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
        status, ends = socket.socket(fileno=descriptors[0]), descriptors[1:]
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
        server, pid = os.getpid(), os.fork()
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
                    send(status, _reap(child))

    def _forget(self, status: socket.socket) -> None:
        child = self._children.pop(status)
        status.close()
        if child.running:
            _reap(child)
        if all(other.folders != child.folders for other in self._children.values()):
            remove_folders(child.folders)


def _reap(child: _Child) -> int:
    kill_group(child.pid)
    child.running = False
    return os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])


def _count_threads() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            count += (task / "comm").read_text().strip() not in _FORK_SAFE_THREADS
    return count


# The caller's side.


class ForkServer:
    """A fork server, as the caller sees it. Starting one does not wait for its imports."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        control: socket.socket,
        log: IO[bytes],
        settings: frozenset[tuple[str, str]],
    ) -> None:
        self.process, self._control, self._log, self.settings = process, control, log, settings
        self.was_asked = False
        self.has_served = False
        self.is_spent = False
        self._seen: set[str] = set()
        self._requested: set[str] = set()

    @classmethod
    def start(cls, environment: Mapping[str, str]) -> ForkServer:
        control, theirs = socket.socketpair()
        log = _open_log()
        with theirs:
            process = subprocess.Popen(
                python_command(__name__, main.__name__, theirs.fileno(), os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env={**environment, **_SERVER_VARIABLES},
                pass_fds=(theirs.fileno(),),
                start_new_session=True,  # Ctrl-C is for the caller alone.
            )
        return cls(process, control, log, import_settings(environment))

    def fork(self, ends: Ends, folders: list[str]) -> ForkedProcess:
        self.was_asked = True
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
            unseen = [name for name in sys.modules.copy() if name not in self._seen]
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

    def _note(self, reply: Started | int) -> None:
        if isinstance(reply, int):
            self._fate = describe_exit(reply)
            return
        self._pid = reply.pid
        self._parent.has_served = True
        if reply.unsafe_import is not None:
            self._parent.is_spent = True
            _pool.unsafe_imports.add(reply.unsafe_import)

    def _note_server_death(self) -> None:
        self._parent.is_spent = True
        if self._pid is not None:
            kill_group(self._pid)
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

    def stop_unused(self) -> None:
        with self.lock:
            for kept in [kept for kept in self.servers if not kept.was_asked]:
                self._retire(kept)
                kept.process.kill()
                kept.process.wait()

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
        self.lock, self.servers, self.retired = threading.RLock(), [], []

    def _retire(self, old: ForkServer) -> None:
        self.servers.remove(old)
        self.retired.append(old)
        old.release()


_pool = _Pool()
if sys.platform == "linux":
    atexit.register(_pool.close)
    os.register_at_fork(after_in_child=_pool.disown)


def fork_server_for(environment: Mapping[str, str]) -> ForkServer | None:
    """A fork server whose imports fit `environment`, or `None` where fork is unsafe or missing."""
    if sys.platform != "linux" or not _pool.unsafe_imports.isdisjoint(ALWAYS):
        return None
    return _pool.get(environment)


def stop_unused_fork_servers() -> None:
    _pool.stop_unused()


def preload_next_time(modules: Iterable[str]) -> None:
    with _pool.lock:
        _pool.learned.update(dict.fromkeys(modules))
