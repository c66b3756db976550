"""Nothing outlives a check, and what a rank wrote is complete."""

import gzip
import os
import signal
import subprocess
import sys
from multiprocessing import shared_memory
from pathlib import Path

import pytest
import torch

import gradparity as gp
from kit.processes import is_gone, wait_until, write
from kit.programs import own_part, passes, program

pytestmark = pytest.mark.cpu_only

PROGRAM = "gp.check_training(lambda ctx: save(None, ctx))"
WRAPPER = """gp.check_parity(
    lambda: torch.nn.Linear(2, 2), DistributedDataParallel, torch.optim.AdamW, torch.randn(4, 2),
    restart=gp.Restart(after=1, save=save, load=save))"""


@pytest.mark.parametrize(
    ("call", "number"),
    [(PROGRAM, signal.SIGKILL), (PROGRAM, signal.SIGHUP), (WRAPPER, signal.SIGTERM)],
    ids=["program-kill", "program-hup", "wrapper-term"],
)
def test_a_caller_that_is_killed_leaves_no_folder(tmp_path, call, number):
    source = """
        import time, torch, gradparity as gp
        from torch.nn.parallel import DistributedDataParallel

        def save(model, ctx):
            (ctx.folder / "ckpt.pt").touch()
            time.sleep(600)
        """
    script = write(tmp_path / "caller.py", source)
    script.write_text(f"{script.read_text()}\n{call}")
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(
        [sys.executable, script], env=environment, start_new_session=True
    ) as caller:
        patterns = "gradparity-*/ckpt.pt", "gradparity-*/ranks/ckpt.pt"
        wait_until(lambda: any(any(temporary.glob(pattern)) for pattern in patterns))
        os.killpg(caller.pid, number)
    wait_until(lambda: not any(temporary.glob("gradparity-*")), seconds=30)


def start_a_daemon(folder):
    """It has a session of its own, and its parent has gone."""
    command = f"sleep 600 > /dev/null 2>&1 & echo $! >> {folder}/{os.getpid()}.pid"
    subprocess.run(command, shell=True, start_new_session=True, check=True)


def daemons(folder):
    pids = [int(line) for path in folder.glob("*.pid") for line in path.read_text().split()]
    assert pids
    return pids


@pytest.mark.parametrize("fresh", [False, True])
def test_the_helpers_of_a_stopped_program_are_stopped(tmp_path, fresh):
    train = program(between=lambda ctx, model: start_a_daemon(tmp_path), steps=100)
    passes(train, 2, options=gp.Options(fresh_interpreters=fresh))
    wait_until(lambda: all(map(is_gone, daemons(tmp_path))), seconds=10)


def test_the_helpers_of_a_rank_that_crashed_are_stopped(tmp_path):
    with pytest.raises(gp.WorkerError, match="exited with code 3"):
        gp.run_on_ranks(lambda ctx: start_a_daemon(tmp_path) or os._exit(3), world_size=1)
    assert all(map(is_gone, daemons(tmp_path)))


def test_the_shared_memory_of_a_stopped_program_is_freed(tmp_path):
    def allocate(ctx, model):
        model.block = shared_memory.SharedMemory(create=True, size=1 << 12)
        (tmp_path / model.block.name).touch()

    passes(program(between=allocate, steps=100), 2)
    names = os.listdir(tmp_path)
    assert names and not any(Path("/dev/shm", name).exists() for name in names)


def test_files_that_are_still_open_are_complete(tmp_path):
    def leave_open(ctx):
        torch.logs = (
            open(tmp_path / f"{ctx.rank}.txt", "w"),  # noqa: SIM115
            gzip.open(tmp_path / f"{ctx.rank}.gz", "wt"),  # noqa: SIM115
        )
        for log in torch.logs:
            log.write("all of it")

    gp.run_on_ranks(leave_open)
    assert (tmp_path / "1.txt").read_text() == "all of it"
    assert gzip.decompress((tmp_path / "1.gz").read_bytes()) == b"all of it"


def test_workers_start_under_a_long_temporary_folder(tmp_path, monkeypatch):
    long = tmp_path / ("x" * 60)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr("tempfile.tempdir", None)

    def batch(ctx, step):
        return next(iter(torch.utils.data.DataLoader(own_part(ctx, step), 8, num_workers=1)))

    passes(program(batch=batch), options=gp.Options(timeout=30))
    assert not any(long.glob("gradparity-*"))
