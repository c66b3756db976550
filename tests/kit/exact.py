"""A check whose every number is exact in float32, so that its bits are the same on any machine."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp


class Exact(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(8.0).view(2, 4) - 3)
        self.bias = nn.Parameter(torch.ones(2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (x @ self.weight.T + self.bias).square().mean()


def check_exact(wrapper=DistributedDataParallel, lr=2**-4):
    return gp.check_parity(
        Exact,
        wrapper,
        lambda params: torch.optim.SGD(params, lr),
        lambda step, rank: (torch.arange(8.0).view(2, 4) * (1 + rank) + step) % 3 - 1,
        steps=2,
        after_backward=lambda model: None,
        device="cpu",
    )
