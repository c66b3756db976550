"""The caller's side of the template: starts it, keeps it current, and asks it for ranks."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from gradparity._launch import template, wire
from gradparity._launch.failures import describe_exit
from gradparity._launch.placement import import_path
from gradparity._launch.preloading import ALWAYS, are_kin, import_settings, in_use
from gradparity._launch.processes import PATIENCE, Ends, kill_group, python_command

_TEMPLATES_KEPT = 2
_TEMPLATE_VARIABLES = {
    # NumPy's BLAS would start threads as it is imported.
    "OPENBLAS_NUM_THREADS": "1",
    # Many imports ask whether there is a GPU. This way of answering leaves CUDA uninitialised.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Template:
    """A template process, as the caller sees it. Starting one does not wait for its imports."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.settings = import_settings(environment)
        self.has_served = False
        self.is_spent = False
        self._seen: set[str] = set()
        self._requested: set[str] = set()
        self._log = open(os.memfd_create("gradparity-template"), "rb", buffering=0)  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                python_command(template.__name__, "main", theirs.fileno(), os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                env={**environment, **_TEMPLATE_VARIABLES},
                pass_fds=(theirs.fileno(),),
                start_new_session=True,  # Ctrl-C is for the caller alone.
            )

    def fork(self, ends: Ends, folders: list[str]) -> ForkedProcess:
        modules = self._news()
        status = self._connect(ends.channel.fileno(), ends.stdout, ends.stderr)
        try:
            with suppress(OSError):  # The template has died, which the process's fate will say.
                wire.send(status, template.Request(modules, import_path(), folders))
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
                wire.receive(status)
            except OSError:
                return False
        return True

    def last_words(self) -> str:
        """What it wrote, if it failed by itself."""
        with suppress(subprocess.TimeoutExpired, ValueError):
            if self.process.wait(1) > 0:
                size = os.fstat(self._log.fileno()).st_size
                tail = os.pread(self._log.fileno(), 4000, max(0, size - 4000))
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
            return [name for name in wanted if not _pool.is_spoiler(name)]


class ForkedProcess:
    def __init__(self, parent: Template, status: socket.socket) -> None:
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
            self._status.send(template.KILL)

    def close(self) -> None:
        with self._status:
            # A template that is still importing is not waited for. It will find the socket closed.
            if self.fate() is None and (self._pid is not None or self._parent.has_served):
                self._listen(PATIENCE)

    def _listen(self, seconds: float) -> None:
        """Takes in the template's replies until the rank has ended, or the time is up."""
        deadline = time.monotonic() + seconds
        while self._fate is None:
            try:
                self._status.settimeout(max(0, deadline - time.monotonic()))
                self._status.recv(1, socket.MSG_PEEK)
                self._status.setblocking(True)
                self._note(wire.receive(self._status))
            except (BlockingIOError, TimeoutError):
                return
            except ConnectionError:
                self._note_template_death()

    def _note(self, reply: template.Started | int) -> None:
        if isinstance(reply, int):
            self._fate = describe_exit(reply)
            return
        self._pid = reply.pid
        self._parent.has_served = True
        if reply.spoiler is not None:
            self._parent.is_spent = True
            _pool.spoilers.add(reply.spoiler)

    def _note_template_death(self) -> None:
        self._parent.is_spent = True
        if self._pid is not None:
            kill_group(self._pid)
        self._fate = (
            "was lost with the template process that ranks are forked from. The next check will "
            f"start a new template.\n\n{self._parent.last_words()}"
        ).strip()


class _Pool:
    """This process's templates, most recently used last, and what they have taught it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.templates: list[Template] = []
        self.retired: list[Template] = []
        self.learned: dict[str, None] = {}
        self.spoilers: set[str] = set()

    def get(self, environment: Mapping[str, str]) -> Template:
        settings = import_settings(environment)
        with self.lock:
            self.retired = [old for old in self.retired if old.process.poll() is None]
            found = next((kept for kept in self.templates if kept.settings == settings), None)
            if found is not None and found.is_usable():
                self.templates.sort(key=lambda kept: kept is found)
                return found
            if found is not None or len(self.templates) == _TEMPLATES_KEPT:
                self._retire(found or self.templates[0])
            self.templates.append(Template(environment))
            return self.templates[-1]

    def is_spoiler(self, module: str) -> bool:
        return any(are_kin(module, spoiler) for spoiler in tuple(self.spoilers))

    def close(self) -> None:
        for kept in (*self.templates, *self.retired):
            kept.release()
            kept.process.kill()
            kept.process.wait()

    def disown(self) -> None:
        """In a fork of the caller, which needs templates of its own."""
        for kept in self.templates:
            kept.release()
        for kept in (*self.templates, *self.retired):
            kept.process.poll()  # Finds that it is no child of this process, and stops minding it.
        self.lock, self.templates, self.retired = threading.RLock(), [], []

    def _retire(self, old: Template) -> None:
        self.templates.remove(old)
        self.retired.append(old)
        old.release()


_pool = _Pool()
if sys.platform == "linux":
    atexit.register(_pool.close)
    os.register_at_fork(after_in_child=_pool.disown)


def template_for(environment: Mapping[str, str]) -> Template | None:
    """A template whose imports fit `environment`, or `None` where fork is unsafe or missing."""
    if sys.platform != "linux" or not _pool.spoilers.isdisjoint(ALWAYS):
        return None
    return _pool.get(environment)


def preload_next_time(modules: Iterable[str]) -> None:
    with _pool.lock:
        _pool.learned.update(dict.fromkeys(modules))
