"""DDP with gradients in 8 bits: on the wire, and as other FP8 libraries store them."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradparity as gp
from kit.checks import failure
from kit.models import fp8_ddp

FLOAT8 = torch.float8_e4m3fn


def build_model():
    return nn.Sequential(nn.Linear(64, 129), nn.GELU(), nn.Linear(129, 64))


def check(wrapper, precision=FLOAT8, **options):
    def batch(step, rank):
        return torch.randn(8, 64)

    optim = torch.optim.AdamW
    return gp.check_parity(build_model, wrapper, optim, batch, precision=precision, **options)


def first_finding(*args, **options):
    return failure(check, *args, **options).findings[0]


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_one_byte_an_element_crosses_the_wire(world_size):
    report = check(fp8_ddp, world_size=world_size, probes=["collectives"])
    events = [event for event in report.collectives[0] if event.step == 2]
    assert [(e.kind, e.dtype) for e in events] == [
        ("all_to_all", torch.uint8),
        ("all_gather", torch.uint8),
    ]
    elements = sum(param.numel() for param in build_model().parameters())
    assert all(elements < event.out_bytes < 1.02 * elements for event in events)


def test_each_tensor_has_its_own_payload_and_scale():
    def compare_with_the_plain_gradients(ctx):
        model, x = build_model().to(ctx.device), torch.randn(8, 64, device=ctx.device)
        sent = {}
        state = gp.Fp8HookState(on_send=lambda param, *wire: sent.update({param: wire}))
        ddp = fp8_ddp(model, state)
        own = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        ddp(x).square().mean().backward()
        for param, grad in zip(model.parameters(), own, strict=True):
            payload, scale = sent[param]
            assert payload.dtype == torch.uint8
            torch.testing.assert_close(scale, grad.abs().max() / 448, rtol=1e-5, atol=0)
            error = payload.view(FLOAT8).float() * scale - grad.flatten()
            assert error.norm() < 0.04 * grad.norm()

    gp.run_on_ranks(compare_with_the_plain_gradients)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_overflow_on_one_rank_makes_all_ranks_skip_the_step(poison):
    def scale_after_one_step(ctx):
        model = build_model().to(ctx.device)
        if ctx.rank == 1:
            first = torch.tensor([0], device=ctx.device)
            model[0].bias.register_hook(lambda grad: grad.index_fill(0, first, poison))
        ddp, scaler = fp8_ddp(model), torch.amp.GradScaler(ctx.device.type, init_scale=8.0)
        scaler.scale(ddp(torch.randn(8, 64, device=ctx.device)).mean()).backward()
        scaler.step(torch.optim.SGD(ddp.parameters()))
        scaler.update()
        return scaler.get_scale()

    assert gp.run_on_ranks(scale_after_one_step, world_size=3) == [4.0, 4.0, 4.0]


def test_float8_must_be_declared():
    assert first_finding(fp8_ddp, precision=None).stage == "grad"


@pytest.mark.parametrize(("factor", "cause"), [(0.0, "missing"), (2.0, "scaled")])
def test_a_lost_layer_and_a_doubled_gradient_are_caught(factor, cause):
    def faulty(model):
        model[2].weight.register_hook(lambda grad: grad * factor)
        return fp8_ddp(model)

    finding = first_finding(faulty)
    assert (finding.stage, finding.name, finding.cause) == ("grad", "2.weight", cause)


@dataclass
class ScaledGradient:
    """A gradient as libraries such as MS-AMP keep it, in place of `.grad`."""

    value: torch.Tensor
    scale: torch.Tensor

    @classmethod
    def of(cls, grad):
        scale = grad.abs().max() / 448
        return cls((grad / scale).clamp(-448, 448).to(FLOAT8).view(torch.uint8), scale)

    def float(self):
        return self.value.view(FLOAT8).float() * self.scale


def keep_gradients_in_8_bits(model, *, divide=True):
    grads = {}

    def forward_backward(model, x):
        loss = mean_square(model, x)
        loss.backward()
        for name, param in model.named_parameters():
            dist.all_reduce(param.grad)
            grads[name], param.grad = ScaledGradient.of(param.grad), None
            grads[name].scale /= dist.get_world_size() if divide else 1
        return loss.detach()

    def read_grads(model):
        return {name: grad.float() for name, grad in grads.items()}

    def step(model, optimizer):
        for name, param in model.named_parameters():
            param.grad = grads.pop(name).float()
        optimizer.step()

    return gp.Setup(model, forward_backward=forward_backward, read_grads=read_grads, step=step)


def mean_square(model, x):
    return model(x).square().mean()


def test_gradients_that_are_kept_as_a_value_and_a_scale():
    check(keep_gradients_in_8_bits, loss_fn=mean_square)


def test_a_scale_that_forgets_the_world_size_is_caught():
    faulty = first_finding(lambda m: keep_gradients_in_8_bits(m, divide=False), loss_fn=mean_square)
    assert (faulty.stage, faulty.cause) == ("grad", "scaled")
    assert faulty.factor == pytest.approx(2, rel=0.02)
