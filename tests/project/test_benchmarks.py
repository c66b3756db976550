"""Seeded samples of the two benchmarks of trust."""

import json
import os
import subprocess
import sys
from pathlib import Path

import model_sweep
import pytest

from catalogue.mutants import SPOILS, TARGETS, Mutant, Variant, draw, run_mutant

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
VARIANTS = [
    Variant("ddp_batch_norm", 1e-7),
    Variant("ddp_broadcast_buffers"),
    Variant("bf16_weights_clipped", 1e-4),
    Variant("bf16_declared", 1e-7),
    Variant("fp16_scaler"),
    Variant("ddp_dropout"),
    Variant("ddp_dropout", is_program=True),
    Variant("ddp_batch_norm", 1e-7, is_program=True),
    Variant("bf16_weights_clipped", 1e-4, is_program=True),
]
MUTANTS = {variant: draw(variant, 5, seed=0) for variant in VARIANTS}


@pytest.mark.cpu_only
def test_the_sample_has_every_kind_of_mutant():
    mutants = [mutant for drawn in MUTANTS.values() for mutant in drawn]
    assert {mutant.target for mutant in mutants} == set(TARGETS)
    assert {mutant.spoil for mutant in mutants} == set(SPOILS)
    assert {mutant.step for mutant in mutants} == {0, 1, 2}


def marked(variant):
    return pytest.param(variant, marks=[pytest.mark.as_program] if variant.is_program else [])


@pytest.mark.parametrize("variant", [marked(variant) for variant in VARIANTS], ids=str)
def test_no_mutant_is_missed(variant):
    assert run_mutant(Mutant(variant))["verdict"] == "control"
    records = [run_mutant(mutant) for mutant in MUTANTS[variant]]
    assert [r for r in records if r["verdict"] not in ("caught", "within noise", "unchanged")] == []
    assert sum(record["verdict"] == "caught" for record in records) >= 3


@pytest.mark.cpu_only
@pytest.mark.parametrize(("setup", "share"), [("ddp", 1), ("fsdp2_clipped", 0.5)])
def test_a_mutants_size_is_relative_to_the_whole_tensor(setup, share):
    record = run_mutant(Mutant(Variant(setup), "gradient", "doubled", step=1, rank=1))
    assert record["name"] == "embed.weight"
    assert record["size"] ** 2 == pytest.approx(share, abs=0.2 * (share < 1) + 1e-6)


def sweep(name, library, **options):
    setups = model_sweep.SETUPS
    records = list(model_sweep.sweep_model(name, [], library, setups, 1, "auto", **options))
    verdicts = [record["verdict"] for record in records]
    assert sorted(verdicts) == [*["passed"] * 4, "twin caught"], records


@pytest.mark.parametrize("name", ["gpt2", "olmo"])
def test_a_language_model_raises_no_alarm_and_its_twin_does(name):
    sweep(name, "transformers")


@pytest.mark.as_program
def test_a_language_model_with_dropout_in_a_program():
    sweep("gpt2", "transformers", programs=True)


def test_an_image_model_raises_no_alarm_and_its_twin_does():
    pytest.importorskip("timm")
    sweep("test_vit", "timm")


@pytest.mark.cpu_only
def test_a_benchmark_runs_as_a_script_and_goes_on_from_its_results(tmp_path):
    arguments = [
        "--only",
        "^by_hand lr=own",
        "--each",
        "1",
        "--out",
        "results.jsonl",
        "--skip-done",
    ]
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    command = [sys.executable, BENCHMARKS / "mutants.py", *arguments]
    control = run_mutant(Mutant(Variant("by_hand"))) | {"task": "by_hand lr=own"}
    (tmp_path / "results.jsonl").write_text(json.dumps(control) + "\n")
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    first, second = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert first == control and second["verdict"] == "caught"
