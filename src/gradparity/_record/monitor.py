"""Explains a hang, and proves a deadlock before the time-out.

Each rank keeps a journal: a file of its launches and waits, which outlives a hang or an abort.
"""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gradparity._compat import TorchChanged
from gradparity._record import stack
from gradparity._record.collectives import COLLECTIVES, Launch, Listener
from gradparity._record.compat import frames
from gradparity._record.events import Issued
from gradparity._record.ledger import (
    Channel,
    CollectiveLedger,
    WildcardReceives,
    describe_call,
    find_channel,
    find_disagreement,
)


@dataclass
class _Entry:
    issued: Issued
    on_cpu: bool
    needed: bool  # the rank cannot finish unless this completes
    blocking: bool = False  # the rank can issue nothing until this completes
    state: str = "launching"  # then launched, waiting, and waited or failed


@dataclass
class _Journal:
    """One rank's file, as read so far. `entries` are in the order of launch."""

    entries: dict[int, _Entry] = field(default_factory=dict)
    finished: bool = False
    alone: bool = False  # no other thread is there to issue more
    complete: bool = True  # no launch was missed
    length: int = 0

    def catch_up(self, path: Path) -> bool:
        """Reads the whole lines that were added, and says whether there were any."""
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
            # JSON has turned the tuples into lists.
            values = [tuple(value) if isinstance(value, list) else value for value in fields]
            self.entries[index] = _Entry(Issued._make(values), on_cpu, needed)
        elif what == "finished":
            self.finished = True
            self.alone = details[0]
        elif what == "missed":
            self.complete = False
        elif what == "refused":
            self.entries.pop(index, None)
        elif entry := self.entries.get(index):
            self._advance(entry, what, details)

    def _advance(self, entry: _Entry, what: str, details: tuple[Any, ...]) -> None:
        entry.state = what
        if what == "waiting":
            timed, self.alone = details
            entry.needed = not timed
            entry.blocking = entry.on_cpu and not timed
        elif what in ("waited", "failed"):
            # On CUDA the wait has only been handed to the stream, and is still to come.
            entry.needed = entry.needed and what == "waited" and not entry.on_cpu
            entry.blocking = False


@contextmanager
def _keep_journal(folder: Path, rank: int) -> Iterator[None]:
    with (folder / f"collectives-{rank}.jsonl").open("ab", buffering=0) as file:
        writer = _Writer(file)
        with ExitStack() as hooks:
            try:
                hooks.enter_context(COLLECTIVES.listening(writer))
            except TorchChanged as error:
                writer.missed(error)
            yield
        writer.finished()


class _Writer(Listener):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._known_threads = set(threading.enumerate())

    def missed(self, error: TorchChanged) -> None:
        self._write("missed", -1)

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
        """Whether the rank has no other Python thread of its own that could issue collectives."""
        if frames.is_foreign(threading.current_thread()):
            return False
        return all(map(frames.is_foreign, set(threading.enumerate()) - self._known_threads))

    def _write(self, *record: object) -> None:
        if not self._file.closed:  # another thread's wait may outlast the program
            self._file.write(json.dumps(record).encode() + b"\n")


# How long no journal may grow before a hang is claimed, so that calls under way can arrive.
# The host does not see NCCL complete a call. So on CUDA, only a long silence tells a hang from a
# mismatched call that has returned.
_QUIET_SECONDS_IF_HELD = 5.0
_QUIET_SECONDS_ON_CPU = 1.0
_QUIET_SECONDS_ON_CUDA = 10.0

# gloo may run a reduce-scatter as an all-reduce, so that the two can meet and return garbage.
_CAN_MEET = {"all_reduce", "reduce_scatter"}
# The states in which a rank is inside the call.
_INSIDE = ("launching", "waiting")


