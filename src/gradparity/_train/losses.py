"""The loss that is used when the user gives none."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._parity.batches import tensors_in
from gradparity._shards.compat import is_dtensor


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if own is not None:
        output = own
    outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not outputs:
        raise TypeError(
            f"The model returned a {type(output).__name__} with no floating-point tensor in it, "
            "so there is no default loss. Pass loss_fn(model, batch)."
        )
    first, *rest = (_project(tensor, seed) for seed, tensor in enumerate(outputs))
    return sum(rest, first)


def _project(output: Any, seed: int) -> Tensor:
    """Weights each sample's outputs at random. A plain sum is constant after softmax or a norm."""
    whole: Tensor = output.full_tensor() if is_dtensor(output) else output
    if not whole.dim():
        return whole
    rows = whole.reshape(len(whole), -1).to(torch.promote_types(whole.dtype, torch.float32))
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(rows.shape[1], generator=generator, dtype=torch.float32, device="cpu")
    weights /= math.sqrt(rows.shape[1])  # not afterwards, for the reason in `share_of`
    projected = (rows * weights.to(rows)).sum(1)  # not a matmul, which TF32 or autocast would round
    # Under a linear loss the last bias has the same gradient on all ranks, reduced or not. This
    # bend makes it depend on the data, with a slope between 1 and 2 at any scale.
    return (projected + nn.functional.softplus(projected)).mean()


def share_of(loss: Tensor, micro_batches: int) -> Tensor:
    """What one micro-batch's loss adds to their mean."""
    if micro_batches == 1:
        return loss
    # On CUDA, torch 2.11's Inductor fails on a Python number that compiled autograd has saved.
    return loss / (micro_batches if is_dtensor(loss) else torch.tensor(micro_batches, device="cpu"))


def require_scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn(model, batch) must return a scalar tensor; got {got}.")
    return loss
