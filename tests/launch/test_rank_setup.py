"""What a rank finds when it starts."""

import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist

from gradparity import Options, run_on_ranks
from gradparity._launch.compat import read_flags, write_flags
from gradparity._launch.devices import resolve_device
from gradparity._launch.launcher import launch
from kit.processes import make_job, run_python, write


def sum_of_ranks(ctx, group=None):
    total = torch.tensor([ctx.rank], device=ctx.device)
    dist.all_reduce(total, group=group)
    return total.item()


def test_ranks_have_a_group_a_mesh_and_torchruns_variables():
    def look(ctx):
        assert os.environ["RANK"] == str(ctx.rank) == str(dist.get_rank())
        assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "4"
        assert os.environ["MASTER_ADDR"] == "127.0.0.1" and int(os.environ["MASTER_PORT"])
        on_gpu = ctx.device.type == "cuda"
        assert int(os.environ["LOCAL_RANK"]) == (
            torch.cuda.current_device() if on_gpu else ctx.rank
        )
        assert dist.get_backend() == ("nccl" if on_gpu else "gloo")
        return ctx.device.type, ctx.dp_rank, sum_of_ranks(ctx, ctx.mesh.get_group("tp"))

    kind = resolve_device("auto")
    expected = [(kind, 0, 1), (kind, 0, 1), (kind, 1, 5), (kind, 1, 5)]
    assert run_on_ranks(look, mesh={"dp": 2, "tp": 2}) == expected


@pytest.mark.parametrize("size", [1, 8])
def test_any_number_of_ranks(size):
    assert run_on_ranks(sum_of_ranks, world_size=size) == [sum(range(size))] * size


