"""A program that is killed, and goes on from its checkpoint."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradparity import ParityError, Restart, check_training
from kit.programs import fails, join, mlp, own_part, passes, reconstruct, rows, update


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


def resumable(ctx, loses="", every=1, draws=False):
    join(ctx)
    torch.manual_seed(0)
    net = mlp(nn.GELU(), nn.Dropout(), Counter()).to(ctx.device)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    generators = torch.cuda if ctx.device.type == "cuda" else torch
    torch.manual_seed(ctx.rank)
    path, step, position = ctx.folder / "last.pt", 0, 0
    assert path.exists() == ctx.restarted
    if ctx.restarted:
        saved = torch.load(path)
        step, position = saved["step"], 0 if loses == "position" else saved["step"]
        kept = {"weights": "calls", "buffer": ("weight", "bias")}.get(loses, "")
        net.load_state_dict({k: v for k, v in saved["net"].items() if k.endswith(kept)}, False)
        optimizer.load_state_dict(saved["optimizer"] | ({"state": {}} if loses == "state" else {}))
        if loses != "schedule":
            scheduler.load_state_dict(saved["scheduler"])
        if loses != "random":
            generators.set_rng_state(saved["random"].get(ctx.rank, generators.get_rng_state()))
    model = DistributedDataParallel(net)
    while step < 4:
        own = (
            rows(9 * position + ctx.rank, 8 // ctx.world_size) if draws else own_part(ctx, position)
        )
        update(model, optimizer, model(own.to(ctx.device)).square().mean())
        optimizer.zero_grad()
        scheduler.step()
        step, position = step + 1, position + 1
        states = [None] * ctx.world_size
        dist.all_gather_object(states, generators.get_rng_state())
        if ctx.rank == 0 and step % every == 0:
            parts = {"net": net, "optimizer": optimizer, "scheduler": scheduler}
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"step": step, "random": dict(enumerate(states))}, path)
        dist.barrier()


@pytest.mark.parametrize("world_size", [1, 4])
def test_a_restart_that_loses_nothing(world_size):
    report = passes(resumable, restart=Restart(after=2, world_size=world_size))
    assert report.steps == 4 and "restart" in {each.stage for each in report.comparisons}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("loses", "stage", "words"),
    [
        ("weights", "restart", "weights are the initial ones"),
        ("buffer", "restart", "buffer was not restored"),
        ("state", "update", "optimizer's state was lost"),
        ("schedule", "update", "schedule was lost"),
        ("position", "data", "position in the data was lost.*update 0 again"),
    ],
)
def test_the_message_says_what_was_lost(loses, stage, words):
    finding = fails(partial(resumable, loses=loses), stage, restart=Restart(after=2))
    assert re.search(words, finding.detail), finding


@pytest.mark.cpu_only
def test_the_weights_of_an_earlier_update():
    finding = fails(partial(resumable, every=2), "restart", restart=Restart(after=3))
    assert "from before update 2, not 3" in finding.detail


def test_a_random_state_that_starts_over_is_a_caveat():
    train = partial(resumable, loses="random")
    passes(train, restart=Restart(after=2), caveats=["repeated_randomness"])


@pytest.mark.cpu_only
def test_rows_that_are_drawn_by_rank_go_on_too():
    passes(partial(resumable, draws=True), restart=Restart(after=2))
    lost = partial(resumable, draws=True, loses="position")
    fails(lost, "data", "other_data", step=2, restart=Restart(after=2))


def test_fsdp2_is_resharded_by_a_distributed_checkpoint():
    def train(ctx):
        join(ctx)
        torch.manual_seed(0)
        model = fully_shard(mlp(), mesh=init_device_mesh(ctx.device.type, (ctx.world_size,)))
        optimizer = torch.optim.AdamW(model.parameters())
        if ctx.restarted:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=ctx.folder)
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        for step in range(ctx.restarted, 3):
            update(model, optimizer, reconstruct(model, own_part(ctx, step).to(ctx.device)))
            optimizer.zero_grad()
            dcp.save(
                dict(zip("mo", get_state_dict(model, optimizer), strict=True)),
                checkpoint_id=ctx.folder,
            )

    passes(train, restart=Restart(after=1, world_size=4))


def test_only_a_weight_whose_rate_differs_has_lost_its_schedule():
    def train(ctx):
        join(ctx)
        torch.manual_seed(0)
        net = mlp().to(ctx.device)
        model = DistributedDataParallel(net)
        optimizer = torch.optim.SGD([{"params": net[i].parameters()} for i in (0, 2)], 0.1)
        first = 0
        if ctx.restarted:
            first, weights = torch.load(ctx.folder / f"{ctx.rank}.pt")
            net.load_state_dict(weights)
            optimizer.param_groups[0]["lr"] = 0.3
            optimizer.param_groups[1]["weight_decay"] = 0.3
        for step in range(first, 3):
            reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.save((step + 1, net.state_dict()), ctx.folder / f"{ctx.rank}.pt")

    with pytest.raises(ParityError) as caught:
        check_training(train, restart=Restart(after=2))
    blamed = {f.name: "schedule was lost" in f.detail for f in caught.value.report.findings}
    assert blamed == {"0.weight": True, "0.bias": True, "2.weight": False, "2.bias": False}
