"""One line of progress for a long check, shown to a person and never written to a log."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_UPDATES = 0.5
_WIDTH = 48


class Progress:
    """Redraws from a thread, since one stage can take long, as when the ranks compile."""

    def __init__(self, steps: int | None) -> None:
        self._step = 0
        self._total = f" of {steps}" if steps else ""
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Progress":
        if (draw := _choose_drawing()) is not None:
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
        start = time.monotonic()
        if self._done.wait(_QUIET_SECONDS):
            return
        with suppress(OSError, ValueError):  # A terminal that is closed must not disturb the check.
            while not self._done.wait(_SECONDS_BETWEEN_UPDATES):
                seconds = time.monotonic() - start
                draw(f"gradparity: step {self._step + 1}{self._total}, {seconds:.0f} s")
            draw("")


def _choose_drawing() -> Callable[[str], None] | None:
    if os.environ.get("CI") or sys.stderr is None:
        return None
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return _NotebookOutput().draw
    return partial(_draw_on_terminal, sys.stderr) if sys.stderr.isatty() else None


def _draw_on_terminal(stream: TextIO, text: str) -> None:
    print(f"\r{text:{_WIDTH}}", end="\r", file=stream, flush=True)


class _NotebookOutput:
    """An output that is updated in place. Text on stderr would leave an empty red box behind."""

    _handle: Any = None

    def draw(self, text: str) -> None:
        from IPython.display import display

        content = {"text/plain": text}
        if self._handle is not None:
            self._handle.update(content, raw=True)
        elif text:
            self._handle = display(content, raw=True, display_id=True)
