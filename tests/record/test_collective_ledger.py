import pytest
import torch
import torch.distributed as dist

import gradparity as gp
from catalogue import models, parallel
from gradparity._record.events import Issued
from gradparity._record.ledger import CollectiveLedger
from gradparity._record.probes import RankProbes
from kit.checks import check_mlp, failure

SUM = Issued("all_reduce", "0", (0, 1), "float32", (4,), op="sum", source="train.py:1 in step")
SEND = Issued("send", "0", (0, 1), "float32", (4,), peer=1)
RECV = Issued("recv", "0", (0, 1), "float32", (4,), peer=0)
EXCHANGE = Issued("all_to_all", "0", (0, 1), "float32", (1, 2), (1, 2))
BROADCAST = SUM._replace(kind="broadcast", op=None, peer=0)


@pytest.mark.parametrize(
    ("first", "second", "aspect"),
    [
        (SUM, BROADCAST, "kind"),
        (SUM, SUM._replace(op="max"), "reduce op"),
        (SUM, SUM._replace(dtype="int32"), "dtype"),
        (SUM, SUM._replace(sizes=(2, 2)), "size"),
        (BROADCAST, BROADCAST._replace(peer=1), "root"),
        (SEND, RECV._replace(dtype="int32"), "dtype"),
        (SEND, RECV._replace(sizes=(5,)), "size"),
        (EXCHANGE, EXCHANGE, "size"),
    ],
)
def test_each_disagreement_is_named(first, second, aspect):
    mismatch = CollectiveLedger().add([[first], [second]])
    assert f"disagree on its {aspect}:" in mismatch.detail
    assert mismatch.ranks == (0, 1)


def test_a_rank_that_is_ahead_is_compared_once_the_other_arrives():
    ledger = CollectiveLedger()
    assert ledger.add([[SUM, SUM], [SUM]]) is None
    mismatch = ledger.add([[], [SUM._replace(op="max")]])
    assert mismatch.name == "all_reduce 2"
    assert "rank 1: all_reduce (max) of 4 float32, at train.py:1 in step" in mismatch.detail


@pytest.mark.parametrize("call", [SUM, SEND])
def test_a_call_that_a_partner_never_made_is_left_over(call):
    ledger = CollectiveLedger()
    assert ledger.add([[call], []]) is None
    assert "rank 1: nothing" in ledger.close().detail


def unusual_but_correct(ctx):
    rank, size = ctx.rank, ctx.world_size
    with RankProbes((), ctx.device) as probes:
        outgoing, incoming = [rank] * size, list(range(size))
        dist.all_to_all_single(
            torch.empty(sum(incoming), 2), torch.ones(sum(outgoing), 2), incoming, outgoing
        )
        pair = dist.new_group([1, 2])
        if rank:
            dist.broadcast(torch.ones(1), src=2, group=pair)
        dist.all_gather_object([None] * size, "x" * 100 * rank)
        dist.gather_object("x" * 100 * rank, [None] * size if rank == 0 else None)
        dist.scatter_object_list([None], ["x" * 100 * n for n in range(size)])
        dist.broadcast_object_list(["x" * 100 * rank], src=1)
        with dist._coalescing_manager():
            dist.all_reduce(torch.ones(2))
            dist.all_reduce(torch.ones(3))
        dist.all_reduce(torch.arange(3).ge(rank).float().to_sparse())
        if rank == 0:
            with pytest.raises(RuntimeError, match="invalid root rank"):
                dist.group.WORLD.broadcast(torch.ones(1), 7)
            works = [dist.isend(torch.ones(tag), 1, tag=tag) for tag in (1, 2)]
            dist.recv(torch.ones(1))
            dist.recv(torch.ones(1))
        else:
            works = [dist.irecv(torch.ones(tag), 0, tag=tag) for tag in (2, 1) if rank == 1]
            dist.send(torch.ones(1), 0)
        for work in works:
            work.wait()
        dist.monitored_barrier()
        return probes.drain(last=True).issued


@pytest.mark.cpu_only
def test_unusual_but_correct_programs_raise_no_alarm():
    issued = gp.run_on_ranks(unusual_but_correct, world_size=3, device="cpu")
    assert all(len(calls) > 12 for calls in issued)
    ledger = CollectiveLedger()
    assert ledger.add(issued) is None
    assert ledger.close() is None


def test_equal_units_gathered_in_another_order_are_a_mismatch():
    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.order = torch.nn.ModuleList([models.mlp(), models.mlp()]), (0, 1)

        def forward(self, x):
            found = {index: self.layers[index](x) for index in self.order}
            return found[0] * found[1].sigmoid()

    def wrap(model, ctx):
        model.order = (ctx.rank, 1 - ctx.rank)
        return parallel.fsdp2(model)

    first = failure(check_mlp, wrap, Towers).findings[0]
    assert (first.stage, first.cause) == ("collectives", "collective_mismatch")
    assert all(words in first.detail for words in ("FSDP unit", "for layers.0", "for layers.1"))
