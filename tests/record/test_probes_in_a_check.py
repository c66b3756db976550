import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from kit.models import Block, Net, fsdp2

PROBES = ("sharding", "collectives", "memory")
WIDTH = 256


def check(wrapper, width=8, **arguments):
    inputs = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    return gp.check_parity(lambda: Net(width), wrapper, torch.optim.Adam, inputs, 2, **arguments)


def check_with(after_backward, **arguments):
    return check(
        lambda model: gp.Setup(DistributedDataParallel(model), after_backward=after_backward),
        **arguments,
    )


def whole_pass(model, batch):
    loss = model(batch).square().mean()
    loss.backward()
    return loss


@pytest.mark.parametrize("forward_backward", [None, whole_pass])
def test_probes_come_back_by_rank_with_their_steps(forward_backward):
    report = check(
        lambda model, ctx: gp.Setup(fsdp2(model, ctx), forward_backward=forward_backward),
        WIDTH,
        loss_fn=lambda model, batch: model(batch).square().mean(),
        probes=PROBES,
    )
    gathered = gp.expected_all_gather_bytes(Net(WIDTH), 2, Block)
    budget = gp.expected_fsdp_memory(Net(WIDTH), 2, Block, activation_bytes=2**16)
    for rank in (0, 1):
        first, second = ([e for e in report.sharding[rank] if e.step == step] for step in (0, 1))
        gp.assert_same_order(first, second)
        assert [(e.phase, e.module) for e in first[4:6]] == [
            ("forward", "blocks.1"),
            ("backward", "blocks.1"),
        ]
        events = report.collectives[rank]
        gp.assert_collectives(events, "all_gather", step=1, count=5, out_bytes=gathered)
        gp.assert_collectives(events, "reduce_scatter", phase="backward", count=6)
        phases = [(phase, step) for step in (0, 1) for phase in list(budget)[1:]]
        assert [(e.phase, e.step) for e in report.memory[rank]] == [("setup", None), *phases]
        gp.assert_memory_within(report.memory[rank], budget)
        # The shards of the parameters and of Adam's two moments, and none of the checker's copies.
        held = 3 * sum(gathered.values()) / 2
        assert held < report.memory[rank][-1].live_bytes < held * 4 / 3 + 2**16


@pytest.mark.cpu_only  # what NCCL does with a mismatch is undefined
@pytest.mark.parametrize("fault", ["op", "dtype"])
def test_a_mismatch_that_returns_garbage_is_a_finding(fault):
    def disagree(model, ctx):
        dtype = torch.int32 if ctx.rank and fault == "dtype" else torch.float32
        op = dist.ReduceOp.MAX if ctx.rank and fault == "op" else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(4, dtype=dtype), op)

    with pytest.raises(
        gp.ParityError, match=r"test_probes_in_a_check\.py:\d+ in disagree"
    ) as error:
        check_with(disagree, device="cpu")
    finding = error.value.report.findings[0]
    assert (finding.stage, finding.step, finding.cause) == ("collectives", 0, "collective_mismatch")


def different_kinds(model, ctx):
    tensor = torch.ones(4, device=ctx.device)
    if ctx.rank == 0:
        dist.all_reduce(tensor)
    else:
        dist.broadcast(tensor, 0)


def one_more_at_the_end(model, ctx):
    if (ctx.rank, ctx.step) == (0, 1):
        dist.barrier()


def both_receive_first(model, ctx):
    dist.recv(torch.ones(1), 1 - ctx.rank)


def groups_in_another_order(model, ctx):
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(torch.ones(1), group=groups[ctx.rank])


def test_a_wait_for_a_finished_rank_is_proved_before_the_time_out():
    with pytest.raises(gp.WorkerError, match="rank 1 has finished without issuing it") as error:
        check_with(one_more_at_the_end, options=gp.Options(timeout=60))
    error.match(r"rank 0 is in call \d+ .*barrier, at .* in one_more_at_the_end")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("fault", "proof"),
    [
        (different_kinds, "disagree on its kind"),
        (both_receive_first, "wait for each other"),
        (groups_in_another_order, "wait for each other"),
    ],
)
def test_a_deadlock_is_proved_before_the_time_out(fault, proof):
    with pytest.raises(gp.WorkerError, match=proof) as error:
        check_with(fault, device="cpu")
    error.match(rf"rank 0 is in call \d+ .*test_probes_in_a_check\.py:\d+ in {fault.__name__}")


@pytest.mark.cpu_only
def test_a_deadlock_in_ddps_own_wait_is_proved():
    def skip_backward_on_rank_1(model, batch):
        loss = model(batch).sum()
        if dist.get_rank() == 0:
            loss.backward()
        else:
            dist.barrier()
        return loss

    def wrap(model):
        return gp.Setup(DistributedDataParallel(model), forward_backward=skip_backward_on_rank_1)

    with pytest.raises(gp.WorkerError, match=r"(?s)Rank 0 waits.*disagree on its kind"):
        check(wrap, device="cpu")


@pytest.mark.cpu_only
def test_an_abort_says_what_each_rank_was_in():
    def different_sizes(model, ctx):
        dist.all_reduce(torch.ones(4 + 4000 * ctx.rank))

    with pytest.raises(gp.WorkerError, match=r"rank 1: all_reduce \(sum\) of 4004 float32"):
        check_with(different_sizes, device="cpu")


@pytest.mark.cpu_only
@pytest.mark.parametrize("late", ["rank", "thread"])
def test_a_late_partner_is_no_deadlock(late):
    def meet(model, ctx):
        if ctx.step:
            return
        if late == "rank":
            time.sleep(1.5 * ctx.rank)
            dist.barrier()
            return
        sender = threading.Timer(1.5, dist.send, [torch.ones(1), 1 - ctx.rank])
        sender.start()
        dist.recv(torch.ones(1), 1 - ctx.rank)
        sender.join()

    check_with(meet, device="cpu")


def test_a_module_that_the_wrapper_replaces_is_not_kept_alive():
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(500, 500, bias=False) for _ in range(8)))

    def replace_and_shard(model, ctx):
        for index in range(len(model)):
            new = torch.nn.Linear(500, 500, bias=False, device="meta")
            new.weight = model[index].weight
            model[index] = fully_shard(new, mesh=ctx.mesh)
        return fully_shard(model, mesh=ctx.mesh)

    report = gp.check_parity(
        build, replace_and_shard, torch.optim.SGD, torch.randn(4, 500), 1, probes=["memory"]
    )
    # 8 MB of weights and one layer's shards. With all the old layers kept, it would be 12 MB.
    gp.assert_memory_within(report.memory[0], {"setup": 10_000_000})
