"""A caller that already has a process group."""

import dataclasses
import json
import os
import random
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradparity import Options, ParityError, WorkerError, check_parity, run_on_ranks
from gradparity._launch.compat import connect_to_default_store, file_behind, read_flags
from gradparity._launch.devices import default_world_size
from gradparity._launch.launcher import launch
from gradparity._launch.processes import free_port
from kit.processes import make_job, run_python, write

# Most tests use the launcher itself as the harness that has set up a group.
in_a_group = run_on_ranks


def test_the_call_runs_on_the_existing_ranks_and_pickles_no_argument():
    def harness(outer):
        lock, world = threading.Lock(), dist.group.WORLD

        def inner(ctx):
            with lock:
                total = torch.full((3_000_000,), ctx.rank + 1.0, device=ctx.device)
                dist.all_reduce(total, group=ctx.mesh.get_group("dp"))
                return os.getpid(), total

        pids, totals = zip(*run_on_ranks(inner), strict=True)
        assert dist.group.WORLD is world and pids[outer.rank] == os.getpid()
        return default_world_size(), pids, [total[-1].item() for total in totals]

    first, *others = in_a_group(harness, world_size=3)
    assert others == [first, first] and first[::2] == (3, [6, 6, 6])
    assert default_world_size() is None


@pytest.mark.cpu_only
def test_rank_0s_work_and_the_programs_do_not_disturb_each_other():
    def program(ctx, arguments, payload, emit):
        torch.manual_seed(payload)
        random.seed(payload)
        with torch.no_grad():
            while True:
                emit((torch.rand(1).item(), random.random()))

    def work(launcher):
        rounds = []
        for _ in range(2):
            with launcher.start(program, [5, 5]) as ranks, torch.random.fork_rng():
                for _ in range(2):
                    rounds.append(ranks.gather())
                    assert torch.is_grad_enabled()
                    torch.rand(1)
        return dist.get_rank(), rounds

    def harness(ctx):
        states = torch.get_rng_state().tolist(), random.getstate()
        result = launch(make_job(), work)
        assert states == (torch.get_rng_state().tolist(), random.getstate())
        assert threading.active_count() == 1
        return result

    (worker, rounds), other = in_a_group(harness)
    assert (worker, rounds) == other and worker == 0
    assert all(a == b for a, b in rounds) and rounds[:2] == rounds[2:] and rounds[0] != rounds[1]


@pytest.mark.cpu_only
def test_every_rank_gets_the_same_exception_and_the_next_call_works():
    def refuse(launcher):
        raise ValueError(f"refused by rank {dist.get_rank()}")

    def harness(ctx):
        with pytest.raises(ValueError, match="refused by rank 0"):
            launch(make_job(), refuse)
        with pytest.raises(WorkerError, match="Rank 1 raised ZeroDivisionError"):
            run_on_ranks(lambda ctx: 1 / (ctx.rank - 1))
        with pytest.raises(ValueError, match=r"world size 2.*asks for 4"):
            run_on_ranks(print, world_size=4)
        with pytest.raises(ValueError, match="gloo process group"):
            run_on_ranks(print, options=Options(backend="mpi"))
        shapes = run_on_ranks(lambda _: os.environ["SHAPE"], options=Options(env={"SHAPE": "o"}))
        return shapes, os.getenv("SHAPE")

    assert in_a_group(harness) == [(["o", "o"], None)] * 2


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "Rank 1 raised ZeroDivisionError"),
        (lambda: time.sleep(600), r"(?s)Timed out.*Stack of rank 0.*in barrier.*Stack of rank 1"),
    ],
    ids=["raise", "hang"],
)
def test_a_rank_blocked_in_a_collective_still_gets_the_error(fault, message, tmp_path):
    def harness(ctx):
        with pytest.raises(WorkerError, match=message):
            run_on_ranks(
                lambda c: fault() if c.rank else dist.barrier(), options=Options(timeout=1)
            )
        with pytest.raises(WorkerError, match="earlier check failed"):
            run_on_ranks(print)

    in_a_group(harness, options=Options(env={"TMPDIR": str(tmp_path)}))
    assert not list(tmp_path.glob("gradparity-*"))


def test_every_rank_gets_the_same_verdict():
    def check(wrapper):
        def build():
            return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())

        return check_parity(build, wrapper, torch.optim.AdamW, torch.randn(8, 4))

    def harness(ctx):
        reports = [check(DistributedDataParallel), check(fully_shard)]
        with pytest.raises(ParityError) as caught:
            check(lambda model: model)
        finding = caught.value.report.findings[0]
        return [str(report) for report in reports], finding.cause, str(caught.value)

    first, second = in_a_group(harness)
    assert first == second and first[1] == "not_reduced"


