"""The examples that the README runs, on the real distilgpt2."""

import importlib
from pathlib import Path

import pytest

from kit.checks import failure, verdict

pytestmark = pytest.mark.cpu_only  # they need the network


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("planted_fault")
    model = importlib.import_module("fsdp2_distilgpt2")
    try:
        model.build(), model.batches()
    except OSError as error:
        pytest.skip(f"{model.NAME} is not in the cache and cannot be downloaded: {error}")
    return example


def test_distilgpt2_passes_under_fsdp2(example):
    report = example.check(example.shard)
    assert len(report.losses) == 3 and report.sharpness.best < 1e-4


@pytest.mark.slow
def test_the_planted_fault_is_caught(example):
    report = failure(example.check, example.shard_with_a_fault)
    assert verdict(report) == ("grad", "transformer.h.3.mlp.c_fc.weight", "precision")
