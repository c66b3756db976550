"""`assert_replicas_equal`, inside real jobs."""

import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from gradparity._shards.checksums import checksum
from gradparity._shards.compat import memory_of
from kit.programs import rows


def build(ctx, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(8, 640), nn.GELU(), nn.Linear(640, 8), nn.BatchNorm1d(8)
    return nn.Sequential(*layers).to(ctx.device)


def mesh_of(ctx, *names):
    return init_device_mesh(ctx.device.type, (2, 2), mesh_dim_names=names)


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def fsdp1(ctx, strategy, **options):
    return FullyShardedDataParallel(
        build(ctx), device_id=ctx.device, sharding_strategy=strategy, **options
    )


def fsdp2_over_tp(ctx):
    mesh = mesh_of(ctx, "dp", "tp")
    return fully_shard(split(build(ctx), mesh["tp"]), mesh=mesh["dp"])


def ddp_over_tp(ctx):
    mesh = mesh_of(ctx, "dp", "tp")
    return DDP(split(build(ctx)[:3], mesh["tp"]), device_mesh=mesh["dp"])


def stages_with_the_same_names(ctx):
    mesh = mesh_of(ctx, "dp", "pp")
    return DDP(build(ctx, mesh.get_local_rank("pp")), process_group=mesh.get_group("dp"))


def experts(ctx):
    mesh = mesh_of(ctx, "dp", "ep")
    model = build(ctx)
    model[1].weight = nn.Parameter(distribute_tensor(torch.randn(4, 4), mesh["ep"], [Shard(0)]))
    fully_shard(model[1], mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh)


# Each with the ranks that hold what rank 3 holds of the last weight.
JOBS = {
    "ddp": (lambda ctx: DDP(build(ctx)), {0, 1, 2, 3}),
    "replicate": (lambda ctx: replicate(build(ctx)), {0, 1, 2, 3}),
    "replicate_with_fsdp": (lambda ctx: replicate_with_fsdp.replicate(build(ctx)), {0, 1, 2, 3}),
    "fsdp1_unsharded": (partial(fsdp1, strategy=ShardingStrategy.NO_SHARD), {0, 1, 2, 3}),
    "fsdp1_hybrid": (
        lambda ctx: fsdp1(ctx, ShardingStrategy.HYBRID_SHARD, device_mesh=mesh_of(ctx, "a", "b")),
        {1, 3},
    ),
    "hsdp": (lambda ctx: fully_shard(build(ctx), mesh=mesh_of(ctx, "a", "b")), {1, 3}),
    "fsdp2_over_tp": (fsdp2_over_tp, {2, 3}),
    "ddp_over_tp": (ddp_over_tp, {0, 1, 2, 3}),
    "stages_with_the_same_names": (stages_with_the_same_names, {1, 3}),
    "experts": (experts, {1, 3}),
}


def train(ctx, model, optimizer, by=lambda rank: rank // 2):
    model(rows(by(ctx.rank)).to(ctx.device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def flip_a_bit(tensor):
    memory_of(tensor)[0].view(-1).view(torch.uint8)[-4] ^= 1


def outcome(*arguments, **options):
    """The findings, or the caveats of a pass."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gp.ParityWarning)
        try:
            return list(gp.assert_replicas_equal(*arguments, **options).caveats)
        except gp.ParityError as error:
            return error.report.findings


@pytest.mark.parametrize("name", JOBS)
def test_one_bit_of_a_weight_or_of_the_state(name):
    wrap, holders = JOBS[name]

    def job(ctx):
        model = wrap(ctx)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        train(ctx, model, optimizer)
        with torch.no_grad():  # FSDP2's root stays gathered after this.
            model.eval()(rows(0).to(ctx.device))
        outcomes = [outcome(model, optimizer)]
        last = [param for param in optimizer.param_groups[0]["params"] if param in optimizer.state][
            -1
        ]
        for tensor in (optimizer.state[last]["exp_avg"], last):
            if ctx.rank == 3:
                flip_a_bit(tensor)
            outcomes.append(outcome(model, optimizer))
        return outcomes

    first, *others = gp.run_on_ranks(job, world_size=4)
    assert others == [first] * 3
    clean, (state,), both = first
    assert clean == [] and state.name.startswith("exp_avg of ") and len(both) == 2
    assert (state.stage, state.cause) == ("replicas", "replicas_differ")
    assert set(state.ranks) == (holders if len(holders) == 2 else {3})


def test_a_job_without_replicas_says_so_and_still_compares_the_settings():
    def job(ctx):
        model = fully_shard(build(ctx))
        optimizer = torch.optim.AdamW(model.parameters())
        with pytest.warns(gp.ParityWarning, match="no_replicas"):
            gp.assert_replicas_equal(model, optimizer)
        optimizer.param_groups[0]["lr"] *= 1 + ctx.rank
        return outcome(model, optimizer)[0]

    finding = gp.run_on_ranks(job)[0]
    assert finding.name == "lr of 0.weight" and "0.002 and 0.001" in finding.detail


def test_plain_shards_quantized_weights_and_a_sharded_optimizer():
    def job(ctx):
        from torchao.prototype.quantized_training import int8_weight_only_quantized_training
        from torchao.quantization import quantize_

        model = DDP(build(ctx))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        train(ctx, model, optimizer, by=int)
        outcomes = [outcome(model, optimizer)]
        model = build(ctx)
        model[0].weight.data += ctx.rank
        layouts = {"0.weight": gp.Split(dist.group.WORLD, 0)}
        outcomes += [len(outcome(model)), outcome(model, layouts=layouts)]
        quantize_(model := build(ctx), int8_weight_only_quantized_training())
        outcomes.append(outcome([model]))
        if ctx.rank:
            flip_a_bit(model[2].weight)
        with pytest.raises(ValueError, match="nothing matches no weight"):
            gp.assert_replicas_equal(model, layouts={"nothing": gp.Split(dist.group.WORLD, 0)})
        return [*outcomes, outcome([model])[0].name]

    assert gp.run_on_ranks(job)[0] == [[], 1, [], [], "2.weight"]


def test_the_size_of_a_difference_and_rtol():
    def job(ctx):
        model = build(ctx)
        model[0].weight.data *= 1 + 1e-3 * ctx.rank
        state = torch.get_rng_state()
        found = [outcome(model, rtol=rtol) for rtol in (0.0, 5e-4, 2e-3)]
        assert torch.equal(state, torch.get_rng_state())
        return found

    (exact,), (tight,), loose = gp.run_on_ranks(job)[0]
    assert exact.error == tight.error == pytest.approx(1e-3, rel=0.01) and loose == []


@pytest.mark.cpu_only
def test_what_a_rank_receives_does_not_grow_with_the_tensors():
    def job(ctx):
        received = []
        for count in (2, 200):
            model = DDP(nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))))
            with gp.record_collectives() as events:
                gp.assert_replicas_equal(model, torch.optim.AdamW(model.parameters()))
            received.append(sum(event.out_bytes for event in events))
        return received

    few, many = gp.run_on_ranks(job)[0]
    assert few == many < 1000


@pytest.mark.cpu_only
def test_the_message_and_a_call_outside_a_job():
    def job(ctx):
        with pytest.raises(gp.ParityError) as caught:
            gp.assert_replicas_equal(build(ctx, seed=ctx.rank // 2))
        return pickle.loads(pickle.dumps(caught.value))

    assert str(gp.run_on_ranks(job, world_size=3)[0]).startswith(
        "Replicas differ: 0.weight, on rank 2."
    )
    with pytest.raises(RuntimeError, match="no process group"):
        gp.assert_replicas_equal(nn.Linear(2, 2))


@pytest.mark.cpu_only
@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.float64]),
    st.integers(2, 20_000),
    st.data(),
)
def test_any_changed_bit_changes_the_checksum(dtype, count, data):
    tensor = torch.randn(count, generator=torch.Generator().manual_seed(0)).mul(50).to(dtype)
    changed = tensor.clone()
    changed.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    others = [changed, -tensor, tensor.roll(1)]
    assert checksum([tensor]) == checksum([tensor.clone()])
    assert all(
        checksum([other]) != checksum([tensor]) for other in others if not other.equal(tensor)
    )
