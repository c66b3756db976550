"""How messages and payloads cross between the caller and the ranks."""

import dataclasses
import os
import resource
import stat
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from gradparity import Options, WorkerError, run_on_ranks
from gradparity._launch.launcher import launch
from gradparity._launch.transport import pack, to_message
from kit.processes import make_job, wait_until

DTYPES = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64)


@contextmanager
def started(program, payloads=(None, None), **job):
    with launch(make_job(**job), lambda launcher: launcher).start(program, payloads) as ranks:
        yield ranks


def samples(device):
    grid = torch.arange(600 * 600, device=device).reshape(600, 600) % 7
    found = [torch.tensor(1.5, device=device), torch.empty(0, 3, device=device)]
    for dtype in DTYPES:
        whole = grid.float().to(dtype)
        found += [whole, whole.t(), whole[3], whole[::2, 5], whole[:1].expand(4, 600)]
    return [*found, (grid * 1j).conj(), torch.nn.Parameter(grid.float())]


def test_every_kind_of_tensor_arrives_intact():
    for received in run_on_ranks(lambda ctx: samples(ctx.device)):
        for got, want in zip(received, samples("cpu"), strict=True):
            assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
            assert torch.equal(got.to(torch.complex64), want.to(torch.complex64))


def test_a_sparse_tensor_arrives_on_the_cpu():
    result = run_on_ranks(lambda ctx: torch.eye(3, device=ctx.device).to_sparse())[1]
    assert torch.equal(result.to_dense(), torch.eye(3))


def test_a_view_leaves_its_storage_behind():
    assert to_message(pack(torch.zeros(1_000_000)[:10])).nbytes < 1000


def test_a_tensor_whose_storage_was_freed_is_refused():
    freed = torch.ones(1000)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        to_message(pack(freed))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sending_allocates_nothing_on_the_gpu():
    def peak_of_sending(ctx):
        transposed = torch.ones(1000, 1000, device=ctx.device).t()
        before = torch.cuda.max_memory_allocated()
        to_message(pack(transposed))
        return torch.cuda.max_memory_allocated() - before

    assert run_on_ranks(peak_of_sending, world_size=1, device="cuda") == [0]


def test_results_are_ordinary_tensors_of_their_own():
    (a, b), (c, _) = run_on_ranks(lambda ctx: [torch.zeros(100_000) for _ in range(2)])
    a.add_(1).resize_(200_000)
    assert b.sum() == c.sum() == 0


@pytest.mark.cpu_only
@pytest.mark.parametrize("room", [resource.RLIM_INFINITY, 100_000])
def test_equal_tensors_arrive_as_one_object_whether_or_not_files_can_hold_them(room):
    def program(ctx, arguments, payload, emit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        almost = torch.ones(100_000)
        almost[-1] = ctx.rank + 2
        emit((torch.ones(100_000), almost, torch.ones(100_000).view(torch.int32)))

    with started(program) as ranks:
        first, second = ranks.gather()
    assert first[0] is second[0] and first[0].sum() == 100_000
    assert (first[1][-1], second[1][-1]) == (2, 3)
    assert first[2].dtype == torch.int32


@pytest.mark.cpu_only
def test_files_are_private_and_go_as_soon_as_they_are_mapped():
    def program(ctx, arguments, payload, emit):
        emit([torch.full((100_000,), 100.0 * ctx.rank + i) for i in range(50)])

    with started(program) as ranks:
        messages = ranks.gather()
        address = f"{messages[0][0].data_ptr():x}-"
        maps = Path("/proc/self/maps").read_text().splitlines()
        mapping = next(line for line in maps if line.startswith(address))
        shared = Path(mapping.split()[5]).parent
        assert stat.S_IMODE(shared.stat().st_mode) == 0o700
        assert not list(shared.iterdir())
        assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(shared))]
    assert not shared.exists()
    assert messages[1][49][-1] == 149


def test_a_message_is_copied_before_the_program_resumes():
    def program(ctx, arguments, payload, emit):
        live = [torch.zeros(size, device=ctx.device) for size in (4, 30_000, 100_000)]
        for _ in range(3):
            emit(live)
            for tensor in live:
                tensor += 1

    with started(program) as ranks:
        rounds = [ranks.gather()[0] for _ in range(3)]
        ranks.finish()
    assert [[t.mean().item() for t in live] for live in rounds] == [[n] * 3 for n in range(3)]


@pytest.mark.cpu_only
def test_payloads_keep_their_class_and_memory_format():
    @dataclasses.dataclass
    class Batch:
        images: torch.Tensor

    def program(ctx, arguments, batch, emit):
        images = batch.images
        is_nhwc = images.is_contiguous(memory_format=torch.channels_last)
        emit((isinstance(batch, Batch), is_nhwc, images.requires_grad, images.max().item()))

    images = torch.ones(8, 3, 200, 200).to(memory_format=torch.channels_last).requires_grad_()
    with started(program, [Batch(images), Batch(images * 2)]) as ranks:
        images.detach().zero_()
        assert ranks.gather() == [(True, True, True, 1), (True, True, True, 2)]


@pytest.mark.cpu_only
def test_ranks_wait_for_a_slow_caller_which_is_no_time_out(tmp_path):
    def program(ctx, arguments, payload, emit):
        for step in range(6):
            (tmp_path / f"{ctx.rank}-{step}").touch()
            emit(torch.full((3_000_000,), step))

    with started(program, options=Options(timeout=2)) as ranks:
        wait_until((tmp_path / "0-1").exists)
        time.sleep(2.2)
        assert not list(tmp_path.glob("*-2"))
        assert [ranks.gather()[1][0] for _ in range(6)] == list(range(6))
        ranks.finish()


@pytest.mark.cpu_only
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: os._exit(3)], ids=["raise", "die"])
def test_complete_rounds_come_before_a_failure(fault):
    def program(ctx, arguments, payload, emit):
        emit("first")
        time.sleep(0.3 * ctx.rank)
        emit("second")
        fault()

    with started(program) as ranks:
        assert [ranks.gather(), ranks.gather()] == [["first"] * 2, ["second"] * 2]
        with pytest.raises(WorkerError):
            ranks.finish()


def test_one_launcher_starts_again_after_leaving_early():
    def endless(ctx, arguments, payload, emit):
        while True:
            emit((os.getpid(), arguments["word"], payload))

    def work(launcher):
        rounds = []
        for payloads in ("ab", "cd"):
            with launcher.start(endless, payloads) as ranks:
                rounds += ranks.gather()
        return rounds

    pids, words, payloads = zip(*launch(make_job(word="hello"), work), strict=True)
    assert len(set(pids)) == 4 and not any(map(psutil.pid_exists, pids))
    assert (set(words), "".join(payloads)) == ({"hello"}, "abcd")


@pytest.mark.cpu_only
def test_a_program_that_returns_too_early_is_no_hang():
    def program(ctx, arguments, payload, emit):
        for number in range(ctx.rank):
            emit(number)

    with started(program) as ranks, pytest.raises(WorkerError, match="rank 0 returned too early"):
        ranks.gather()
