"""Every set-up of the benchmark's catalogue gets its verdict, stage and cause."""

import pytest

import gradparity as gp
from catalogue import ENTRIES
from gradparity._diagnosis.advice import ADVICE
from kit.checks import failure

CORRECT = {entry.name: entry for entry in ENTRIES if entry.kind is None}
FAULTY = {entry.name: entry for entry in ENTRIES if entry.kind is not None}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_setup_passes(name):
    report = gp.check_parity(**CORRECT[name].arguments())
    assert {"setup", "loss", "grad", "update"} <= {c.stage for c in report.comparisons}
    assert report.sharpness.best < 0.05


@pytest.mark.parametrize("name", FAULTY)
def test_fault_is_caught_with_its_cause(name):
    entry = FAULTY[name]
    first = failure(gp.check_parity, **entry.arguments()).findings[0]
    assert (first.stage, first.cause) == (entry.stage, entry.cause)
    assert first.error > first.tolerance


@pytest.mark.cpu_only
def test_every_cause_has_a_fault_and_advice():
    of_programs = {"duplicated_data", "other_data", "not_restored"}  # fire in tests/training
    assert {entry.cause for entry in FAULTY.values()} | of_programs == set(ADVICE)
