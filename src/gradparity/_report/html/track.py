"""One rank's events in one step: its phases, then its collectives, then its unsharded units."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from gradparity._record.events import CollectiveEvent, ShardingEvent
from gradparity._report.html.markup import Html, tag
from gradparity._wording import name_dtype, name_ranks

Event = ShardingEvent | CollectiveEvent

_COLOURED_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "send", "recv")
_FULL_WIDTH, _NARROWEST_SLOT, _WIDEST_SLOT = 880, 5.0, 90.0
_LANE = 18
_MOST_FULL_LANES = 6
_LETTER_WIDTH = 6.2


@dataclass
class _Stay:
    """A unit's time unsharded, in slots. It may begin before the step, or outlast it."""

    module: str
    start: int
    stop: int
    prefetch: bool = False


def colour_of(kind: str) -> str:
    return f"kind{_COLOURED_KINDS.index(kind)}" if kind in _COLOURED_KINDS else "kind-other"


def slot_width(by_rank: Iterable[Sequence[Event]]) -> float:
    """One width for all ranks, so that those that do the same line up."""
    most = max(len(_slots(events)) for events in by_rank)
    return min(max(_FULL_WIDTH / most, _NARROWEST_SLOT), _WIDEST_SLOT)


def draw_track(events: Sequence[Event], width: float) -> Html:
    slots = _slots(events)
    collectives = [event for event in events if isinstance(event, CollectiveEvent)]
    lanes = _lanes(_stays(events, slots))
    top = _LANE * (2 if collectives else 1)
    marks = [
        *_phases(events, slots, width),
        *(mark for event in collectives for mark in _collective(event, slots, width)),
        *_units(lanes, width, top),
    ]
    height = top + _LANE * min(len(lanes), _MOST_FULL_LANES)
    return tag("svg", "track", *marks, width=len(slots) * width, height=height)


def _slots(events: Sequence[Event]) -> dict[int, int]:
    """The place of each reading of the rank's clock."""
    waits = (event.waited_at for event in events if isinstance(event, CollectiveEvent))
    readings = {event.index for event in events} | {wait for wait in waits if wait is not None}
    return {reading: slot for slot, reading in enumerate(sorted(readings))}


def _phases(events: Sequence[Event], slots: dict[int, int], width: float) -> Iterator[Html]:
    starts = [(phase, slots[next(run).index]) for phase, run in groupby(events, lambda e: e.phase)]
    stops = [start for _, start in starts[1:]] + [len(slots)]
    for (phase, start), stop in zip(starts, stops, strict=True):
        yield _bar("phase", phase, phase, start * width, 0, (stop - start) * width)


def _collective(event: CollectiveEvent, slots: dict[int, int], width: float) -> Iterator[Html]:
    x, middle = slots[event.index] * width, 1.5 * _LANE - 1
    if event.waited_at is not None:
        end = (slots[event.waited_at] + 0.5) * width
        yield tag("path", "wait", d=f"M{x + width - 1:.1f} {middle}H{end:.1f}m0 -4v8")
    yield _bar(colour_of(event.kind), event.kind, _describe(event), x, _LANE, width)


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
    lanes: list[list[_Stay]] = []
    for stay in stays:
        free = next((lane for lane in lanes if lane[-1].stop <= stay.start), None)
        if free is None:
            lanes.append([stay])
        else:
            free.append(stay)
    return lanes


def _units(lanes: Sequence[Sequence[_Stay]], width: float, top: int) -> Iterator[Html]:
    """Many units at once share the height of a few, and so lose their labels."""
    height = _LANE * _MOST_FULL_LANES / max(len(lanes), _MOST_FULL_LANES)
    for number, lane in enumerate(lanes):
        for stay in lane:
            name = stay.module or "root"
            classes, verb = (
                ("unit prefetch", "prefetched") if stay.prefetch else ("unit", "unsharded")
            )
            box = stay.start * width, top + number * height, (stay.stop - stay.start) * width
            yield _bar(classes, name if height == _LANE else "", f"{name}, {verb}", *box, height)


def _bar(
    classes: str, label: str, title: str, x: float, y: float, width: float, height: float = _LANE
) -> Html:
    size = {"width": width - 1, "height": max(height - 2, height / 2, 0.1)}
    parts = [tag("title", "", title), tag("rect", classes, x=x, y=y, rx=2, **size)]
    if label := _cut_to(label, width):
        parts.append(tag("text", "", label, x=x + 2, y=y + 12))
    return tag("g", "", *parts)


def _cut_to(text: str, width: float) -> str:
    """Drops leading parts of a dotted name, whose end tells units apart."""
    while text and len(text) * _LETTER_WIDTH + 3 > width:
        text = text.partition(".")[2]
    return text
