"""`check_parity` across a restart."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from catalogue import by_hand
from kit.checks import check_mlp
from kit.eager import eager
from kit.programs import mlp, rows


def adam_with_a_schedule(params):
    optimizer = torch.optim.Adam(params, 0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def check(restart, wrapper=DistributedDataParallel, build=mlp, **more):
    batches = (rows(step) for step in range(4))
    return gp.check_parity(
        build, wrapper, adam_with_a_schedule, batches, 4, restart=restart, **more
    )


def test_a_distributed_checkpoint_goes_onto_another_mesh():
    def parallelize(model, ctx):
        if "tp" in ctx.mesh.mesh_dim_names:
            parallelize_module(
                model, ctx.mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
            )
        return fully_shard(model, mesh=ctx.mesh["dp"])

    report = check(gp.Restart(after=2, mesh={"dp": 2, "tp": 2}), parallelize)
    assert ("restart", 2) in {(each.stage, each.step) for each in report.comparisons}
    assert len(report.losses) == 4 and not report.caveats


def with_state():
    return mlp(nn.BatchNorm1d(16), nn.GELU(), nn.Dropout())


def test_buffers_that_differ_by_rank_and_dropout_on_fewer_ranks():
    report = check(gp.Restart(after=1, world_size=2), build=with_state, world_size=4)
    assert not report.caveats
    assert "1.running_mean" in {each.name for each in report.comparisons if each.stage == "restart"}


def own_checkpoint(loses):
    def parts(model, ctx):
        found = {"weights": model, "state": ctx.optimizer, "schedule": ctx.scheduler}
        return {name: part for name, part in found.items() if name != loses}

    def save(model, ctx):
        states = {name: part.state_dict() for name, part in parts(model, ctx).items()}
        torch.save(states, ctx.folder / f"{ctx.rank}.pt")

    def load(model, ctx):
        for name, part in parts(model, ctx).items():
            part.load_state_dict(torch.load(ctx.folder / f"{ctx.rank}.pt")[name])

    return gp.Restart(after=2, save=save, load=load)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("loses", "words"),
    [
        ("weights", "weights are the initial ones"),
        ("state", "state was lost"),
        ("schedule", "schedule was lost"),
    ],
)
def test_the_message_says_what_was_lost(loses, words):
    with pytest.raises(gp.ParityError) as caught:
        check(own_checkpoint(loses))
    assert words in caught.value.report.findings[0].detail


@pytest.mark.cpu_only
def test_masks_that_start_over_are_a_caveat():
    with pytest.warns(gp.ParityWarning, match="repeated_randomness"):
        check(own_checkpoint(None), build=lambda: mlp(nn.Dropout()))


@pytest.mark.cpu_only
def test_wrong_restarts():
    with pytest.raises(ValueError, match="at least 5"):
        check(gp.Restart(after=4))
    with pytest.raises(ValueError, match=r"Restart\(mesh="):
        check(gp.Restart(after=1, world_size=2), mesh={"dp": 2, "tp": 2})
    with pytest.raises(TypeError, match="save and load together"):
        gp.Restart(after=1, save=print)


def test_plain_shards_need_a_checkpoint_of_their_own_on_another_mesh():
    def restarted(**mesh):
        restart = gp.Restart(after=1, mesh=mesh)
        check_mlp(by_hand.gated_in_parallel, by_hand.Gated, mesh={"tp": 2}, restart=restart)

    restarted(tp=2)
    with pytest.raises(gp.WorkerError, match=r"parts of gate_up.weight.*Restart\(save="):
        restarted(tp=1)


class Late(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x[0, 0] == 7 else self[0](x)


def sparse():
    return nn.Embedding(9, 8, sparse=True)


def zero_redundancy(model):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    return gp.Setup(DistributedDataParallel(model), optimizer=optimizer)


def mean_squared(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def layers():
    return [nn.Linear(8, 8) for _ in range(4)]


PAIRS = [(rows(step), rows(9)) for step in range(4)]
LATE = [(x.index_fill(1, torch.tensor(0), 5.0 + step), y) for step, (x, y) in enumerate(PAIRS)]
SET_UPS = {
    "pipeline": {
        "ref_builder": lambda: nn.Sequential(*layers()),
        "dist_wrapper": gp.pipelined(None, F.mse_loss, micro_batches=2),
        "mesh": {"pp": 2},
    },
    "zero_redundancy": {"dist_wrapper": zero_redundancy},
    "late_gradient": {
        "ref_builder": lambda: Late(*layers()),
        "dist_wrapper": partial(DistributedDataParallel, find_unused_parameters=True),
        "inputs": LATE,
    },
    "sparse": {
        "ref_builder": sparse,
        "optim": torch.optim.SparseAdam,
        "inputs": [(torch.arange(8).roll(step), rows(step)) for step in range(4)],
    },
}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, 2) for name in SET_UPS), *((name, 4) for name in [*SET_UPS][:3])]
)
def test_the_default_checkpoint(name, ranks):
    usual = {"ref_builder": mlp, "dist_wrapper": DistributedDataParallel, "inputs": PAIRS}
    arguments = usual | {"optim": torch.optim.AdamW, "loss_fn": mean_squared} | SET_UPS[name]
    report = gp.check_parity(**arguments, steps=4, restart=gp.Restart(after=2, world_size=ranks))
    assert len(report.losses) == 4 and not report.caveats


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::gradparity.ParityWarning")
@pytest.mark.parametrize("in_int8", [False, True])
def test_the_default_checkpoint_with_quantized_state_or_weights(in_int8):
    from torchao.optim import AdamW8bit, _AdamW
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    def build():
        model = nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 128))
        if in_int8:
            quantize_(model, int8_weight_only_quantized_training())
        return model

    optim = eager(_AdamW if in_int8 else AdamW8bit)
    report = gp.check_parity(build, fully_shard, optim, rows(0), restart=gp.Restart(after=2))
    assert len(report.losses) == 3
