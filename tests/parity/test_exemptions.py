"""Each exemption shows in the report, and a fault that is hidden inside it is still caught."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import layers, models
from catalogue import parallel as p
from catalogue.correct import BF16_MODEL, FP16_LOSS, FSDP2_BF16, LIKE_BF16, on_tp
from catalogue.entries import on_lm, on_mlp
from gradparity._checker.scorecard import EXEMPTIONS
from kit.checks import exempted, failure, verdict
from kit.programs import mlp, program, rows

pytestmark = pytest.mark.filterwarnings("ignore::gradparity.ParityWarning")
CASES = {}


@dataclass
class Case:
    describe: Any
    stage: str
    name: str | None


def hiding(stage, name=None):
    """`describe(fault)` gives a set-up that uses the exemption of its name, with or without one."""

    def register(describe):
        CASES[describe.__name__] = Case(describe, stage, name)
        return describe

    return register


def spoiling(wrapper, name, spoil):
    """`wrapper`, with `spoil(grad)` in place of one gradient."""

    def wrap(model, ctx):
        wrapped = wrapper(model, ctx)

        def backward(loss):
            loss.backward()
            grad = model.get_parameter(name).grad
            local = grad.to_local() if hasattr(grad, "to_local") else grad
            local.copy_(spoil(local))

        return gp.Setup(wrapped, backward=backward)

    return wrap


def times(factor):
    return lambda grad: grad * factor


def ddp(model, ctx):
    return DDP(model)


def fsdp2_bf16(model, ctx):
    return FSDP2_BF16(model)


@hiding("setup", "2.weight")
def own_init(fault):
    def wrap(model, ctx):
        torch.manual_seed(ctx.rank if fault else 0)
        model[2].reset_parameters()
        return gp.Setup(DDP(model, init_sync=False), own_init=True)

    return on_mlp(wrap)


@hiding("grad", "0.weight")
def own_tolerance(fault):
    wrapper = spoiling(ddp, "0.weight", times(1.02 if fault else 1.001))
    return on_mlp(wrapper, options=gp.Options(tolerances={"0.weight": 1e-2}))


@hiding("grad", "head.weight")
def declared_precision(fault):
    def without_small_rows(grad):
        return grad * (grad.norm(dim=1, keepdim=True) > (1e-3 if fault else -1))

    def builder():
        model = models.Transformer(depth=1)
        model.head = nn.Linear(32, 4000, bias=False)
        return model

    wrapper = spoiling(fsdp2_bf16, "head.weight", without_small_rows)
    return on_lm(wrapper, builder, precision=torch.bfloat16, steps=1)


class Turned(nn.Module):
    """Gives each layer an fp32 angle that bfloat16 cannot hold."""

    class Layer(nn.Linear):
        def forward(self, x, angle):
            return super().forward((x * angle).to(x.dtype))

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(self.Layer(16, 16) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, 1.0039 + torch.zeros(16, device=x.device))
        return x


@hiding("loss")
def unit_inputs(fault):
    def wrap(model):
        if fault:
            model.layers[1].register_forward_pre_hook(lambda _, args: (args[0], args[1] * 1.01))
        return FSDP2_BF16(model)

    return on_mlp(wrap, Turned, reference=LIKE_BF16)


class MaskByDtype(nn.Module):
    """As dropout is on CUDA."""

    def forward(self, x):
        numbers = torch.rand(2, *x.shape, device=x.device)[x.itemsize // 4]
        return x * (numbers > 0.3)


@hiding("grad", "0.weight")
def masks_by_dtype(fault):
    def builder():
        return nn.Sequential(nn.Linear(16, 64), MaskByDtype(), nn.Linear(64, 16))

    wrapper = spoiling(fsdp2_bf16, "0.weight", times(1.05 if fault else 1))
    return on_mlp(wrapper, builder, precision=torch.bfloat16)


@hiding("grad", "head.weight")
def other_kernels(fault):
    return on_tp(spoiling(p.tensor_parallel, "head.weight", times(1 + fault / 4)), **BF16_MODEL)


class Jitter(nn.Module):
    """Its backward does not repeat itself, like some of cuDNN's."""

    def forward(self, x):
        def jittered(grad):
            generator = torch.Generator()
            generator.seed()
            return grad * (1 + 1e-3 * torch.randn(grad.shape, generator=generator).to(grad))

        x = x.clone()
        x.register_hook(jittered)
        return x


@hiding("grad", "0.weight")
def unrepeatable_kernels(fault):
    wrapper = spoiling(ddp, "0.weight", lambda grad: grad + fault * 0.03 * grad.roll(1, 1))
    return on_mlp(wrapper, partial(models.mlp, activation=Jitter))


@hiding("grad", "0.weight")
def flipped_unit(fault):
    def builder():
        """One unit's input is exactly zero for one row, so that any rounding decides its sign."""
        model = models.mlp(64, nn.ReLU)
        model[0].weight.detach()[5] = torch.eye(16)[0]
        model[0].bias.detach()[5] = -1
        return model

    def inputs(step, rank):
        x = torch.randn(16, 16)
        x[3, 0] = 1
        return x

    def wrap(model):
        model[0].register_forward_hook(lambda module, args, out: out + 3e-8)
        model[0].weight.register_hook(lambda grad: grad + fault * 1e-4 * grad.roll(1, 1))
        return DDP(model)

    return on_mlp(wrap, builder, inputs, steps=1)


