import sys
import threading

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from kit.models import Block, Net, fsdp2, train

MIB = 2**20
WIDTH, DEPTH = 512, 12


def in_mib(events):
    return [(e.phase, round(e.peak_bytes / MIB), round(e.live_bytes / MIB)) for e in events]


def allocate(mib, device):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=device)


def own_loop(ctx):
    held_before = allocate(7, ctx.device)
    with gp.record_memory(on_event=(heard := []).append) as events:
        model = nn.Linear(512, 512, bias=False, device=ctx.device)
        allocate(4, ctx.device)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        for _ in range(2):
            loss = model(torch.ones(1, 512, device=ctx.device)).sum()
            allocate(8, ctx.device)
            loss.backward()
            allocate(16, ctx.device)
            optimizer.step()
            optimizer.zero_grad()
    del held_before
    return events, heard


def sharded_and_replicated(ctx):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    wrappers = {
        "fsdp": lambda model: fsdp2(model, ctx),
        "bf16": lambda model: fsdp2(model, ctx, mp_policy=policy),
        "kept": lambda model: fsdp2(model, ctx, reshard_after_forward=False),
        "ddp": DistributedDataParallel,
    }
    recordings, models = {}, []  # kept, or one would be collected during the next recording
    for name, wrap in wrappers.items():
        with gp.record_memory() as recordings[name]:
            models.append(model := wrap(Net(WIDTH, DEPTH).to(ctx.device)))
            optimizer = torch.optim.Adam(model.parameters())
            train(model, ctx, width=WIDTH, steps=2, optimizer=optimizer)
        models.append(optimizer)
    return recordings


@pytest.fixture(scope="module")
def recordings():
    return gp.run_on_ranks(lambda ctx: (own_loop(ctx), sharded_and_replicated(ctx)))[0]


def budget(**declared):
    with torch.device("meta"):
        model = Net(WIDTH, DEPTH)
    return gp.expected_fsdp_memory(model, 2, Block, activation_bytes=MIB // 2, **declared)


def test_a_plain_loop_is_split_into_phases(recordings):
    events, heard = recordings[0]
    assert in_mib(events) == [
        ("setup", 5, 1),
        ("forward", 9, 1),
        ("backward", 2, 2),
        ("optimizer", 18, 3),
        ("forward", 10, 2),
        ("backward", 3, 3),
        ("optimizer", 19, 3),
    ]
    assert heard == events


def test_fsdp_is_within_its_budget_and_not_far_below(recordings):
    events, limits = recordings[1]["fsdp"], budget()
    gp.assert_memory_within(events, limits)
    for phase in ("setup", "forward", "backward"):
        assert max(e.peak_bytes for e in events if e.phase == phase) > 0.85 * limits[phase]
    mixed = budget(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    gp.assert_memory_within(recordings[1]["bf16"], mixed)


@pytest.mark.parametrize("name", ["kept", "ddp"])
def test_the_budget_catches_parameters_that_stay_whole(recordings, name):
    with pytest.raises(AssertionError, match=r"forward: [\d,]+ bytes at the peak"):
        gp.assert_memory_within(recordings[1][name], budget())


def test_recordings_nest():
    with gp.record_memory(device="cpu") as outer:
        allocate(8, "cpu")
        kept = allocate(1, "cpu")
        with gp.record_memory(device="cpu") as inner:
            allocate(2, "cpu")
        nn.Identity()(kept)
    assert in_mib(inner) == [("setup", 2, 0)]
    assert in_mib(outer) == [("setup", 8, 1), ("forward", 1, 1)]


def test_memory_freed_by_another_thread_is_not_live():
    with gp.record_memory(device="cpu") as events:
        held = [allocate(4, "cpu")]
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join()
    assert in_mib(events) == [("setup", 4, 0)]


def test_a_peak_between_steps_is_not_lost():
    with gp.record_memory(device="cpu") as events:
        nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        allocate(4, "cpu")
    assert in_mib(events)[-1] == ("backward", 4, 0)


def test_a_backward_inside_backward_is_one_phase():
    with gp.record_memory(device="cpu") as events:
        x = torch.ones(2, requires_grad=True)
        checkpoint(nn.Linear(2, 2), x, use_reentrant=True).sum().backward()
    assert [event.phase for event in events] == ["setup", "forward", "backward"]


def test_an_exception_undoes_the_hook():
    run_backward = torch.autograd._engine_run_backward
    with pytest.raises(KeyError), gp.record_memory(device="cpu"):
        raise KeyError
    assert torch.autograd._engine_run_backward is run_backward
    assert sys.getprofile() is None
    assert not torch.autograd._profiler_enabled()


def test_a_running_profiler_is_refused():
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
        pytest.raises(RuntimeError, match="already running"),
        gp.record_memory(device="cpu"),
    ):
        pass
