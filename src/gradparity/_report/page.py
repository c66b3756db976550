"""The report as HTML: works out what the template draws, such as the heat map, and fills it in."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from gradparity._findings import STAGES, Comparison, Finding
from gradparity._report.text import headline, summary_rows
from gradparity._report.timeline import lay_out_timeline
from gradparity._wording import counted, name_ranks, runs_of

if TYPE_CHECKING:
    from jinja2 import Template

    from gradparity._report.report import Report

_MOST_STEP_LABELS = 10
# Relative to the loss. On a narrower axis, losses that differ by rounding would lie far apart.
_NARROWEST_AXIS = 1e-3

LEVELS = (0.0, 0.01, 0.1, 0.5, 1.0)
"""The highest ratio of each shade."""

_LOSS = "loss"
_MOST_COLUMNS = 39
_MOST_CELLS = 16_000
_MOST_GROUPS = 24
_MOST_ROWS_UNFOLDED = 48
_NARROWEST_NAME = 28
_WIDEST_NAME = 72
_NUMBERED_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")


def as_html(report: Report, *, standalone: bool) -> str:
    """A whole page if `standalone`, and otherwise a fragment for a notebook."""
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
    """The highest peak of any step, by phase and rank."""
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
    most_dots = 60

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
    caption = " ".join([_largest_gap(report), *_non_finite_steps(curves)])
    if len(report.losses) == 1 and report.steps > 1:
        caption = f"The check ended in its first step. {caption}"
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


def _non_finite_steps(curves: dict[str, list[float]]) -> Iterator[str]:
    for side, values in curves.items():
        if steps := [step for step, value in enumerate(values) if not math.isfinite(value)]:
            yield f"No finite loss from the {side} at step {runs_of(steps)}."


@dataclass(frozen=True)
class Cell:
    name: str
    stage: str
    step: int
    ratio: float
    cause: str | None = None
    """Set if the tensor fails, which it can do within its tolerance, as when replicas differ."""

    @property
    def shade(self) -> str:
        if self.cause is None:
            for level, top in enumerate(LEVELS):
                if self.ratio <= top:
                    return f"level{level}"
        return "failed"


@dataclass(frozen=True)
class Column:
    stage: str
    steps: range


Row = dict[Column, Cell]


@dataclass(frozen=True)
class Line:
    """A tensor, or the worst of a group of them."""

    label: str
    cells: Row
    members: Sequence[Line] = ()

    @property
    def fails(self) -> bool:
        return any(cell.cause is not None for cell in self.cells.values())


class HeatMap:
    """Error ÷ tolerance, with a row for each tensor and a column for each stage and step.

    Where there are too many steps for a column each, a cell is the worst of several.
    """

    def __init__(self, comparisons: Sequence[Comparison], findings: Sequence[Finding]) -> None:
        cells = list(_cells(comparisons, findings))
        names = sorted(dict.fromkeys(cell.name for cell in cells), key=lambda n: n != _LOSS)
        stages = {cell.stage for cell in cells}
        steps = 1 + max((cell.step for cell in cells), default=0)
        room = min(_MOST_COLUMNS, _MOST_CELLS // max(len(names), 1))
        self.steps_per_column = math.ceil(steps / max(room // max(len(stages), 1), 1))
        self.rows: dict[str, Row] = {name: {} for name in names}
        for cell in cells:
            _keep_worst(self.rows[cell.name], self._column(cell, steps), cell)
        self.columns = sorted({c for row in self.rows.values() for c in row}, key=_column_order)

    @property
    def is_folded(self) -> bool:
        return len(self.rows) > _MOST_ROWS_UNFOLDED

    @property
    def name_width(self) -> int:
        return min(max(_NARROWEST_NAME, *map(len, self.rows)), _WIDEST_NAME)

    @property
    def stages(self) -> list[tuple[str, list[Column]]]:
        return [(stage, list(run)) for stage, run in groupby(self.columns, lambda c: c.stage)]

    def lines(self) -> Iterator[Line]:
        groups = self._groups() if self.is_folded else [(name, [name]) for name in self.rows]
        for label, names in groups:
            members = [Line(name, self.rows[name]) for name in names]
            if len(members) == 1:
                yield members[0]
            else:
                yield Line(f"{label} ({len(names)})", self._worst(names), members)

    def _worst(self, names: Iterable[str]) -> Row:
        merged: Row = {}
        for name in names:
            for column, cell in self.rows[name].items():
                _keep_worst(merged, column, cell)
        return merged

    def _groups(self) -> list[tuple[str, list[str]]]:
        """The names in a few labelled runs, which do not cut through a numbered block."""
        tensors = (name for name in self.rows if name != _LOSS)
        blocks = [(block, list(names)) for block, names in groupby(tensors, _block)]
        size = math.ceil(len(blocks) / _MOST_GROUPS)
        runs = [blocks[start : start + size] for start in range(0, len(blocks), size)]
        groups = [(_LOSS, [_LOSS])] if _LOSS in self.rows else []
        for run in runs:
            label = _label(run[0][0], run[-1][0])
            groups.append((label, [name for _, names in run for name in names]))
        return groups

    def _column(self, cell: Cell, steps: int) -> Column:
        start = cell.step - cell.step % self.steps_per_column
        return Column(cell.stage, range(start, min(start + self.steps_per_column, steps)))


def _cells(comparisons: Sequence[Comparison], findings: Sequence[Finding]) -> Iterator[Cell]:
    for c in comparisons:
        yield Cell(c.name, c.stage, c.step, c.ratio)
    for f in findings:
        ratio = Comparison(f.stage, f.step, f.name, f.error, f.tolerance, "").ratio
        yield Cell(f.name, f.stage, f.step, ratio, f.cause)


def _column_order(column: Column) -> tuple[int, str, int]:
    place = STAGES.index(column.stage) if column.stage in STAGES else len(STAGES)
    return place, column.stage, column.steps.start


def _keep_worst(row: Row, column: Column, cell: Cell) -> None:
    row[column] = max(row.get(column, cell), cell, key=lambda c: (c.cause is not None, c.ratio))


def _block(name: str) -> str:
    """`layers.3` for `layers.3.mlp.weight`. A name with no number is its own block."""
    found = _NUMBERED_BLOCK.match(name)
    return found[0] if found else name


def _label(first: str, last: str) -> str:
    if first == last:
        return first
    parent, _, _ = first.rpartition(".")
    other_parent, _, leaf = last.rpartition(".")
    return f"{first} … {leaf if parent == other_parent else last}"
