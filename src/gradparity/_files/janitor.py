"""A process that removes a check's folders when the check ends, or when its caller is killed.

This file is also that process's script, so it imports only the standard library.
"""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 1.0
# The ranks of a caller that was killed may still be dying, and writing.
_ATTEMPTS = 20
_PAUSE_SECONDS = 0.1


class Janitor:
    def __enter__(self) -> Janitor:
        # In a session of its own, so that it outlives a signal to the caller's group.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        return self

    def __exit__(self, *error: object) -> None:
        # An empty path ends the list. A fork of the caller may keep the pipe itself open.
        self._process.communicate(b"\0")

    def new_folder(self, parent: str | None = None) -> Path:
        """With the first name that is free, so that a later check usually has the same path.

        CUDA caches the kernels that it compiles by the working directory, and cuDNN's attention
        takes seconds to compile.
        """
        parent = os.path.realpath(parent or tempfile.gettempdir())
        for number in itertools.count():
            folder = Path(parent, f"gradparity-{os.getuid()}-{number}")
            with suppress(FileExistsError):
                folder.mkdir(mode=0o700)
                break
        self.remove_later(str(folder))
        return folder

    def remove_later(self, path: str) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(os.fsencode(path) + b"\0")


def _await_paths(caller: int) -> list[bytes]:
    received = bytearray(b"\0")

    def read() -> None:
        while not received.endswith(b"\0\0"):
            received.extend(os.read(0, 1 << 16) or b"\0\0")

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    while reader.is_alive() and os.getppid() == caller:
        reader.join(_POLL_SECONDS)
    reader.join(_PAUSE_SECONDS)
    return [path for path in bytes(received).split(b"\0") if path]


def _remove(path: bytes) -> None:
    with suppress(OSError):
        os.unlink(path)
    # Once the name is free, another check may take it, whose folder a second attempt must not meet.
    aside = path + f"-{uuid.uuid4().hex}".encode()
    try:
        os.rename(path, aside)
        path = aside
    except FileNotFoundError:
        return
    except OSError:  # A full disk may have no room for the longer name.
        pass
    for _ in range(_ATTEMPTS):
        shutil.rmtree(path, ignore_errors=True)
        if not os.path.lexists(path):
            return
        for folder, _, _ in os.walk(path):  # The program may have made one read-only.
            with suppress(OSError):
                os.chmod(folder, 0o700)
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    for each in _await_paths(int(sys.argv[1])):
        _remove(each)
