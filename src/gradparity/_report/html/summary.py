"""The parts of the page that are words and tables."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gradparity._findings import Finding
from gradparity._record.events import MemoryEvent
from gradparity._report.html.markup import Html, fold, join, section, table, tag
from gradparity._report.text import failure_rows, headline, success_rows
from gradparity._wording import name_ranks

if TYPE_CHECKING:
    from gradparity._report.report import Report


def verdict(report: Report) -> Html:
    rows = success_rows(report) if report.passed else failure_rows(report)
    rows += [("note", note) for note in report.notes]
    facts = (
        join(tag("div", "label", label), tag("div", "cause" if label == "cause" else "", text))
        for label, text in rows
    )
    outcome = "holds" if report.passed else "fails"
    banner = tag("div", f"verdict {outcome}", headline(report))
    return join(banner, tag("div", "facts", *facts))


def findings(report: Report) -> Html:
    if len(report.findings) < 2:
        return Html()
    header = ["tensor", "on", "error", "tolerance", "cause"]
    rows = [_finding_row(finding) for finding in report.findings]
    return fold(f"The {len(rows):,} tensors that fail", table(header, rows))


def _finding_row(finding: Finding) -> list[str]:
    is_measured = math.isfinite(finding.error)
    return [
        finding.name,
        name_ranks(finding.ranks) if finding.ranks else "",
        f"{finding.error:.3g}" if is_measured else "",
        f"{finding.tolerance:.3g}" if is_measured else "",
        f"{finding.cause}: {finding.detail}" if finding.detail else finding.cause,
    ]


def memory(report: Report) -> Html:
    phases = list(dict.fromkeys(event.phase for events in report.memory for event in events))
    if not phases:
        return Html()
    rows = [
        [f"rank {rank}", *(_peak(events, phase) for phase in phases)]
        for rank, events in enumerate(report.memory)
    ]
    caption = "The most bytes held in each phase, over all steps."
    return section("Memory", caption, table(["", *phases], rows))


def _peak(events: list[MemoryEvent], phase: str) -> str:
    peaks = [event.peak_bytes for event in events if event.phase == phase]
    return f"{max(peaks):,}" if peaks else ""


def environment(report: Report) -> Html:
    facts = (f"{key} {value}" for key, value in report.environment.items())
    return tag("div", "caption footer", " · ".join(facts))
