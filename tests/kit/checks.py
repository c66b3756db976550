"""Shorthands for the tests of `check_parity`."""

import pytest

import gradparity as gp
from catalogue.entries import on_lm, on_mlp


def check_mlp(wrapper, *args, **rest):
    return gp.check_parity(**on_mlp(wrapper, *args, **rest))


def check_lm(wrapper, *args, **rest):
    return gp.check_parity(**on_lm(wrapper, *args, **rest))


def failure(check, *args, **rest):
    """The report of a check that must fail."""
    with pytest.raises(gp.ParityError) as caught:
        check(*args, **rest)
    return caught.value.report


def verdict(report):
    first = report.findings[0]
    return first.stage, first.name, first.cause


def compared(report, stage):
    return list(dict.fromkeys(c.name for c in report.comparisons if c.stage == stage))


def has_note(report, *words):
    return any(all(word in note for word in words) for note in report.notes)


def exempted(report, kind):
    return {name for entry in report.exemptions if entry.kind == kind for name in entry.names}
