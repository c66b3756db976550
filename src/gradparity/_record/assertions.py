"""Assertions over recordings. None of them passes for lack of events."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent

Event = TypeVar("Event")

_KINDS = (
    *("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather"),
    *("monitored_barrier", "recv", "reduce", "reduce_scatter", "scatter", "send"),
)
_PHASES = ("setup", "forward", "backward", "optimizer")
_DIFF_CONTEXT = 3
_MOST_LINES = 20


def assert_same_order(
    actual: Iterable[ShardingEvent | CollectiveEvent],
    expected: Iterable[ShardingEvent | CollectiveEvent],
) -> None:
    """Both recordings hold equal events in the same order, whatever their `step`."""
    __tracebackhide__ = True
    kinds = (ShardingEvent, CollectiveEvent)
    got: list[Any] = [dataclasses.replace(e, step=None) for e in _read(actual, *kinds)]
    want: list[Any] = [dataclasses.replace(e, step=None) for e in _read(expected, *kinds)]
    if got == want:
        return
    pairs = enumerate(zip(got, want, strict=False))
    first = next((at for at, (a, b) in pairs if a != b), min(len(got), len(want)))
    start = max(first - _DIFF_CONTEXT, 0)
    old, new = [[_show(e) for e in side[start : start + _MOST_LINES]] for side in (want, got)]
    diff = [line for line in difflib.ndiff(old, new) if not line.startswith("?")]
    raise AssertionError(
        f"The recordings first differ at event {first} (- expected, {len(want)} events; "
        f"+ actual, {len(got)} events):\n" + "\n".join(diff[:_MOST_LINES])
    )


def assert_collectives(
    events: Iterable[CollectiveEvent],
    kind: str,
    *,
    phase: str | None = None,
    step: int | None = None,
    count: int | None = None,
    dtype: torch.dtype | None = None,
    ranks: Iterable[int] | None = None,
    op: str | None = None,
    in_bytes: int | Sequence[int] | Mapping[str, int] | None = None,
    out_bytes: int | Sequence[int] | Mapping[str, int] | None = None,
) -> None:
    """Selects the events of a `kind`, `phase` and `step`, and checks the rest on each of them.

    Unless `count` is 0, some must be selected. Bytes are one number for all, a sequence with one
    for each event, or a mapping by module, in which case every module in it must appear.
    """
    __tracebackhide__ = True
    recorded = _read(events, CollectiveEvent)
    chosen = _select(recorded, kind, phase, step)
    if (len(chosen) != count) if count is not None else not chosen:
        wanted = "some" if count is None else count
        problem = f"Expected {wanted} {_selection(kind, phase, step)}, but found {len(chosen)}"
        raise _failure(problem, chosen or recorded)
    group = None if ranks is None else tuple(ranks)
    for name, value in {"dtype": dtype, "ranks": group, "op": op}.items():
        if value is not None and (wrong := [e for e in chosen if getattr(e, name) != value]):
            raise _failure(f"Expected {name}={value} on every {kind}, but found", wrong)
    for name, sizes in {"in_bytes": in_bytes, "out_bytes": out_bytes}.items():
        if sizes is not None:
            _assert_bytes(chosen, name, sizes)


def assert_launches_before_waits(
    events: Iterable[CollectiveEvent],
    kind: str | None = None,
    *,
    phase: str | None = None,
    step: int | None = None,
) -> None:
    """In each step, all the selected collectives were launched before any was waited for."""
    __tracebackhide__ = True
    recorded = _read(events, CollectiveEvent)
    chosen = _select(recorded, kind, phase, step)
    if not chosen:
        raise _failure(f"Found no {_selection(kind, phase, step)} among", recorded)
    if unseen := [event for event in chosen if event.waited_at is None]:
        raise _failure(
            "The order is unknown, since no wait was seen for these. Keep recording until they "
            "are waited for. Waits on futures and in DDP's C++ reducer cannot be seen",
            unseen,
        )
    for each in dict.fromkeys(event.step for event in chosen):
        launches = [event for event in chosen if event.step == each]
        first = min(launches, key=lambda event: event.waited_at or 0)
        if late := [event for event in launches if event.index > (first.waited_at or 0)]:
            raise _failure(f"These were launched after the wait for {_show(first)}", late)


def assert_memory_within(events: Iterable[MemoryEvent], budget: int | Mapping[str, int]) -> None:
    """No peak is above `budget`: bytes for every phase, or a mapping from phases to bytes."""
    __tracebackhide__ = True
    recorded = _read(events, MemoryEvent)
    phases = list(dict.fromkeys(event.phase for event in recorded))
    limits = budget if isinstance(budget, Mapping) else dict.fromkeys(phases, budget)
    if not limits:
        raise ValueError("The budget is empty. Give bytes for a phase, as in {'forward': 2**30}.")
    if absent := [phase for phase in limits if phase not in phases]:
        raise AssertionError(f"The budget names {absent}, but only {phases} were recorded.")
    if not any(event.peak_bytes for event in recorded):
        raise AssertionError("No allocation was recorded. Was memory recorded on the right device?")
    lines = [
        f"  {e.phase}{_in_step(e.step)}: {e.peak_bytes:,} bytes at the peak, "
        f"{e.peak_bytes - limits[e.phase]:,} above the budget of {limits[e.phase]:,}"
        for e in recorded
        if e.phase in limits and not e.peak_bytes <= limits[e.phase]
    ]
    if lines:
        raise AssertionError("Memory is over budget:\n" + "\n".join(lines[:_MOST_LINES]))


def _read(events: Iterable[Event], *kinds: type) -> list[Event]:
    __tracebackhide__ = True
    listed = list(events)
    if not listed:
        raise AssertionError(
            "The recording is empty, so it proves nothing. Run the code inside the hook's block, "
            "or name the hook in probes=."
        )
    if strangers := [event for event in listed if not isinstance(event, kinds)]:
        raise TypeError(
            f"Expected one rank's {' or '.join(kind.__name__ for kind in kinds)}s, as in "
            f"report.collectives[0]; got a sequence of {type(strangers[0]).__name__}."
        )
    return listed


def _select(
    events: list[CollectiveEvent], kind: str | None, phase: str | None, step: int | None
) -> list[CollectiveEvent]:
    # With count=0, a misspelt name or a step that no event can have would pass.
    for name, value, known in (("kind", kind, _KINDS), ("phase", phase, _PHASES)):
        if value is not None and value not in known:
            raise ValueError(f"{name} must be one of {', '.join(known)}; got {value!r}.")
    if step is not None and all(e.step is None and e.phase != "setup" for e in events):
        raise ValueError("Only events from probes= have a step. Record each step apart instead.")
    return [
        event
        for event in events
        if kind in (None, event.kind)
        and phase in (None, event.phase)
        and step in (None, event.step)
    ]


def _assert_bytes(
    events: list[CollectiveEvent], name: str, sizes: int | Sequence[int] | Mapping[str, int]
) -> None:
    __tracebackhide__ = True
    got = [getattr(event, name) for event in events]
    want: list[int | None]
    if isinstance(sizes, Mapping):
        if absent := [module for module in sizes if all(e.module != module for e in events)]:
            raise _failure(f"Expected events of the modules {absent}, but found only", events)
        want = [None if e.module is None else sizes.get(e.module) for e in events]
    else:
        want = [sizes] * len(events) if isinstance(sizes, int) else list(sizes)
    if got != want:
        raise _failure(f"Expected {name} of {want}, but found {got}", events)


def _failure(problem: str, events: Sequence[CollectiveEvent]) -> AssertionError:
    lines = [f"  {_show(event)}, at {event.source}" for event in events[:_MOST_LINES]]
    if len(events) > _MOST_LINES:
        lines.append(f"  and {len(events) - _MOST_LINES} more")
    return AssertionError(f"{problem}:\n" + "\n".join(lines))


def _selection(kind: str | None, phase: str | None, step: int | None) -> str:
    return f"{kind or 'collective'}{f' in {phase}' if phase else ''}{_in_step(step)}"


def _in_step(step: int | None) -> str:
    return "" if step is None else f" of step {step}"


def _show(event: ShardingEvent | CollectiveEvent) -> str:
    """Has every field that `==` looks at, so that a diff of these lines hides nothing."""
    text = f"{event.phase}{_in_step(event.step)}: {event.kind}"
    if event.module is not None:
        text += f" {event.module or '(root)'}"
    if isinstance(event, ShardingEvent):
        return f"{text}{' (prefetch)' if event.prefetch else ''} [{', '.join(event.params)}]"
    details = [event.op, event.dtype, None if event.peer is None else f"peer {event.peer}"]
    details += [f"{event.in_bytes} -> {event.out_bytes} bytes", f"ranks {list(event.ranks)}"]
    return f"{text} ({', '.join(str(detail) for detail in details if detail)})"
