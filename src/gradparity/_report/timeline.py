"""Lays out each rank's events in a step: its phases, its collectives and its unsharded units."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from gradparity._record.events import CollectiveEvent, ShardingEvent
from gradparity._wording import name_dtype, name_ranks

Event = ShardingEvent | CollectiveEvent
_ByRank = list[list[Event]]

_MOST_EVENTS = 6_000
_MOST_STEPS = 8
_SETUP = -1
_COLOURED_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "send", "recv")
_FULL_WIDTH = 880
_NARROWEST_SLOT = 5.0
_WIDEST_SLOT = 90.0
_LANE = 18
_MOST_FULL_LANES = 6
_LETTER_WIDTH = 6.2


@dataclass(frozen=True)
class Bar:
    classes: str
    name: str
    title: str
    x: float
    y: float
    width: float
    height: float = _LANE
    waited_x: float | None = None

    @property
    def label(self) -> str:
        """The name, without as many leading parts as do not fit. Its end tells units apart."""
        text = self.name if self.height == _LANE else ""
        while text and (len(text) + 0.5) * _LETTER_WIDTH > self.width:
            text = text.partition(".")[2]
        return text


@dataclass(frozen=True)
class Track:
    """One rank in one step. It shows the first `shown` of its `count` events."""

    bars: Sequence[Bar]
    width: float
    height: float
    shown: int
    count: int


@dataclass(frozen=True)
class Timeline:
    steps: dict[str, list[Track]]
    left_out: int
    legend: list[tuple[str, str]]


@dataclass
class _Stay:
    """A unit's time unsharded, in slots. It may begin before the step, or outlast it."""

    module: str
    start: int
    stop: int
    prefetch: bool = False


def lay_out_timeline(
    sharding: Sequence[Sequence[ShardingEvent]], collectives: Sequence[Sequence[CollectiveEvent]]
) -> Timeline:
    steps: dict[int, _ByRank] = {}
    for rank, (units, calls) in enumerate(zip(sharding, collectives, strict=True)):
        events: list[Event] = [*units, *calls]
        for event in sorted(events, key=lambda event: event.index):
            step = _SETUP if event.step is None else event.step
            if step not in steps:
                steps[step] = [[] for _ in sharding]
            steps[step][rank].append(event)
    shown = {}
    for step in _choose(steps):
        title = "setup" if step == _SETUP else f"step {step}"
        shown[title] = _tracks(steps[step])
    legend = _legend(list(chain(*sharding)), list(chain(*collectives)))
    return Timeline(shown, len(steps) - len(shown), legend)


def _choose(steps: dict[int, _ByRank]) -> list[int]:
    """The last step, where a failure is, and as many of the first as there is room for."""
    if not steps:
        return []
    *earlier, last = sorted(steps)
    chosen = [last]
    room = _MOST_EVENTS - _count(steps[last])
    for step in earlier[: _MOST_STEPS - 1]:
        if _count(steps[step]) <= room:
            chosen.append(step)
            room -= _count(steps[step])
    return sorted(chosen)


def _count(by_rank: _ByRank) -> int:
    return sum(map(len, by_rank))


def _legend(
    sharding: Sequence[ShardingEvent], collectives: Sequence[CollectiveEvent]
) -> list[tuple[str, str]]:
    entries = [(_colour(kind), kind) for kind in dict.fromkeys(e.kind for e in collectives)]
    if any(event.waited_at is not None for event in collectives):
        entries.append(("wait", "until it is waited for"))
    if sharding:
        entries.append(("unit", "unsharded"))
    if any(event.prefetch for event in sharding):
        entries.append(("unit prefetch", "unsharded by a prefetch"))
    return entries


def _colour(kind: str) -> str:
    return f"kind{_COLOURED_KINDS.index(kind)}" if kind in _COLOURED_KINDS else "kind-other"