@hiding("grad", "layers.0.attention.key.bias")
def all_noise(fault):
    name = "layers.0.attention.key.bias"
    return on_tp(spoiling(p.tensor_parallel, name, lambda grad: grad + fault * 1e-6), steps=1)


@hiding("update", "2.bias")
def drifting_replicas(fault):
    def wrap(model, ctx):
        def step(model, optimizer):
            if fault and ctx.rank and optimizer.state:
                model[2].bias.grad = model[2].bias.grad.roll(1)
            optimizer.step()

        if ctx.rank:
            model[2].bias.register_hook(lambda grad: grad.nextafter(2 * grad))
        return gp.Setup(model, step=step)

    return on_mlp(wrap, mesh=p.TP, after_backward=p.clip)


@hiding("grad", "2.bias")
def joined_batch(fault):
    wrapper = spoiling(ddp, "2.bias", times(1 + fault * 1e-4))
    return on_mlp(wrapper, inputs=layers.unequal_rows, loss_fn=layers.over_all_rows)


@hiding("grad", "embed.weight")
def overflow(fault):
    def wrap(model, ctx):
        setup = p.with_scaler(FP16_LOSS, init_scale=2.0**10 if fault else 2.0**22)(model, ctx)
        if fault:
            model.embed.weight.register_hook(lambda grad: grad * torch.inf)
        return setup

    return on_lm(wrap, loss_fn=FP16_LOSS, steps=7)


@hiding("update", "0.weight")
def skipped_update(fault):
    def wrap(model):
        calls = []

        def step(model, optimizer):
            calls.append(None)
            if len(calls) != 2 or fault:
                optimizer.step()
            return len(calls) != 2

        return gp.Setup(DDP(model), step=step)

    return on_mlp(wrap)


@hiding("grad", "0.weight")
def unseen_loss(fault):
    def forward_backward(model, x):
        models.squared(model, x + fault * 1e-3).backward()

    return on_mlp(lambda model: gp.Setup(DDP(model), forward_backward=forward_backward))


@hiding("update", "0.weight")
def unseen_gradients(fault):
    """Adam cancels the factor in the update, but not in its state."""
    wrapper = p.mean_times(2 if fault else 1)
    return on_mlp(lambda model: gp.Setup(wrapper(model), read_grads=lambda model: None))


@hiding("grad", "0.weight")
def late_reduction(fault):
    def reduce(model):
        for param in model.parameters():
            dist.all_reduce(param.grad)
            param.grad /= 1 if fault else 2

    return on_mlp(partial(gp.Setup, after_backward=reduce))


@hiding("update", "0.weight")
def unseen_optimizer(fault):
    @torch.no_grad()
    def step(model, optimizer):
        for param in model.parameters():
            param -= (0.101 if fault else 0.1) * param.grad

    optim = partial(torch.optim.SGD, lr=0.1)
    return on_mlp(lambda model: gp.Setup(DDP(model), step=step), optim=optim)


@hiding("update", "0.weight")
def setting_by_hand(fault):
    def step(model, optimizer):
        for param in model.parameters():
            param.detach().mul_(1 if fault else 1 - 1e-2 * 0.1)
        optimizer.step()

    def wrap(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
        return gp.Setup(DDP(model), optimizer=optimizer, step=step)

    return on_mlp(wrap, optim=partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.1))


def in_bfloat16(wrapper, optim, hidden=256, **rest):
    def builder():
        return models.mlp(hidden).bfloat16()

    return on_mlp(wrapper, builder, lambda *_: torch.randn(8, 16).bfloat16(), optim=optim, **rest)


def rounding(kind):
    return partial(layers.RoundingSGD, rounding=kind, lr=1e-4)


@hiding("update", "0.weight")
def other_rounding(fault):
    own = rounding("nearest" if fault else "random")
    return in_bfloat16(
        lambda model: gp.Setup(fully_shard(model), optimizer=own), rounding("random")
    )


@hiding("buffer", "peak")
def pooled_buffer(fault):
    def wrap(model):
        model.op = "MIN" if fault else "MAX"
        return DDP(model)

    return on_mlp(wrap, layers.Peak)


@hiding("grad", "0.weight")
def handed_over(fault):
    def drawn(ctx, step):
        return rows(10 * step + ctx.rank + 100 * ctx.world_size, 8 // ctx.world_size)

    def loss(model, batch):
        return model(batch).square().mean() * (dist.get_world_size() if fault else 1)

    return {"train": program(batch=drawn, loss=loss)}


@hiding("grad", "0.weight")
def beyond_calls(fault):
    """A gradient penalty goes through the reference's own statistics."""

    def loss(model, batch):
        output = model(batch.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), batch, create_graph=True)
        total = output.square().mean() + 0.1 * slope.square().mean()
        return total * (dist.get_world_size() if fault else 1)

    return {"train": program(lambda: mlp(nn.BatchNorm1d(16), nn.GELU()), loss=loss)}


