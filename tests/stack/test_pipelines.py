"""V-shaped schedules, and weights that are tied across stages."""

from functools import partial

import pytest
from torch import nn

from kit.checks import failure, verdict
from kit.models import ddp_stage, fsdp2_stage
from kit.pipelines import Model, check, pipelined

TIED = partial(Model, tied=True)
FOUR_STAGES = [["embed"], ["blocks.0"], ["blocks.1"], ["head"]]


@pytest.mark.parametrize("wrapper", [None, ddp_stage, fsdp2_stage])
def test_the_gradients_of_weights_tied_across_stages_are_summed(wrapper):
    check(pipelined(wrapper), TIED, mesh={"dp": 1 + bool(wrapper), "pp": 2}, steps=2)


def test_tied_weights_whose_gradients_are_not_summed_are_caught():
    def forget_the_tie(model, ctx):
        model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
        return pipelined()(model, ctx)

    assert verdict(failure(check, forget_the_tie, TIED))[:2] == ("grad", "embed.weight")


@pytest.mark.parametrize(("schedule", "builder"), [("ZBVZeroBubble", TIED), ("DualPipeV", Model)])
def test_a_v_has_the_first_and_the_last_stage_on_one_rank(schedule, builder):
    def wrap(model, ctx):
        setup = pipelined(stages=FOUR_STAGES, schedule=schedule)(model, ctx)
        assert [hasattr(stage, "blocks") for stage in setup.model] == [bool(ctx.rank)] * 2
        return setup

    check(wrap, builder, steps=2)


def test_a_v_whose_turn_is_the_wrong_way_round_is_caught():
    stages = [FOUR_STAGES[index] for index in (0, 2, 1, 3)]
    report = failure(check, pipelined(stages=stages, schedule="ZBVZeroBubble"))
    assert verdict(report)[0] == "loss"
