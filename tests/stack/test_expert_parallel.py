"""A mixture of experts whose rows travel by all-to-all, with DTensor and with local experts."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.as_program import check_as_program
from catalogue.correct import LIKE_BF16, PLAIN_ADAM
from catalogue.entries import on_mlp
from catalogue.layers import summed
from kit.checks import check_mlp, exempted, failure, verdict

EXPERTS, CHOSEN = 4, 2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, 16, 16) / 4)

    def forward(self, rows, counts):
        """The rows come sorted by their sender, and then by their expert."""
        own = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        parts = enumerate(rows.split(counts.tolist()))
        return F.silu(torch.cat([part @ own[index % len(own)] for index, part in parts]))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, EXPERTS, bias=False), Experts()
        self.register_buffer("bias", torch.zeros(EXPERTS))
        self.register_buffer("load", torch.zeros(EXPERTS), persistent=False)

    def forward(self, x):
        scores = self.router(x).float().sigmoid()
        chosen = (scores + self.bias).topk(CHOSEN).indices
        counts = F.one_hot(chosen.flatten(), EXPERTS).sum(0)
        self.load += counts
        self.imbalance = counts / counts.sum(), scores.mean(0)
        order = chosen.flatten().argsort(stable=True)
        outputs = self.experts(x[order // CHOSEN], counts)[order.argsort()]
        return (outputs.unflatten(0, (-1, CHOSEN)) * scores.gather(1, chosen)[..., None]).sum(1)


def exchange_rows(experts, group):
    sizes = []

    def send(module, args):
        rows, counts = args
        dist.all_to_all_single(received := torch.empty_like(counts), counts, group=group)
        sizes[:] = (each.view(group.size(), -1).sum(1).tolist() for each in (counts, received))
        return all_to_all_single_autograd(rows, *reversed(sizes), group).clone(), received

    experts.register_forward_pre_hook(send)
    experts.register_forward_hook(
        lambda module, args, rows: all_to_all_single_autograd(rows, *sizes, group).clone()
    )


def as_dtensors(model, ctx, divides=True, **options):
    """As in torchtitan: FSDP shards the experts further, and averages over all the data ranks."""
    experts = model.experts
    experts.weight = nn.Parameter(distribute_tensor(experts.weight, ctx.mesh["ep"], [Shard(0)]))
    fully_shard(experts, mesh=ctx.mesh["dp"], **options)
    if divides:
        experts.set_gradient_divide_factor(ctx.dp_size)
        experts.set_force_sum_reduction_for_comms(True)  # gloo has no weighted sum
    exchange_rows(experts, ctx.mesh.get_group("ep"))
    return fully_shard(model, mesh=ctx.mesh._flatten(), **options)


def as_local(model, ctx, divides=True):
    experts = model.experts
    experts.weight = nn.Parameter(experts.weight.detach().chunk(2)[ctx.rank].clone())
    if divides:  # Each rank's loss is a mean over its own rows alone.
        experts.weight.register_hook(lambda grad: grad / ctx.dp_size)
    exchange_rows(experts, ctx.mesh.get_group("ep"))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["experts.weight", "bias", "load"])
    return gp.Setup(DDP(model), layouts={"experts.weight": gp.Split("ep", 0)})


def check(wrapper, dtype=torch.float32, **rest):
    def inputs(step, rank):
        return torch.randn(32, 16).to(dtype)

    rest = {"mesh": {"ep": 2}, "optim": PLAIN_ADAM, "steps": 2} | rest
    return check_mlp(wrapper, lambda: Mixture().to(dtype), inputs, **rest)


def balance(model, pool=summed):
    model = getattr(model, "module", model)
    load = pool(model.load)
    model.bias += 0.01 * (load.mean() - load).sign()
    load.zero_()


@pytest.mark.parametrize(
    ("wrapper", "rest"),
    [
        (as_local, {"dtype": torch.bfloat16}),
        (
            partial(as_dtensors, mp_policy=p.BF16),
            {"mesh": {"dp": 2, "ep": 2}, "reference": LIKE_BF16},
        ),
    ],
    ids=["local_bf16", "dtensor_bf16"],
)
def test_experts_gradients_are_a_mean_over_all_data_ranks(wrapper, rest):
    report = check(wrapper, after_step=balance, **rest)
    assert not report.caveats, report
    report = failure(check, partial(wrapper, divides=False), **rest)
    assert verdict(report) == ("grad", "experts.weight", "scaled"), report
    assert report.findings[0].factor == pytest.approx(2, rel=0.02)


def on_a_mesh_of_its_own(model, ctx, spoil=lambda grad: grad):
    """The check is told of no axis `ep`, as it never is for a program."""
    size = dist.get_world_size()
    shape = (2, 2) if size > 1 else (1, 1)
    mesh = init_device_mesh(ctx.device.type, shape, mesh_dim_names=("dp", "ep"))
    model.experts.register_full_backward_pre_hook(lambda module, grads: (spoil(grads[0]),))
    return as_dtensors(model, replace(ctx, mesh=mesh, dp_size=size), mp_policy=p.BF16)


@pytest.mark.parametrize("run", [gp.check_parity, check_as_program])
def test_an_exchange_of_rows_is_seen_without_its_axis(run):
    """An expert adds up the ranks' rows in bfloat16, where the reference adds them in fp32."""

    def check(wrapper):
        arguments = on_mlp(wrapper, Mixture, lambda *_: torch.randn(32, 16), steps=1, world_size=4)
        return run(**arguments | {"reference": LIKE_BF16})

    assert exempted(check(on_a_mesh_of_its_own), "other_kernels")

    def halve_on_one_rank(grad):
        return grad / 2 if dist.get_rank() == 3 else grad

    report = failure(check, partial(on_a_mesh_of_its_own, spoil=halve_on_one_rank))
    assert verdict(report)[:2] == ("grad", "experts.weight"), report


