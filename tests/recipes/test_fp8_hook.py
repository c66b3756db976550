"""`fp8_compress_hook` on real ranks, under each way of setting DDP up."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate

import gradparity as gp
from kit.models import fp8_ddp as fp8

FLOAT8 = torch.float8_e4m3fn


class Given(nn.Module):
    """Its gradients are the tensors that it is called with."""

    def __init__(self, like):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros_like(tensor) for tensor in like)

    def forward(self, grads):
        return sum((w * grad).sum() for w, grad in zip(self.weights, grads, strict=True))


def average(grads_by_rank):
    def on_rank(ctx):
        grads = [grad.to(ctx.device) for grad in grads_by_rank[ctx.rank]]
        ddp = fp8(Given(grads))
        ddp(grads).backward()
        return [weight.grad for weight in ddp.module.weights]

    return gp.run_on_ranks(on_rank, world_size=len(grads_by_rank))


def mlp():
    return nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 33), nn.Linear(33, 8))


def check(wrapper, build=mlp, shape=(8, 16), dtype=torch.float32, **options):
    def batch(step, rank):
        return torch.randn(shape, dtype=dtype)

    return gp.check_parity(build, wrapper, torch.optim.Adam, batch, precision=FLOAT8, **options)


@pytest.mark.parametrize("world_size", [1, 3, 5])
def test_tensors_of_any_magnitude_share_a_bucket_and_all_ranks_agree(world_size):
    torch.manual_seed(0)
    kinds = [(1001, 1e4), (257, 1e-12), (300, 0.0), (515, 1.0)]
    given = [[torch.randn(size) * scale for size, scale in kinds] for _ in range(world_size)]
    first, *others = average(given)
    for got, shares in zip(first, zip(*given, strict=True), strict=True):
        want = torch.stack(shares).mean(0)
        assert (got - want).norm() <= 0.05 * want.norm()
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_fewer_elements_than_ranks():
    results = average([[torch.tensor(value)] for value in (1.0, 2.0, 6.0)])
    assert [grad.item() for (grad,) in results] == pytest.approx([3.0] * 3)


def test_a_sum_that_would_overflow_is_averaged():
    for (grad,) in average([[torch.full((4,), 3e38)]] * 2):
        assert grad.tolist() == pytest.approx([3e38] * 4)


def test_nan_and_infinity_reach_all_ranks_and_spare_other_tensors():
    given = [[torch.ones(50) for _ in range(4)] for _ in range(3)]
    given[0][0][49], given[1][1][0], given[2][2][7] = torch.nan, torch.inf, -torch.inf
    for nan, positive, negative, clean in average(given):
        assert nan.isnan().all() and positive.isinf().all() and negative.isinf().all()
        torch.testing.assert_close(clean, torch.ones(50))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_many_buckets(options):
    report = check(partial(fp8, bucket_cap_mb=0.001, **options), probes=["collectives"])
    assert sum((e.kind, e.step) == ("all_to_all", 2) for e in report.collectives[0]) > 1


@pytest.mark.cpu_only
def test_accumulation_communicates_once():
    events = check(fp8, accumulate=2, probes=["collectives"]).collectives[0]
    gp.assert_collectives(events, "all_to_all", step=2, count=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    check(fp8, lambda: mlp().to(dtype), dtype=dtype)


def test_channels_last():
    def build():
        return nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)

    check(fp8, build, shape=(2, 4, 6, 6))


def test_a_process_group_as_the_state():
    def in_the_data_group(model, ctx):
        group = ctx.mesh.get_group("dp")
        return fp8(model, group, process_group=group)

    report = check(in_the_data_group, mesh={"dp": 2, "tp": 2}, probes=["collectives"])
    gp.assert_collectives(report.collectives[1], "all_to_all", ranks=[1, 3])


def test_under_the_python_reducer_and_compiled_autograd():
    def wrap(model):
        replicate(model).register_comm_hook(None, gp.fp8_compress_hook)

    wrapper = gp.compiled(wrap, forward=False, compiled_autograd=True, backend="eager")
    events = check(wrapper, probes=["collectives"]).collectives[0]
    gp.assert_collectives(events, "all_to_all", step=2, count=6, dtype=torch.uint8)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (partial(nn.Embedding, 8, 4, sparse=True), torch.arange(8)),
        (partial(nn.Linear, 4, 4, dtype=torch.cfloat), torch.ones(2, 4, dtype=torch.cfloat)),
    ],
    ids=["sparse", "complex"],
)
def test_other_gradients_are_refused(build, batch):
    def one_pass(ctx):
        ddp = fp8(build())
        ddp(batch).abs().sum().backward()

    with pytest.raises(gp.WorkerError, match="dense, real gradients only"):
        gp.run_on_ranks(one_pass, device="cpu")


def test_a_wrong_state_is_refused():
    with pytest.raises(TypeError, match="get_group"):
        gp.Fp8HookState("dp")
    with pytest.raises(TypeError, match="on_send"):
        gp.Fp8HookState(on_send=[])
