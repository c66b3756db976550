"""Scripts, programs that break or cannot be followed, and wrong arguments."""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import gradparity as gp
from kit.processes import is_gone, wait_until, write
from kit.programs import (
    ROWS,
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

pytestmark = pytest.mark.cpu_only

SCRIPT = """
    import argparse, sys, torch, torch.distributed as dist
    from beside import make

    parser = argparse.ArgumentParser()
    parser.add_argument("--micro-batches", type=int)
    parser.add_argument("--divide", type=int)
    args = parser.parse_args()

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(make())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0)):
            for part in batch[dist.get_rank() :: dist.get_world_size()].chunk(args.micro_batches):
                (model(part).square().mean() / args.divide).backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.destroy_process_group()
        sys.exit(0)
    """


def test_a_script(tmp_path):
    write(tmp_path / "beside.py", "import torch\ndef make(): return torch.nn.Linear(4, 4)")
    path = write(tmp_path / "train.py", SCRIPT)

    def script(divide):
        return lambda ctx: gp.run_script(
            path, "--micro-batches", ctx.world_size, "--divide", divide(ctx)
        )

    assert passes(script(lambda ctx: ctx.world_size)).steps == 2
    fails(script(lambda ctx: 1), "grad", "scaled")
    with pytest.raises(gp.WorkerError, match=r"called sys.exit\(2\)"):
        gp.check_training(lambda: gp.run_script(path, "--unknown"))


def test_an_endless_program_is_stopped_and_leaves_nothing_behind(tmp_path):
    def train(ctx):
        join(ctx)
        model = nn.parallel.DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches = [own_part(ctx, step) for step in range(1000)]
        try:
            for batch in DataLoader(batches, None, num_workers=1):
                pids = [os.getpid(), *(child.pid for child in psutil.Process().children())]
                listening = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
                hosts = {a.ip for a in listening if a.port == int(os.environ["MASTER_PORT"])}
                assert hosts == {"127.0.0.1"} and len(pids) == 2
                traces = [*pids, os.environ["MASTER_PORT"], ctx.folder, tempfile.gettempdir()]
                (tmp_path / f"{os.getpid()}.rank").write_text("\n".join(map(str, traces)))
                update(model, optimizer, reconstruct(model, batch))
                optimizer.zero_grad()
        finally:
            (tmp_path / "unwound").touch()

    assert passes(train, 2).steps == 2 and not (tmp_path / "unwound").exists()
    records = [
        lines for path in tmp_path.glob("*.rank") if (lines := path.read_text().splitlines())
    ]
    ports = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert len(records) >= 2
    for *pids, port, folder, temporary in records:
        wait_until(lambda pids=pids: all(is_gone(int(pid)) for pid in pids))
        assert int(port) not in ports and not Path(folder).exists() and not Path(temporary).exists()


@pytest.mark.parametrize(
    ("world_size", "fault", "message"),
    [
        (2, lambda: 1 / 0, r"^On the ranks \(world size 2\): Rank . raised ZeroDivisionError"),
        (1, lambda: 1 / 0, r"^In the reference \(world size 1\): Rank 0 raised ZeroDivisionError"),
        (1, lambda: time.sleep(600), r"(?s)^In the reference.*Timed out.*in <lambda>"),
        (2, lambda: sys.exit(0), r"^On the ranks.*ended after 1 update"),
        (1, lambda: sys.exit(0), r"^In the reference.*ended after 1 update"),
    ],
)
def test_errors_name_their_side(world_size, fault, message):
    train = program(between=lambda ctx, model: fault() if ctx.world_size == world_size else None)
    options = gp.Options(timeout=5) if "Timed" in message else None
    with pytest.raises(gp.WorkerError, match=message):
        gp.check_training(train, 2, options=options)


def test_another_number_of_updates():
    def longer(ctx):
        return program(steps=ctx.world_size)(ctx)

    assert "reference" in fails(longer, "data", "other_data", step=1).detail


def flat_partition(model):
    """As DeepSpeed's: the optimizer holds this rank's part of one vector."""
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    part = flat.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    part.grad = torch.ones_like(part)
    return torch.optim.Adam([part])


def lbfgs_step(model, optimizer, loss):
    own = rows(dist.get_rank(), ROWS // dist.get_world_size()).to(loss.device)
    optimizer.step(lambda: (again := reconstruct(model, own)).backward() or again)


def in_backward(model):
    for param in model.parameters():
        optimizer = torch.optim.SGD([param], 0.1)
        param.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    return optimizer


def stage():
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    return layers[dist.get_rank()] if is_split() else layers


def narrower():
    width = 16 // dist.get_world_size()
    return nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8))


def bare(model):
    return model


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"steps": 0}, "on the ranks.*ended without an update"),
        ({"optim": flat_partition}, "flat partitions.*check_parity"),
        ({"build": stage, "wrap": bare}, "pipeline.*check_parity"),
        ({"build": narrower, "wrap": bare}, "another shape.*layouts"),
        ({"optim": in_backward}, "steps inside backward"),
        (
            {"optim": lambda m: torch.optim.LBFGS(m.parameters()), "step": lbfgs_step},
            "several times",
        ),
        ({"wrap": bare, "loss": lambda m, x: (x @ m[0].weight.T).sum()}, "no module was called"),
        ({"loss": lambda model, batch: 0 * model(batch).sum()}, "gradients are all zero"),
    ],
)
def test_what_cannot_be_followed_is_refused(parts, words):
    with pytest.raises(gp.HealthCheckError, match=words):
        gp.check_training(program(**parts))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"train": "train.py"}, TypeError, "run_script"),
        ({"train": lambda a, b: None}, TypeError, r"train\(ctx\)"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"restart": 2}, TypeError, r"Restart\(after"),
        ({"steps": 2, "restart": gp.Restart(2)}, ValueError, "at least 3"),
        ({"restart": gp.Restart(1, mesh={"dp": 2})}, ValueError, "its own mesh"),
        ({"options": gp.Options(init="per_rank")}, ValueError, "init=.*is for check_parity"),
        ({"options": gp.Options(reuse_ranks=True)}, ValueError, "reuse_ranks=.*is for check_p"),
        ({"options": gp.Options(tolerances={"absent": 0.1})}, ValueError, "matches nothing"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        gp.check_training(**{"train": program(), **arguments})
