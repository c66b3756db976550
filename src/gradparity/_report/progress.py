"""One line of progress for a long check, shown to a person and never written to a log."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_UPDATES = 0.5


class Progress:
    """Draws from a thread, since one stage can take long, as when the ranks compile."""

    def __init__(self, steps: int) -> None:
        self._step, self._steps = 0, steps
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Progress":
        if (draw := _choose_display()) is not None:
            self._thread = threading.Thread(target=self._keep_drawing, args=(draw,), daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()

    def show(self, step: int) -> None:
        self._step = step

    def _keep_drawing(self, draw: Callable[[str], None]) -> None:
        started = time.monotonic()
        if self._done.wait(_QUIET_SECONDS):
            return
        with suppress(OSError, ValueError):  # a terminal that is closed must not disturb the check
            while not self._done.is_set():
                elapsed = time.monotonic() - started
                draw(f"gradparity: step {self._step + 1} of {self._steps}, {elapsed:.0f} s")
                self._done.wait(_SECONDS_BETWEEN_UPDATES)
            draw("")


class _TerminalLine:
    def __init__(self) -> None:
        self._stream, self._width = sys.stderr, 0

    def __call__(self, line: str) -> None:
        print(f"\r{line.ljust(self._width)}\r", end="", file=self._stream, flush=True)
        self._width = len(line)


class _NotebookLine:
    """An output that is updated in place. Text on stderr would leave an empty red box behind."""

    def __init__(self) -> None:
        self._handle: Any = None

    def __call__(self, line: str) -> None:
        from IPython.display import display

        content = {"text/plain": line}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


def _choose_display() -> Callable[[str], None] | None:
    if os.environ.get("CI") or sys.stderr is None:
        return None
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return _NotebookLine()
    return _TerminalLine() if sys.stderr.isatty() else None
