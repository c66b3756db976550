"""Each rank's sharding events and collectives, one step at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gradparity._report.html.markup import Html, fold, legend, section, tag
from gradparity._report.html.track import Event, colour_of, draw_track, slot_width
from gradparity._wording import counted

if TYPE_CHECKING:
    from gradparity._report.report import Report

_TITLE = "Sharding and collectives"
_MOST_EVENTS = 6_000
_MOST_STEPS = 8
_SETUP = -1

_ByRank = list[list[Event]]


def timeline(report: Report) -> Html:
    steps = _by_step(report)
    if not steps:
        advice = 'None were recorded. Pass probes=["sharding", "collectives"] to record them.'
        return section(_TITLE, advice)
    shown = _choose(steps)
    caption = "In each rank's own order, not to the scale of time. Point at a mark for more."
    if left_out := len(steps) - len(shown):
        caption += f" Left out for size: {counted(left_out, 'step')}, which the JSON has."
    folds = (_step(step, steps[step], is_open=step == shown[-1]) for step in shown)
    return section(_TITLE, caption, _legend(report), *folds)


def _by_step(report: Report) -> dict[int, _ByRank]:
    steps: dict[int, _ByRank] = {}
    for rank, recorded in enumerate(zip(report.sharding, report.collectives, strict=True)):
        events: list[Event] = [*recorded[0], *recorded[1]]
        for event in sorted(events, key=lambda event: event.index):
            step = _SETUP if event.step is None else event.step
            if step not in steps:
                steps[step] = [[] for _ in report.sharding]
            steps[step][rank].append(event)
    return steps


def _choose(steps: dict[int, _ByRank]) -> list[int]:
    """The last step, where a failure is, and as many of the first as there is room for."""
    *earlier, last = sorted(steps)
    chosen, room = [last], _MOST_EVENTS - _count(steps[last])
    for step in earlier[: _MOST_STEPS - 1]:
        if _count(steps[step]) <= room:
            chosen.append(step)
            room -= _count(steps[step])
    return sorted(chosen)


def _count(by_rank: _ByRank) -> int:
    return sum(map(len, by_rank))


def _step(step: int, by_rank: _ByRank, *, is_open: bool) -> Html:
    title = f"{'setup' if step == _SETUP else f'step {step}'}: {counted(_count(by_rank), 'event')}"
    return fold(
        title, tag("div", "scroll", tag("div", "tracks", *_tracks(by_rank))), is_open=is_open
    )


def _tracks(by_rank: _ByRank) -> Iterator[Html]:
    most = max(_MOST_EVENTS // len(by_rank), 1)
    width = slot_width(events[:most] for events in by_rank)
    for rank, events in enumerate(by_rank):
        remark = f": the first {most:,} of {len(events):,} events" if len(events) > most else ""
        yield tag("div", "rank", f"rank {rank}{remark if events else ': no events'}")
        if events:
            yield draw_track(events[:most], width)


def _legend(report: Report) -> Html:
    kinds = dict.fromkeys(event.kind for events in report.collectives for event in events)
    entries = [(colour_of(kind), kind) for kind in kinds]
    if any(event.waited_at is not None for events in report.collectives for event in events):
        entries.append(("wait", "until it is waited for"))
    if any(report.sharding):
        entries.append(("unit", "unsharded"))
    if any(event.prefetch for events in report.sharding for event in events):
        entries.append(("unit prefetch", "unsharded by a prefetch"))
    return legend(*entries)
