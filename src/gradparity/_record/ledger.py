"""Compares the ranks' sequences of collectives."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradparity._record.events import Issued


@dataclass(frozen=True)
class CollectiveMismatch:
    """A collective on which `ranks` disagree. `detail` has a line for each of them."""

    name: str
    ranks: tuple[int, ...]
    detail: str


class Channel(NamedTuple):
    """A queue in which calls meet in order: a group's collectives, or one direction of a pair."""

    group: str
    ranks: tuple[int, ...]  # of a pair: the sender, then the receiver
    tag: int | None = None  # None for collectives

    def __str__(self) -> str:
        if self.tag is None:
            return f"the group of ranks {list(self.ranks)}"
        tag = f" with tag {self.tag}" if self.tag else ""
        return f"the messages from rank {self.ranks[0]} to rank {self.ranks[1]}{tag}"


def find_channel(rank: int, call: Issued) -> tuple[Channel, int] | None:
    """The channel of a call and the rank's position in it, unless its partners are unknown."""
    if rank not in call.ranks:
        return None
    if call.kind not in ("send", "recv"):
        return Channel(call.group, call.ranks), call.ranks.index(rank)
    if call.peer is None:
        return None
    if call.kind == "send":
        return Channel(call.group, (rank, call.peer), call.tag), 0
    return Channel(call.group, (call.peer, rank), call.tag), 1


class WildcardReceives:
    """The channels on which a rank receives from any source.

    Their calls cannot be compared, since it is not known which send each receive took.
    """

    def __init__(self) -> None:
        self._receivers: set[tuple[str, int, int | None]] = set()

    def note(self, rank: int, call: Issued) -> None:
        if call.kind == "recv" and call.peer is None:
            self._receivers.add((call.group, rank, call.tag))

    def __contains__(self, channel: Channel) -> bool:
        return (channel.group, channel.ranks[-1], channel.tag) in self._receivers


class CollectiveLedger:
    """Matches calls as they come in, and keeps only those that still lack a partner."""

    def __init__(self) -> None:
        self._queues: dict[Channel, list[deque[Issued]]] = {}
        self._matched: Counter[Channel] = Counter()
        self._wildcards = WildcardReceives()

    def add(self, issued_by_rank: Sequence[Iterable[Issued]]) -> CollectiveMismatch | None:
        """Takes each rank's new calls, and compares as far as all members of a group have come."""
        for rank, calls in enumerate(issued_by_rank):
            for call in calls:
                self._enqueue(rank, call)
        for channel, queues in self._comparable():
            while all(queues):
                calls = [queue.popleft() for queue in queues]
                self._matched[channel] += 1
                if aspect := find_disagreement(calls):
                    problem = f"The ranks disagree on its {aspect}"
                    return _mismatch(channel, self._matched[channel], calls, problem)
        return None

    def close(self) -> CollectiveMismatch | None:
        """The first call that some of its partners never made."""
        for channel, queues in self._comparable():
            if any(queues) and not all(queues):
                calls = [queue[0] if queue else None for queue in queues]
                number = self._matched[channel] + 1
                return _mismatch(channel, number, calls, "Not every rank issued it")
        return None

    def _enqueue(self, rank: int, call: Issued) -> None:
        self._wildcards.note(rank, call)
        if found := find_channel(rank, call):
            channel, position = found
            if channel not in self._queues:
                self._queues[channel] = [deque() for _ in channel.ranks]
            self._queues[channel][position].append(call)

    def _comparable(self) -> Iterator[tuple[Channel, list[deque[Issued]]]]:
        for channel, queues in self._queues.items():
            if channel not in self._wildcards:
                yield channel, queues


def find_disagreement(calls: Sequence[Issued]) -> str | None:
    """The first aspect in which the calls disagree. They are in the order of `Channel.ranks`."""
    is_pair = calls[0].kind in ("send", "recv")
    if not is_pair and _differ(call.kind for call in calls):
        return "kind"
    if not is_pair and _differ(call.peer for call in calls):
        return "root"
    if _differ(call.dtype for call in calls if call.dtype):
        return "dtype"
    if not _sizes_fit(calls):
        return "size"
    if _differ(call.unit for call in calls if call.unit is not None):
        return "FSDP unit"
    if _differ(call.op for call in calls):
        return "reduce op"
    return None


def describe_call(call: Issued) -> str:
    """Such as `all_reduce (sum) of 4 float32, at train.py:12 in step`."""
    text = f"{call.kind} ({call.op})" if call.op else call.kind
    if call.kind == "all_to_all":
        text += f" sending {list(call.sizes)} and expecting {list(call.expects)} {call.dtype or ''}"
    elif call.dtype:
        text += f" of {' + '.join(map(str, call.sizes))} {call.dtype}"
    if call.peer is not None:
        role = {"send": "to rank", "recv": "from rank"}.get(call.kind, "with root")
        text += f" {role} {call.peer}"
    if call.unit is not None:
        text += f" for {call.unit or 'the root'}"
    return f"{text.rstrip()}, at {call.source}" if call.source else text.rstrip()


def _differ(values: Iterable[object]) -> bool:
    return len(set(values)) > 1


def _sizes_fit(calls: Sequence[Issued]) -> bool:
    if calls[0].kind != "all_to_all":
        return not _differ(call.sizes for call in calls)
    arriving = list(zip(*(call.sizes for call in calls), strict=False))
    return arriving == [call.expects for call in calls]


def _mismatch(
    channel: Channel, number: int, calls: Sequence[Issued | None], problem: str
) -> CollectiveMismatch:
    kind = next(call.kind for call in calls if call)
    lines = [f"Call {number} in {channel}. {problem}:"]
    for rank, call in zip(channel.ranks, calls, strict=True):
        lines.append(f"  rank {rank}: {describe_call(call) if call else 'nothing'}")
    ranks = tuple(sorted(set(channel.ranks)))
    return CollectiveMismatch(f"{kind} {number}", ranks, "\n".join(lines))