def test_fresh_interpreters_have_hash_seeds_of_their_own(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = run_on_ranks(
        lambda ctx: (hash("gradparity"), os.getppid(), sum_of_ranks(ctx)),
        options=Options(fresh_interpreters=True),
    )
    assert first[0] != second[0]
    assert first[1:] == second[1:] == (os.getpid(), 1)


def test_ranks_are_fresh_forks_of_the_same_fork_servers():
    def mark(ctx):
        was_marked, torch.marked = hasattr(torch, "marked"), True
        is_fork = psutil.Process().cmdline() == psutil.Process().parent().cmdline()
        return was_marked, is_fork, os.getppid()

    run_on_ranks(mark)  # This one may find that an import rules out fork.
    results = run_on_ranks(mark)
    assert results == run_on_ranks(mark)
    assert all(each[:2] == (False, True) and each[2] != os.getpid() for each in results)


def test_the_fork_server_learns_what_ranks_import():
    def import_lazily(ctx):
        was_loaded = "wsgiref.headers" in sys.modules
        __import__("wsgiref.headers")
        return was_loaded

    assert run_on_ranks(import_lazily) == [False, False]
    assert run_on_ranks(import_lazily) == [True, True]


def test_generators_start_apart():
    def draw(ctx):
        return torch.rand(4, device=ctx.device).tolist(), numpy.random.rand(), random.random()

    first, second = run_on_ranks(draw)
    assert all(a != b for a, b in zip(first, second, strict=True))


@pytest.mark.cpu_only
def test_the_callers_surroundings_travel_with_each_check(monkeypatch, tmp_path):
    def look(ctx):
        return os.getenv("COLOUR"), os.getenv("SHAPE"), os.getcwd(), str(tmp_path) in sys.path

    before = run_on_ranks(look)
    with monkeypatch.context() as patch:
        patch.setenv("COLOUR", "red")
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        during = run_on_ranks(look, options=Options(env={"SHAPE": "round"}))
        assert "SHAPE" not in os.environ
    assert during == [("red", "round", str(tmp_path), True)] * 2
    assert run_on_ranks(look) == before == [(None, None, os.getcwd(), False)] * 2


def test_torchs_flags_travel_with_each_check():
    def look(ctx):
        return (
            torch.get_default_dtype(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(),
        )

    saved, before = read_flags(), look(None)
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        torch.use_deterministic_algorithms(True, warn_only=True)
        assert run_on_ranks(look) == [(torch.float64, "tf32", True, True)] * 2
        write_flags(saved)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert run_on_ranks(look)[0][1] == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = before[1]
        write_flags(saved)
    assert read_flags() == saved
    assert run_on_ranks(look) == [before] * 2


def test_the_default_device_and_the_finer_flags_travel_too():
    def look(ctx):
        reduction = torch._C._get_cublas_allow_bf16_reduced_precision_reduction()
        in_math = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        return torch._C._get_sdp_priority_order(), reduction, in_math

    saved, before, kind = read_flags(), look(None), resolve_device("auto")
    try:
        torch._C._set_sdp_priority_order(before[0][::-1])
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        assert run_on_ranks(look) == [(before[0][::-1], (False, False), True)] * 2
    finally:
        write_flags(saved)
    assert look(None) == before
    torch.set_default_device("meta" if kind == "cpu" else kind)
    try:
        made = run_on_ranks(lambda ctx: torch.empty(1).device.type)
    finally:
        torch.set_default_device(None)
    assert made == ["meta" if kind == "cpu" else kind] * 2


def test_subgroups_outwait_a_long_judgement():
    def patience(ctx):
        backend = ctx.mesh.get_group("tp")._get_backend(ctx.device)
        return backend.options._timeout

    assert min(run_on_ranks(patience, mesh={"dp": 2, "tp": 2})) >= timedelta(days=1)


@pytest.mark.cpu_only
def test_options_that_only_a_check_uses_are_named():
    with pytest.warns(UserWarning, match="run_on_ranks ignores seed, init in Options"):
        results = run_on_ranks(sum_of_ranks, options=Options(seed=3, init="per_rank", timeout=99))
    assert results == [1, 1]


@pytest.mark.cpu_only
def test_a_python_without_memfd_create_and_with_many_open_files(tmp_path):
    """conda-forge's builds lack the function."""
    script = """
        import os, resource

        vars(os).pop("memfd_create", None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        CALLER = os.getpid()
        files = [open(os.devnull) for _ in range(1100)]
        from gradparity import run_on_ranks

        print(run_on_ranks(lambda ctx: os.getppid() != CALLER))
        """
    assert run_python(write(tmp_path / "script.py", script), cwd=tmp_path) == (0, "[True, True]\n")


@pytest.mark.cpu_only
def test_a_new_fork_server_sees_import_time_variables_and_never_forks_beside_a_thread(tmp_path):
    write(
        tmp_path / "sitecustomize.py",
        """
        import sys, threading, time

        class StartsAThread:
            def find_spec(self, name, path, target=None):
                if name == "wsgiref.simple_server":
                    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

        sys.meta_path.insert(0, StartsAThread())
        """,
    )

    def look(ctx):
        __import__("wsgiref.simple_server")
        is_fork = psutil.Process().cmdline() == psutil.Process().parent().cmdline()
        return "sitecustomize" in sys.modules, is_fork

    options = Options(env={"PYTHONPATH": str(tmp_path)})
    runs = [run_on_ranks(look, world_size=1, options=options)[0] for _ in range(3)]
    assert runs == [(True, True), (True, False), (True, True)]


def test_a_caller_that_has_used_threads_and_its_device():
    square = torch.ones(1024, 1024, device=resolve_device("auto"), requires_grad=True)
    (square @ square).sum().backward()

    def multiply(ctx):
        ones = torch.ones(512, 512, device=ctx.device, requires_grad=True)
        (ones @ ones).sum().backward()
        return torch.get_num_threads(), ones.grad[0, 0].item()

    def two_threads(ctx):
        torch.set_num_threads(2)
        return multiply(ctx)

    assert run_on_ranks(two_threads) == [(2, 1024)] * 2
    threads = launch(make_job(), lambda launcher: launcher.threads)
    assert run_on_ranks(multiply) == [(threads, 1024)] * 2


@pytest.mark.cpu_only
def test_checks_from_two_threads_do_not_collide():
    def check(number):
        return run_on_ranks(lambda ctx: (number, sum_of_ranks(ctx)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(check, range(8))) == [[(n, 1)] * 2 for n in range(8)]


@pytest.mark.cpu_only
def test_ranks_listen_on_loopback_only():
    def addresses(ctx):
        sum_of_ranks(ctx)
        ours = psutil.Process(), psutil.Process().parent()
        return {c.laddr.ip for process in ours for c in process.net_connections()}

    assert all(found and found <= {"127.0.0.1", "::1"} for found in run_on_ranks(addresses))


def test_the_notes_say_when_a_gpu_is_shared():
    job = make_job()
    is_shared = job.device == "cuda" and torch.cuda.device_count() < 2
    assert ("shared 1 GPU" in " ".join(launch(job, lambda launcher: launcher.notes))) == is_shared


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"fn": 3}, TypeError, "fn must be a function"),
        ({"fn": lambda: 1}, TypeError, r"fn\(ctx\)"),
        ({"options": {}}, TypeError, "Options"),
        ({"device": "gpu"}, ValueError, "'cpu', 'cuda' or 'auto'"),
        ({"device": "cuda:1"}, ValueError, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cpu", "options": Options(backend="nccl")}, ValueError, "nccl"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        run_on_ranks(**{"fn": sum_of_ranks, **arguments})


def test_the_device_variable_decides_only_for_auto(monkeypatch):
    monkeypatch.setenv("GRADPARITY_DEVICE", "cpu")
    assert resolve_device("auto") == "cpu"
    monkeypatch.setenv("GRADPARITY_DEVICE", "tpu")
    assert resolve_device("cpu") == "cpu"
    with pytest.raises(ValueError, match="GRADPARITY_DEVICE"):
        resolve_device("auto")
