"""Correct set-ups whose rounding is hard to model, each beside a fault that must still show."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import GLOBAL, PLAIN_ADAM
from catalogue.entries import SGD
from kit.checks import check_mlp, compared, failure, has_note, verdict


@pytest.mark.parametrize("reference", [None, GLOBAL], ids=["auto", "global"])
def test_a_gradient_that_cancels_under_an_l1_loss(reference):
    def builder():
        return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))

    def inputs(step, rank):
        # Signs that cancel over the ranks: +8, -2, -2 and -4 of 10.
        above = (9, 4, 4, 3)[rank]
        return torch.randn(10, 16), torch.where(torch.arange(10) < above, 9.0, -9.0)[:, None]

    def loss_fn(model, batch):
        return F.l1_loss(model(batch[0]), batch[1])

    check = partial(check_mlp, builder=builder, inputs=inputs, loss_fn=loss_fn, world_size=4)
    assert check(DDP, reference=reference).passed

    def wrap(model):
        model[2].bias.register_hook(lambda grad: grad + 1e-4)
        return DDP(model)

    assert verdict(failure(check, wrap, reference=reference))[:2] == ("grad", "2.bias")


@pytest.mark.filterwarnings("ignore::gradparity.ParityWarning")
def test_subnormal_gradients():
    def loss_fn(model, x):
        return models.squared(model, x) * 1e-39

    check = partial(check_mlp, loss_fn=loss_fn, optim=partial(torch.optim.SGD, lr=1e38))
    assert check(DDP, world_size=3).worst.error > 0
    assert verdict(failure(check, p.mean_times(2), world_size=3))[::2] == ("grad", "scaled")


@pytest.mark.parametrize("fault", [False, True])
def test_a_cross_entropy_near_zero_under_tensor_parallel(fault):
    def builder():
        layer = nn.Linear(16, 16)
        layer.weight.detach().add_(14 * torch.eye(16))
        return layer

    def inputs(step, rank):
        labels = torch.randint(16, (8,))
        return F.one_hot(labels, 16) + 0.01 * torch.randn(8, 16), labels

    def wrap(model, ctx):
        def forward_backward(model, batch):
            with loss_parallel():
                loss = F.cross_entropy(model(batch[0]), batch[1])
                (loss * (2 if fault else 1)).backward()
            return loss

        parallelize_module(model, ctx.mesh, ColwiseParallel(use_local_output=False))
        return gp.Setup(model, forward_backward=forward_backward)

    check = partial(
        check_mlp, wrap, builder, inputs, loss_fn=models.classify, mesh=p.TP, optim=PLAIN_ADAM
    )
    if fault:
        assert verdict(failure(check))[::2] == ("grad", "scaled")
    else:
        assert max(check().losses) < 1e-4


def test_a_loss_that_is_an_unfinished_norm():
    def check(order):
        def wrap(model, ctx):
            parallelize_module(model, ctx.mesh, ColwiseParallel(use_local_output=False))
            return gp.Setup(model, loss_fn=lambda m, x: torch.linalg.vector_norm(m(x), order))

        loss_fn = lambda m, x: torch.linalg.vector_norm(m(x), 3)  # noqa: E731
        return check_mlp(
            wrap, partial(nn.Linear, 16, 8), loss_fn=loss_fn, mesh=p.TP, optim=PLAIN_ADAM
        )

    assert check(3).worst.ratio < 1
    assert verdict(failure(check, 2))[0] == "loss"


@pytest.mark.parametrize("rows", [5, 7, 10])
def test_an_uneven_strided_shard_from_distribute_tensor(rows):
    from torch.distributed.tensor.placement_types import _StridedShard

    def wrap(model, ctx):
        placements = [_StridedShard(0, split_factor=2), Shard(0)]

        def spread(tensor):
            return distribute_tensor(tensor.detach(), ctx.mesh, placements, src_data_rank=None)

        return gp.Setup(model, read_params=lambda model: {"weight": spread(model.weight)})

    options = gp.Options(data_axes=[], waive="nothing_distributed")
    report = check_mlp(
        wrap, partial(nn.Linear, 16, rows), mesh={"a": 2, "b": 2}, options=options, steps=1
    )
    assert report.worst.error == 0


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1_with_channels_last(use_orig_params):
    def builder():
        return nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    wrapper = partial(p.fsdp1, use_orig_params=use_orig_params)
    report = check_mlp(wrapper, builder, torch.randn(4, 3, 6, 6))
    assert compared(report, "update") == ["weight", "bias"]


GENERATORS = {
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand((), generator=g).item(),
    ),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "numpy's older": (np.random.RandomState, lambda g: g.rand()),
    "python": (random.Random, lambda g: g.random()),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_module_with_a_generator_of_its_own(kind):
    make, draw = GENERATORS[kind]

    class Noisy(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.generator = make(0)

        def forward(self, x):
            return super().forward(x + draw(self.generator))

    def seeded_apart(model, ctx):
        model.generator = make(ctx.rank)
        return DDP(model)

    report = check_mlp(seeded_apart, Noisy, accumulate=2)
    assert (report.worst.ratio < 1, report.caveats) == (True, {})
    with pytest.warns(gp.ParityWarning, match="shared_randomness"):
        check_mlp(DDP, Noisy)


class Momentum(nn.Module):
    rate = 0.1

    def __init__(self):
        super().__init__()
        self.fast = nn.Linear(16, 4)
        self.slow = copy.deepcopy(self.fast).requires_grad_(False)

    def forward(self, x):
        self.slow.weight.data.lerp_(self.fast.weight.data, self.rate)
        return self.fast(x) - self.slow(x.tanh())


def test_forward_that_updates_a_frozen_parameter():
    assert check_mlp(DDP, Momentum).worst.error == 0

    def wrap(model):
        model.rate = 0.2
        return DDP(model)

    assert failure(check_mlp, wrap, Momentum).findings[0].step == 1


def test_a_parameter_named_loss():
    class Named(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.loss = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return super().forward(x) * self.loss

    assert "loss" in compared(check_mlp(DDP, Named, world_size=3), "grad")


@pytest.mark.parametrize("wrapper", [fully_shard, replicate])
def test_sync_that_the_user_left_off_stays_off(wrapper):
    def wrap(model):
        wrapper(model).set_requires_gradient_sync(False)

    assert verdict(failure(check_mlp, wrap, accumulate=2))[0] == "grad"


def test_a_scaler_behind_an_attribute():
    def wrap(model, ctx):
        own = {"scaler": torch.amp.GradScaler(ctx.device.type, init_scale=1024)}
        return gp.Setup(
            DDP(model),
            backward=lambda loss: own["scaler"].scale(loss).backward(),
            grad_scale=lambda: own["scaler"].get_scale(),
            after_backward=lambda m, c: (own["scaler"].unscale_(c.optimizer), p.clip(m)),
            step=lambda m, optimizer: (own["scaler"].step(optimizer), own["scaler"].update()),
        )

    assert compared(check_mlp(wrap, after_backward=p.clip), "after_backward")


def test_a_backbone_that_the_builder_reuses_is_as_it_was():
    backbone = models.normed_mlp()
    backbone[0].weight.grad = torch.ones(32, 16)
    before = copy.deepcopy(backbone.state_dict())

    def swapping(model):
        model[0][2] = nn.Identity()

    def wrap(model):
        swapping(model)
        return DDP(model)

    check_mlp(
        wrap, lambda: nn.Sequential(backbone, nn.Linear(4, 2)), reference=gp.Reference(swapping)
    )
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert backbone[0].weight.grad.eq(1).all() and backbone[0].bias.grad is None
    assert isinstance(backbone[2], nn.Dropout)


def test_our_tf32_switch_leaves_cudnns_flags_readable():
    from gradparity._reference.compat import tf32

    for enabled in (False, True):
        with tf32(enabled), torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_a_report_says_what_it_checked():
    report = check_mlp(fully_shard, optim=SGD)
    assert report.checked["wrapper"] == "FSDP2"
    assert report.checked["parameters"].startswith("4 of 4 sharded")
    assert (report.checked["loss"], report.checked["reference"]) == (
        "squared",
        "each rank's batch apart",
    )
    assert check_mlp(DDP).checked["parameters"].startswith("0 of 4 sharded")


def test_an_error_in_the_reference_says_so():
    def loss_fn(model, x):
        return models.squared(model.module, x)

    with pytest.raises(AttributeError, match="happened in the reference"):
        check_mlp(DDP, loss_fn=loss_fn)


def test_a_second_try_of_optim_is_noted():
    report = check_mlp(
        DDP, optim=lambda model: SGD([*model[0].parameters(), *model[2].parameters()])
    )
    assert has_note(report, "optim raised TypeError", "plain model inside")


def test_a_forward_that_swaps_a_submodule():
    class Swapping(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.inner = None

        def forward(self, x):
            if self.inner is None:
                self.inner = nn.Dropout(0.5).train(self.training)
            return super().forward(self.inner(F.dropout(x, 0.1, self.training)))

    assert check_mlp(DDP, Swapping).worst.error == 0
