"""What a report says, whether the check fails or passes."""

import pickle
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from kit.checks import check_lm, check_mlp, failure, has_note, verdict


def test_failure_reads_in_one_screen():
    with pytest.raises(gp.ParityError) as caught:
        check_lm(p.mean_times(2), partial(models.Transformer, 8, depth=6))
    text = " ".join(str(caught.value).split())
    assert "grad stage of step 0: embed.weight, on ranks 0, 1" in text
    assert "2 times the reference's, which is the size of axis 'dp'" in text
    assert "1 against a tolerance of" in text
    assert f"{len(caught.value.report.findings) - 1} other tensors fail" in text
    assert len(str(caught.value).splitlines()) <= 20
    assert [entry.name for entry in caught.traceback.filter(caught)][-1] == "check_lm"
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_findings_follow_the_references_order_and_end_at_the_first_stage():
    def wrap(model):
        calls = []

        def loss_fn(model, x):
            calls.append(loss := models.squared(model, x))
            return loss if len(calls) < 2 else 3 * loss - 2 * loss.detach()

        return gp.Setup(DDP(model), loss_fn=loss_fn)

    report = failure(check_mlp, wrap, steps=5)
    names = [name for name, _ in models.mlp().named_parameters()]
    assert [(f.step, f.stage, f.name) for f in report.findings] == [(1, "grad", n) for n in names]
    assert len(report.losses) == 2
    assert "look at the loss" in report.origin.detail


@pytest.mark.cpu_only
def test_passing_check_prints_nothing(tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        "import torch, gradparity as gp\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "class Net(torch.nn.Linear): pass\n"
        "gp.check_parity(lambda: Net(4, 4), fully_shard, torch.optim.AdamW, torch.randn(8, 4))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""


def test_the_ranks_warnings_are_stated_once_and_not_printed(capfd):
    def wrap(model):
        warnings.warn("mind the gap", stacklevel=1)
        return DDP(model)

    for _ in range(3):  # Reading them must not race with the removal of the ranks' files.
        assert check_mlp(wrap, steps=1).notes.count("On ranks 0, 1, UserWarning: mind the gap") == 1
    with pytest.raises(gp.WorkerError, match="UserWarning: mind the gap"):
        check_mlp(lambda model: wrap(model).no_such_attribute)
    assert "mind the gap" not in capfd.readouterr().err


def test_a_ranks_traceback_starts_at_the_users_line():
    with pytest.raises(gp.WorkerError) as caught:
        check_mlp(lambda model: 1 / 0)
    files = [line for line in str(caught.value).splitlines() if line.startswith("  File")]
    assert len(files) == 1 and __file__ in files[0]


def test_the_search_for_the_origin_prints_nothing_again(capfd):
    assert failure(check_mlp, lambda model: print("wrapping")).origin is not None
    assert capfd.readouterr().out.count("[rank 0] wrapping") == 1


def test_origin_is_the_last_wrong_parameter_when_activations_are_right():
    report = failure(check_lm, p.mean_times(2))
    assert (report.findings[0].name, report.origin.module) == ("embed.weight", "head")


def test_passing_report_says_what_it_did_not_exercise():
    wrapper = partial(DDP, find_unused_parameters=True)
    report = check_mlp(wrapper, models.Branches, after_backward=partial(p.clip, limit=1e3))
    assert has_note(report, "never had a gradient", "spare.weight, spare.bias")
    assert has_note(report, "never clipped")
    assert "equal on all ranks before the wrapper" in report.checked["parameters"]
    assert report.sharpness.bluntest in str(report)
    report = check_mlp(DDP, after_backward=p.clip, options=gp.Options(init="per_rank"))
    assert not has_note(report, "Not exercised")


@pytest.mark.parametrize("declared", [False, True])
def test_reported_sharpness_is_true(declared):
    precision = gp.Precision(reduce=torch.bfloat16) if declared else None
    wrapper = p.on_wire(torch.bfloat16) if declared else DDP
    best = check_lm(wrapper, precision=precision).sharpness.best
    assert (
        verdict(failure(check_lm, p.mean_times(1 + 1.2 * best), precision=precision))[0] == "grad"
    )


def test_clean_check_pays_for_two_extra_passes_and_a_forward_at_each_later_step():
    rows = []

    def loss_fn(model, x):
        rows.append(len(x))
        return models.squared(model, x)

    check_mlp(DDP, loss_fn=loss_fn, steps=5, world_size=3)
    assert sum(rows) == (5 + 2 + 4) * 3 * 8
