from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from kit.reports import build_model, check, failing, passing, shard


def difference(first, second, **rest):
    with pytest.raises(AssertionError) as caught:
        gp.assert_same_run(first, second, **rest)
    return str(caught.value)


def without(report, **fields):
    def matches(comparison):
        return all(getattr(comparison, key) == value for key, value in fields.items())

    return replace(report, comparisons=[c for c in report.comparisons if not matches(c)])


def test_a_run_equals_its_repeat_live_or_saved(tmp_path):
    again = check(shard)
    passing().save(tmp_path / "first.json")
    again.save(tmp_path / "second.json")
    gp.assert_same_run(passing(), again)
    gp.assert_same_run(tmp_path / "first.json", again)
    gp.assert_same_run(str(tmp_path / "first.json"), tmp_path / "second.json")


@pytest.mark.cpu_only
def test_two_implementations_can_be_the_same_run():
    gp.assert_same_run(passing(), check(DistributedDataParallel))


def test_one_last_place_of_one_element_is_found(tmp_path):
    """Parity holds with it, as it is no more than rounding."""

    def nudge(model, ctx):
        if ctx.step == 1:
            bias = model.module[2].bias.data
            bias[0] = bias[0].nextafter(bias[0] + 1)

    check(lambda m: gp.Setup(DistributedDataParallel(m), after_step=nudge)).save(tmp_path / "run")
    message = difference(check(), tmp_path / "run")
    assert message == "The runs part in the after_step stage of step 1: 2.bias differs."


def test_another_seed_parts_in_the_setup():
    message = difference(passing(), check(shard, options=gp.Options(seed=1)))
    assert "setup stage of step 0: 0.weight differs" in message
    assert "4 of 4 tensors differ there" in message


def test_another_learning_rate_parts_in_the_first_update():
    other = check(shard, optim=partial(torch.optim.AdamW, lr=2e-2))
    assert "update stage of step 0: 0.weight differs" in difference(passing(), other)


def test_a_tensor_that_only_one_run_has_is_named():
    def with_buffer():
        model = build_model()
        model.mask = nn.Buffer(torch.ones(2))
        return model

    other = check(shard, with_buffer)
    assert "only the second has mask" in difference(passing(), other)
    assert "only the first has mask" in difference(other, passing())


def test_a_shorter_run_is_not_the_same():
    assert "the first has 3 steps and the second 2" in difference(passing(), check(shard, steps=2))


def test_a_hook_that_changes_nothing_makes_no_difference():
    def idle(model):
        pass

    gp.assert_same_run(passing(), check(shard, after_backward=idle, after_step=idle))


def test_gradients_that_one_run_cannot_see_must_be_ignored_by_name():
    blind = check(lambda model: gp.Setup(shard(model), read_grads=lambda _: None))
    assert "ignore=['grad']" in difference(passing(), blind)
    gp.assert_same_run(passing(), blind, ignore=["grad"])


def test_a_failed_run_parts_from_a_sound_one_where_it_failed():
    message = difference(passing(), failing())
    assert "after_backward stage of step 1: 2.weight differs" in message
    assert "The second run ended early" in message


def test_other_versions_are_given_as_a_possible_reason():
    older = replace(passing(), environment=passing().environment | {"torch": "2.0.1"})
    gp.assert_same_run(older, passing())
    message = difference(without(older, stage="loss", step=2), passing())
    assert f"torch: 2.0.1 in the first, {torch.__version__} in the second" in message


def test_two_runs_that_failed_alike_prove_nothing():
    with pytest.raises(ValueError, match="ended at a failure"):
        gp.assert_same_run(failing(), replace(failing()))


@pytest.mark.parametrize("lost", [{}, {"stage": "update"}, {"step": 2}])
def test_two_runs_that_lack_updates_prove_nothing(lost):
    with pytest.raises(ValueError, match="would prove nothing"):
        gp.assert_same_run(without(passing(), **lost), without(passing(), **lost))


def test_an_empty_run_does_not_equal_a_whole_one():
    with pytest.raises(ValueError, match=r"second run .* would prove nothing"):
        gp.assert_same_run(passing(), without(passing()))


def test_a_run_against_itself_proves_nothing(tmp_path):
    passing().save(tmp_path / "run.json")
    for runs in [(passing(), passing()), (tmp_path / "run.json", f"{tmp_path}/./run.json")]:
        with pytest.raises(ValueError, match="the same run"):
            gp.assert_same_run(*runs)


@pytest.mark.parametrize("stage", ["update", "gradients"])
def test_ignore_takes_only_stages_that_can_be_spared(stage):
    with pytest.raises(ValueError, match=f"ignore takes any of .*; got '{stage}'"):
        gp.assert_same_run(passing(), replace(passing()), ignore=[stage])


def test_an_error_in_place_of_its_report_is_explained():
    with pytest.raises(TypeError, match=r"ParityError\.report"):
        gp.assert_same_run(passing(), gp.ParityError(failing()))
