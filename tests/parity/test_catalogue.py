"""Every set-up of the benchmark's catalogue gets its verdict, stage, cause and origin."""

import pytest

from catalogue import ENTRIES, REPORTED
from gradparity._diagnosis.advice import ADVICE
from kit.checks import failure

CORRECT = {entry.name: entry for entry in ENTRIES if entry.kind is None}
FIXED = {entry.name: entry for entry in REPORTED if entry.kind is None}
FAULTY = {entry.name: entry for entry in (*ENTRIES, *REPORTED) if entry.kind is not None}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_setup_passes(name):
    report = CORRECT[name].check(steps=2)
    assert {"setup", "loss", "grad", "update"} <= {c.stage for c in report.comparisons}
    assert report.sharpness.best < 0.05


@pytest.mark.parametrize("name", FIXED)
def test_the_fix_of_a_reported_fault_passes(name):
    report = FIXED[name].check(steps=2)
    assert {"grad", "update"} <= {c.stage for c in report.comparisons}
    assert not report.caveats


@pytest.mark.parametrize("name", FAULTY)
def test_fault_is_caught_with_its_cause(name):
    entry = FAULTY[name]
    report = failure(entry.check)
    first = report.findings[0]
    assert (first.stage, first.cause) == (entry.stage, entry.cause)
    assert first.error > first.tolerance
    if entry.module is not None or (first.cause == "unknown" and first.stage in ("loss", "grad")):
        assert entry.is_near(report.origin), report.origin


@pytest.mark.cpu_only
def test_nine_faults_in_ten_have_a_named_cause():
    """The test above holds each fault to its label, so the labels give the score."""
    assert sum(entry.cause != "unknown" for entry in FAULTY.values()) >= 0.9 * len(FAULTY)


@pytest.mark.cpu_only
def test_every_cause_has_a_fault_and_advice():
    of_programs = {
        "not_restored",
        "first_values",
        "no_process_group",
    }  # These fire in tests/training
    assert {entry.cause for entry in FAULTY.values()} | of_programs == set(ADVICE)
