from dataclasses import replace

import pytest

from kit.reports import failing, passing, qualified

pytestmark = pytest.mark.cpu_only

SCREEN_LINES = 24


def words(report):
    return " ".join(str(report).split())


def test_only_a_clean_pass_has_the_plain_headline():
    assert str(passing()).splitlines()[0] == "Parity holds over 3 steps."
    headline, first_row, *_ = str(qualified()).splitlines()
    assert headline == "Parity holds over 3 steps, with 1 caveat: depends_on_split."
    assert "depends_on_split: one process would get another loss." in first_row


def test_a_failure_keeps_its_headline_and_shows_its_caveats():
    report = replace(failing(), caveats=qualified().caveats)
    assert str(report).startswith("Parity fails") and "caveat depends_on_split" in words(report)


def test_a_pass_says_how_large_a_fault_could_hide():
    text = words(qualified())
    assert "in gradients: 2e-06 of a typical one's norm, 0.03 in 2.weight; any fault in" in text
    assert "in updates: 2e-05 of a typical one's norm, 0.3 in 2.weight; any fault in 2.bias" in text


def test_a_pass_says_what_was_checked_and_exempted_within_a_screen():
    text = words(qualified())
    assert "checked wrapper: FSDP2; loss: one process" in text
    assert "exempt kind0 (2.bias, grad stage of step 0, 1): one process" in text
    assert "2 more in report.exemptions: kind3, kind4" in text
    assert len(str(qualified()).splitlines()) <= SCREEN_LINES
