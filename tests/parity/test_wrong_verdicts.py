"""Set-ups that look like others with the opposite verdict."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from kit.checks import failure, verdict
from kit.eager import eager
from kit.programs import mlp, rows

ADAMW = torch.optim.AdamW


def check(wrapper=DDP, build=mlp, optim=ADAMW, inputs=None, **options):
    return gp.check_parity(build, wrapper, optim, rows(0) if inputs is None else inputs, **options)


def in_bfloat16(**arguments):
    return check(**{"build": lambda: mlp().bfloat16(), "inputs": rows(0).bfloat16()} | arguments)


def split(model, ctx):
    return parallelize_module(model, ctx.mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@pytest.mark.parametrize("middle", [[], [nn.Dropout]])
def test_a_synchronised_norm_that_the_ranks_do_not_synchronise(middle):
    def wrap(model):
        model[1] = nn.BatchNorm1d(16).to(model[0].weight.device)
        return DDP(model)

    report = failure(check, wrap, lambda: mlp(nn.SyncBatchNorm(16), *(each() for each in middle)))
    assert verdict(report) == ("grad", "1", "depends_on_split")


class WithMasters(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            master = self.state[param].setdefault("master", param.float())
            param.copy_(master.sub_(param.grad, alpha=1e-5))


def test_master_weights_that_the_ranks_lack():
    def wrap(model):
        return gp.Setup(DDP(model), optimizer=partial(torch.optim.SGD, lr=1e-5))

    assert verdict(failure(in_bfloat16, wrapper=wrap, optim=WithMasters))[::2] == (
        "update",
        "precision",
    )


@pytest.mark.filterwarnings("ignore::gradparity.ParityWarning")
def test_replicas_that_round_at_random_each_by_its_own_seed():
    from torchao.optim import _AdamW

    def wrap(model, ctx, apart):
        torch.manual_seed(ctx.rank * apart)
        return split(model, ctx)

    def build():
        return nn.Sequential(*mlp(), nn.LayerNorm(8), nn.Linear(8, 64)).bfloat16()

    optim = partial(eager(_AdamW), bf16_stochastic_round=True)
    run = partial(in_bfloat16, build=build, optim=optim, mesh={"tp": 2})
    run(wrapper=partial(wrap, apart=False))
    assert verdict(failure(run, wrapper=partial(wrap, apart=True)))[::2] == (
        "update",
        "replicas_differ",
    )


def test_a_loss_that_needs_the_whole_joined_batch():
    def whole(model, batch):
        return (model(batch).square().mean(1) * torch.ones(8, device=batch.device)).mean()

    def wrap(model, factor):
        return gp.Setup(DDP(model), loss_fn=lambda model, x: factor * model(x).square().mean())

    run = partial(check, loss_fn=whole, accumulate=2, reference=gp.Reference(batch="global"))
    run(partial(wrap, factor=1))
    assert verdict(failure(run, partial(wrap, factor=2)))[::2] == ("loss", "scaled")


@pytest.mark.parametrize("loads", [True, False])
def test_a_step_that_goes_on_with_a_new_optimizer(loads):
    def wrap(model):
        optimizers = []

        def step(model, given):
            optimizers.append(ADAMW(model.parameters()) if optimizers else given)
            if len(optimizers) > 1 and loads:
                optimizers[-1].load_state_dict(copy.deepcopy(optimizers[-2].state_dict()))
            optimizers[-1].step()

        return gp.Setup(DDP(model), step=step)

    if loads:
        check(wrap)
    else:
        assert verdict(failure(check, wrap))[::2] == ("update", "optimizer_state")


class Tight(nn.Linear):
    def forward(self, x):
        if len(x) > 4:
            raise torch.OutOfMemoryError("simulated")
        return super().forward(x)


def test_a_joined_batch_that_does_not_fit():
    def loss(model, x, pools=False):
        mask = (x[:, 0] > 0).float()
        count = mask.sum()
        if pools:
            dist.all_reduce(count)
            count /= dist.get_world_size()
        return (model(x).square().mean(1) * mask).sum() / count

    x = rows(0).abs() * torch.tensor([1, 1, 1, 1, 1, -1, -1, -1])[:, None]
    run = partial(check, build=lambda: Tight(8, 4), inputs=x, loss_fn=loss)
    with pytest.raises(gp.HealthCheckError, match="does not fit into memory"):
        run(lambda model: gp.Setup(DDP(model), loss_fn=partial(loss, pools=True)))
    assert verdict(failure(run, lambda model: model))[::2] == ("grad", "not_reduced")


@pytest.mark.parametrize(
    ("built", "wiped"), [(torch.arange(4.0), 1.0), (torch.ones(4), 0.0), (torch.ones(4), None)]
)
def test_a_constant_that_an_own_initialisation_loses(built, wiped):
    def build():
        model = mlp()
        model.register_buffer("positions", built.clone())
        return model

    def wrap(model):
        model.positions.fill_(3.0 if wiped is None else wiped)
        return gp.Setup(DDP(model), own_init=True)

    if wiped is None:  # A placeholder, which a checkpoint has filled.
        check(wrap, build)
    else:
        assert verdict(failure(check, wrap, build))[:2] == ("setup", "positions")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_fault_passes_that_is_larger_than_what_could_hide(dtype):
    def run(size):
        def wrap(model):
            model[2].weight.register_hook(lambda grad: grad + size * grad.flip(0))
            return DDP(model)

        return check(wrap, lambda: mlp().to(dtype), inputs=rows(0).to(dtype))

    comparisons = [c for c in run(0.0).comparisons if (c.stage, c.name) == ("grad", "2.weight")]
    claimed = max(each.resolution for each in comparisons)
    assert claimed < (0.2 if dtype == torch.bfloat16 else 1e-4)
    assert verdict(failure(run, claimed))[:2] == ("grad", "2.weight")


def test_a_gradient_whose_sum_is_right_and_advice_that_fits_the_loop():
    def wrap(model, ctx):
        share = (0.25, 0.75)[ctx.rank]
        model[3].weight.register_hook(lambda grad: grad * share)
        return split(model, ctx)

    run = partial(check, wrap, lambda: nn.Sequential(*mlp(), nn.LayerNorm(8)), mesh={"tp": 2})
    report = failure(run)
    assert "sum is right" in report.findings[0].detail and "micro-batch" not in str(report)
    assert "last micro-batch" in " ".join(str(failure(run, accumulate=2)).split())


def test_a_plan_that_matches_almost_nothing():
    def build():
        return nn.Sequential(*mlp(), *(nn.Linear(8, 8) for _ in range(20)))

    with pytest.warns(gp.ParityWarning, match="Only 3 of 44 parameters"):
        check(split, build, mesh={"tp": 2})


class InAnyOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(8, 8)
        self.head = nn.Linear(8, 8)
        self.order = [1, 2, 3]

    def forward(self, x):
        parts = {scale: self.shared(F.gelu(x * scale)) for scale in self.order}
        return self.head(parts[1] * parts[2] + parts[3])


def test_the_origin_behind_calls_in_another_order():
    def wrap(model):
        model.order = [3, 1, 2]
        model.head.register_forward_hook(lambda module, args, output: output.roll(1, 1))
        return DDP(model)

    assert failure(check, wrap, InAnyOrder).origin.module == "head"
