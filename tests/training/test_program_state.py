"""All that a program keeps: its first values, the modules that it never calls, and a restart."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from gradparity import Options, Restart
from kit.programs import (
    fails,
    is_split,
    join,
    mlp,
    own_part,
    passes,
    program,
    reconstruct,
    rows,
    update,
)


def published():
    generator = torch.Generator().manual_seed(7)
    shapes = {name: value.shape for name, value in mlp().state_dict().items()}
    return {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}


def sharded(model):
    device = next(model.parameters()).device
    return fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))


def seeded_by_rank():
    torch.manual_seed(dist.get_rank() + dist.get_world_size())
    return mlp()


@pytest.mark.parametrize("evaluates_first", [False, True])
def test_pretrained_weights_that_the_ranks_never_load(evaluates_first):
    def wrap(model, loads_first):
        if loads_first or not is_split():
            model.load_state_dict(published())
        model = DistributedDataParallel(model)
        model.load_state_dict(published(), strict=False)  # No key has the prefix.
        with torch.no_grad():
            for _ in range(2 * evaluates_first):
                model(torch.ones(2, 8, device=model.device))
        return model

    passes(program(seeded_by_rank, partial(wrap, loads_first=True)))
    fails(program(seeded_by_rank, partial(wrap, loads_first=False)), "setup", "first_values")


def test_weights_that_the_sides_draw_otherwise():
    def build(scale=lambda: 1.0):
        model = seeded_by_rank()
        model[0].weight.data = torch.randn(16, 8) * 0.1
        nn.init.constant_(model[0].bias, scale())
        return model

    report = passes(program(build, sharded))
    (excused,) = [each.names for each in report.exemptions if each.kind == "drawn_otherwise"]
    assert set(excused) == {"0.weight", "2.weight", "2.bias"}
    assert fails(program(partial(build, dist.get_world_size), sharded), "setup").name == "0.bias"


def test_weights_that_are_drawn_alike_and_then_spoiled():
    def wrap(model):
        model[2].weight.data /= dist.get_world_size()
        return DistributedDataParallel(model)

    assert fails(program(wrap=wrap), "setup", "first_values").name == "2.weight"


@pytest.mark.parametrize("persistent", [True, False])
def test_a_constant_that_to_empty_wipes(persistent):
    def build():
        model = mlp()
        model.register_buffer("positions", torch.arange(8.0).sin(), persistent)
        return model

    def wrap(model):
        if is_split():
            model.positions.zero_()
        return sharded(model)

    assert fails(program(build, wrap), "setup", "first_values").name == "positions"


def test_a_large_integer_that_is_off_by_one():
    def build():
        model = mlp()
        model.register_buffer("tokens", torch.tensor([2**60]))
        return model

    def count(ctx, model):
        model.module.tokens += ctx.world_size

    assert fails(program(build, between=count), "buffer").name == "tokens"


def averaging(ctx, rate=lambda step: 0.1, apart=False, stale=False, read=False, loses=""):
    join(ctx)
    torch.manual_seed(ctx.rank * apart)
    net = mlp().to(ctx.device)
    average = copy.deepcopy(net).requires_grad_(False)
    if stale:
        net.load_state_dict(published())
        average.load_state_dict({} if is_split() else published(), strict=False)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(ctx.device.type, init_scale=4.0, growth_interval=3)
    parts = {"net": net, "average": average, "optimizer": optimizer, "scaler": scaler}
    first = 0
    if ctx.restarted:
        first, saved = torch.load(ctx.folder / f"{ctx.rank}.pt")
        for name in parts.keys() - {loses}:
            parts[name].load_state_dict(saved[name])
    for step in range(first, 3):
        batch = own_part(ctx, step).to(ctx.device)
        scaler.scale(reconstruct(model, average(batch) if read else batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        for mean, param in zip(average.parameters(), net.parameters(), strict=True):
            mean.lerp_(param.detach(), rate(step))
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save((step + 1, saved), ctx.folder / f"{ctx.rank}.pt")


def test_an_average_that_is_never_called():
    passes(averaging, restart=Restart(after=2))
    fails(partial(averaging, rate=lambda step: 0.0 if is_split() else 0.1), "after_step", step=0)


@pytest.mark.parametrize(
    ("start", "cause"), [({"apart": True}, "replicas_differ"), ({"stale": True}, "first_values")]
)
def test_an_average_may_start_wrong_only_if_it_is_overwritten_unread(start, cause):
    overwritten = partial(averaging, rate=lambda step: 0.1 if step else 1.0, **start)
    passes(overwritten)
    nearly = partial(averaging, rate=lambda step: 0.1 if step else 0.99999, **start)
    fails(nearly, "after_step", cause, step=0)
    fails(partial(averaging, **start), "after_step", cause, step=0)
    passes(partial(averaging, **start), 1, caveats=["unseen_state"])


def test_a_frozen_model_that_starts_apart_and_is_read():
    train = partial(averaging, rate=lambda step: 1.0, apart=True, read=True)
    fails(train, "setup", "replicas_differ")


@pytest.mark.parametrize(("loses", "name"), [("average", "Sequential."), ("scaler", "GradScaler")])
def test_what_a_restart_loses(loses, name):
    finding = fails(
        partial(averaging, loses=loses), "restart", "not_restored", restart=Restart(after=2)
    )
    assert finding.name.startswith(name)


def test_a_waived_difference_hides_no_other():
    waived = {"options": Options(waive=["replicas_differ:sequential.*"])}
    report = passes(partial(averaging, apart=True), **waived)
    assert [each.stage for each in report.exemptions if each.kind == "waived"] == ["setup"]
    slow = partial(averaging, apart=True, rate=lambda step: 0.1 / dist.get_world_size())
    fails(slow, "after_step", step=0, **waived)


def test_a_waived_gradient_is_followed():
    def step(model, optimizer, loss):
        optimizer.param_groups[0]["eps"] = 1e-3 if is_split() and optimizer.state else 1e-8
        update(model, optimizer, loss * dist.get_world_size())

    fails(program(step=step), "update", "hyperparameter", 1, options=Options(waive=["scaled"]))
    assert (
        fails(program(step=step), "grad", options=Options(waive=["scaled:0.*"])).name == "2.weight"
    )


class InBuffers(nn.Module):
    """An average that has no parameters."""

    def __init__(self, model):
        super().__init__()
        for index, param in enumerate(model.parameters()):
            self.register_buffer(f"shadow{index}", param.detach().clone())

    def forward(self, model, share):
        for shadow, param in zip(self.buffers(), model.parameters(), strict=True):
            shadow.lerp_(param.detach(), share)


def with_buffers(share, keeps=lambda rank: True):
    kept = {}

    def optim(model):
        kept["count"] = nn.Module()
        kept["count"].register_buffer("rows", torch.zeros(()))
        if keeps(dist.get_rank()):
            kept["average"] = InBuffers(model)
        return torch.optim.AdamW(model.parameters(), 0.01)

    def between(ctx, model):
        kept["count"].rows += ctx.rank + ctx.world_size
        if "average" in kept:
            kept["average"](model, share(ctx))

    return program(optim=optim, between=between, steps=3)


def test_an_average_in_buffers_is_compared_and_a_count_of_each_rank_is_not():
    passes(with_buffers(lambda ctx: 0.1))
    passes(with_buffers(lambda ctx: 0.1, keeps=lambda rank: rank == 0))
    first = fails(with_buffers(lambda ctx: 0.1 * ctx.world_size), "buffer", step=0)
    assert first.name == "InBuffers.shadow0"
    fails(with_buffers(lambda ctx: 0.1 * ctx.world_size, keeps=lambda rank: rank == 0), "buffer")
    assert fails(with_buffers(lambda ctx: 0.1 * (ctx.rank == 0)), "buffer", step=0).ranks == (1,)


def test_an_average_with_statistics_that_only_the_first_rank_keeps():
    def averaging(share):
        kept = []

        def between(ctx, model):
            if ctx.rank == 0:
                kept[:] = kept or [copy.deepcopy(model.module)]
                for average, param in zip(kept[0].parameters(), model.parameters(), strict=True):
                    average.data.lerp_(param.data, share(ctx))

        return program(lambda: mlp(nn.BatchNorm1d(16)), between=between, steps=3)

    passes(averaging(lambda ctx: 0.1))
    fails(averaging(lambda ctx: 0.1 * ctx.world_size), "after_step")


@pytest.mark.parametrize("is_clamped", [False, True])
@pytest.mark.parametrize("moment", ["after_backward", "after_step"])
def test_replicas_along_a_model_axis_may_not_part_by_a_write(moment, is_clamped):
    """By one rounding, as an update that is lost at a low learning rate does."""

    def wrap(model):
        mesh = init_device_mesh(model[0].weight.device.type, (dist.get_world_size(),))
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    @torch.no_grad()
    def write(model, now):
        if now == moment and is_clamped:
            model[0].bias.clamp_(max=0.1)
        if now == moment and dist.get_rank() == 1:
            bias = model[2].bias.to_local()
            bias.copy_(bias.nextafter(2 * bias))

    def step(model, optimizer, loss):
        loss.backward()
        write(model, "after_backward")
        optimizer.step()
        write(model, "after_step")

    train = program(wrap=wrap, batch=lambda ctx, number: rows(number), step=step)
    assert fails(train, moment, "replicas_differ", step=0).name == "2.bias"


def test_weights_from_an_unseeded_generator_of_numpy():
    def build():
        model = mlp()
        model[0].weight.data.copy_(torch.from_numpy(np.random.default_rng().normal(size=(16, 8))))
        return model

    passes(program(build))
    unsynced = partial(DistributedDataParallel, init_sync=False)
    assert fails(program(build, unsynced), "setup", "replicas_differ").name == "0.weight"
