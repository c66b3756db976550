"""Updates that are small for their dtype, and the optimizers' own settings and state."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import layers, models
from catalogue import parallel as p
from catalogue.correct import with_own_optimizer
from catalogue.entries import ADAM, SGD
from kit.checks import check_lm, check_mlp, failure, verdict

WRAPPERS = {
    "ddp": lambda model, ctx: DDP(model),
    "fsdp1": p.fsdp1,
    "fsdp1_flat": partial(p.fsdp1, use_orig_params=False),
    "fsdp2": lambda model, ctx: fully_shard(model),
}


def check_bf16(wrapper, optim, **rest):
    def builder():
        return nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.Linear(64, 4)).bfloat16()

    return check_mlp(
        wrapper, builder, lambda *_: torch.randn(8, 16).bfloat16(), optim=optim, **rest
    )


def undoing(name):
    """Steps, so that the optimizer's state is right, and then puts one parameter back."""

    def step(model, optimizer):
        param = model.module.get_parameter(name)
        before = param.detach().clone()
        optimizer.step()
        param.detach().copy_(before)

    return lambda model: gp.Setup(DDP(model), step=step)


@pytest.mark.parametrize("name", ["1.weight", "2.bias"])
def test_a_lost_update_of_one_ulp_in_bfloat16(name):
    report = failure(check_bf16, undoing(name), partial(ADAM, lr=5e-3))
    assert verdict(report) == ("update", name, "missing")


def test_a_lost_update_at_a_tiny_learning_rate():
    def builder():
        return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32))

    report = failure(check_mlp, undoing("1.weight"), builder, optim=partial(ADAM, lr=1e-7))
    assert verdict(report) == ("update", "1.weight", "missing")


@pytest.mark.filterwarnings("ignore::gradparity.ParityWarning")
@pytest.mark.parametrize("lr", [1e-7, 1e-4, 2**-9, 1e-2])
@pytest.mark.parametrize("check", [check_bf16, check_mlp])
def test_fused_against_plain_passes_at_any_learning_rate(check, lr):
    plain = partial(torch.optim.AdamW, lr=lr, weight_decay=0.1, foreach=False)
    fused = with_own_optimizer(partial(plain, fused=True))
    assert check(fused, optim=plain, steps=5, options=gp.Options(waive="no_movement")).passed


def test_no_master_weights_where_the_plain_model_has_them():
    rounding = partial(partial, layers.RoundingSGD, lr=2e-4)
    assert check_bf16(DDP, rounding(rounding="master"), steps=4).worst.error == 0
    wrapper = with_own_optimizer(rounding(rounding="nearest"))
    assert (
        verdict(failure(check_bf16, wrapper, rounding(rounding="master"), steps=4))[0] == "update"
    )


def warming(params, **settings):
    optimizer = torch.optim.AdamW(params, 3e-4, **settings)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2000)


@pytest.mark.parametrize(
    ("settings", "cause", "words"),
    [
        ({"weight_decay": 0}, "weight_decay", "weight_decay is 0 on the ranks and 0.01 in the"),
        ({"eps": 1e-6}, "hyperparameter", "eps is 1e-06 on the ranks and 1e-08 in the"),
        ({"betas": (0.9, 0.95)}, "hyperparameter", "(0.9, 0.95) on the ranks and (0.9, 0.999)"),
    ],
)
def test_a_wrong_setting_shows_during_warm_up(settings, cause, words):
    wrapper = with_own_optimizer(partial(warming, **settings))
    first = failure(check_mlp, wrapper, optim=warming).findings[0]
    assert (first.stage, first.step, first.cause) == ("update", 0, cause)
    assert words in first.detail


def test_a_wrong_learning_rate_gives_both_values():
    first = failure(check_mlp, with_own_optimizer(partial(ADAM, lr=2e-2))).findings[0]
    assert first.cause == "scaled"
    assert "lr is 0.02 on the ranks and 0.01 in the reference" in first.detail


def test_a_rate_that_the_ranks_own_step_sets_counts():
    def step(model, optimizer):
        optimizer.param_groups[0]["lr"] = 1e-2
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 7.0

    wrap = lambda model: gp.Setup(DDP(model), optimizer=partial(ADAM, lr=5.0), step=step)  # noqa: E731
    assert check_mlp(wrap).exemptions == []


@pytest.mark.parametrize("kind", WRAPPERS)
def test_state_that_one_rank_spoils_after_the_last_step(kind):
    def wrap(model, ctx):
        def after_step(model, hook):
            if (ctx.rank, hook.step) == (1, 2):
                for state in hook.optimizer.state.values():
                    state["exp_avg_sq"].mul_(1.01)

        return gp.Setup(WRAPPERS[kind](model, ctx), after_step=after_step)

    first = failure(check_lm, wrap, partial(models.Transformer, depth=1)).findings[0]
    assert (first.stage, first.step, first.cause, first.ranks) == (
        "update",
        2,
        "optimizer_state",
        (1,),
    )


def test_several_optimizers_and_schedulers_in_any_order():
    def both(params, stepped=2):
        first, second = SGD(params[:2]), ADAM(params[2:])
        schedulers = [torch.optim.lr_scheduler.StepLR(own, 1) for own in (first, second)]
        return schedulers[:stepped], [first, second]

    assert check_mlp(DDP, optim=both).worst.error == 0
    report = failure(
        check_mlp, lambda m: gp.Setup(DDP(m), optimizer=partial(both, stepped=1)), optim=both
    )
    assert (report.findings[0].step, *verdict(report)) == (1, "update", "2.weight", "scaled")


def test_a_rank_whose_gradient_shards_are_all_zero_still_clears_them():
    def builder():
        model = models.Branches()
        model.calls = 0
        return model

    def loss_fn(model, x):
        model.calls += 1
        layer = model.used if model.calls % 2 else model.spare
        return layer(x)[:, :4].square().mean()

    def wrap(model):
        fully_shard(model.used)
        fully_shard(model.spare)

    assert check_mlp(wrap, builder, loss_fn=loss_fn, optim=torch.optim.AdamW).worst.error == 0


def test_gradients_in_a_dtype_of_their_own():
    def builder():
        model = models.mlp().bfloat16()
        for param in model.parameters():
            param.grad_dtype = torch.float32
        return model

    def check(reduce):
        inputs = lambda *_: torch.randn(8, 16).bfloat16()  # noqa: E731
        optim = partial(layers.RoundingSGD, rounding="master", lr=1e-2)
        return check_mlp(
            p.by_hand(models.squared, reduce), builder, inputs, optim=optim, after_backward=p.clip
        )

    assert check(p.average).sharpness.best < 1e-5
    assert verdict(failure(check, lambda name, grad: None))[::2] == ("grad", "not_reduced")
