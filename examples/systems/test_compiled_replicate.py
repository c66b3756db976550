"""`replicate` under `torch.compile`, with compiled autograd and accumulation."""

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate

import gradparity as gp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def check(wrapper):
    wrapper = gp.compiled(wrapper, compiled_autograd=True, backend="aot_eager")
    return gp.check_parity(Net, wrapper, torch.optim.AdamW, torch.randn(8, 16), accumulate=2)


def test_compiled_replicate():
    check(replicate)


def test_a_hook_that_sums_is_caught():
    def hook(state, bucket):
        grad, _ = bucket  # the Python reducer passes one gradient and its parameter
        torch.distributed.all_reduce(grad)

    def with_a_summing_hook(model):
        replicate(model).register_comm_hook(None, hook)

    with pytest.raises(gp.ParityError, match="scaled"):
        check(with_a_summing_hook)
