"""Each fault gives a clear error and leaves nothing behind, and the next check works."""

import atexit
import ctypes
import gc
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradparity import Options, WorkerError, run_on_ranks
from gradparity._launch.launcher import launch
from kit.processes import is_gone, make_job, run_python, sign_in, traces, wait_until, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")


def raise_a_chain():
    try:
        {}["first cause"]
    except KeyError as error:
        raise ValueError("second cause") from error


def hang_holding_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


FAULTS = {
    "raise": (raise_a_chain, r"^Rank 1 raised ValueError: second cause\n.*KeyError: 'first cause'"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), r"^Rank 1 was killed by SIGKILL"),
    "segfault": (lambda: ctypes.string_at(0), r"^Rank 1 was killed by SIGSEGV.*in string_at"),
    "exit": (lambda: sys.exit(0), r"^Rank 1 called sys.exit\(0\)"),
    "hang": (hang_holding_the_gil, r"^Timed out.*Stack of rank 1.*in hang_holding_the_gil"),
}


def assert_clean_and_working(folder):
    wait_until(lambda: not traces(folder))
    assert run_on_ranks(lambda ctx: ctx.rank, device="cpu") == [0, 1]


def train_with_fault(folder, fault, moment, options):
    def program(ctx, arguments, payload, emit):
        def strike(now):
            if now == moment and ctx.rank == 1:
                fault()

        sign_in(folder, ctx.rank)
        dist.all_reduce(torch.ones(1, device=ctx.device))
        strike("set-up")
        model = DistributedDataParallel(torch.nn.Linear(2, 2).to(ctx.device))
        output = model(torch.ones(2, device=ctx.device))
        output.register_hook(lambda _: strike("backward"))
        output.sum().backward()
        emit(torch.ones(100_000))
        strike("exit")

    def work(launcher):
        with launcher.start(program, [None, None]) as ranks:
            ranks.gather()
            ranks.finish()

    launch(make_job(options=options), work)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize(
    "moment",
    [
        "backward",
        pytest.param("set-up", marks=pytest.mark.cpu_only),
        pytest.param("exit", marks=pytest.mark.cpu_only),
    ],
)
def test_a_rank_fails(tmp_path, name, moment):
    fault, message = FAULTS[name]
    patience = 20 if torch.cuda.is_available() else 1.5
    options = Options(timeout=patience) if name == "hang" else None
    with pytest.raises(WorkerError, match=f"(?s){message}") as caught:
        train_with_fault(tmp_path, fault, moment, options)
    assert "_launch" not in str(caught.value).replace(__file__, "")
    assert_clean_and_working(tmp_path)


@pytest.mark.cpu_only
def test_a_fresh_interpreter_dies(tmp_path):
    fault, message = FAULTS["segfault"]
    with pytest.raises(WorkerError, match=f"(?s){message}"):
        train_with_fault(tmp_path, fault, "backward", Options(fresh_interpreters=True))
    assert_clean_and_working(tmp_path)


@pytest.mark.cpu_only
def test_the_traceback_shows_the_source_of_a_lambda():
    with pytest.raises(WorkerError) as caught:
        run_on_ranks(lambda ctx: 1 / ctx.rank)
    assert __file__ in str(caught.value) and "1 / ctx.rank" in str(caught.value)


@pytest.mark.cpu_only
def test_a_death_shows_last_words_though_a_fork_holds_the_ranks_sockets():
    def die(ctx):
        if ctx.rank == 0:
            if os.fork() == 0:
                time.sleep(600)
            os.write(2, b"last words\n")
            os._exit(7)
        dist.barrier()

    with pytest.raises(WorkerError, match=r"(?s)^Rank 0 exited with code 7.*last words"):
        run_on_ranks(die)


@pytest.mark.cpu_only
def test_exit_handlers_cannot_hang_a_check():
    assert run_on_ranks(lambda ctx: bool(atexit.register(time.sleep, 600))) == [True, True]


@pytest.mark.cpu_only
def test_the_fork_server_is_killed_during_a_check_and_between_checks(tmp_path):
    def kill_fork_server(ctx):
        sign_in(tmp_path, ctx.rank)
        dist.barrier()
        if ctx.rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(WorkerError, match="lost with the fork server"):
        run_on_ranks(kill_fork_server)
    assert_clean_and_working(tmp_path)
    os.kill(run_on_ranks(lambda ctx: os.getppid())[0], signal.SIGKILL)
    assert run_on_ranks(lambda ctx: ctx.rank) == [0, 1]


@pytest.mark.cpu_only
def test_ctrl_c(tmp_path):
    caller = os.getpid()

    def interrupt(ctx):
        sign_in(tmp_path, ctx.rank)
        dist.barrier()
        if ctx.rank == 0:
            os.kill(caller, signal.SIGINT)
            time.sleep(600)
        return "the interrupted check's reply"

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_on_ranks(interrupt)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert_clean_and_working(tmp_path)


@pytest.mark.cpu_only
def test_ctrl_c_while_a_rank_starts(monkeypatch):
    server = psutil.Process(run_on_ranks(lambda ctx: os.getppid())[0])
    start, started = threading.Thread.start, []

    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        if len(started) == 3:  # Two read the rank's output, and the third talks to it.
            signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_on_ranks(lambda ctx: time.sleep(600))
    finally:
        signal.signal(signal.SIGINT, earlier)
    wait_until(lambda: not any(thread.is_alive() for thread in started), seconds=20)
    assert not server.children()


