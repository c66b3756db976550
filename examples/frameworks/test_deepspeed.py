"""DeepSpeed's ZeRO stages, whose gradients and weights are read through DeepSpeed's own API."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import gradparity as gp

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")

ADAMW = partial(torch.optim.AdamW, lr=1e-2)
SGD = partial(torch.optim.SGD, lr=1e-2)
ROWS = 8


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def loss_fn(model, batch):
    return model(batch).square().sum(dim=1).mean()  # large enough for DeepSpeed to clip


def initialize(model, *, stage, optim=ADAMW, **config):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    # On a CPU, DeepSpeed would compile a kernel that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config |= {"train_micro_batch_size_per_gpu": ROWS, "zero_optimization": {"stage": stage}}
    optimizer = optim(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return gp.Setup(
        engine,
        optimizer=optimizer,
        backward=engine.backward,
        step=lambda engine, _: engine.step(),
        read_params=lambda _: {n: safe_get_full_fp32_param(p) for n, p in model.named_parameters()},
        read_grads=lambda _: {n: safe_get_full_grad(p) for n, p in model.named_parameters()},
    )


def check(wrapper, optim=ADAMW):
    return gp.check_parity(
        build_model, wrapper, optim, lambda step, rank: torch.randn(ROWS, 16), loss_fn=loss_fn
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_trains_like_the_plain_model(stage):
    report = check(partial(initialize, stage=stage, gradient_clipping=0.0))
    assert any(comparison.stage == "grad" for comparison in report.comparisons)


# Adam's update hardly depends on the gradient's scale, so clipping is best checked with SGD.
with_sgd = partial(initialize, optim=SGD, zero_allow_untested_optimizer=True)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_clipping_that_is_on_by_default_is_caught(stage):
    """Without `gradient_clipping` in its config, DeepSpeed clips at a norm of 1."""
    with pytest.raises(gp.ParityError) as caught:
        check(partial(with_sgd, stage=stage), SGD)
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("update", "scaled")
    assert first.factor < 1


def clipping_sgd(params):
    """DeepSpeed clips inside its step, so the reference must too."""

    def clip(*_):
        nn.utils.clip_grad_norm_(params, 1.0)

    optimizer = SGD(params)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def test_deepspeed_clips_as_torch_does():
    assert check(partial(with_sgd, stage=3, gradient_clipping=1.0), clipping_sgd).passed
