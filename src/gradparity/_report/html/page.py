"""The whole report."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradparity._report.report import Report


def as_fragment(report: Report) -> str:
    return f"<pre>{escape(repr(report))}</pre>"


def as_page(report: Report) -> str:
    return f'<!DOCTYPE html><meta charset="utf-8">{as_fragment(report)}'