def _tracks(by_rank: _ByRank) -> list[Track]:
    """A track for each rank. All have slots of one width, so that equal ranks line up."""
    most = max(_MOST_EVENTS // len(by_rank), 1)
    slots = max(len(_slots(events[:most])) for events in by_rank)
    width = min(max(_FULL_WIDTH / slots, _NARROWEST_SLOT), _WIDEST_SLOT)
    return [_track(events[:most], len(events), width) for events in by_rank]


def _track(events: Sequence[Event], count: int, width: float) -> Track:
    slots = _slots(events)
    collectives = [event for event in events if isinstance(event, CollectiveEvent)]
    lanes = _lanes(_stays(events, slots))
    top = _LANE * (2 if collectives else 1)
    bars = [
        *_phases(events, slots, width),
        *(_collective(event, slots, width) for event in collectives),
        *_units(lanes, width, top),
    ]
    height = top + _LANE * min(len(lanes), _MOST_FULL_LANES)
    return Track(bars, len(slots) * width, height, shown=len(events), count=count)


def _slots(events: Sequence[Event]) -> dict[int, int]:
    """The place of each reading of the rank's clock."""
    waits = (event.waited_at for event in events if isinstance(event, CollectiveEvent))
    readings = {event.index for event in events} | {wait for wait in waits if wait is not None}
    return {reading: slot for slot, reading in enumerate(sorted(readings))}


def _phases(events: Sequence[Event], slots: dict[int, int], width: float) -> Iterator[Bar]:
    starts = [(phase, slots[next(run).index]) for phase, run in groupby(events, lambda e: e.phase)]
    stops = [start for _, start in starts[1:]] + [len(slots)]
    for (phase, start), stop in zip(starts, stops, strict=False):
        yield Bar("phase", phase, phase, x=start * width, y=0, width=(stop - start) * width)


def _collective(event: CollectiveEvent, slots: dict[int, int], width: float) -> Bar:
    return Bar(
        _colour(event.kind),
        event.kind,
        _describe(event),
        x=slots[event.index] * width,
        y=_LANE,
        width=width,
        waited_x=None if event.waited_at is None else (slots[event.waited_at] + 0.5) * width,
    )


def _describe(event: CollectiveEvent) -> str:
    parts = [f"{event.kind} ({event.op})" if event.op else event.kind]
    if event.dtype is not None:
        parts.append(f"{name_dtype(event.dtype)}, {event.in_bytes:,} → {event.out_bytes:,} bytes")
    if event.ranks:
        parts.append(name_ranks(event.ranks))
    if event.peer is not None:
        parts.append(f"peer {event.peer}")
    if event.module is not None:
        parts.append(f"in {event.module or 'the root'}")
    return "\n".join(filter(None, [*parts, event.source]))


def _stays(events: Sequence[Event], slots: dict[int, int]) -> list[_Stay]:
    stays: list[_Stay] = []
    live: dict[str, _Stay] = {}
    for event in events:
        if not isinstance(event, ShardingEvent):
            continue
        slot = slots[event.index]
        if event.kind == "unshard":
            live[event.module] = _Stay(event.module, slot, len(slots), event.prefetch)
            stays.append(live[event.module])
        elif event.module in live:
            live.pop(event.module).stop = slot + 1
        else:
            stays.append(_Stay(event.module, 0, slot + 1))
    return sorted(stays, key=lambda stay: stay.start)


def _lanes(stays: Iterable[_Stay]) -> list[list[_Stay]]:
    """Puts each stay into the first lane that is free when it starts."""
    lanes: list[list[_Stay]] = []
    for stay in stays:
        free = next((lane for lane in lanes if lane[-1].stop <= stay.start), None)
        if free is None:
            lanes.append([stay])
        else:
            free.append(stay)
    return lanes


def _units(lanes: Sequence[Sequence[_Stay]], width: float, top: int) -> Iterator[Bar]:
    """The bars of the stays. With many lanes they get thinner, and so lose their labels."""
    height = _LANE * _MOST_FULL_LANES / max(len(lanes), _MOST_FULL_LANES)
    for number, lane in enumerate(lanes):
        for stay in lane:
            name = stay.module or "root"
            yield Bar(
                "unit prefetch" if stay.prefetch else "unit",
                name,
                f"{name}, {'prefetched' if stay.prefetch else 'unsharded'}",
                x=stay.start * width,
                y=top + number * height,
                width=(stay.stop - stay.start) * width,
                height=height,
            )