@hiding("buffer", "1.average")
def first_rank_only(fault):
    def build():
        norm = nn.BatchNorm1d(16)
        norm.register_buffer("average", torch.zeros(16))
        return mlp(norm, nn.GELU())

    def between(ctx, model):
        norm = model.module[1]
        norm.average.lerp_(norm.running_mean, 0.1 * (ctx.world_size if fault else 1))

    return {"train": program(build, between=between)}


@hiding("setup", "0.weight")
def drawn_otherwise(fault):
    def build():
        torch.manual_seed(dist.get_world_size() + fault * dist.get_rank())
        return mlp()

    return {"train": program(build, partial(DDP, init_sync=False))}


@hiding("update", "0.weight")
def scaled_rate(fault):
    def optim(model):
        decay = 0.5 if fault and dist.get_world_size() > 1 else 0.0
        return torch.optim.AdamW(
            model.parameters(), 0.01 * dist.get_world_size(), weight_decay=decay
        )

    return {"train": program(batch=lambda ctx, step: rows(10 * step + ctx.rank), optim=optim)}


@hiding("grad", "2.weight")
def waived(fault):
    def wrap(model):
        model[0].weight.register_hook(lambda grad: 2 * grad)
        model[2].weight.register_hook(lambda grad: grad.roll(int(fault), 0))
        return DDP(model)

    return on_mlp(wrap, mlp, rows(0), options=gp.Options(waive=["scaled"]))


def check(**arguments):
    return (gp.check_training if "train" in arguments else gp.check_parity)(**arguments)


def test_each_exemption_has_a_case():
    assert CASES.keys() == EXEMPTIONS.keys()


@pytest.mark.parametrize("kind", EXEMPTIONS)
def test_exemption_is_reported(kind):
    report = check(**CASES[kind].describe(False))
    assert exempted(report, kind)
    assert kind in str(report)


@pytest.mark.parametrize("kind", EXEMPTIONS)
def test_fault_inside_an_exemption_is_caught(kind):
    case = CASES[kind]
    stage, name, _ = verdict(failure(check, **case.describe(True)))
    assert (stage, name) == (case.stage, case.name or "loss")


def test_a_plain_check_needs_no_exemption_note_or_caveat():
    report = gp.check_parity(**on_mlp(DDP))
    assert (report.exemptions, report.caveats) == ([], {})
    assert [note for note in report.notes if "NCCL" not in note] == []


def test_the_joined_batch_is_no_excuse_where_the_split_does_not_matter():
    """Its kernels differ, so it would allow bfloat16's noise."""
    wrapper = spoiling(fsdp2_bf16, "head.weight", lambda grad: grad + 1e-3 * grad.roll(1, 1))
    report = failure(gp.check_parity, **on_lm(wrapper, reference=LIKE_BF16))
    assert verdict(report)[:2] == ("grad", "head.weight")


def test_a_factor_is_not_left_to_a_hook_that_clips():
    def wrap(model):
        return gp.Setup(p.mean_times(2)(model), after_backward=p.clip)

    report = failure(gp.check_parity, **on_mlp(wrap, after_backward=partial(p.clip, limit=0.05)))
    assert verdict(report) == ("grad", "0.weight", "scaled")


def test_a_loss_that_is_nan_is_not_an_overflow():
    def wrap(model, ctx):
        losses = []

        def loss_fn(model, x):
            losses.append(models.squared(model, x))
            return losses[-1] * (torch.nan if len(losses) > 1 else 1)

        return p.with_scaler(loss_fn, init_scale=4)(model, ctx)

    report = failure(gp.check_parity, **on_mlp(wrap))
    assert (report.findings[0].step, *verdict(report)) == (1, "loss", "loss", "non_finite")


def test_a_loss_that_is_nan_on_both_sides_is_refused_behind_a_scaler():
    def loss_fn(model, x):
        return model(x).sqrt().mean()

    with pytest.raises(gp.HealthCheckError, match="non_finite_reference"):
        gp.check_parity(**on_mlp(p.with_scaler(loss_fn), loss_fn=loss_fn))


def test_a_flipped_unit_leaves_the_tolerance_of_the_rest_tight():
    report = gp.check_parity(**flipped_unit(False))
    assert "0.weight" in exempted(report, "flipped_unit")
    others = [c for c in report.comparisons if c.stage == "grad" and c.name.startswith("2.")]
    assert max(c.tolerance for c in others) < 1e-4


def test_a_doubled_gradient_shows_in_a_net_that_any_perturbation_upsets():
    """Both the joined batch and perturbed weights give noise as large as the gradients."""

    def builder():
        blocks = ((nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(24))
        return nn.Sequential(*(layer for block in blocks for layer in block)).bfloat16()

    def inputs(step, rank):
        return torch.randn(8, 16).bfloat16()

    arguments = on_mlp(spoiling(ddp, "3.weight", times(2)), builder, inputs, steps=1)
    assert verdict(failure(gp.check_parity, **arguments)) == ("grad", "3.weight", "scaled")
