"""A rank's process, and the way of starting one that works everywhere: a fresh interpreter."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from gradparity._launch import folders
from gradparity._launch.failures import describe_exit
from gradparity._launch.placement import import_path

PATIENCE = 30.0
"""Seconds to wait for a killed process. Releasing a large CUDA context takes a few."""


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


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


class FreshProcess:
    def __init__(self, ends: Ends, environment: Mapping[str, str], paths: list[str]) -> None:
        self._killed = False
        self._process = subprocess.Popen(
            python_command(__name__, "run_fresh", paths),
            stdin=subprocess.PIPE,
            stdout=ends.stdout,
            stderr=ends.stderr,
            env=environment,
            pass_fds=() if sys.platform == "win32" else (ends.channel.fileno(),),
            start_new_session=True,
            bufsize=0,
        )
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        if sys.platform == "win32":
            self._lifeline.write(pickle.dumps(ends.channel.share(self._process.pid)))
        else:
            self._lifeline.write(pickle.dumps(ends.channel.fileno()))

    def fate(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        self.kill()  # Its children would keep its channel open.
        return describe_exit(code)

    def request_stack(self) -> None:
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGUSR2)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            kill_group(self._process.pid)

    def close(self) -> None:
        with self._lifeline, suppress(subprocess.TimeoutExpired):
            self._process.wait(PATIENCE)


def run_fresh(paths: list[str]) -> None:
    """The entry point of a `FreshProcess`."""
    handle = pickle.load(sys.stdin.buffer)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Not a daemon: if the caller dies, the rank may notice first, and this must still clean up.
    threading.Thread(target=_die_with_caller, args=(lifeline, paths)).start()
    try:
        run_rank(handle)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run_rank(handle: int | bytes) -> None:
    from gradparity._launch.rank import serve

    if sys.platform == "win32":
        channel = socket.fromshare(handle)
    else:
        channel = socket.socket(fileno=int(handle))
    channel.set_inheritable(False)
    channel.setblocking(True)
    serve(channel)


def _die_with_caller(lifeline: int, paths: list[str]) -> None:
    os.read(lifeline, 1)
    folders.remove(paths)
    kill_group(os.getpid())
