"""The report as text that fits one screen."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING

from gradparity._diagnosis.advice import ADVICE
from gradparity._findings import Comparison, Finding, Sharpness
from gradparity._wording import counted, name_ranks, some

if TYPE_CHECKING:
    from gradparity._report.report import Report

_WIDTH = 96


def as_text(report: Report) -> str:
    rows = failure_rows(report) if report.findings else success_rows(report)
    rows += [("note", note) for note in report.notes]
    return "\n".join([headline(report), *(_row(label, text) for label, text in rows)])


def headline(report: Report) -> str:
    if report.passed:
        return f"Parity holds over {counted(report.steps, 'step')}."
    first = report.findings[0]
    where = f"{first.name}, on {name_ranks(first.ranks)}" if first.ranks else first.name
    return f"Parity fails in the {first.stage} stage of step {first.step}: {where}."


def failure_rows(report: Report) -> list[tuple[str, str]]:
    first, *others = report.findings
    rows = [("cause", f"{first.cause}: {first.detail}" if first.detail else first.cause)]
    if math.isfinite(first.error):
        rows.append(("error", _against(first)))
    if others:
        rows.append(("others", _others(others)))
    if report.origin is not None:
        rows.append(("origin", report.origin.detail))
    rows.append(("try", ADVICE.get(first.cause, ADVICE["unknown"])))
    return [*rows, *_circumstances(report)]


def success_rows(report: Report) -> list[tuple[str, str]]:
    stages = ", ".join(dict.fromkeys(comparison.stage for comparison in report.comparisons))
    rows = [("compared", f"{counted(len(report.comparisons), 'tensor')}, in {stages}")]
    worst = report.worst
    if worst is not None and worst.error:
        where = f"{worst.name}, {worst.stage} stage of step {worst.step}"
        rows.append(("worst", f"{_against(worst)} ({where})"))
    else:
        rows.append(("worst", "no error at all: equal to the bit"))
    if report.sharpness is not None:
        rows.append(("sharpness", _sharpness(report.sharpness)))
    rows.append(("losses", some((f"{loss:.6g}" for loss in report.losses), 8)))
    return [*rows, *_circumstances(report)]


def _against(judged: Finding | Comparison) -> str:
    if not judged.tolerance:
        return f"{judged.error:.3g}, where the tolerance is 0: the values must be equal"
    unit = "last places" if judged.stage == "update" else "relative"
    return f"{judged.error:.3g} against a tolerance of {judged.tolerance:.3g} ({unit})"


def _others(findings: list[Finding]) -> str:
    by_cause: dict[str, list[str]] = {}
    for finding in findings:
        by_cause.setdefault(finding.cause, []).append(finding.name)
    groups = [f"{len(names)} {cause} ({some(names, 2)})" for cause, names in by_cause.items()]
    verb = "fails" if len(findings) == 1 else "fail"
    return f"{counted(len(findings), 'other tensor')} {verb}: {'; '.join(groups)}"


def _sharpness(sharpness: Sharpness) -> str:
    text = f"gradients off by a factor of 1 ± {sharpness.best:.1g} would have failed"
    if f"{sharpness.worst:.1g}" == f"{sharpness.best:.1g}":
        return f"{text}, even in the bluntest tensor ({sharpness.bluntest})"
    return f"{text}; in the bluntest tensor ({sharpness.bluntest}), 1 ± {sharpness.worst:.1g}"


def _circumstances(report: Report) -> list[tuple[str, str]]:
    mesh = " × ".join(f"{axis}={size}" for axis, size in report.mesh.items())
    machine = f"{report.environment.get('device')}, torch {report.environment.get('torch')}"
    return [("ranks", f"{mesh} on {machine}"), ("inputs", report.inputs)]


def _row(label: str, text: str) -> str:
    indent = " " * 13
    lines = [
        line
        for paragraph in text.splitlines()
        for line in textwrap.wrap(
            paragraph, _WIDTH - len(indent), break_long_words=False, break_on_hyphens=False
        )
    ]
    return f"  {label:11}" + f"\n{indent}".join(lines)
