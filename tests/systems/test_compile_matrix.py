"""`replicate` and DDP under `torch.compile`, with the Python reducer and compiled autograd."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from catalogue.parallel import DP_TP, tensor_parallel
from kit.checks import failure

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


class Net(nn.Module):
    """Compiling takes time for each parameter, so `second` has none unless it is `deep`."""

    def __init__(self, width=16, checkpointed=False, deep=False):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.second = copy.deepcopy(self.first) if deep else nn.Tanh()
        self.checkpointed = checkpointed

    def forward(self, x):
        if self.checkpointed:
            return self.second(checkpoint(self.first, x, use_reentrant=False))
        return self.second(self.first(x))


def check(wrapper, build=Net, width=16, set_to_none=True, **rest):
    def batch(step, rank):
        return torch.randn(6, width)

    options = gp.Options(set_to_none=set_to_none, timeout=600)  # Inductor may take minutes.
    build, probes, optim = partial(build, width), ["collectives"], torch.optim.Adam
    return gp.check_parity(build, wrapper, optim, batch, probes=probes, options=options, **rest)


def first_finding(*args, **options):
    first = failure(check, *args, **options).findings[0]
    return first.stage, first.cause


def all_compiled(wrapper, backend="aot_eager", **options):
    return gp.compiled(wrapper, compiled_autograd=True, backend=backend, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_replicate(backend):
    check(all_compiled(replicate, backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_ddp_without_a_graph_break(backend):
    check(all_compiled(DistributedDataParallel, backend, fullgraph=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiling_forward_alone_with_the_default_reducer(backend):
    check(gp.compiled(DistributedDataParallel, backend=backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiling_backward_alone(backend):
    check(all_compiled(replicate, backend, forward=False, fullgraph=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_activation_checkpointing(backend):
    check(all_compiled(replicate, backend), partial(Net, checkpointed=True))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrapper", [replicate, DistributedDataParallel])
def test_no_all_reduce_runs_without_gradient_sync(wrapper, backend):
    report = check(all_compiled(wrapper, backend), accumulate=3)
    # Three backward passes reduce each gradient once between them, and parity needs the last to.
    reduced = [e.in_bytes for e in report.collectives[0] if (e.kind, e.step) == ("all_reduce", 2)]
    assert sum(reduced) == sum(param.nbytes for param in Net().parameters())


def compressing(hook):
    def wrap(model):
        replicate(model).register_comm_hook(None, hook)

    return wrap


def bf16_hook(state, bucket):
    """Under another name, since DDP refuses `bf16_compress_hook` by its name without CUDA."""
    return default_hooks.bf16_compress_hook(state, bucket)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("hook", "dtype"),
    [(bf16_hook, torch.bfloat16), (default_hooks.fp16_compress_hook, torch.float16)],
    ids=["bfloat16", "float16"],
)
def test_compression_hooks(hook, dtype, backend):
    report = check(all_compiled(compressing(hook), backend), precision=gp.Precision(reduce=dtype))
    gp.assert_collectives(report.collectives[0], "all_reduce", phase="backward", dtype=dtype)


def bucketed_all_reduces(fusion, gradients, reorder=False):
    options = {
        "_fuse_ddp_communication_passes": [f"fuse_ddp_with_{fusion}_op", "schedule_comm_wait"],
        "reorder_for_locality": reorder,
        "reorder_for_peak_memory": reorder,
    }
    wrapper = all_compiled(
        partial(replicate, bucket_cap_mb=2), "inductor", inductor_options=options
    )
    report = check(wrapper, partial(Net, deep=True), width=600, set_to_none=gradients == "unset")
    events = [event for event in report.collectives[0] if event.step == 2]
    gp.assert_collectives(events, "all_reduce", count=3)
    return events, report.environment["device"]


@pytest.mark.parametrize(
    ("fusion", "gradients"),
    [
        ("concat", "unset"),
        pytest.param("concat", "set", marks=pytest.mark.slow),
        pytest.param("coalesced", "unset", marks=pytest.mark.slow),
        pytest.param("coalesced", "set", marks=pytest.mark.slow),
    ],
)
def test_inductor_launches_three_buckets_before_it_waits(fusion, gradients):
    events, _ = bucketed_all_reduces(fusion, gradients)
    gp.assert_launches_before_waits(events)


def data_and_tensor_parallel(model, ctx):
    return replicate_with_fsdp(tensor_parallel(model, ctx), mesh=ctx.mesh["dp"])


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_data_and_tensor_parallel(backend):
    wrapper = data_and_tensor_parallel
    if backend:
        wrapper = gp.compiled(wrapper, forward=nn.Sequential, backend=backend, fullgraph=True)
    events = check(wrapper, mesh=DP_TP).collectives[0]
    assert {event.ranks for event in events if event.step == 2} == {(0, 1), (0, 2)}


def test_a_hook_that_sums_is_caught():
    def summing_hook(state, bucket):
        grad, _ = bucket
        torch.distributed.all_reduce(grad)

    assert first_finding(all_compiled(compressing(summing_hook))) == ("grad", "scaled")


def test_a_check_that_compiled_nothing_fails():
    def stay_eager(model):
        torch.compiler.set_stance("force_eager")
        return replicate(model)

    with pytest.raises(gp.WorkerError, match="meant to compile forward"):
        check(all_compiled(stay_eager))


# What the snippets of docs/torch-pitfalls.md leave unshown.


def test_ddp_over_tensor_parallel_trains_but_hides_its_parameters():
    def wrap(model, ctx):
        return DistributedDataParallel(tensor_parallel(model, ctx), device_mesh=ctx.mesh["dp"])

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    check(wrap, mesh=DP_TP)
    assert first_finding(wrap, mesh=DP_TP, after_backward=clip) == ("after_backward", "scaled")


@pytest.mark.slow
@pytest.mark.parametrize(("fusion", "gradients"), [("concat", "set"), ("coalesced", "unset")])
def test_inductors_default_reordering_undoes_the_overlap(fusion, gradients):
    events, device = bucketed_all_reduces(fusion, gradients, reorder=True)
    if fusion == "coalesced" and (device == "cuda" or torch.__version__ >= "2.14"):
        gp.assert_launches_before_waits(events)
    else:
        with pytest.raises(AssertionError, match="launched after the wait"):
            gp.assert_launches_before_waits(events)


def test_ddp_refuses_its_bfloat16_hook_in_a_build_without_cuda():
    wrapper, precision = compressing(default_hooks.bf16_compress_hook), torch.bfloat16
    if torch.version.cuda:
        check(wrapper, precision=gp.Precision(reduce=precision))
    else:
        with pytest.raises(gp.WorkerError, match="BF16 all reduce"):
            check(wrapper, precision=gp.Precision(reduce=precision))
