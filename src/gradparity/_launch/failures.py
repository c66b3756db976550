"""Words what happened to a rank that raised, died or hung."""

from __future__ import annotations

import os
import signal
import textwrap
import time
import traceback
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import NamedTuple

from gradparity._wording import name_ranks

START_UP_SECONDS = 120.0
"""The least that imports and joining the group may take, however short the time-out is."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LAUNCHER = (os.path.join(_PACKAGE, "_launch", ""), os.path.join(_PACKAGE, "_run_on_ranks.py"))
_LONGEST_STACK = 25


class Failure(NamedTuple):
    """An exception on a rank, as text: the exception itself may not survive pickling."""

    when: float
    rank: int
    headline: str
    trace: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Failure:
        when, frames = time.time(), _from_the_first_call_out(error.__traceback__)
        trace = "".join(traceback.format_exception(type(error), error, frames))
        if isinstance(error, SystemExit):
            return cls(when, rank, f"called sys.exit({error.code!r}).", trace)
        summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
        return cls(when, rank, f"raised {summary[:200]}", trace)

    def __str__(self) -> str:
        return f"Rank {self.rank} {self.headline}\n\n{self.trace.rstrip()}"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished."
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGKILL":
        return "was killed by SIGKILL. If nobody sent it, the system ran out of memory."
    return f"was killed by {name}."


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


def describe_output(rank: int, text: str) -> str:
    return f"Rank {rank} last wrote:\n{textwrap.indent(text, '  ')}" if text else ""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def _from_the_first_call_out(frames: TracebackType | None) -> TracebackType | None:
    """Drops our own frames that lead to the user's code or to torch."""
    outside = frames
    while outside and outside.tb_frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        outside = outside.tb_next
    return outside or frames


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
            kept = [*kept[: _LONGEST_STACK - 8], "  ...", *kept[-8:]]
        threads.append("\n".join(kept))
    # faulthandler lists the main thread last.
    return "\n  In another thread:\n".join(thread for thread in reversed(threads) if thread)
