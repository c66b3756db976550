import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from kit.models import Block, Net, fsdp1, fsdp2, seeded_net, train


def each_kind(ctx):
    def ones(count, dtype=torch.float32):
        return torch.ones(count, dtype=dtype, device=ctx.device)

    with gp.record_collectives() as events:
        dist.all_reduce(ones(3), dist.ReduceOp.MAX)
        dist.all_gather([ones(2, torch.uint8), ones(2, torch.uint8)], ones(2, torch.uint8))
        dist.reduce_scatter(ones(2), [ones(2), ones(2)])
        dist.all_to_all_single(ones(4, torch.int64), ones(4, torch.int64))
        dist.broadcast(ones(5), src=1)
        dist.reduce(ones(1), dst=0)
        dist.gather(ones(1), [ones(1), ones(1)] if ctx.rank == 0 else None)
        dist.scatter(ones(1), [ones(1), ones(1)] if ctx.rank == 0 else None)
        (dist.send if ctx.rank == 0 else dist.recv)(ones(6), 1 - ctx.rank)
        dist.barrier()
    return events


def batched_messages(ctx):
    out, into = torch.ones(2, device=ctx.device), torch.zeros(2, device=ctx.device)
    ops = [dist.P2POp(dist.isend, out, 1 - ctx.rank), dist.P2POp(dist.irecv, into, 1 - ctx.rank)]
    with gp.record_collectives() as events:
        for work in dist.batch_isend_irecv(ops):
            work.wait()
    assert into.tolist() == [1, 1]
    return events


def overlapped(ctx):
    tensors = [torch.ones(2, device=ctx.device) for _ in range(3)]
    with gp.record_collectives() as by_work:
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
    with gp.record_collectives() as functional:
        for result in [funcol.all_reduce(tensor, "sum", dist.group.WORLD) for tensor in tensors]:
            result.wait()
    with gp.record_collectives() as serial:
        for tensor in tensors:
            dist.all_reduce(tensor)
    return by_work, functional, serial


def ddp(ctx):
    model = DistributedDataParallel(seeded_net(ctx))
    with gp.record_collectives() as events:
        train(model, ctx)
    return events


def sharded(ctx):
    half = torch.bfloat16
    models = {
        "fsdp1": fsdp1(seeded_net(ctx, width=7), ctx, mixed_precision=MixedPrecision(half, half)),
        "fsdp2": fsdp2(seeded_net(ctx, width=7), ctx),
        "bf16": fsdp2(seeded_net(ctx, width=7), ctx, mp_policy=MixedPrecisionPolicy(half, half)),
    }
    recordings = {}
    for name, model in models.items():
        with gp.record_collectives() as recordings[name], gp.record_sharding(model) as sharding:
            train(model, ctx, width=7)
    return recordings, sharding


