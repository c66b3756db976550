"""Moving from FSDP1 to FSDP2: the same training, the same units, and the same order of gathers."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradparity as gp

# Each FSDP1 strategy, with the mesh and the options that make FSDP2 do the same.
COUNTERPARTS = {
    "FULL_SHARD": ({"shard": 2}, {}),
    "SHARD_GRAD_OP": ({"shard": 2}, {"reshard_after_forward": False}),
    "NO_SHARD": ({"replicate": 2, "shard": 1}, {}),
    "HYBRID_SHARD": ({"replicate": 2, "shard": 2}, {}),
}


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 16))


def build_model():
    # The embedding comes first: FSDP2 frees a unit whose input needs no gradient later than FSDP1.
    return nn.Sequential(nn.Embedding(32, 16), Block(), Block(), nn.Linear(16, 32))


def fsdp1(model, ctx, *, strategy, wrapping):
    wrap = partial(
        FullyShardedDataParallel,
        sharding_strategy=ShardingStrategy[strategy],
        device_id=ctx.device,
        device_mesh=ctx.mesh if strategy == "HYBRID_SHARD" else None,
    )
    if wrapping == "auto":
        return wrap(model, auto_wrap_policy=ModuleWrapPolicy([Block]))
    model[1][0] = wrap(model[1][0])
    model[1] = wrap(model[1])
    return wrap(model)


def fsdp2(model, ctx, *, wrapping, **options):
    for unit in (model[1], model[2]) if wrapping == "auto" else (model[1][0], model[1]):
        fully_shard(unit, mesh=ctx.mesh, **options)
    return fully_shard(model, mesh=ctx.mesh, **options)


def check(wrapper, mesh, **options):
    tokens = torch.arange(64).reshape(8, 8) % 31
    options |= {"steps": 2, "mesh": mesh, "probes": ["sharding", "collectives"]}
    return gp.check_parity(build_model, wrapper, torch.optim.Adam, tokens, **options)


def check_both(strategy, wrapping):
    mesh, options = COUNTERPARTS[strategy]
    old = check(partial(fsdp1, strategy=strategy, wrapping=wrapping), mesh)
    return old, check(partial(fsdp2, wrapping=wrapping, **options), mesh)


def units(events):
    return {event.module: event.params for event in events}


@pytest.mark.parametrize("wrapping", ["auto", "manual"])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD"])
def test_same_units_in_the_same_order(strategy, wrapping):
    old, new = check_both(strategy, wrapping)
    for old_events, new_events in zip(old.sharding, new.sharding, strict=True):
        assert set(units(old_events)) == {"", "1", "2" if wrapping == "auto" else "1.0"}
        assert units(new_events) == units(old_events)
        gp.assert_same_order(new_events, old_events)


@pytest.mark.parametrize("wrapping", ["auto", "manual"])
def test_without_sharding_both_only_reduce_the_same_units(wrapping):
    old, new = check_both("NO_SHARD", wrapping)
    assert not any(old.sharding) and not any(new.sharding)
    reduced = [e for e in old.collectives[0] if e.kind == "all_reduce" and e.step == 1]
    sizes = {event.module: event.in_bytes for event in reduced}
    gp.assert_collectives(new.collectives[0], "all_reduce", step=1, count=3, in_bytes=sizes)


def test_the_wrong_counterpart_trains_alike_but_is_caught_by_its_order():
    old = check(partial(fsdp1, strategy="SHARD_GRAD_OP", wrapping="auto"), {"shard": 2})
    new = check(partial(fsdp2, wrapping="auto"), {"shard": 2})
    with pytest.raises(AssertionError, match=r"\+ forward: reshard 1 "):
        gp.assert_same_order(new.sharding[0], old.sharding[0])


def test_hybrid_sharding_that_forgets_the_replicas_is_caught():
    def shard_only(model, ctx):
        return fully_shard(model, mesh=ctx.mesh["shard"])

    with pytest.raises(gp.ParityError) as caught:
        check(shard_only, {"replicate": 2, "shard": 2})
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("grad", "replicas_differ")
