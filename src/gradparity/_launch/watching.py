"""Waits for the ranks that the launcher started, and explains it when they do not deliver."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from gradparity._errors import WorkerError
from gradparity._launch import failures
from gradparity._launch.contract import Job
from gradparity._launch.folders import Folders, is_full
from gradparity._launch.link import Link
from gradparity._launch.parcels import unpack
from gradparity._launch.processes import Ends, Process
from gradparity._launch.rank_warnings import describe_warnings
from gradparity._launch.shipping import collect
from gradparity._wording import name_ranks

_POLL_SECONDS = 0.1
# How long a failure that lies ahead is held back, for the other ranks to complete the round.
_STRAGGLER_SECONDS = 5.0
_STACK_SECONDS = 2.0


class WatchedRanks:
    def __init__(self, job: Job, folders: Folders, muted: bool) -> None:
        self._job = job
        self._folders = folders
        self._muted = muted
        self._links: list[Link] = []
        self._news = threading.Event()

    def add(self, order: bytes, start: Callable[[Ends], Process]) -> None:
        self._links.append(Link(len(self._links), order, start, self._on_news, self._muted))

    def gather(self) -> list[Any]:
        __tracebackhide__ = True
        self._wait()
        if silent := [link.rank for link in self._links if not link.inbox]:
            raise self._error(f"The program on {name_ranks(silent)} returned too early.")
        parcels = collect([link.take() for link in self._links], self._folders.depot)
        return [unpack(parcel) for parcel in parcels]

    def finish(self) -> None:
        __tracebackhide__ = True
        self._wait()
        while any(link.inbox for link in self._links):
            self.gather()
            self._wait()

    def stop(self) -> None:
        # All at once: a rank that outlived a peer would log errors about it.
        self._kill()
        with ExitStack() as closing:
            while self._links:
                closing.callback(self._links.pop().close)

    def _kill(self) -> None:
        for link in tuple(self._links):
            link.process.kill()

    def _on_news(self) -> None:
        """Called by the links' threads."""
        if sum(link.is_done for link in tuple(self._links)) == self._job.layout.world_size:
            self._kill()  # They can be dying while the caller judges their last messages.
        self._news.set()

    def _wait(self) -> None:
        """Returns when each rank has a message waiting, or has returned."""
        __tracebackhide__ = True
        state, since = None, 0.0
        while awaited := self._awaited():
            # A rank that runs ahead is no sign of life from the one that is awaited.
            if state != (now := [(link.rank, link.is_ready) for link in awaited]):
                state, since = now, time.monotonic()
            self._raise_if_stuck(awaited, time.monotonic() - since)
            # An exit code follows the end of a channel closely, and brings no news of its own.
            self._news.wait(0.005 if any(link.is_cut for link in awaited) else _POLL_SECONDS)

    def _awaited(self) -> list[Link]:
        self._news.clear()
        for link in self._links:
            link.refresh()
        return [link for link in self._links if not (link.is_done or link.inbox)]

    def _raise_if_stuck(self, awaited: list[Link], idle: float) -> None:
        __tracebackhide__ = True
        timeout, monitor = self._job.options.timeout, self._job.monitor
        if any(link.has_failed for link in self._links):
            # The failure is read first: it follows a message that may have arrived just now.
            is_final = any(link.has_failed and not link.inbox for link in awaited)
            if is_final or idle > min(timeout, _STRAGGLER_SECONDS):
                raise self._error(self._first_failure())
            return
        if not all(link.is_ready for link in self._links):
            timeout = max(timeout, failures.START_UP_SECONDS)
        elif monitor and idle > _POLL_SECONDS and (proof := monitor.deadlock(self._folders.run)):
            raise self._error(f"The ranks cannot go on. {proof}", self._stacks())
        if idle > timeout:
            headline = failures.describe_timeout(timeout, (link.rank for link in awaited))
            raise self._error(headline, self._stacks())

    def _first_failure(self) -> str:
        """A death comes before any exception, since it makes the other ranks raise."""
        deadline = time.monotonic() + _STACK_SECONDS
        time.sleep(0.02)
        self._awaited()
        while time.monotonic() < deadline and any(map(_is_dying, self._links)):
            time.sleep(0.005)
            self._awaited()
        if dead := [link for link in self._links if link.death]:
            return failures.paragraphs(*map(self._describe_death, dead[:2]))
        return str(min(link.failure for link in self._links if link.failure))

    def _describe_death(self, link: Link) -> str:
        return failures.paragraphs(
            f"Rank {link.rank} {link.death}",
            failures.describe_stacks({link.rank: self._read_stack(link)}),
            failures.describe_output(link.rank, link.stderr.last_lines()),
        )

    def _stacks(self) -> str:
        # The handler is installed just after the file is made. Until then the signal is fatal.
        asked = [link for link in self._links if self._folders.stack_file(link.rank).exists()]
        for link in asked:
            link.process.request_stack()
        deadline, stacks = time.monotonic() + _STACK_SECONDS, None
        while True:
            time.sleep(0.05)
            earlier, stacks = stacks, {link.rank: self._read_stack(link) for link in asked}
            if (stacks == earlier and all(stacks.values())) or time.monotonic() > deadline:
                return failures.describe_stacks(stacks)

    def _read_stack(self, link: Link) -> str:
        with suppress(OSError):
            return self._folders.stack_file(link.rank).read_text(errors="replace")
        return ""

    def _error(self, *parts: str) -> WorkerError:
        folder, monitor = self._folders.run, self._job.monitor
        activity = monitor.describe(folder) if monitor else ""
        advice = ""
        if folder.exists() and is_full(folder):
            advice = (
                f"The temporary folder {folder.parent} is full. Free some space in it, or point "
                "TMPDIR at another folder."
            )
        return WorkerError(
            failures.paragraphs(*parts, activity, *describe_warnings(folder), advice)
        )


def _is_dying(link: Link) -> bool:
    return link.is_cut and not (link.has_failed or link.is_done)
