"""What a rank printed or warned of, and what happened to one that raised, died or hung."""

from __future__ import annotations

import os
import sys
import textwrap
import threading
import time
import traceback
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

from gradparity._wording import counted, name_ranks

START_UP_SECONDS = 120.0
"""The least that imports and joining the group may take, however short the time-out is."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LAUNCHER = (os.path.join(_PACKAGE, "_launch", ""), os.path.join(_PACKAGE, "_run_on_ranks.py"))
_LONGEST_STACK = 25
_OUTERMOST_FRAMES = 8
_MOST_WARNINGS = 3
_LONGEST_LINE = 240
_HEAD = 1 << 17
_TAIL = 1 << 14
_LAST_LINES = 10
# torch's writer drops the error number, and a program often removes the file that filled the disk.
_FAILED_WRITE = ("iostream error", "file write failed", "unexpected pos", "No space left on device")
_FULL_DISK = (
    "\nA file could not be written, most likely since its disk is full. A check keeps its "
    "checkpoints in the temporary folder: free some space there, or point TMPDIR at another folder."
)


class RankFailure(NamedTuple):
    """An exception on a rank, as text: the exception itself may not survive pickling."""

    when: float
    rank: int
    headline: str
    trace: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> RankFailure:
        when = time.time()
        frames = _from_the_first_call_out(error.__traceback__)
        entries = traceback.format_exception(type(error), error, frames)
        trace = "".join(entry for entry in entries if not _only_passes_on(entry))
        if isinstance(error, SystemExit):
            return cls(when, rank, f"called sys.exit({error.code!r}).", trace)
        summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
        if any(sign in trace for sign in _FAILED_WRITE):
            trace += _FULL_DISK
        return cls(when, rank, f"raised {summary[:_LONGEST_LINE]}", trace)

    def __str__(self) -> str:
        return f"Rank {self.rank} {self.headline}\n\n{self.trace.rstrip()}"


def describe_timeout(seconds: float, waiting_for: Iterable[int]) -> str:
    return (
        f"Timed out: no progress for {seconds:g} s, waiting for {name_ranks(waiting_for)}. If the "
        "ranks are slow rather than hung, raise Options(timeout=...)."
    )


def describe_stacks(stacks: Mapping[int, str]) -> str:
    """Each distinct stack once, innermost call first, with the ranks that are in it."""
    ranks_in: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        if trimmed := _trim(stack):
            ranks_in.setdefault(trimmed, []).append(rank)
    return "\n\n".join(
        f"Stack of {name_ranks(ranks)} (most recent call first):\n{stack}"
        for stack, ranks in ranks_in.items()
    )


def describe_output(who: str, text: str) -> str:
    return f"{who} last wrote:\n{textwrap.indent(text, '  ')}" if text else ""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def _from_the_first_call_out(frames: TracebackType | None) -> TracebackType | None:
    """Drops our own frames that lead to the user's code or to torch."""
    outside = frames
    while outside and outside.tb_frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        outside = outside.tb_next
    return outside or frames


def _only_passes_on(entry: str) -> bool:
    """A function mode puts frames of its own around each call of torch."""
    place = entry.partition("\n")[0]
    return place.endswith(", in __torch_function__") or "handle_torch_function" in entry


def _is_ours(file: str) -> bool:
    return file.startswith(_LAUNCHER)


def _trim(dump: str) -> str:
    """Keeps of faulthandler's dump each thread's frames, down to where the launcher called it."""
    threads = []
    for block in dump.split("\n\n"):
        frames = [line for line in block.splitlines() if line.startswith('  File "')]
        ours = [i for i, line in enumerate(frames) if _is_ours(line.removeprefix('  File "'))]
        kept = frames[: ours[0]] if ours else frames
        if len(kept) > _LONGEST_STACK:
            kept = [
                *kept[: _LONGEST_STACK - _OUTERMOST_FRAMES],
                "  ...",
                *kept[-_OUTERMOST_FRAMES:],
            ]
        threads.append("\n".join(kept))
    # faulthandler lists the main thread last.
    return "\n  In another thread:\n".join(thread for thread in reversed(threads) if thread)


