"""The examples that the README runs, on the real distilgpt2."""

import importlib
from pathlib import Path

import pytest

from kit.checks import failure, verdict

pytestmark = pytest.mark.cpu_only  # they need the network


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("planted_fault")


def test_distilgpt2_passes_under_fsdp2(example):
    report = example.check(example.shard)
    assert len(report.losses) == 3 and report.sharpness.best < 1e-4


def test_the_planted_fault_is_caught(example):
    report = failure(example.check, example.shard_with_a_fault)
    assert verdict(report) == ("grad", "transformer.h.3.mlp.c_fc.weight", "precision")
