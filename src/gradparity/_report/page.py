"""The report as HTML: works out what the template draws, and fills it in."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from gradparity._report.heat_map import LEVELS, HeatMap
from gradparity._report.text import headline, summary_rows
from gradparity._report.timeline import lay_out_timeline
from gradparity._wording import counted, name_ranks, runs_of

if TYPE_CHECKING:
    from jinja2 import Template

    from gradparity._report.report import Report

_MOST_STEP_LABELS = 10
_MOST_DOTS = 60
# Of the loss's size. On a narrower axis, losses that differ by rounding would lie at its two ends.
_NARROWEST_AXIS = 1e-3


def as_fragment(report: Report) -> str:
    return _render(report, standalone=False)


def as_page(report: Report) -> str:
    return _render(report, standalone=True)


def _render(report: Report, *, standalone: bool) -> str:
    return _template().render(
        standalone=standalone,
        report=report,
        headline=headline(report),
        facts=summary_rows(report),
        heat_map=HeatMap(report.comparisons, report.findings),
        levels=LEVELS,
        chart=_loss_chart(report),
        timeline=lay_out_timeline(report.sharding, report.collectives),
        peaks=_memory_peaks(report),
    )


@functools.cache
def _template() -> Template:
    import jinja2  # here, since no rank needs it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradparity", "_report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, name_ranks=name_ranks)
    environment.tests.update(finite=math.isfinite)
    return environment.get_template("page.html.jinja")


def _memory_peaks(report: Report) -> dict[str, dict[int, int]]:
    """By phase and rank, over all steps."""
    peaks: dict[str, dict[int, int]] = {}
    for rank, events in enumerate(report.memory):
        for event in events:
            by_rank = peaks.setdefault(event.phase, {})
            by_rank[rank] = max(by_rank.get(rank, event.peak_bytes), event.peak_bytes)
    return peaks


@dataclass(frozen=True)
class _LossChart:
    curves: dict[str, list[float]]
    steps: int
    low: float
    high: float
    caption: str

    left = 84
    right = 620
    top = 12
    bottom = 160
    most_dots = _MOST_DOTS

    def x(self, step: int) -> float:
        share = step / (self.steps - 1) if self.steps > 1 else 0.5
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        span = self.high / 2 - self.low / 2  # in halves, which cannot overflow
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return round(self.bottom - share * (self.bottom - self.top), 1)

    @property
    def loss_ticks(self) -> list[float]:
        return list(dict.fromkeys([self.low, self.low / 2 + self.high / 2, self.high]))

    @property
    def step_ticks(self) -> range:
        return range(0, self.steps, math.ceil(self.steps / _MOST_STEP_LABELS))

    @staticmethod
    def finite_runs(values: Sequence[float]) -> list[list[int]]:
        runs = groupby(range(len(values)), lambda step: math.isfinite(values[step]))
        return [list(steps) for is_finite, steps in runs if is_finite]


def _loss_chart(report: Report) -> _LossChart | None:
    # The reference comes first and is drawn wider, since the ranks' curve normally lies on it.
    curves = {"reference": report.reference_losses, "ranks": report.losses}
    finite = [value for values in curves.values() for value in values if math.isfinite(value)]
    if not finite:
        return None
    middle = min(finite) / 2 + max(finite) / 2
    reach = abs(middle) * _NARROWEST_AXIS
    ends = [*finite, *filter(math.isfinite, (middle - reach, middle + reach))]
    alone = ["The check ended in its first step."] * (len(report.losses) == 1 < report.steps)
    caption = " ".join([*alone, _largest_gap(report), *_gaps_in(curves)])
    return _LossChart(curves, len(report.losses), low=min(ends), high=max(ends), caption=caption)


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