class CollectiveMonitor:
    """The launcher's `Monitor`."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._journals: dict[int, _Journal] = {}
        self._moved_at = 0.0
        # `_moved_at` and `with_cuda` of the last search without a proof, which is not repeated.
        self._found_nothing: tuple[float, bool] | None = None

    def __reduce__(self) -> tuple[type[CollectiveMonitor], tuple[()]]:
        return type(self), ()  # the ranks need none of the journals that were read

    def on_rank(self, folder: Path, rank: int) -> AbstractContextManager[None]:
        return _keep_journal(folder, rank)

    def deadlock(self, folder: Path) -> str | None:
        self._catch_up(folder)
        if not self._is_complete():
            return None
        quiet = time.monotonic() - self._moved_at
        with_cuda = quiet >= _QUIET_SECONDS_ON_CUDA
        if quiet < _QUIET_SECONDS_ON_CPU or self._found_nothing == (self._moved_at, with_cuda):
            return None
        groups = [group for group in _group_calls(self._journals) if group.on_cpu or with_cuda]
        for group in groups:
            if proof := _prove_impossible(group, self._journals):
                return proof
        proof = _prove_cycle(groups, self._journals)
        if proof is None:
            self._found_nothing = self._moved_at, with_cuda
        return proof

    def out_of_step(self, folder: Path, held: Collection[int]) -> str | None:
        self._catch_up(folder)
        if not self._is_complete() or time.monotonic() - self._moved_at < _QUIET_SECONDS_IF_HELD:
            return None
        for group in _group_calls(self._journals):
            waiting = [r for r, entry in group.present.items() if entry.needed and r not in held]
            ahead = [rank for rank in group.absent if rank in held]
            if waiting and ahead:
                return (
                    f"Rank {ahead[0]} has made an update that rank {waiting[0]} has not made. Rank "
                    f"{waiting[0]} has gone on to {group.title}. Look for a step of the optimizer "
                    "that only some ranks make."
                )
        return None

    def describe(self, folder: Path) -> str:
        self._catch_up(folder)
        journals = self._journals
        if not self._is_complete() or not any(journal.entries for journal in journals.values()):
            return ""
        titles = {}
        for group in _group_calls(journals):
            titles.update({id(entry): group.title for entry in group.entries if entry})
        lines = [f"rank {rank} {_describe_rank(journals[rank], titles)}" for rank in journals]
        calls = [_calls(journals.get(rank, _Journal())) for rank in range(max(journals) + 1)]
        if mismatch := CollectiveLedger().add(calls):
            lines.append(mismatch.detail)
        return "\n".join(lines)

    def _is_complete(self) -> bool:
        return all(journal.complete for journal in self._journals.values())

    def _catch_up(self, folder: Path) -> None:
        if folder != self._folder:
            self._folder = folder
            self._journals = {}
            self._moved_at = time.monotonic()
        for path in folder.glob("collectives-*.jsonl"):
            rank = int(path.stem.removeprefix("collectives-"))
            if self._journals.setdefault(rank, _Journal()).catch_up(path):
                self._moved_at = time.monotonic()
        self._journals = dict(sorted(self._journals.items()))


@dataclass(frozen=True)
class _CallGroup:
    """The calls of one number in a channel, with `None` for each rank that has not come."""

    channel: Channel
    number: int
    entries: tuple[_Entry | None, ...]

    @property
    def title(self) -> str:
        return f"call {self.number} in {self.channel}"

    @property
    def present(self) -> dict[int, _Entry]:
        pairs = zip(self.channel.ranks, self.entries, strict=True)
        return {rank: entry for rank, entry in pairs if entry}

    @property
    def absent(self) -> list[int]:
        pairs = zip(self.channel.ranks, self.entries, strict=True)
        return [rank for rank, entry in pairs if not entry]

    @property
    def on_cpu(self) -> bool:
        return all(entry.on_cpu for entry in self.present.values())


def _calls(journal: _Journal) -> list[Issued]:
    return [entry.issued for entry in journal.entries.values()]


def _group_calls(journals: Mapping[int, _Journal]) -> Iterator[_CallGroup]:
    queues: dict[Channel, list[list[_Entry]]] = {}
    wildcards = WildcardReceives()
    for rank, journal in journals.items():
        for entry in journal.entries.values():
            wildcards.note(rank, entry.issued)
            if found := find_channel(rank, entry.issued):
                channel, position = found
                queues.setdefault(channel, [[] for _ in channel.ranks])[position].append(entry)
    for channel, rows in queues.items():
        if channel not in wildcards:
            for number, entries in enumerate(itertools.zip_longest(*rows), start=1):
                yield _CallGroup(channel, number, entries)


def _prove_impossible(group: _CallGroup, journals: Mapping[int, _Journal]) -> str | None:
    """Finds a rank that needs a call which a finished rank never made, or others made otherwise."""
    stuck = [
        rank
        for rank, entry in group.present.items()
        if entry.needed and not journals[rank].finished and _needs_partners(entry)
    ]
    if not stuck:
        return None
    waits = f"Rank {stuck[0]} waits for {group.title}"
    for rank in group.absent:
        if (journal := journals.get(rank)) and journal.finished and journal.alone:
            return f"{waits}, but rank {rank} has finished without issuing it."
    calls = [entry.issued for entry in group.entries if entry]
    aspect = None if group.absent else find_disagreement(calls)
    if aspect == "root" or (aspect == "kind" and {call.kind for call in calls} != _CAN_MEET):
        return f"{waits}, which cannot complete: the ranks disagree on its {aspect}."
    return None


def _needs_partners(entry: _Entry) -> bool:
    """Whether the call needs other ranks to complete. One with no elements may not."""
    return entry.blocking or entry.issued.dtype is not None or entry.issued.kind == "barrier"


def _prove_cycle(groups: list[_CallGroup], journals: Mapping[int, _Journal]) -> str | None:
    """Describes the waits if every rank has finished, or waits for a call that another owes."""
    waits: dict[int, _CallGroup] = {}
    for group in groups:
        for rank, entry in group.present.items():
            if entry.blocking and group.absent:
                waits[rank] = group
    awaited = {rank for group in waits.values() for rank in group.absent}
    cannot_act = all(
        journal.alone and (journal.finished or rank in waits) for rank, journal in journals.items()
    )
    if not waits or not cannot_act or not awaited <= journals.keys():
        return None
    steps = [
        f"rank {rank} waits for rank {group.absent[0]} to issue {group.title}"
        for rank, group in sorted(waits.items())
    ]
    return f"The ranks wait for each other: {'; '.join(steps)}."


def _describe_rank(journal: _Journal, titles: Mapping[int, str]) -> str:
    entries = list(journal.entries.values())
    if not entries:
        return "has finished with no collective" if journal.finished else "has issued no collective"
    entry = next((entry for entry in entries if entry.state in _INSIDE), entries[-1])
    if journal.finished:
        state = "has finished, after"
    elif entry.state in _INSIDE:
        state = "is in"
    elif entry.state == "failed":
        state = "failed in"
    elif entry.state == "waited" and entry.on_cpu:
        state = "is past"
    else:
        state = "last launched"
    title = f"{titles[id(entry)]}: " if id(entry) in titles else ""
    return f"{state} {title}{describe_call(entry.issued)}"
