"""Explains a hang from the ranks' journals, and proves a deadlock before the time-out."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from gradparity._record.events import Issued
from gradparity._record.journal import Entry, Journal, journal_paths, keep_journal
from gradparity._record.ledger import (
    Channel,
    CollectiveLedger,
    OpenInboxes,
    describe_call,
    find_disagreement,
    find_seat,
)

# How long all journals must stand still, so that what is under way can arrive. NCCL completes
# unseen by the host, so there only a long silence tells a hang from a mismatch that returned.
_QUIET_SECONDS_ON_CPU = 1.0
_QUIET_SECONDS_ON_CUDA = 10.0

# gloo may run a reduce-scatter as an all-reduce, so that the two can meet and return garbage.
_CAN_MEET = {"all_reduce", "reduce_scatter"}
_INSIDE = ("launching", "waiting")


class CollectiveMonitor:
    """The launcher's `Monitor`."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._journals: dict[int, Journal] = {}
        self._moved_at = 0.0
        self._found_nothing: tuple[float, bool] | None = None

    def __reduce__(self) -> tuple[type[CollectiveMonitor], tuple[()]]:
        return type(self), ()

    def on_rank(self, folder: Path, rank: int) -> AbstractContextManager[None]:
        return keep_journal(folder, rank)

    def deadlock(self, folder: Path) -> str | None:
        self._catch_up(folder)
        quiet = time.monotonic() - self._moved_at
        with_cuda = quiet >= _QUIET_SECONDS_ON_CUDA
        if quiet < _QUIET_SECONDS_ON_CPU or self._found_nothing == (self._moved_at, with_cuda):
            return None
        meetings = [each for each in _find_meetings(self._journals) if each.on_cpu or with_cuda]
        proofs = (_prove_impossible(meeting, self._journals) for meeting in meetings)
        proof = next(filter(None, proofs), None) or _prove_cycle(meetings, self._journals)
        if proof is None:
            self._found_nothing = self._moved_at, with_cuda
        return proof

    def describe(self, folder: Path) -> str:
        self._catch_up(folder)
        journals = self._journals
        if not any(journal.entries for journal in journals.values()):
            return ""
        titles = {
            id(entry): meeting.title
            for meeting in _find_meetings(journals)
            for entry in meeting.entries
            if entry
        }
        lines = [f"rank {rank} {_whereabouts(journals[rank], titles)}" for rank in journals]
        calls = [_calls(journals.get(rank, Journal())) for rank in range(max(journals) + 1)]
        if mismatch := CollectiveLedger().add(calls):
            lines.append(mismatch.detail)
        return "\n".join(lines)

    def _catch_up(self, folder: Path) -> None:
        if folder != self._folder:
            self._folder, self._journals, self._moved_at = folder, {}, time.monotonic()
        for rank, path in journal_paths(folder).items():
            if self._journals.setdefault(rank, Journal()).catch_up(path):
                self._moved_at = time.monotonic()
        self._journals = dict(sorted(self._journals.items()))


@dataclass(frozen=True)
class _Meeting:
    """The calls of one number in a channel, with `None` for each rank that has not come."""

    channel: Channel
    number: int
    entries: tuple[Entry | None, ...]

    @property
    def title(self) -> str:
        return f"call {self.number} in {self.channel}"

    @property
    def present(self) -> dict[int, Entry]:
        pairs = zip(self.channel.ranks, self.entries, strict=True)
        return {rank: entry for rank, entry in pairs if entry}

    @property
    def absent(self) -> list[int]:
        pairs = zip(self.channel.ranks, self.entries, strict=True)
        return [rank for rank, entry in pairs if not entry]

    @property
    def on_cpu(self) -> bool:
        return all(entry.on_cpu for entry in self.present.values())


def _calls(journal: Journal) -> list[Issued]:
    return [entry.issued for entry in journal.entries.values()]


def _find_meetings(journals: Mapping[int, Journal]) -> Iterator[_Meeting]:
    queues: dict[Channel, list[list[Entry]]] = {}
    open_inboxes = OpenInboxes()
    for rank, journal in journals.items():
        for entry in journal.entries.values():
            open_inboxes.note(rank, entry.issued)
            if seat := find_seat(rank, entry.issued):
                channel, position = seat
                queues.setdefault(channel, [[] for _ in channel.ranks])[position].append(entry)
    for channel, rows in queues.items():
        if channel not in open_inboxes:
            for number, entries in enumerate(itertools.zip_longest(*rows), start=1):
                yield _Meeting(channel, number, entries)


def _prove_impossible(meeting: _Meeting, journals: Mapping[int, Journal]) -> str | None:
    """A rank needs a call that a finished rank never made, or that others made differently."""
    stuck = [
        rank
        for rank, entry in meeting.present.items()
        if entry.needed and not journals[rank].finished and _needs_partners(entry)
    ]
    if not stuck:
        return None
    waits = f"Rank {stuck[0]} waits for {meeting.title}"
    for rank in meeting.absent:
        if (journal := journals.get(rank)) and journal.finished and journal.alone:
            return f"{waits}, but rank {rank} has finished without issuing it."
    calls = [entry.issued for entry in meeting.entries if entry]
    aspect = None if meeting.absent else find_disagreement(calls)
    if aspect == "root" or (aspect == "kind" and {call.kind for call in calls} != _CAN_MEET):
        return f"{waits}, which cannot complete: the ranks disagree on its {aspect}."
    return None


def _needs_partners(entry: Entry) -> bool:
    """Whether it cannot have completed alone, as a call with no elements can."""
    return entry.blocking or entry.issued.dtype is not None or entry.issued.kind == "barrier"


def _prove_cycle(meetings: list[_Meeting], journals: Mapping[int, Journal]) -> str | None:
    """Every rank has finished or waits for a call that another has yet to make."""
    waits = {
        rank: meeting
        for meeting in meetings
        for rank, entry in meeting.present.items()
        if entry.blocking and meeting.absent
    }
    awaited = {rank for meeting in waits.values() for rank in meeting.absent}
    cannot_act = all(
        journal.alone and (journal.finished or rank in waits) for rank, journal in journals.items()
    )
    if not waits or not cannot_act or not awaited <= journals.keys():
        return None
    steps = [
        f"rank {rank} waits for rank {meeting.absent[0]} to issue {meeting.title}"
        for rank, meeting in sorted(waits.items())
    ]
    return f"The ranks wait for each other: {'; '.join(steps)}."


def _whereabouts(journal: Journal, titles: Mapping[int, str]) -> str:
    entries = list(journal.entries.values())
    if not entries:
        return "has finished with no collective" if journal.finished else "has issued no collective"
    entry = next((each for each in entries if each.state in _INSIDE), entries[-1])
    if journal.finished:
        state = "has finished, after"
    elif entry.state in _INSIDE:
        state = "is in"
    elif entry.state == "failed":
        state = "failed in"
    else:
        state = "is past" if entry.state == "waited" and entry.on_cpu else "last launched"
    title = f"{titles[id(entry)]}: " if id(entry) in titles else ""
    return f"{state} {title}{describe_call(entry.issued)}"