def test_a_reduction_by_all_to_all_is_no_exchange_of_rows():
    def reduce(name, grad):
        received = grad.new_empty(2, *grad.shape)
        dist.all_to_all_single(received, torch.stack([grad, grad]))
        grad.copy_(received.bfloat16().mean(0))

    def loss_fn(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return models.squared(model, x)

    report = failure(check_mlp, p.by_hand(loss_fn, reduce), loss_fn=loss_fn)
    assert verdict(report)[::2] == ("grad", "precision"), report


def test_one_experts_halved_gradient_shows_in_bfloat16():
    def wrap(model, ctx):
        setup, factors = as_local(model, ctx), torch.tensor([1, 1 - ctx.rank / 2])
        model.experts.weight.register_hook(lambda grad: grad * factors.to(grad)[:, None, None])
        return setup

    assert verdict(failure(check, wrap, torch.bfloat16))[:2] == ("grad", "experts.weight")


def balancing(pool):
    def optim(model):
        optimizer = PLAIN_ADAM(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: balance(model, pool))
        return optimizer

    return optim


def test_loads_are_balanced_in_the_optimizers_own_hook():
    report = check(as_local, optim=balancing(summed))
    assert not report.caveats, report
    report = failure(check, as_local, optim=balancing(lambda load: load))
    assert verdict(report) == ("buffer", "bias", "replicas_differ"), report


def test_loads_that_are_pooled_in_another_way_are_caught():
    def of_the_first_rank(load):
        return summed(load * (not dist.is_initialized() or not dist.get_rank()))

    report = failure(check, as_local, optim=balancing(of_the_first_rank), steps=6)
    assert verdict(report)[:2] == ("buffer", "bias")


def test_a_balancing_loss_needs_the_loads_of_all_ranks():
    def loss_fn(model, x, pool=True):
        loss = models.squared(model, x)
        shares, scores = getattr(model, "module", model).imbalance
        shares = summed(shares) if pool else shares
        return loss + EXPERTS * (shares / shares.sum() * scores).sum()

    assert not check(as_local, loss_fn=loss_fn).caveats
    with pytest.warns(gp.ParityWarning):
        report = check(as_local, loss_fn=partial(loss_fn, pool=False))
    assert list(report.caveats) == ["depends_on_split"]
