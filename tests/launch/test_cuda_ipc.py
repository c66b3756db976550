"""Large tensors stay on the GPU where they can, and the verdict is the same where they cannot."""

import gc
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradparity as gp
from gradparity._launch import cuda_ipc
from gradparity._launch.launcher import launch
from kit.processes import make_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@contextmanager
def started(program, env=None):
    job = make_job(options=gp.Options(env=env or {}))
    job = replace(job, device="cuda", receives_on_gpu=True)
    with launch(job, lambda launcher: launcher).start(program, (None, None)) as ranks:
        yield ranks


def samples(rank, device):
    grid = (torch.arange(601 * 601, device=device).reshape(601, 601) % 7 + rank).float()
    return [grid, grid.to(torch.float8_e4m3fn), grid.bfloat16()[1:], grid.t(), grid[0]]


def send_samples(ctx, arguments, payload, emit):
    sent, before = samples(ctx.rank, ctx.device), torch.cuda.max_memory_allocated()
    emit(sent)
    emit(torch.cuda.max_memory_allocated() - before)


def assert_intact(messages):
    for rank, received in enumerate(messages):
        for got, want in zip(received, samples(rank, "cpu"), strict=True):
            assert got.dtype == want.dtype and torch.equal(got.float().cpu(), want.float())


@pytest.mark.parametrize("env", [None, EXPANDABLE], ids=["usual", "expandable"])
def test_large_tensors_arrive_on_the_gpu_and_outlive_their_ranks(env):
    with started(send_samples, env) as ranks:
        messages = ranks.gather()
        assert ranks.gather() == [0, 0]
    assert [tensor.is_cuda for tensor in messages[1]] == [True, True, True, False, False]
    assert_intact(messages)


def test_without_room_the_host_carries_them(monkeypatch):
    monkeypatch.setattr(cuda_ipc, "_ROUNDS_OF_ROOM", 1 << 30)
    with started(send_samples) as ranks:
        messages = ranks.gather()
    assert not any(tensor.is_cuda for tensor in messages[0])
    assert_intact(messages)


def test_a_rank_that_cannot_open_its_block_sends_through_the_host(monkeypatch):
    allocate = cuda_ipc.Blocks.allocate
    monkeypatch.setattr(cuda_ipc.Blocks, "allocate", lambda *a: (allocate(*a)[0], bytes(64)))
    with started(send_samples) as ranks:
        messages = ranks.gather()
    assert not any(tensor.is_cuda for tensor in messages[0])
    assert_intact(messages)


def test_equal_blocks_are_kept_once_and_freed_with_their_tensors(monkeypatch):
    def program(ctx, arguments, payload, emit):
        values = torch.ones(1 << 20, device=ctx.device)
        emit(values)
        values[-1] = ctx.rank
        emit(values)

    freed, free = [], cuda_ipc._free
    monkeypatch.setattr(cuda_ipc, "_free", lambda *block: freed.append(free(*block)))
    with started(program) as ranks:
        equal, unequal = ranks.gather(), ranks.gather()
    assert equal[0] is equal[1] and [tensor[-1] for tensor in unequal] == [0, 1]
    assert len(freed) == 1
    del equal, unequal
    gc.collect()
    assert len(freed) == 4


def test_digests_do_not_depend_on_the_way(monkeypatch):
    def digests():
        builder, batch = partial(nn.Linear, 2049, 2049), torch.eye(8, 2049)
        report = gp.check_parity(builder, fully_shard, torch.optim.AdamW, batch, device="cuda")
        return [comparison.digest for comparison in report.comparisons]

    by_ipc = digests()
    monkeypatch.setattr(cuda_ipc, "_ROUNDS_OF_ROOM", 1 << 30)
    assert by_ipc == digests() and all(by_ipc)
