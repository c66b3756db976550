"""Tensor and expert parallel on plain local tensors, with no DTensor."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn

import gradparity as gp


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(32, 16, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def summed_output(module, args, output):
    total = output.detach().clone()
    dist.all_reduce(total)
    return output + (total - output.detach())


def gated_in_parallel(model, ctx, fused=2):
    parts = model.gate_up.weight.detach().chunk(fused)
    model.gate_up.weight = nn.Parameter(torch.cat([part.chunk(2)[ctx.rank] for part in parts]))
    model.down.weight = nn.Parameter(model.down.weight.detach().chunk(2, 1)[ctx.rank].clone())
    model.down.register_forward_hook(summed_output)
    layouts = {"gate_up.weight": gp.Split("tp", 0, fused=2), "down.weight": gp.Split("tp", 1)}
    return gp.Setup(model, layouts=layouts)


class Stacked(nn.Module):
    """Four experts in one tensor, mixed by the input's first four values."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(4, 16, 16) / 4)

    def forward(self, x, first=0):
        gates = x[:, :4].softmax(1)[:, first : first + len(self.experts)]
        outputs = torch.einsum("ri,eio->reo", x, self.experts).tanh()
        return (outputs * gates[..., None]).sum(1)


def experts_in_parallel(model, ctx, divides=True):
    count = len(model.experts) // ctx.world_size
    model.experts = nn.Parameter(model.experts.detach().split(count)[ctx.rank].clone())
    if divides:  # Each rank's loss is a mean over its own rows alone.
        model.experts.register_hook(lambda grad: grad / ctx.world_size)

    def forward(x):
        rows = [torch.empty_like(x) for _ in range(ctx.world_size)]
        dist.all_gather(rows, x)
        mixed = differentiable.all_reduce(Stacked.forward(model, torch.cat(rows), count * ctx.rank))
        return mixed.chunk(ctx.world_size)[ctx.rank]

    model.forward = forward
    return gp.Setup(model, layouts={"experts": gp.Split("ep", 0)})