@pytest.mark.cpu_only
def test_the_caller_is_killed(tmp_path):
    script = f"""
        import sys, threading, time
        sys.path.append({str(Path(__file__).parents[1])!r})
        from kit.processes import Options, sign_in
        from gradparity import run_on_ranks

        def check(fresh):
            wait = lambda ctx: sign_in(".", fresh) or time.sleep(600)
            run_on_ranks(wait, world_size=1, options=Options(fresh_interpreters=fresh))

        threading.Thread(target=check, args=(True,)).start()
        check(False)
        """
    caller = psutil.Popen([sys.executable, write(tmp_path / "script.py", script)], cwd=tmp_path)
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.rank"))) == 2)
        family = caller.children(recursive=True)
        assert traces(tmp_path)
    finally:
        caller.kill()
        caller.wait()
    wait_until(lambda: not traces(tmp_path) and all(is_gone(each.pid) for each in family))


@pytest.mark.cpu_only
def test_small_shared_memory_and_a_full_temporary_folder(tmp_path):
    (tmp_path / "tmp").mkdir()
    mounts = "mount -t tmpfs -o size=4m none tmp && mount -t tmpfs -o size=64m none /dev/shm"
    prefix = ["unshare", "-rm", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    if subprocess.run(["env", *prefix, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = """
        import contextlib, os, pytest, torch, torch.distributed as dist
        from gradparity import WorkerError
        from gradparity import run_on_ranks

        def fill(folder):
            with contextlib.suppress(OSError), open(f"{folder}/filler", "wb", 0) as file:
                while True:
                    file.write(bytes(1 << 16))

        def works():
            results = run_on_ranks(lambda ctx: [torch.full((5 << 20,), i / 2) for i in range(4)])
            return [tensor[-1] for tensor in results[1]] == [0, 0.5, 1, 1.5]

        def fill_and_go_on(ctx):
            fill("tmp")
            dist.barrier()
            for _ in range(100):
                dist.new_group()

        assert works()
        with pytest.raises(WorkerError, match="temporary folder .* is full"):
            run_on_ranks(fill_and_go_on)
        assert works()
        fill("/dev/shm")
        with pytest.raises(WorkerError, match="temporary folder is full"):
            works()
        os.remove("tmp/filler")
        assert works()
        assert "gradparity" not in str(os.listdir("tmp") + os.listdir("/dev/shm"))
        """
    script = write(tmp_path / "script.py", script)
    env = {"TMPDIR": str(tmp_path / "tmp")}
    code, output = run_python(script, cwd=tmp_path, env=env, prefix=prefix)
    assert code == 0, output


@pytest.mark.cpu_only
def test_output_is_labelled_by_rank_and_silence_stays_silent(capfd):
    run_on_ranks(lambda ctx: None)
    assert capfd.readouterr() == ("", "")
    run_on_ranks(lambda ctx: print("out", ctx.rank) or os.write(2, b"no newline \xff"))
    out, err = capfd.readouterr()
    assert sorted(out.splitlines()) == ["[rank 0] out 0", "[rank 1] out 1"]
    assert sorted(err.splitlines()) == [f"[rank {rank}] no newline \ufffd" for rank in (0, 1)]


def test_a_passing_check_prints_nothing(capfd):
    def train(ctx):
        model = DistributedDataParallel(torch.nn.Linear(2, 2).to(ctx.device))
        model.module.weight.sum().backward()
        dist.all_reduce(model.module.weight.grad)

    run_on_ranks(train)
    assert capfd.readouterr() == ("", "")


@pytest.mark.cpu_only
def test_of_100_mb_of_output_the_start_and_end_are_kept(capsys):
    def flood(ctx):
        print("first")
        for _ in range(100):
            print(("x" * 999 + "\n") * 1000, end="")
        print("last")

    run_on_ranks(flood, world_size=1)
    out = capsys.readouterr().out
    assert out.startswith("[rank 0] first\n") and out.endswith("[rank 0] last\n")
    assert "bytes left out" in out and len(out) < 200_000


@pytest.mark.cpu_only
def test_a_monitor_ends_a_deadlock_before_the_time_out():
    class Marks:
        @contextmanager
        def on_rank(self, folder, rank):
            (folder / f"mark-{rank}").touch()
            yield

        def out_of_step(self, folder, held):
            return None

        def deadlock(self, folder):
            return "Both are asleep." if len(list(folder.glob("mark-*"))) == 2 else None

        def describe(self, folder):
            return f"The folder's mode is {stat.S_IMODE(folder.stat().st_mode):o}."

    def sleep(ctx, arguments, payload, emit):
        emit(time.sleep(600))

    def work(launcher):
        with launcher.start(sleep, [None, None]) as ranks:
            ranks.gather()

    with pytest.raises(WorkerError, match=r"(?s)Both are asleep.*mode is 700"):
        launch(make_job(monitor=Marks()), work)


@pytest.mark.cpu_only
def test_descriptors_and_threads_do_not_pile_up():
    def usage():
        with pytest.raises(WorkerError):
            run_on_ranks(lambda ctx: 1 / ctx.rank)
        fork_server = run_on_ranks(lambda ctx: psutil.Process().parent().num_fds(), world_size=1)
        return psutil.Process().num_fds(), threading.active_count(), fork_server

    gc.collect()
    first = usage()
    assert [usage() for _ in range(3)][-1] == first


@pytest.mark.cpu_only
def test_a_limit_on_cpu_time_is_named():
    def spin(ctx):
        resource.setrlimit(resource.RLIMIT_CPU, (1, 1))
        while True:
            pass

    with pytest.raises(WorkerError, match="limit of 1 s of CPU time"):
        run_on_ranks(spin, world_size=1)


@pytest.mark.cpu_only
def test_a_checkpoint_that_fills_its_disk_is_named():
    with pytest.raises(WorkerError, match=r"disk is full.*TMPDIR"):
        run_on_ranks(lambda ctx: torch.save(torch.ones(1 << 20), "/dev/full"), world_size=1)
