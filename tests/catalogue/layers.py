"""Layers and optimizers whose result depends on other ranks, on chance or on rounding."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn


def is_rank():
    return dist.is_initialized() and dist.get_world_size() > 1


def summed(tensor, op=dist.ReduceOp.SUM):
    """Over the ranks, if there are any."""
    if is_rank():
        dist.all_reduce(tensor, op)
    return tensor


def unequal_rows(step, rank):
    """Later ranks have fewer labels that count."""
    return torch.randn(8, 16), torch.arange(8).masked_fill(torch.arange(8) > 6 - 3 * rank, -100)


def mean_of_means(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def over_all_rows(model, batch):
    count, world = summed((batch[1] >= 0).sum()), dist.get_world_size() if is_rank() else 1
    return F.cross_entropy(model(batch[0]).float(), batch[1], reduction="sum") * world / count


class SyncNorm(nn.Module):
    """Normalises by the mean of all ranks' rows. `local` keeps a running mean of its own rows."""

    local = False

    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))

    def forward(self, x):
        own = mean = x.mean(0)
        if is_rank():
            mean = differentiable.all_reduce(own) / dist.get_world_size()
        self.running_mean.lerp_((own if self.local else mean).detach(), 0.1)
        return (x - mean).tanh()


class Peak(nn.Linear):
    """Keeps the largest input so far."""

    op = "MAX"

    def __init__(self):
        super().__init__(16, 4)
        self.register_buffer("peak", torch.zeros(16))

    def forward(self, x):
        self.peak.copy_(
            summed(torch.maximum(self.peak, x.amax(0)), getattr(dist.ReduceOp, self.op))
        )
        return super().forward(x)


class Balanced(nn.Module):
    """Routes each row to one expert. A bias, moved after each step, evens out their loads."""

    def __init__(self, bias_is_parameter=False):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.Linear(16, 4)
        self.register_buffer("counts", torch.zeros(4))
        if bias_is_parameter:
            self.bias = nn.Parameter(torch.zeros(4), requires_grad=False)
        else:
            self.register_buffer("bias", torch.zeros(4))

    def forward(self, x):
        scores = self.router(x).sigmoid()
        chosen = F.one_hot((scores + self.bias).argmax(1), 4)
        self.counts += chosen.sum(0)
        return self.experts(x) * scores * chosen


def balance(model, pool=summed):
    model = getattr(model, "module", model)
    counts = pool(model.counts)
    model.bias.detach().add_(counts.mean() - counts, alpha=1e-3)
    model.counts.zero_()


class RoundingSGD(torch.optim.Optimizer):
    """For bfloat16 weights. It rounds to `"nearest"`, at `"random"`, or keeps a `"master"` copy."""

    def __init__(self, params, rounding, lr=1e-3):
        super().__init__(params, {"lr": lr})
        self.rounding = rounding

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                values, grad = _local(param), _local(param.grad)
                exact = values.float()
                if self.rounding == "master":
                    exact = self.state[param].setdefault("master", exact.clone())
                exact = exact.sub_(grad.float().sign(), alpha=group["lr"])
                if self.rounding == "random" and values.dtype == torch.bfloat16:
                    bits = exact.view(torch.int32)
                    exact = ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(
                        torch.float32
                    )
                values.copy_(exact)


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
