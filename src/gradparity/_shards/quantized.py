"""Parameters that are stored as codes and scales."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradparity._shards.assemble import same_bits
from gradparity._shards.compat import cloned, is_quantized, memory_of, plain_data
from gradparity._shards.shard import Shard


def write_quantized(param: Tensor, values: Tensor, shards: Sequence[Shard]) -> None:
    """Quantizing `values` again would round them, so the shards' own memory is tried first."""

    def has_them() -> bool:
        own = plain_data(param)
        return same_bits(own, values.to(own))

    if has_them():
        return
    memory = memory_of(param)
    by_place = {shard.box or (): shard.memory for shard in shards}
    parts = [by_place[box] for box in sorted(by_place)]
    if parts and all(len(part) == len(memory) for part in parts):
        for own, *pieces in zip(memory, *parts, strict=True):
            if (joined := _joined(pieces, own)) is not None:
                own.copy_(joined)
        if has_them():
            return
    param.detach().copy_(values.to(param.device, param.dtype))


def widest_gaps(params: Mapping[str, Tensor]) -> dict[str, float]:
    """How far storing a value can move it, for each quantized parameter that has a gradient."""
    gaps = {}
    for name, param in params.items():
        if param.grad is not None and is_quantized(param):
            own = plain_data(param)
            between = own * torch.empty_like(own).uniform_(0.5, 1)
            between = between.where(own.abs() < own.abs().max(), own)  # keeps the largest scale
            if (stored := _as_stored(between, param)) is not None:
                gaps[name] = float((stored - between).abs().max())
    return gaps


def quantized_again(param: Tensor) -> Tensor | None:
    """What is left of its values if they are read and written back."""
    return _as_stored(plain_data(param), param)


def _as_stored(values: Tensor, like: Tensor) -> Tensor | None:
    try:
        with torch.no_grad():
            return plain_data(cloned(like).copy_(values))
    except Exception:  # a subclass may raise anything for an operation that it lacks
        return None


def _joined(pieces: Sequence[Tensor], like: Tensor) -> Tensor | None:
    """A table of codes is the same in each shard. The rest is cut along one dimension."""
    if pieces[0].shape == like.shape:
        return pieces[0]
    for dim in range(like.dim()):
        others = {(*piece.shape[:dim], *piece.shape[dim + 1 :]) for piece in pieces}
        fits = others == {(*like.shape[:dim], *like.shape[dim + 1 :])}
        if fits and sum(piece.numel() for piece in pieces) == like.numel():
            return torch.cat([piece.to(like.device) for piece in pieces], dim)
    return None
