"""One line of progress for a long check, shown to a person and never written to a log."""

import os
import sys
import time

_QUIET_SECONDS = 3.0


class Progress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._started = time.monotonic()
        self._width = 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._write("")

    def show(self, step: int) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed > _QUIET_SECONDS and _is_watched():
            self._write(f"gradparity: step {step + 1} of {self._steps}, {elapsed:.0f} s")

    def _write(self, line: str) -> None:
        print(f"\r{line:{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = len(line)


def _is_watched() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return not os.environ.get("CI") and (in_notebook or sys.stderr.isatty())
