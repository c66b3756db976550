"""Each kind of wrapper passes under the plain model's names, and its faulty twin is caught."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import CPUOffload, ShardingStrategy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import PLAIN_ADAM
from kit.checks import check_lm, check_mlp, compared, failure, verdict

SMALL = partial(models.Transformer, width=16, depth=1)
NAMES = [name for name, _ in SMALL().named_parameters()]


def bare(wrapper):
    return lambda model, ctx: wrapper(model)


def fsdp1_by_hand(model, ctx, **options):
    wrap = partial(p.fsdp1, ctx=ctx, auto_wrap_policy=None, **options)
    model.layers[0].feed = wrap(model.layers[0].feed)
    model.layers[0] = wrap(model.layers[0])
    return wrap(model)


def hybrid(model, ctx, strategy):
    return p.fsdp1(model, ctx, sharding_strategy=strategy, device_mesh=ctx.mesh)


def checkpointed(wrapper):
    def wrap(model, ctx):
        apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, models.FeedForward))
        return wrapper(model, ctx)

    return wrap


def compiled(wrapper):
    return lambda model, ctx: torch.compile(wrapper(model, ctx), backend="eager")


def with_compiled_layer(wrapper):
    def wrap(model, ctx):
        model.layers[0].feed = torch.compile(model.layers[0].feed, backend="aot_eager")
        return wrapper(model, ctx)

    return wrap


def strategy(name, **options):
    return partial(p.fsdp1, sharding_strategy=ShardingStrategy[name], **options)


def by_columns(model, ctx):
    return p.fsdp2(model, shard_placement_fn=lambda param: Shard(param.dim() - 1))


KINDS = {
    "ddp": (bare(DDP), None),
    "replicate": (bare(replicate), None),
    "replicate_with_fsdp": (lambda model, ctx: replicate_with_fsdp(model, mesh=ctx.mesh), None),
    "fsdp1": (p.fsdp1, None),
    "fsdp1_flat": (partial(p.fsdp1, use_orig_params=False), None),
    "fsdp2": (bare(p.fsdp2), None),
    "hsdp": (p.hsdp, p.HSDP),
    "tp": (p.tensor_parallel, p.TP),
    "fsdp2_over_tp": (p.fsdp2_over_tensor_parallel, p.DP_TP),
    "checkpointed_ddp": (checkpointed(bare(DDP)), None),
    "compiled_ddp": (compiled(bare(DDP)), None),
}
VARIANTS = {
    "ddp_bucket_views": (bare(partial(DDP, gradient_as_bucket_view=True)), None),
    "fsdp1_grad_op": (strategy("SHARD_GRAD_OP"), None),
    "fsdp1_grad_op_flat": (strategy("SHARD_GRAD_OP", use_orig_params=False), None),
    "fsdp1_no_shard": (strategy("NO_SHARD"), None),
    "fsdp1_no_shard_flat": (strategy("NO_SHARD", use_orig_params=False), None),
    "fsdp1_hybrid": (partial(hybrid, strategy=ShardingStrategy.HYBRID_SHARD), p.HSDP),
    "fsdp1_hybrid_zero2": (partial(hybrid, strategy=ShardingStrategy._HYBRID_SHARD_ZERO2), p.HSDP),
    "fsdp1_by_hand": (fsdp1_by_hand, None),
    "fsdp1_by_hand_flat": (partial(fsdp1_by_hand, use_orig_params=False), {"dp": 3}),
    "fsdp2_by_columns": (by_columns, None),
    "fsdp2_without_resharding": (bare(partial(p.fsdp2, reshard_after_forward=False)), None),
    "checkpointed_fsdp1": (checkpointed(p.fsdp1), None),
    "checkpointed_fsdp2": (checkpointed(bare(p.fsdp2)), None),
    "checkpointed_tp": (checkpointed(p.tensor_parallel), p.TP),
    "compiled_layer_in_fsdp1": (with_compiled_layer(p.fsdp1), None),
    "compiled_layer_in_fsdp2": (with_compiled_layer(bare(p.fsdp2)), None),
    "compiled_tp": (compiled(p.tensor_parallel), p.TP),
    "one_rank": (bare(p.fsdp2), {"dp": 1}),
    "axis_of_size_one": (p.fsdp2_over_tensor_parallel, {"dp": 2, "tp": 1}),
    "data_axis_of_size_one": (p.fsdp2_over_tensor_parallel, {"dp": 1, "tp": 2}),
}


@pytest.mark.parametrize("kind", KINDS | VARIANTS)
def test_wrapper_passes_under_plain_names(kind):
    wrapper, mesh = (KINDS | VARIANTS)[kind]
    report = check_lm(wrapper, SMALL, mesh=mesh, optim=PLAIN_ADAM, steps=2)
    assert compared(report, "grad") == compared(report, "update") == NAMES


@pytest.mark.parametrize("kind", KINDS)
def test_faulty_twin_is_caught_under_its_plain_name(kind):
    wrapper, mesh = KINDS[kind]

    def halve_gradient(module, args, output):
        return output / 2 + output.detach() / 2

    def faulty(model, ctx):
        model.embed.register_forward_hook(halve_gradient)
        return wrapper(model, ctx)

    report = failure(check_lm, faulty, SMALL, mesh=mesh, optim=PLAIN_ADAM)
    assert verdict(report) == ("grad", "embed.weight", "scaled")
    assert [finding.factor for finding in report.findings] == [pytest.approx(0.5)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="offloading needs a GPU")
def test_fsdp1_with_parameters_on_the_cpu():
    offloaded = partial(p.fsdp1, cpu_offload=CPUOffload(offload_params=True))
    assert compared(check_lm(offloaded, SMALL, device="cuda"), "update") == NAMES


def test_empty_and_uneven_shards():
    report = check_mlp(fully_shard, partial(models.mlp, 2), world_size=3)
    assert len(compared(report, "grad")) == 4


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1_with_tied_weights(use_orig_params):
    wrapper = partial(p.fsdp1, use_orig_params=use_orig_params)
    report = check_lm(wrapper, partial(SMALL, tied=True))
    assert compared(report, "grad") == NAMES[:-1]


class Engine(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_names_survive_a_wrapper_of_the_users_own():
    report = check_mlp(lambda model: Engine(DDP(Engine(model))))
    assert compared(report, "grad") == ["0.weight", "0.bias", "2.weight", "2.bias"]


def rebuilt(model):
    copy = Engine(models.mlp()).to(model[0].weight.device)
    copy.inner.load_state_dict(model.state_dict())
    return DDP(copy)


def test_rename_maps_another_structure_onto_the_reference():
    def wrap(model):
        return gp.Setup(rebuilt(model), rename=lambda name: name.removeprefix("inner."))

    assert compared(check_mlp(wrap), "grad")[0] == "0.weight"


def test_unmapped_names_fail_and_point_at_rename():
    report = failure(check_mlp, rebuilt)
    assert verdict(report) == ("setup", "0.weight", "missing")
    assert "rename" in report.findings[0].detail
    assert report.findings[-1].cause == "unexpected"


def test_a_model_with_a_child_named_module_keeps_that_name():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Linear(16, 4)

        def forward(self, x):
            return self.module(x)

    assert compared(check_mlp(DDP, Outer), "grad") == ["module.weight", "module.bias"]


@pytest.mark.cpu_only
def test_eight_ranks():
    assert check_mlp(fully_shard, world_size=8, steps=1).mesh == {"dp": 8}
    first = failure(check_mlp, p.mean_times(8), world_size=8).findings[0]
    assert first.cause == "scaled" and "the size of axis 'dp'" in first.detail
