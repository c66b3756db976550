"""What `pipelined` does beyond the example: names, recomputation, and its errors."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import Schedule1F1B

import gradparity as gp
from kit.pipelines import Model, batch, check, pipelined


@pytest.mark.cpu_only
def test_stages_keep_the_plain_names():
    def names(ctx):
        return list(pipelined()(Model(), ctx).model.state_dict())

    first, second = gp.run_on_ranks(names, mesh={"pp": 2})
    assert first == ["embed.weight", "blocks.0.0.weight", "blocks.0.0.bias"]
    assert first + second == list(Model().state_dict())


@pytest.mark.cpu_only
@pytest.mark.parametrize("infer_shapes", [False, True])
@pytest.mark.parametrize(("checkpoint", "calls"), [("never", 4), ("always", 8), ("except_last", 7)])
def test_how_many_micro_batches_are_recomputed(checkpoint, calls, infer_shapes):
    def count_forwards(ctx):
        model, seen = Model().to(ctx.device), []
        setup = pipelined(checkpoint=checkpoint, infer_shapes=infer_shapes)(model, ctx)
        model.blocks[ctx.rank].register_forward_pre_hook(lambda *_: seen.append(None))
        for step in range(2):
            seen.clear()
            setup.forward_backward(setup.model, [t.to(ctx.device) for t in batch(step, 0)])
        return len(seen)

    assert gp.run_on_ranks(count_forwards, mesh={"pp": 2}) == [calls, calls]


def test_three_stages_and_a_schedule_class():
    stages = [["embed"], ["blocks.0", "blocks.1"], ["head"]]
    check(pipelined(stages=stages, schedule=Schedule1F1B), mesh={"pp": 3})


@pytest.mark.cpu_only
def test_several_tensors_between_stages():
    class Pair(nn.Bilinear):
        def forward(self, x, y):
            return super().forward(x, y), x * y

    class Paired(nn.Sequential):
        def forward(self, x, y):
            return self[1](*self[0](x, y))

    def inputs(step, rank):
        return torch.randn(8, 4), torch.randn(8, 4), torch.randint(4, (8,))

    check(pipelined(stages=None), lambda: Paired(Pair(4, 4, 4), nn.Bilinear(4, 4, 4)), inputs)


@pytest.mark.cpu_only
def test_measuring_shapes_leaves_buffers_and_random_state_alone():
    def build():
        first = nn.Sequential(nn.Embedding(16, 8), nn.BatchNorm1d(8), nn.Dropout())
        return nn.Sequential(first, nn.Linear(8, 16))

    check(pipelined(stages=None, micro_batches=2), build, accumulate=2)


def test_inferred_shapes_follow_a_wrapper_that_changes_the_dtype():
    def in_bfloat16(stage, ctx):
        fully_shard(stage, mesh=ctx.mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    wrapper = pipelined(in_bfloat16, infer_shapes=True)
    check(wrapper, mesh={"dp": 2, "pp": 2}, precision=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batches": 0}, "at least 1"),
        ({"checkpoint": "sometimes"}, "except_last"),
        ({"schedule": "GPope"}, "GPipe"),
        ({"schedule": nn.Linear}, "schedule class"),
        ({"stages": [["embed"], []]}, "names of each stage"),
        ({"stages": [1, 2]}, "names of each stage"),
        ({"stages": 2}, "names of each stage"),
        ({"wrapper": "ddp"}, "must be a function"),
    ],
)
def test_bad_arguments_fail_before_any_rank_starts(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pipelined(**options)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, {"mesh": {"dp": 2}}, "needs a 'pp' axis"),
        ({}, {"mesh": {"pp": 3}}, "2 stages do not fit"),
        ({"schedule": "ZBVZeroBubble"}, {}, "Give 2 stages for each rank"),
        ({"stages": None}, {}, "Only an nn.Sequential"),
        ({"stages": [["embed"], ["blocks.2"]]}, {}, "'blocks.2', which is no submodule"),
        ({"stages": [["embed"], ["head"]]}, {}, "No stage holds blocks.0.0.weight"),
        ({"micro_batches": 3}, {}, "8 rows do not make 3"),
        ({"wrapper": gp.Setup}, {}, "must return a module"),
        ({}, {"inputs": lambda step, rank: batch(step, rank)[0]}, "and then the target"),
        ({}, {"inputs": lambda step, rank: batch(step, rank, 8 + 4 * step)}, "shapes are fixed"),
    ],
)
def test_what_does_not_fit_the_model_or_the_mesh_is_named(options, call, message):
    with pytest.raises(gp.WorkerError, match=message):
        check(pipelined(**options), **call)