def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 4))


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor


def check(wrapper=DistributedDataParallel, builder=build, loss=lambda loss: loss):
    def loss_fn(model, batch):
        return loss(model(batch.rows).square().mean())

    def inputs(step, rank):
        return Batch(torch.randn(4, 4))

    return check_parity(builder, wrapper, torch.optim.AdamW, inputs, 2, loss_fn=loss_fn)


def log_the_mean(loss):
    if dist.is_initialized():
        dist.all_reduce(loss.detach().clone())
    return loss


def test_the_reference_is_out_of_the_ranks_reach():
    def harness(ctx):
        lock, forward, flags = threading.Lock(), torch.nn.GELU.forward, read_flags()

        def wrong_kernel(model):
            with lock:  # A wrapper need not pickle, since it stays on the ranks.
                torch.nn.GELU.forward = lambda self, x: x * torch.sigmoid(x)
            torch.backends.cudnn.benchmark = True
            os.environ["SET_BY_THE_WRAPPER"] = "1"
            return DistributedDataParallel(model)

        with pytest.raises(ParityError) as caught:
            check(wrong_kernel)
        torch.nn.GELU.forward = forward
        assert read_flags() == flags and "SET_BY_THE_WRAPPER" not in os.environ
        with pytest.raises(ZeroDivisionError):
            check(builder=lambda: 1 / 0)
        with pytest.raises(WorkerError, match="reference's process exited with code 3"):
            check(builder=lambda: os._exit(3))
        reports = check(loss=log_the_mean), check(loss=lambda loss: loss + 0 * dist.get_rank())
        return caught.value.report.findings[0].stage, [" ".join(each.notes) for each in reports]

    stage, notes = in_a_group(harness)[1]
    assert stage == "loss"
    assert "single rank" not in notes[0] and "single rank" in notes[1]


def test_a_callable_that_does_not_pickle_is_refused_on_every_rank():
    """The reference would have to share rank 0's process, where a wrong kernel reaches it too."""

    def harness(ctx):
        lock = threading.Lock()
        with pytest.raises(TypeError, match="ref_builder cannot be pickled"):
            check(builder=lambda: lock and build())
        return check().passed

    assert in_a_group(harness) == [True, True]


def build_in_a_group():
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    return build()


@pytest.mark.cpu_only
def test_a_builder_may_set_up_a_group_under_torchruns_variables():
    def harness(ctx):
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        return check(builder=build_in_a_group).passed

    assert in_a_group(harness) == [True, True]


@pytest.mark.cpu_only
def test_a_file_store_does_not_keep_the_messages():
    def harness(ctx):
        path = Path(file_behind(connect_to_default_store()))
        run_on_ranks(lambda ctx: torch.ones(1_000_000))
        dist.barrier()
        return path.stat().st_size, list(path.parent.glob(f"{path.name}.*"))

    assert all(size < 100_000 and not others for size, others in in_a_group(harness))


@pytest.mark.cpu_only
def test_two_torchrun_agents(tmp_path):
    script = """
        import dataclasses, json, pathlib, torch, torch.distributed as dist
        from gradparity import run_on_ranks

        @dataclasses.dataclass
        class Result:
            values: torch.Tensor

        def total(ctx):
            values = torch.full((3_000_000,), ctx.rank + 1.0)
            dist.all_reduce(values)
            return Result(values)

        dist.init_process_group("gloo")
        results = run_on_ranks(total)
        assert all(type(result) is Result for result in results)
        dist.barrier()
        sums = [result.values[-1].item() for result in results]
        pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(sums))
        dist.destroy_process_group()
        """
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = write(tmp_path / "script.py", script)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    agents = [
        subprocess.Popen([*command, f"--node-rank={node}", script], cwd=tmp_path, env=env)
        for node in (0, 1)
    ]
    try:
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert [json.loads((tmp_path / f"{r}.json").read_text()) for r in (0, 1)] == [[3, 3]] * 2


@pytest.mark.cpu_only
def test_inside_a_multi_process_test_case(tmp_path):
    pytest.importorskip("expecttest", reason="torch's internal test classes need it")
    script = """
        import os, unittest, torch.distributed as dist
        from torch.testing._internal.common_distributed import MultiProcessTestCase
        from gradparity import run_on_ranks

        class Case(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_in_place(self):
                store = dist.FileStore(self.file_name, 2)
                dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
                pids = run_on_ranks(lambda ctx: dist.barrier() or os.getpid())
                assert pids[self.rank] == os.getpid()
                dist.barrier()
                dist.destroy_process_group()

        if __name__ == "__main__":
            unittest.main()
        """
    script = write(tmp_path / "script.py", script)
    code, output = run_python(script, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert code == 0 and "Ran 1 test" in output, output
