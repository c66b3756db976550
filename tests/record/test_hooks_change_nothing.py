from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from kit.models import fsdp1, fsdp2, seeded_net, train


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def with_own_collectives(model, ctx):
    def average(_module, _inputs, output):
        output = output + funcol.all_reduce(output.detach(), "sum", dist.group.WORLD)
        total = output.detach().clone()
        dist.all_reduce(total, async_op=True).wait()  # a graph break
        return output * total

    model.head.register_forward_hook(average)
    return compiled(model)


SET_UPS = {
    "ddp": lambda model, ctx: compiled(DistributedDataParallel(model)),
    "fsdp1": lambda model, ctx: compiled(fsdp1(model, ctx, use_orig_params=True)),
    "fsdp2": lambda model, ctx: compiled(fsdp2(model, ctx)),
    "own collectives": with_own_collectives,
}


def run(ctx, set_up, record):
    torch.compiler.reset()
    counters.clear()
    model = SET_UPS[set_up](seeded_net(ctx), ctx)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    hooks = [gp.record_collectives(), gp.record_sharding(model), gp.record_memory()]
    with ExitStack() as stack:
        events = [stack.enter_context(hook) for hook in hooks if record]
        train(model, ctx, steps=2, optimizer=optimizer)
    train(model, ctx, optimizer=optimizer)  # leaving the hooks must not recompile either
    counts = {
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": sum(counters["graph_break"].values()),
    }
    weights = [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]
    return counts, weights, events


@pytest.mark.parametrize("set_up", SET_UPS)
def test_bits_graphs_and_graph_breaks_stay_the_same(set_up):
    plain, recorded = gp.run_on_ranks(lambda ctx: [run(ctx, set_up, on) for on in (False, True)])[0]
    assert plain[0]["graphs"] > 0
    assert recorded[:2] == plain[:2]
    collectives, sharding, memory = recorded[2]
    assert collectives
    assert bool(sharding) == set_up.startswith("fsdp")
    assert [e.phase for e in memory] == ["setup", *["forward", "backward", "optimizer"] * 2]
    if set_up == "own collectives":  # none of the calls that the compiler made while tracing
        gp.assert_collectives(collectives, "all_reduce", count=4)
        assert all(event.waited_at for event in collectives)