def tensor_parallel(ctx):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(ctx.device)
    parallelize_module(model, ctx.mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    with gp.record_collectives() as events:
        train(model, ctx, input_grad=False)
    return events


def other_thread(ctx):
    tensor = torch.ones(1, device=ctx.device)
    with gp.record_collectives() as events:
        thread = threading.Thread(target=dist.all_reduce, args=[tensor])
        thread.start()
        thread.join()
    return events


def nested_and_undone(ctx):
    tensor, wait, heard = torch.ones(1, device=ctx.device), vars(dist.Work)["wait"], []
    with gp.record_collectives(on_event=heard.append) as outer:
        with pytest.raises(KeyError), gp.record_collectives() as inner:
            dist.all_reduce(tensor)
            raise KeyError
        dist.broadcast(tensor, 0)
    dist.barrier()
    assert vars(dist.Work)["wait"] is wait
    assert "BackendSelect" not in torch._C._dispatch_dump("c10d::allreduce_")
    return outer, inner, heard


def lets_go_of_tensors(ctx):
    with gp.record_collectives():
        tensor = torch.ones(1, device=ctx.device)
        storage = weakref.ref(tensor.untyped_storage())
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        del tensor
        for _ in range(50):  # the backend's own thread lets go a moment later
            holders = torch.tensor(float(storage() is not None), device=ctx.device)
            dist.all_reduce(holders)
            if not holders:
                return True
            time.sleep(0.05)
        return False


SCENES = [
    *(each_kind, batched_messages, overlapped, ddp, sharded, tensor_parallel, other_thread),
    *(nested_and_undone, lets_go_of_tensors),
]


@pytest.fixture(scope="module")
def ranks():
    return gp.run_on_ranks(lambda ctx: {scene.__name__: scene(ctx) for scene in SCENES})


def test_each_kind_has_its_dtype_bytes_op_and_peer(ranks):
    events = ranks[0]["each_kind"]
    assert [(e.kind, e.dtype, e.in_bytes, e.out_bytes, e.op, e.peer) for e in events] == [
        ("all_reduce", torch.float32, 12, 12, "max", None),
        ("all_gather", torch.uint8, 2, 4, None, None),
        ("reduce_scatter", torch.float32, 16, 8, "sum", None),
        ("all_to_all", torch.int64, 32, 32, None, None),
        ("broadcast", torch.float32, 20, 20, None, 1),
        ("reduce", torch.float32, 4, 4, "sum", 0),
        ("gather", torch.float32, 4, 8, None, 0),
        ("scatter", torch.float32, 8, 4, None, 0),
        ("send", torch.float32, 24, 0, None, 1),
        ("barrier", None, 0, 0, None, None),
    ]
    assert {event.ranks for event in events} == {(0, 1)}
    assert all(event.waited_at == event.index + 1 for event in events)
    assert all(event.source.startswith(__file__) for event in events)
    gp.assert_collectives(ranks[1]["each_kind"], "recv", count=1, in_bytes=0, out_bytes=24)


def test_batched_sends_and_receives_show_their_wait(ranks):
    events = ranks[0]["batched_messages"]
    assert [event.kind for event in events] == ["send", "recv"]
    gp.assert_launches_before_waits(events)


def test_launches_before_waits(ranks):
    by_work, functional, serial = ranks[0]["overlapped"]
    for events in (by_work, functional):
        gp.assert_collectives(events, "all_reduce", count=3)
        gp.assert_launches_before_waits(events)
    with pytest.raises(AssertionError, match="launched after the wait"):
        gp.assert_launches_before_waits(serial)


def test_ddps_reducer_is_seen_but_its_wait_is_not(ranks):
    events = ranks[0]["ddp"]
    size = sum(param.nbytes for param in Net().parameters())
    gp.assert_collectives(events, "all_reduce", phase="backward", count=1, in_bytes=size)
    assert "models.py" in events[-1].source
    with pytest.raises(AssertionError, match="no wait was seen"):
        gp.assert_launches_before_waits(events, "all_reduce")


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("fsdp2", {}),
        ("bf16", {"param_dtype": torch.bfloat16}),
        ("fsdp1", {"param_dtype": torch.bfloat16, "flat": True}),
    ],
)
def test_all_gathers_have_the_expected_bytes_with_padding(ranks, name, declared):
    events = ranks[1]["sharded"][0][name]
    # FSDP1 first checks that the ranks agree on its order, in gathers of a few integers.
    events = [event for event in events if event.dtype.is_floating_point]
    expected = gp.expected_all_gather_bytes(Net(width=7), 2, Block, **declared)
    gp.assert_collectives(events, "all_gather", count=5, out_bytes=expected)
    reduced = [(e.phase, e.module) for e in events if e.kind == "reduce_scatter"]
    assert reduced == [("backward", "blocks.1"), ("backward", "blocks.0"), ("backward", "")]


def test_sharding_and_collectives_share_a_clock(ranks):
    recordings, sharding = ranks[0]["sharded"]
    timeline = sorted([*recordings["bf16"], *sharding], key=lambda event: event.index)
    assert [event.kind for event in timeline[:5]] == [*["unshard", "all_gather"] * 2, "reshard"]


def test_dtensor_collectives_name_their_module(ranks):
    events = ranks[0]["tensor_parallel"]
    assert [(e.kind, e.phase, e.module) for e in events] == [("all_reduce", "forward", "1")]
    assert events[0].waited_at is not None