def divert_warnings(folder: Path, rank: int) -> None:
    """To a file, since a rank is killed without notice once its check has failed."""

    def keep(message: Warning | str, category: type[Warning], *where: object) -> None:
        if issubclass(category, DeprecationWarning | PendingDeprecationWarning | FutureWarning):
            return  # They say nothing about this run, and would fill the report.
        text = textwrap.shorten(
            f"{category.__name__}: {message}", _LONGEST_LINE, placeholder=" ..."
        )
        with suppress(OSError), (folder / f"warnings-{rank}").open("ab") as file:
            file.write(f"{text}\n".encode(errors="replace"))

    warnings.showwarning = keep  # type: ignore[assignment]


def describe_warnings(folder: Path) -> list[str]:
    ranks_of: dict[str, set[int]] = {}
    for file in sorted(folder.glob("warnings-*")):
        for text in file.read_bytes().decode(errors="replace").splitlines():
            ranks_of.setdefault(text, set()).add(int(file.name.partition("-")[2]))
    lines = [f"On {name_ranks(ranks)}, {text}" for text, ranks in ranks_of.items()]
    if len(lines) > _MOST_WARNINGS:
        lines[_MOST_WARNINGS:] = [
            f"The ranks gave {counted(len(lines) - _MOST_WARNINGS, 'more warning')}."
        ]
    return lines


class Output:
    """One stream of one rank. Its start is shown as it comes, and its end when the rank stops."""

    def __init__(self, label: str, stream: str | None, descriptor: int, is_held: bool) -> None:
        """`stream` is the name of one in `sys`, or `None` to show nothing."""
        self.is_held = is_held
        self._label = f"[{label}] "
        self._stream = stream
        self._lock = threading.Lock()
        self._unshown = b""
        self._tail = b""
        self._total = 0
        self._reader = threading.Thread(target=self._drain, args=(descriptor,), daemon=True)

    def start(self) -> None:
        self._reader.start()

    def relay(self) -> None:
        """Shows the whole lines so far. For the calling thread, whose output a notebook routes."""
        if self.is_held:
            return
        with self._lock:
            lines, newline, self._unshown = self._unshown.rpartition(b"\n")
        self._show(lines + newline)

    def last_lines(self) -> str:
        """For a rank that has ended."""
        self._reader.join(1)
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return "\n".join(line[: 2 * _LONGEST_LINE] for line in lines[-_LAST_LINES:])

    def close(self) -> None:
        # The pipe stays open if the rank started a process in a session of its own.
        self._reader.join(1)
        self.flush()

    def flush(self) -> None:
        """Shows the rest of one program's output."""
        with self._lock:
            head = self._unshown
            self._unshown = b""
            tail = self._tail
            beyond_head = self._total - _HEAD
            self._total = 0
        if beyond_head > _TAIL:
            head += f"\n... {beyond_head - _TAIL:,} bytes left out ...\n".encode()
        self._show(head + tail[-beyond_head:] if beyond_head > 0 else head)

    def _drain(self, descriptor: int) -> None:
        while chunk := os.read(descriptor, 1 << 16):
            with self._lock:
                self._unshown += chunk[: max(0, _HEAD - self._total)]
                self._tail = (self._tail + chunk)[-_TAIL:]
                self._total += len(chunk)
        os.close(descriptor)

    def _show(self, data: bytes) -> None:
        stream = getattr(sys, self._stream) if self._stream else None
        if not data or stream is None or self.is_held:
            return
        lines = data.decode(errors="replace").splitlines()
        # A closed or ASCII-only stream is no reason to fail a check.
        with suppress(OSError, ValueError):
            stream.write("".join(f"{self._label}{line}\n" for line in lines))
            stream.flush()
