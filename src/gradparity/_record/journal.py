"""A file for each rank with its launches and waits, which outlives a hang or an abort."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gradparity._record import stack
from gradparity._record.compat import frames
from gradparity._record.events import Issued
from gradparity._record.traffic import TRAFFIC, Launch, Listener


@dataclass
class Entry:
    issued: Issued
    on_cpu: bool
    needed: bool  # the rank cannot finish unless this completes
    blocking: bool = False  # the rank can issue nothing until this completes
    state: str = "launching"  # then launched, waiting, and waited or failed


@dataclass
class Journal:
    """One rank's file, as read so far. `entries` are in the order of launch."""

    entries: dict[int, Entry] = field(default_factory=dict)
    finished: bool = False
    alone: bool = False  # no other thread is there to issue more
    length: int = 0

    def catch_up(self, path: Path) -> bool:
        """Reads what was added, and says whether there was any."""
        with path.open("rb") as file:
            file.seek(self.length)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self.length += len(line)
            self._apply(*json.loads(line))
        return bool(lines)

    def _apply(self, what: str, index: int, *details: Any) -> None:
        if what == "launching":
            fields, on_cpu, needed = details
            issued = Issued._make(
                tuple(each) if isinstance(each, list) else each for each in fields
            )
            self.entries[index] = Entry(issued, on_cpu, needed)
        elif what == "finished":
            self.finished, self.alone = True, details[0]
        elif what == "refused":
            self.entries.pop(index, None)
        elif entry := self.entries.get(index):
            self._advance(entry, what, details)

    def _advance(self, entry: Entry, what: str, details: tuple[Any, ...]) -> None:
        entry.state = what
        if what == "waiting":
            timed, self.alone = details
            entry.needed, entry.blocking = not timed, entry.on_cpu and not timed
        elif what in ("waited", "failed"):
            # On CUDA the wait has only been handed to the stream, and is still to come.
            entry.needed = entry.needed and what == "waited" and not entry.on_cpu
            entry.blocking = False


def journal_paths(folder: Path) -> dict[int, Path]:
    paths = folder.glob("collectives-*.jsonl")
    return dict(sorted((int(path.stem.rpartition("-")[2]), path) for path in paths))


@contextmanager
def keep_journal(folder: Path, rank: int) -> Iterator[None]:
    with (folder / f"collectives-{rank}.jsonl").open("ab", buffering=0) as file:
        writer = _Writer(file)
        with TRAFFIC.listening(writer):
            yield
        writer.finished()


class _Writer(Listener):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._known_threads = set(threading.enumerate())

    def launching(self, launch: Launch) -> None:
        # NCCL can hang inside the launch. A monitored barrier ends in an error of its own.
        will_wait = not launch.is_async and launch.issued.kind != "monitored_barrier"
        needed = will_wait or stack.is_awaited_unseen()
        self._write("launching", launch.index, launch.issued, launch.on_cpu, needed)

    def launched(self, launch: Launch) -> None:
        self._write("launched", launch.index)

    def refused(self, launch: Launch) -> None:
        self._write("refused", launch.index)

    def waiting(self, launch: Launch, timed: bool) -> None:
        self._write("waiting", launch.index, timed, self._is_alone())

    def waited(self, launch: Launch, failed: bool) -> None:
        self._write("failed" if failed else "waited", launch.index)

    def finished(self) -> None:
        self._write("finished", -1, self._is_alone())

    def _is_alone(self) -> bool:
        if frames.is_foreign(threading.current_thread()):
            return False
        return all(map(frames.is_foreign, set(threading.enumerate()) - self._known_threads))

    def _write(self, *record: object) -> None:
        if not self._file.closed:  # another thread's wait may outlast the program
            self._file.write(json.dumps(record).encode() + b"\n")