def test_other_threads_are_seen(ranks):
    gp.assert_collectives(ranks[0]["other_thread"], "all_reduce", count=1)


def test_hooks_nest_and_are_undone(ranks):
    outer, inner, heard = ranks[0]["nested_and_undone"]
    assert [event.kind for event in outer] == ["all_reduce", "broadcast"]
    assert inner == outer[:1]
    assert heard == outer


def test_no_tensor_is_kept_alive(ranks):
    assert ranks[0]["lets_go_of_tensors"]


@pytest.mark.cpu_only
def test_sub_groups_and_roots_are_in_global_ranks():
    def broadcast_in_pairs(ctx):
        group = ctx.mesh.get_group("dp")
        with gp.record_collectives() as events:
            dist.broadcast(torch.ones(1, device=ctx.device), group=group, group_src=1)
        return events[0].ranks, events[0].peer

    results = gp.run_on_ranks(broadcast_in_pairs, mesh={"dp": 2, "tp": 2})
    assert results == [((0, 2), 2), ((1, 3), 3)] * 2


def test_a_moved_wait_is_a_clear_error_and_leaves_no_kernel(monkeypatch):
    monkeypatch.delattr(dist.Work, "wait")
    with pytest.raises(RuntimeError, match=r"Work\.wait is not where"), gp.record_collectives():
        pass
    assert "BackendSelect" not in torch._C._dispatch_dump("c10d::allreduce_")


@pytest.mark.cpu_only
def test_a_pipeline_of_sharded_stages():
    def run_schedule(ctx):
        position, batch = ctx.mesh["pp"].get_local_rank(), torch.ones(4, 8, device=ctx.device)
        block = fully_shard(Block(8), mesh=ctx.mesh["dp"])
        stage = PipelineStage(block, position, 2, ctx.device, group=ctx.mesh.get_group("pp"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
        for _ in range(2):  # the first step also exchanges shapes
            with gp.record_collectives() as events:
                schedule.step(target=batch) if position else schedule.step(batch)
        return events

    events = gp.run_on_ranks(run_schedule, mesh={"dp": 2, "pp": 2})[2]
    gp.assert_collectives(events, "send", count=2, ranks=[2, 3], in_bytes=2 * 8 * 4)
    gp.assert_collectives(events, "recv", count=2, ranks=[2, 3], out_bytes=2 * 8 * 4)
    gp.assert_collectives(events, "reduce_scatter", phase="backward", count=1, ranks=[0, 2])


def test_float8_weights_are_gathered_as_one_byte_each():
    def gather_float8(ctx):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        model = seeded_net(ctx, width=32)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model.blocks, config=config)
        with gp.record_collectives() as events:
            train(fsdp2(model, ctx), ctx, width=32)
        return events

    pytest.importorskip("torchao")
    events = gp.run_on_ranks(gather_float8)[0]
    float8 = ["blocks.*.linear.weight"]
    expected = gp.expected_all_gather_bytes(Net(width=32), 2, "blocks.*", float8=float8)
    assert expected["blocks.0"] == 32 * 32 + 4 * 64
    gp.assert_collectives(events, "all_gather", out_bytes=expected)
    gp.assert_collectives(events, "all_reduce", op="max", in_bytes=4)


def test_the_sentinel_works_of_a_batch_are_waited_for_through_the_one_that_ends_it():
    """torch 2.16's NCCL returns such works, which gloo cannot, so its calls are simulated."""
    from gradparity._record.collectives import _Matcher
    from gradparity._record.compat.collectives import Call

    matcher = _Matcher()
    call = Call("send", "0", (0, 1), [torch.ones(2)], [], False, True, None, 1, 0, (), ())
    with gp.record_collectives() as events:
        matcher.coalescing()
        for sentinel in (1, 2):
            matcher.launch(call, lambda work=sentinel: work)
        matcher.coalesced(3)
        with matcher.waiting([3], [], timed=False):
            pass
    assert [event.waited_at is not None for event in events] == [True, True]
