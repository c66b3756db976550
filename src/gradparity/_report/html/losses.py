"""The loss of the ranks and of the reference, by step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from gradparity._report.html.markup import Html, legend, section, tag
from gradparity._wording import runs_of

if TYPE_CHECKING:
    from gradparity._report.report import Report

_WIDTH, _HEIGHT = 640, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 620, 12, 160
_MOST_STEP_LABELS = 10
_MOST_DOTS = 60


class _Axes:
    def __init__(self, steps: int, values: Sequence[float]) -> None:
        self.steps, self.low, self.high = steps, min(values), max(values)

    def x(self, step: int) -> float:
        share = step / (self.steps - 1) if self.steps > 1 else 0.5
        return _LEFT + share * (_RIGHT - _LEFT)

    def y(self, value: float) -> float:
        span = self.high / 2 - self.low / 2  # in halves, which cannot overflow
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return _BOTTOM - share * (_BOTTOM - _TOP)


def loss_curves(report: Report) -> Html:
    curves = {"reference": report.reference_losses, "ranks": report.losses}
    finite = [value for values in curves.values() for value in values if math.isfinite(value)]
    if not finite:
        return Html()
    axes = _Axes(len(report.losses), finite)
    marks = (mark for side, values in curves.items() for mark in _curve(axes, side, values))
    size = {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "role": "img", "aria_label": "Loss by step"}
    chart = tag("svg", "chart", *_scales(axes), *marks, **size)
    caption = " ".join([_largest_gap(report), *_gaps_in(curves)])
    return section("Loss by step", caption, legend(*((side, side) for side in curves)), chart)


def _scales(axes: _Axes) -> Iterator[Html]:
    for value in dict.fromkeys([axes.low, axes.low / 2 + axes.high / 2, axes.high]):
        y = axes.y(value)
        yield tag("line", "rule", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        yield tag("text", "", f"{value:.6g}", x=_LEFT - 12, y=y + 4, text_anchor="end")
    for step in range(0, axes.steps, math.ceil(axes.steps / _MOST_STEP_LABELS)):
        yield tag("text", "", step, x=axes.x(step), y=_BOTTOM + 22, text_anchor="middle")


def _curve(axes: _Axes, side: str, values: Sequence[float]) -> Iterator[Html]:
    """The reference is drawn wider, since the ranks' curve normally lies exactly on it."""
    for is_finite, steps in groupby(range(len(values)), lambda s: math.isfinite(values[s])):
        if not is_finite:
            continue
        points = {step: (axes.x(step), axes.y(values[step])) for step in steps}
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points.values())
        yield tag("polyline", side, points=path)
        for step, (x, y) in points.items() if len(points) <= _MOST_DOTS else ():
            title = tag("title", "", f"{side}, step {step}: {values[step]:.9g}")
            yield tag("circle", side, title, cx=x, cy=y, r=6 if side == "reference" else 3)


def _largest_gap(report: Report) -> str:
    pairs = enumerate(zip(report.losses, report.reference_losses, strict=True))
    gaps = {step: abs(got - want) for step, (got, want) in pairs if math.isfinite(got - want)}
    if not gaps:
        return "No step has a finite loss on both sides."
    # The ranks' mean is kept in float64, but was judged in the loss's own dtype.
    gaps |= {c.step: 0.0 for c in report.comparisons if c.stage == "loss" and not c.error}
    step = max(gaps, key=gaps.__getitem__)
    if not gaps[step]:
        return "The curves coincide."
    return f"The curves are at most {gaps[step]:.2g} apart, at step {step}."


def _gaps_in(curves: dict[str, list[float]]) -> Iterator[str]:
    for side, values in curves.items():
        if steps := [step for step, value in enumerate(values) if not math.isfinite(value)]:
            yield f"No finite loss from the {side} at step {runs_of(steps)}."
