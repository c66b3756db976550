"""DDP with its gradients sent in 8 bits."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp


def send_float8(model):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, gp.fp8_compress_hook)
    return wrapped


def check(wrapper):
    return gp.check_parity(
        lambda: nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)),
        wrapper,
        torch.optim.AdamW,
        torch.randn(16, 64),
        precision=torch.float8_e4m3fn,
        probes=["collectives"],
    )


def test_gradients_cross_as_bytes():
    gp.assert_collectives(check(send_float8).collectives[0], "all_to_all", dtype=torch.uint8)


def test_a_doubled_gradient_is_caught_despite_the_rounding():
    def doubling(model):
        model[2].weight.register_hook(lambda grad: 2 * grad)
        return send_float8(model)

    with pytest.raises(gp.ParityError, match="scaled"):
        check(doubling)
