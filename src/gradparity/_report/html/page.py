"""The whole report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradparity._report.html.heat_map import heat_map
from gradparity._report.html.losses import loss_curves
from gradparity._report.html.markup import join, tag
from gradparity._report.html.style import PAGE_STYLE, STYLE
from gradparity._report.html.summary import environment, findings, memory, verdict
from gradparity._report.html.timeline import timeline
from gradparity._report.text import headline

if TYPE_CHECKING:
    from gradparity._report.report import Report

_PARTS = (verdict, findings, heat_map, loss_curves, timeline, memory, environment)
# Without these, Jupyter would typeset what stands between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def as_fragment(report: Report) -> str:
    body = join(*(part(report) for part in _PARTS))
    return f'<div class="gradparity {_NO_MATH}"><style>{STYLE}</style>{body}</div>'


def as_page(report: Report) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', '', headline(report))}<style>{PAGE_STYLE}</style></head>"
        f"<body>{as_fragment(report)}</body></html>\n"
    )
