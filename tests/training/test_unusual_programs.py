"""Programs that use more of torch than a loop does. Each passes, and its faulty twin fails."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from kit.processes import write
from kit.programs import (
    fails,
    is_split,
    mlp,
    own_part,
    passes,
    program,
    reconstruct,
    summed,
    update,
)

pytestmark = pytest.mark.as_program


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)
        self.bias = nn.Parameter(torch.zeros(2, 2))

    def forward(self, x):
        query, key, value = self.project(x.view(-1, 1, 2, 4)).chunk(3, -1)
        return F.scaled_dot_product_attention(query, key, value, self.bias, 0.1).flatten(1)


class OwnNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 2


def after_a_dry_run_on_meta():
    with torch.device("meta"):
        mlp()(torch.empty(2, 8))
    return mlp()


def with_gradients_by_sample(model, batch):
    def one(weights, row):
        return torch.func.functional_call(model.module, weights, (row,)).square().mean()

    weights = {name: param.detach() for name, param in model.module.named_parameters()}
    torch.vmap(torch.func.grad(one), (None, 0))(weights, batch)
    return reconstruct(model, batch)


def with_a_gradient_penalty(model, batch):
    output = model(batch.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), batch, create_graph=True)
    return output.square().mean() + slope.square().mean()


def with_a_weight_penalty(model, batch):
    return reconstruct(model, batch) + 0.1 * sum(p.square().sum() for p in model.parameters())


def under_autocast(model, batch):
    with torch.autocast(batch.device.type, torch.bfloat16):
        return reconstruct(model, batch)


PARTS = {
    "an attention bias": {"build": Attention},
    "scripted attention": {"build": lambda: torch.jit.script(Attention())},
    "a norm of its own, in place": {"build": lambda: mlp(OwnNorm(16), nn.ReLU(inplace=True))},
    "a dry run on meta": {"build": after_a_dry_run_on_meta},
    "a gradient penalty": {"loss": with_a_gradient_penalty},
    "a weight penalty": {"loss": with_a_weight_penalty},
    "vmap": {"loss": with_gradients_by_sample},
    "no statistics, under autocast": {
        "build": lambda: mlp(nn.BatchNorm1d(16, track_running_stats=False), nn.GELU()),
        "loss": under_autocast,
    },
}


@pytest.mark.parametrize("name", PARTS)
def test_parts(name):
    if name == "scripted attention" and not hasattr(torch.jit, "script"):
        pytest.skip("This version of torch has no TorchScript.")
    parts = {"loss": reconstruct} | PARTS[name]
    passes(program(**parts))

    def doubled(model, batch):
        return parts["loss"](model, batch) * dist.get_world_size()

    fails(program(**parts | {"loss": doubled}), "grad", "scaled", 0)


def test_float16_weights_with_a_fused_optimizer_and_a_scaler():
    def train(factor):
        scalers = []

        def step(model, optimizer, loss):
            scalers[:] = scalers or [torch.amp.GradScaler(loss.device.type, init_scale=8)]
            scalers[0].scale(loss * factor()).backward()
            scalers[0].step(optimizer)
            scalers[0].update()

        return program(
            build=lambda: mlp().half(),
            optim=lambda model: torch.optim.Adam(model.parameters(), 0.01, eps=1e-4, fused=True),
            loss=lambda model, batch: F.mse_loss(model(batch.half()).float(), batch),
            step=step,
        )

    passes(train(lambda: 1))
    fails(train(dist.get_world_size), "grad", "scaled", 0)


def test_inductor_with_dropout():
    def parts():
        return {
            "build": lambda: mlp(nn.GELU(), nn.Dropout()),
            "wrap": lambda model: DDP(torch.compile(model) if is_split() else model),
            "steps": 1,
        }

    passes(program(**parts()), caveats=["dropout_off"])
    fails(program(**parts(), loss=summed), "grad", "scaled", 0)


@pytest.mark.cpu_only
def test_a_sum_behind_clipping_by_hand_with_gradients_from_autograd_grad():
    def step(model, optimizer, loss):
        params = list(model.parameters())
        grads = torch.autograd.grad(loss, params)
        for grad in grads:
            dist.all_reduce(grad)
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad * 0.01 / norm
        optimizer.step()

    passes(program(wrap=lambda model: model, step=step), caveats=["unseen_gradients"])


@pytest.mark.cpu_only
def test_one_ranks_labels_are_zero():
    def loss(model, batch):
        return F.mse_loss(model(batch), batch * (dist.get_rank() != 1))

    fails(program(loss=loss), "grad")


@pytest.mark.cpu_only
def test_one_ranks_inputs_that_are_not_normalised_are_no_clean_pass():
    def batch(ctx, step):
        return own_part(ctx, step) * (255 if ctx.rank == 1 else 1)

    passes(program(batch=batch, loss=lambda m, x: m(x).square().mean()), caveats=["unseen_data"])


@pytest.mark.cpu_only
def test_a_failure_names_its_origin_and_the_programs_line():
    def wrap(model):
        if is_split():
            model[1].register_forward_hook(lambda module, args, output: output * 1.1)
        return DDP(model)

    with pytest.raises(gp.ParityError) as caught:
        gp.check_training(program(wrap=wrap))
    report = caught.value.report
    assert (report.findings[0].stage, report.origin.module) == ("forward", "1")
    assert f"programs.py:{reconstruct.__code__.co_firstlineno + 1}" in report.findings[0].detail
    assert "the output that the origin names" in " ".join(str(caught.value).split())
    first = update.__code__.co_firstlineno
    assert f"programs.py:{first + 1}" in fails(program(loss=summed), "grad").detail
    faster = program(optim=lambda m: torch.optim.SGD(m.parameters(), 0.1 * dist.get_world_size()))
    assert f"programs.py:{first + 2}" in fails(faster, "update").detail


NOTEBOOK = """
    import multiprocessing, torch, torch.distributed as dist, gradparity as gp
    from torch.utils.data import DataLoader, Dataset, DistributedSampler

    class Rows(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return torch.randn(4, generator=torch.Generator().manual_seed(index))

    class Descent(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param -= self.param_groups[0]["lr"] * param.grad

    def train(ctx):
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = Descent(model.parameters())
        sampler = DistributedSampler(Rows())
        for batch in DataLoader(Rows(), 8 // ctx.world_size, sampler=sampler, num_workers=1):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    if __name__ == "__main__":
        Descent([torch.zeros(1)])
        print(gp.check_training(train).steps)
    """


@pytest.mark.cpu_only
def test_an_optimizer_and_a_data_set_from_main(tmp_path):
    script = write(tmp_path / "main.py", NOTEBOOK)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["2"], done.stderr
