"""TF32 matrix products, which only a GPU has."""

from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import GLOBAL, PLAIN_ADAM, RELU
from kit.checks import check_lm, failure

# cuBLAS leaves very small products in fp32.
check_wide = partial(check_lm, builder=partial(models.Transformer, width=128), device="cuda")


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


def tf32_on_the_ranks(model):
    torch.set_float32_matmul_precision("high")
    return DDP(model)


@pytest.mark.parametrize(
    "wrapper, rest",
    [
        (p.fsdp2, {"world_size": 3}),
        (DDP, {"reference": GLOBAL, "accumulate": 2}),
        (p.tensor_parallel, {"mesh": p.TP, "optim": PLAIN_ADAM}),
        (p.tensor_parallel, {"mesh": p.TP, "optim": PLAIN_ADAM, "builder": partial(RELU, 128)}),
    ],
    ids=["fsdp2", "global", "tp", "tp_relu"],
)
def test_tf32_on_both_sides_passes(tf32, wrapper, rest):
    assert check_wide(wrapper, **rest).sharpness.best < 0.01


def test_a_small_factor_is_caught_in_tf32(tf32):
    def wrap(model, ctx):
        model = p.tensor_parallel(model, ctx)
        model.head.weight.register_hook(lambda grad: grad * 1.01)
        return model

    first = failure(check_wide, wrap, mesh=p.TP, optim=PLAIN_ADAM).findings[0]
    assert (first.stage, first.name, first.cause) == ("grad", "head.weight", "scaled")


def test_tf32_on_the_ranks_alone_is_a_fault():
    first = failure(check_wide, tf32_on_the_ranks).findings[0]
    assert first.cause == "precision"
    assert "TF32" in first.detail


def test_tf32_is_declared_as_float16_whose_digits_it_has():
    report = check_wide(tf32_on_the_ranks, precision=gp.Precision(compute=torch.float16))
    assert report.worst.error > 0
