"""One line of progress for a long check, shown to a person and never written to a log."""

import io
import os
import sys
import threading
from contextlib import suppress
from typing import Any

_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_UPDATES = 0.5
_SCREEN = {"ncols": 80, "nrows": 24}  # tqdm draws nothing on a terminal that reports no size
_LINE = "gradparity: step {n} of {total}, {elapsed_s:.0f} s"


class Progress:
    """Redraws from a thread, since one stage can take long, as when the ranks compile."""

    def __init__(self, steps: int | None) -> None:
        self._step = 0
        self._steps = steps
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Progress":
        if (stream := _choose_stream()) is not None:
            self._thread = threading.Thread(target=self._keep_drawing, args=(stream,), daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._thread is not None:
            self._thread.join()

    def show(self, step: int) -> None:
        self._step = step

    def _keep_drawing(self, stream: Any) -> None:
        from tqdm import tqdm

        class Line(tqdm):  # type: ignore[misc]
            monitor_interval = 0  # or tqdm would leave a thread of its own in the caller

        Line.set_lock(threading.RLock())  # its default is one of multiprocessing's
        settings = {"delay": _QUIET_SECONDS, "mininterval": 0, "miniters": 0, "leave": False}
        settings |= _SCREEN
        text = _LINE if self._steps else _LINE.replace(" of {total}", "")
        with (
            suppress(OSError, ValueError),  # a terminal that is closed must not disturb the check
            Line(initial=1, total=self._steps, file=stream, bar_format=text, **settings) as line,
        ):
            while not self._done.wait(_SECONDS_BETWEEN_UPDATES):
                line.update(self._step + 1 - line.n)


class _NotebookOutput(io.TextIOBase):
    """An output that is updated in place. Text on stderr would leave an empty red box behind."""

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> int:
        from IPython.display import display

        content = {"text/plain": text.strip()}
        if self._handle is not None:
            self._handle.update(content, raw=True)
        elif text.strip():
            self._handle = display(content, raw=True, display_id=True)
        return len(text)


def _choose_stream() -> Any:
    if os.environ.get("CI") or sys.stderr is None:
        return None
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return _NotebookOutput()
    return sys.stderr if sys.stderr.isatty() else None
