"""A caller that already has a process group."""

import json
import os
import random
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradparity import Options, ParityError, WorkerError, check_parity, run_on_ranks
from gradparity._launch import conduct, default_world_size
from gradparity._launch.placement import free_port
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
    def program(ctx, arguments, payload):
        torch.manual_seed(payload)
        random.seed(payload)
        with torch.no_grad():
            while True:
                yield torch.rand(1).item(), random.random()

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
        result = conduct(make_job(), work)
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
            conduct(make_job(), refuse)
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
