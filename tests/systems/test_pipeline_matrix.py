"""Two replicas of a two-stage pipeline, whose stages are wrapped in DDP or FSDP2."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradparity as gp
from kit.checks import failure, verdict
from kit.models import ddp_stage as ddp
from kit.models import fsdp2_stage as fsdp2


class Block(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.spare = nn.Linear(16, 16) if spare else None

    def forward(self, x):
        return self.layers(x)


def build_model(**options):
    return nn.Sequential(*(Block(**options) for _ in range(4)))


def check(wrapper, build=build_model, **options):
    return gp.check_parity(
        build,
        gp.pipelined(wrapper, F.mse_loss, micro_batches=4, **options),
        torch.optim.AdamW,
        lambda step, rank: (torch.randn(8, 16), torch.randn(8, 16)),
        steps=2,
        loss_fn=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        mesh={"dp": 2, "pp": 2},
        probes=["collectives"],
    )


def first_finding(*args, **options):
    return verdict(failure(check, *args, **options))


@pytest.mark.parametrize("checkpointing", ["never", "always", "except_last"])
@pytest.mark.parametrize("schedule", ["GPipe", "1F1B"])
@pytest.mark.parametrize(("wrapper", "reduction"), [(ddp, "all_reduce"), (fsdp2, "reduce_scatter")])
def test_pipeline(wrapper, reduction, schedule, checkpointing):
    events = check(wrapper, schedule=schedule, checkpoint=checkpointing).collectives[0]
    gp.assert_collectives(events, "send", step=1, count=4, ranks=[0, 1])
    gp.assert_collectives(events, reduction, step=1, count=1, ranks=[0, 2])


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B"])
def test_find_unused_parameters(schedule):
    wrapper = partial(ddp, find_unused_parameters=True)
    check(wrapper, partial(build_model, spare=True), schedule=schedule)


@pytest.mark.parametrize(
    ("wrapper", "schedule"),
    [(ddp, "Interleaved1F1B"), (fsdp2, "InterleavedZeroBubble"), (fsdp2, "ZBVZeroBubble")],
)
def test_two_stages_on_each_rank(wrapper, schedule):
    check(wrapper, schedule=schedule)


def test_stages_without_a_wrapper_are_caught():
    assert first_finding(None) == ("grad", "0.layers.0.weight", "not_reduced")


def test_torch_refuses_static_graph_under_1f1b_too():
    """docs/torch-pitfalls.md shows this for GPipe, and the other pitfalls."""
    with pytest.raises(gp.WorkerError, match="expect_autograd_hooks_"):
        check(partial(ddp, static_graph=True), schedule="1F1B")
