"""Lays out error ÷ tolerance by tensor, stage and step, in a grid of bounded size."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from gradparity._findings import STAGES, Comparison, Finding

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
        fitting = (f"level{n}" for n, top in enumerate(LEVELS) if self.ratio <= top)
        return next(fitting, "failed") if self.cause is None else "failed"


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
    members: Sequence["Line"] = ()

    @property
    def fails(self) -> bool:
        return any(cell.cause is not None for cell in self.cells.values())


class HeatMap:
    """Where there are too many steps for a column each, a cell is the worst of several."""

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
        return [(_LOSS, [_LOSS])] * (_LOSS in self.rows) + [
            (_label(run[0][0], run[-1][0]), [name for _, names in run for name in names])
            for run in runs
        ]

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
    (parent, _, _) = first.rpartition(".")
    (other_parent, _, leaf) = last.rpartition(".")
    return f"{first} … {leaf if parent == other_parent else last}"
