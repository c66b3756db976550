"""Parameters that are stored as codes and scales."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradparity._shards.assemble import same_bits
from gradparity._shards.compat import cloned, is_quantized, memory_of, plain_data
from gradparity._shards.shard import Shard


def write_quantized(param: Tensor, values: Tensor, shards: Sequence[Shard]) -> None:
    """Gives a quantized parameter these values.

    Quantizing them again would round them, so it first tries the shards' own codes and scales.
    """

    def has_values() -> bool:
        stored = plain_data(param)
        return same_bits(stored, values.to(stored))

    if has_values():
        return
    memory = memory_of(param)
    by_place = {shard.box or (): shard.memory for shard in shards}
    parts = [by_place[box] for box in sorted(by_place)]
    if parts and all(len(part) == len(memory) for part in parts):
        for inner, *pieces in zip(memory, *parts, strict=True):
            if (joined := _joined(pieces, inner)) is not None:
                inner.copy_(joined)
        if has_values():
            return
    param.detach().copy_(values.to(param.device, param.dtype))


def widest_gaps(params: Mapping[str, Tensor]) -> dict[str, float]:
    """How far storing a value can move it, for each quantized parameter that has a gradient."""
    gaps = {}
    for name, param in params.items():
        if param.grad is not None and is_quantized(param):
            values = plain_data(param)
            between = values * torch.empty_like(values).uniform_(0.5, 1)
            # The largest value stays, so that the scale does.
            between = between.where(values.abs() < values.abs().max(), values)
            if (stored := _as_stored(between, param)) is not None:
                gaps[name] = float((stored - between).abs().max())
    return gaps


def quantized_again(param: Tensor) -> Tensor | None:
    """What is left of its values if they are read and written back."""
    return _as_stored(plain_data(param), param)


def _as_stored(values: Tensor, like: Tensor) -> Tensor | None:
    """`values` after being stored like this parameter, or `None` if its subclass cannot do that."""
    try:
        with torch.no_grad():
            return plain_data(cloned(like).copy_(values))
    except Exception:  # a subclass may raise anything for an operation that it lacks
        return None


def _joined(pieces: Sequence[Tensor], like: Tensor) -> Tensor | None:
    """Joins the shards of one inner tensor along whichever dimension gives the shape of `like`."""
    if pieces[0].shape == like.shape:  # a table of codes, which is the same in each shard
        return pieces[0]
    for dim in range(like.dim()):
        others = {(*piece.shape[:dim], *piece.shape[dim + 1 :]) for piece in pieces}
        fits = others == {(*like.shape[:dim], *like.shape[dim + 1 :])}
        if fits and sum(piece.numel() for piece in pieces) == like.numel():
            return torch.cat([piece.to(like.device) for piece in pieces], dim)
    return None
