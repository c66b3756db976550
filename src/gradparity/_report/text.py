"""The report as text that fits one screen."""

from __future__ import annotations

import math
import statistics
import textwrap
from typing import TYPE_CHECKING

from gradparity._diagnosis.advice import advice_for
from gradparity._findings import Comparison, Exemption, Finding, Sharpness
from gradparity._wording import counted, name_ranks, runs_of, some

if TYPE_CHECKING:
    from gradparity._report.report import Report

_WIDTH = 96
_LABEL_WIDTH = 11
_MOST_LOSSES = 8
_MOST_EXEMPTIONS = 3
_BY_ELEMENT = ("unknown", "localized", "precision", "replicas_differ")
_RESOLVED_STAGES = {"gradients": ("grad", "after_backward"), "updates": ("update",)}

Row = tuple[str, str]
"""A label and its text."""


def as_text(report: Report) -> str:
    rows = summary_rows(report, _MOST_EXEMPTIONS)
    return "\n".join([headline(report), *(_row(label, text) for label, text in rows)])


def headline(report: Report) -> str:
    if report.findings:
        first = report.findings[0]
        where = f"{first.name}, on {name_ranks(first.ranks)}" if first.ranks else first.name
        if first.stage == "replicas":
            return f"Replicas differ: {where}."
        return f"Parity fails in the {first.stage} stage of step {first.step}: {where}."
    if _is_replica_check(report):
        holds = "No replicas differ"
    else:
        holds = f"Parity holds over {counted(report.steps, 'step')}"
    if not report.caveats:
        return f"{holds}."
    return f"{holds}, with {counted(len(report.caveats), 'caveat')}: {', '.join(report.caveats)}."


def _is_replica_check(report: Report) -> bool:
    """Whether only replicas were compared. A saved report shows that by this key alone."""
    return "replicas" in report.checked


def summary_rows(report: Report, most_exemptions: int | None = None) -> list[Row]:
    caveats = [("caveat", f"{name}: {text}") for name, text in report.caveats.items()]
    rows = _failure_rows(report) + caveats if report.findings else caveats + _success_rows(report)
    shown = report.exemptions[:most_exemptions]
    rows += [("exempt", _exemption(exemption)) for exemption in shown]
    if others := report.exemptions[len(shown) :]:
        kinds = ", ".join(dict.fromkeys(exemption.kind for exemption in others))
        rows.append(("exempt", f"{len(others)} more in report.exemptions: {kinds}"))
    return [*rows, *_circumstances(report), *(("note", note) for note in report.notes)]


def _failure_rows(report: Report) -> list[Row]:
    first, *others = report.findings
    rows = [("cause", f"{first.cause}: {first.detail}" if first.detail else first.cause)]
    # An update's error is that of its worst element, in last places. That number says nothing
    # about a wrong setting, a factor or a lost state.
    if math.isfinite(first.error) and (first.stage != "update" or first.cause in _BY_ELEMENT):
        rows.append(("error", _against(first)))
    if others:
        rows.append(("others", _others(others)))
    if report.origin is not None:
        rows.append(("origin", report.origin.detail))
    rows.append(("try", advice_for(first.stage, first.cause, _parts_of_the_loop(report))))
    return rows


def _parts_of_the_loop(report: Report) -> set[str]:
    """The parts of the training loop that advice may mention."""
    parts = {"micro-batches", "code"}
    if "loss" not in report.checked:  # a program, whose loop may have any of them
        return parts
    # A saved report has the loop only in words. The checker's summary writes them.
    loop = report.checked.get("loop", "")
    return {part for part in parts if part in loop}


def _success_rows(report: Report) -> list[Row]:
    if _is_replica_check(report):
        return []
    stages = ", ".join(dict.fromkeys(comparison.stage for comparison in report.comparisons))
    rows = [
        ("compared", f"{counted(len(report.comparisons), 'tensor')} over all steps, in {stages}")
    ]
    worst = report.worst
    if worst is not None and worst.error:
        where = f"{worst.name}, {worst.stage} stage of step {worst.step}"
        rows.append(("worst", f"{_against(worst)} ({where})"))
    else:
        rows.append(("worst", "no error at all: equal to the bit"))
    if report.sharpness is not None:
        rows.append(("sharpness", _sharpness(report.sharpness)))
    hidden = [_could_hide(report, what) for what in _RESOLVED_STAGES]
    if any(hidden):
        rows.append(("could hide", "\n".join(filter(None, hidden))))
    rows.append(("losses", some((f"{loss:.6g}" for loss in report.losses), _MOST_LOSSES)))
    return rows


def _could_hide(report: Report, what: str) -> str:
    """The largest fault of any shape that could have passed, at each tensor's bluntest step."""
    by_name: dict[str, float] = {}
    for c in report.comparisons:
        if c.stage in _RESOLVED_STAGES[what] and c.resolution is not None:
            resolution = math.inf if math.isnan(c.resolution) else c.resolution
            by_name[c.name] = max(by_name.get(c.name, 0.0), resolution)
    seen = {name: resolution for name, resolution in by_name.items() if resolution < 1}
    parts = []
    if seen:
        typical = statistics.median_high(seen.values())
        worst = max(seen, key=seen.__getitem__)
        share = f"{typical:.1g}"
        most = f"{seen[worst]:.1g}"
        if share == most:
            parts.append(f"{share} of a tensor's norm")
        else:
            parts.append(f"{share} of a typical one's norm, {most} in {worst}")
    if noise := [name for name in by_name if name not in seen]:
        parts.append(f"any fault in {some(noise, 2)} (all noise)")
    return f"in {what}: {'; '.join(parts)}" if parts else ""


def _exemption(exemption: Exemption) -> str:
    where = f"{exemption.stage} stage"
    if exemption.steps:
        where += f" of step {runs_of(sorted(exemption.steps))}"
    if exemption.names:
        where = f"{some(exemption.names, 2)}, {where}"
    return f"{exemption.kind} ({where}): {exemption.evidence}"


def _against(judged: Finding | Comparison) -> str:
    if not judged.tolerance:
        return f"{judged.error:.3g}, where the tolerance is 0: the values must be equal"
    unit = "last places of the worst element" if judged.stage == "update" else "relative"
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


def _circumstances(report: Report) -> list[Row]:
    mesh = " × ".join(f"{axis}={size}" for axis, size in report.mesh.items())
    machine = f"{report.environment.get('device')}, torch {report.environment.get('torch')}"
    checked = "; ".join(f"{part}: {text}" for part, text in report.checked.items())
    rows = [("checked", checked)] if checked else []
    return [*rows, ("ranks", f"{mesh} on {machine}"), ("inputs", report.inputs)]


def _row(label: str, text: str) -> str:
    start = f"  {label:{_LABEL_WIDTH}}"
    indent = " " * len(start)
    width = _WIDTH - len(indent)
    lines = []
    for paragraph in text.splitlines():
        lines += textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    return start + f"\n{indent}".join(lines)
