"""`compiled` must notice every way of not compiling, and keep the rest of a set-up as it is."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp

pytestmark = pytest.mark.cpu_only


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.tanh = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return self.tanh(self.linear(x))


def check(wrapper, backend="eager", **options):
    wrapper = gp.compiled(wrapper, backend=backend, **options)
    return gp.check_parity(Net, wrapper, torch.optim.Adam, lambda step, rank: torch.randn(2, 4))


def eager_after_the_first_step(model):
    return gp.Setup(DDP(model), after_step=lambda model: torch.compiler.set_stance("force_eager"))


def test_the_backend_gets_the_graphs():
    def doubling_backend(graph, example_inputs):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    check(DDP)
    with pytest.raises(gp.ParityError, match="loss"):
        check(DDP, doubling_backend)


def test_a_later_fall_back_in_forward_fails():
    with pytest.raises(gp.WorkerError, match="meant to compile forward"):
        check(eager_after_the_first_step)


def test_a_later_fall_back_in_backward_fails():
    with pytest.raises(gp.WorkerError, match="meant to compile backward"):
        check(eager_after_the_first_step, forward=False, compiled_autograd=True)


def test_a_compiled_forward_does_not_vouch_for_backward():
    def eager_backward(loss):
        with torch.compiler.set_stance("force_eager"):
            loss.backward()

    with pytest.raises(gp.WorkerError, match="meant to compile backward"):
        check(lambda model: gp.Setup(DDP(model), backward=eager_backward), compiled_autograd=True)


def test_a_block_that_opts_out_of_compiling_fails():
    def disable_one(model):
        eager_tanh = torch.compiler.disable(lambda x: x.tanh())
        model.tanh.forward = lambda x: eager_tanh(x)
        return DDP(model)

    with pytest.raises(gp.WorkerError, match="meant to compile forward"):
        check(disable_one, forward=nn.Tanh)


def test_blocks_that_are_torchs_own_modules_are_compiled():
    check(DDP, forward=(nn.Linear, nn.Tanh), fullgraph=True)


@pytest.mark.parametrize(
    ("wrapper", "options", "message"),
    [
        (DDP, {"forward": nn.Conv2d}, "matches no module"),
        (lambda model: gp.Setup(model, forward_backward=print), {}, "cannot see into"),
    ],
)
def test_what_cannot_be_compiled_is_named(wrapper, options, message):
    with pytest.raises(gp.WorkerError, match=message):
        check(wrapper, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forward": False}, "nothing to compile"),
        ({"forward": "blocks.*"}, "module classes"),
        ({"backend": "inductr"}, "unknown"),
        ({"backend": "aot_eager", "inductor_options": {"max_autotune": True}}, "do nothing"),
    ],
)
def test_bad_arguments_fail_before_any_rank_starts(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gp.compiled(DDP, **options)


def test_the_helpers_import_nothing_heavy():
    script = "import sys; from gradparity import pipelined; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"torchao", "torch._dynamo", "torch._inductor", "torch.distributed.pipelining"}
    assert "gradparity._recipes.pipeline" in loaded and not heavy.intersection(loaded)
