"""The caller is left as it was."""

import os
import threading

import numpy
import pytest
import torch
import torch._dynamo
import torch._inductor.config
from torch.nn.parallel import DistributedDataParallel

from gradparity import check_parity, run_on_ranks
from gradparity._launch.compat import read_flags, settle_attention_order
from gradparity._launch.isolation import Isolation


def check(build=lambda: torch.nn.Linear(4, 4), inputs=None, **more):
    inputs = torch.randn(8, 4) if inputs is None else inputs
    return check_parity(build, DistributedDataParallel, torch.optim.AdamW, inputs, **more)


def test_what_the_builder_switches_holds_for_the_reference_and_not_for_the_caller(monkeypatch):
    def state():
        compiler = torch._dynamo.config.optimize_ddp, torch._inductor.config.max_autotune
        gpus = [generator.get_state().tolist() for generator in torch.cuda.default_generators]
        queued = list(torch.cuda._lazy_seed_tracker.get_calls())
        return read_flags(), compiler, gpus, queued, torch.get_default_device(), dict(os.environ)

    def build():
        torch.manual_seed(5)
        torch.backends.cudnn.benchmark = True
        torch._inductor.config.max_autotune = True
        if not torch.distributed.is_initialized():
            torch._dynamo.config.optimize_ddp = "python_reducer"
        os.environ["SET_BY_THE_BUILDER"] = "1"
        os.environ.pop("REMOVED_BY_THE_BUILDER", None)
        return torch.nn.Linear(4, 4)

    def loss_fn(model, batch):
        assert torch.backends.cudnn.benchmark and torch._inductor.config.max_autotune
        return model(batch).square().mean()

    monkeypatch.setenv("REMOVED_BY_THE_BUILDER", "1")
    if torch.cuda.is_available():
        # torch itself reorders its attention kernels once in a process.
        settle_attention_order(torch.device("cuda", torch.cuda.current_device()))
    before = state()
    check(build, loss_fn=loss_fn)
    assert state() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ranks_choose_the_callers_attention_kernel_in_every_check():
    def choose(ctx):
        rows = torch.ones(2, 2, 64, 64, dtype=torch.bfloat16, device="cuda")
        return torch._fused_sdp_choice(rows, rows, rows)

    with Isolation(torch.device("cuda", 0))():
        chosen = choose(None)
    assert [choose(None), *run_on_ranks(choose, world_size=1, device="cuda")] == [chosen] * 2


@pytest.mark.cpu_only
def test_a_variable_that_another_thread_sets_stays(monkeypatch):
    def inputs(step, rank):
        other = threading.Thread(target=monkeypatch.setenv, args=("FROM_A_THREAD", "1"))
        other.start()
        other.join()
        return torch.randn(4, 4)

    check(inputs=inputs)
    assert os.environ.get("FROM_A_THREAD") == "1"


@pytest.mark.cpu_only
def test_numpy_integers_are_counts():
    two = numpy.int64(2)
    report = check(steps=two, accumulate=two, world_size=two, mesh={"dp": two})
    assert (type(report.steps), type(report.mesh["dp"]), report.steps) == (int, int, 2)


@pytest.mark.cpu_only
def test_inputs_by_step_alone_get_the_remedy():
    with pytest.raises(TypeError, match=r"inputs\(step, rank\).*takes \(step\).*pass a list"):
        check(inputs=lambda step: torch.randn(8, 4))
