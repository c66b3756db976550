"""Error ÷ tolerance, by tensor and step."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from gradparity._report.html.grid import Cell, Column, Grid, Row
from gradparity._report.html.markup import Html, fold, legend, section, tag

if TYPE_CHECKING:
    from gradparity._report.report import Report

_MOST_ROWS_UNFOLDED = 48
_NARROWEST_NAME, _WIDEST_NAME = 28, 72
_LEVELS = (0.0, 0.01, 0.1, 0.5, 1.0)


def heat_map(report: Report) -> Html:
    grid = Grid(report.comparisons, report.findings)
    if not grid.rows:
        return Html()
    caption = "By tensor, stage and step. Point at a cell for its value."
    if grid.steps_per_column > 1:
        caption += f" Each cell is the worst of {grid.steps_per_column} steps."
    if len(grid.rows) > _MOST_ROWS_UNFOLDED:
        caption += (
            f" The {len(grid.rows):,} tensors are folded into groups, each showing its worst."
        )
        lines = list(_folded_lines(grid))
    else:
        lines = [_line(grid, name, row) for name, row in grid.rows.items()]
    levels = ((f"level{i}", f"≤ {top:g}" if top else "equal") for i, top in enumerate(_LEVELS))
    key = legend(*levels, ("failed", "fails"), ("absent", "not compared"))
    letters = min(max(_NARROWEST_NAME, *map(len, grid.rows)), _WIDEST_NAME)
    body = tag("div", "scroll", _header(grid), *lines, style=f"--gp-name:{letters}ch")
    return section("Error ÷ tolerance", caption, key, body)


def _folded_lines(grid: Grid) -> Iterator[Html]:
    """The first group that fails is open."""
    opened = False
    for label, names in grid.groups():
        worst = grid.worst(names)
        if len(names) == 1:
            yield _line(grid, names[0], worst)
            continue
        is_open = not opened and _fails(worst)
        opened |= is_open
        members = (_line(grid, name, grid.rows[name], "member") for name in names)
        yield fold(_line(grid, f"{label} ({len(names)})", worst), *members, is_open=is_open)


def _by_stage(grid: Grid) -> Iterator[tuple[str, Iterator[Column]]]:
    return groupby(grid.columns, lambda column: column.stage)


def _header(grid: Grid) -> Html:
    stages = (
        tag("span", "stage", *map(_step_label, columns), data_stage=stage)
        for stage, columns in _by_stage(grid)
    )
    return tag("span", "line header", tag("span", "name"), *stages)


def _step_label(column: Column) -> Html:
    return tag("i", "step", "" if column.stage == "setup" else column.steps.start)


def _line(grid: Grid, label: str, row: Row, classes: str = "") -> Html:
    stages = (
        tag("span", "stage", *(_cell(row.get(c), label) for c in columns), data_stage=stage)
        for stage, columns in _by_stage(grid)
    )
    name = tag("span", "name failing" if _fails(row) else "name", label)
    return tag("span", f"line {classes}", name, *stages)


def _cell(cell: Cell | None, label: str) -> Html:
    if cell is None:
        return tag("i", "absent")
    where = f"{cell.stage}, step {cell.step}"
    text = f"{where if cell.name == label else f'{cell.name}, {where}'}: {cell.ratio:.2g}"
    if cell.cause is not None:
        return tag("i", "failed", title=f"{text}, {cell.cause}")
    level = next((f"level{i}" for i, top in enumerate(_LEVELS) if cell.ratio <= top), "failed")
    return tag("i", level, title=text)


def _fails(row: Row) -> bool:
    return any(cell.cause is not None for cell in row.values())
