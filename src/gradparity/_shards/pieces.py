"""Works out which part of the whole tensor a rank's local tensor is."""

import math
from typing import Any

from torch import Tensor

from gradparity._shards import compat
from gradparity._shards.snapshot import Piece, Runs


def piece_of(tensor: Tensor | None, like: Tensor | None = None) -> Piece:
    """Places `tensor`. An absent or unlabelled gradient is placed `like` its parameter."""
    source = tensor if tensor is not None else like
    assert source is not None
    spec = compat.sharding_spec(source)
    if spec is None and like is not None and not compat.is_dtensor(like):
        spec = compat.sharding_spec(like)
    data = None if tensor is None else compat.plain_data(tensor)
    return place(data, tuple(source.shape), spec)


def place(
    data: Tensor | None, shape: tuple[int, ...], spec: Any, span: tuple[int, int] | None = None
) -> Piece:
    if spec is None:
        return Piece(data, shape, span=span)
    shape = tuple(spec.shape)
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:  # this rank is outside the tensor's mesh
        return Piece(None, shape, span=(0, 0))
    axes = list(zip(spec.placements, spec.mesh.shape, coordinate, strict=True))
    return Piece(data, shape, _box(shape, axes), span, *_partial_term(axes))


def _partial_term(axes: list[tuple[Any, int, int]]) -> tuple[int, int, float]:
    term, terms, weight = 0, 1, 1.0
    for placement, size, position in axes:
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                raise TypeError(f"Cannot assemble a tensor that is {placement}: redistribute it.")
            term, terms = term * size + position, terms * size
            weight /= size if placement.reduce_op == "avg" else 1
    return term, terms, weight


def _box(shape: tuple[int, ...], axes: list[tuple[Any, int, int]]) -> tuple[Runs, ...] | None:
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, size, position in axes:
        if (sharded := compat.sharded_dim(placement)) and size > 1:
            cuts[sharded[0]].append((sharded[1], size, position))
    return tuple(map(shard_runs, shape, cuts)) if any(cuts) else None


def shard_runs(length: int, cuts: list[tuple[int, int, int]]) -> Runs:
    """The indices left after each `(split factor, ranks, position)` cut, in mesh order."""
    runs: Runs = ((0, length),)
    deferred = []
    for index, (factor, size, position) in enumerate(cuts):
        # FSDP over tensor parallel says "cut after the later axes" by a factor of their size.
        if factor > 1 and factor == math.prod(later for _, later, _ in cuts[index + 1 :]):
            deferred.append((size, position))
        else:
            groups = [_chunk(runs, factor, group) for group in range(factor)]
            runs = tuple(run for group in groups for run in _chunk(group, size, position))
    for size, position in reversed(deferred):
        runs = _chunk(runs, size, position)
    return runs


def _chunk(runs: Runs, count: int, position: int) -> Runs:
    """Chunk `position` of `count`, cut as by `torch.chunk`: the last ones may be short or empty."""
    width = -(-sum(stop - start for start, stop in runs) // count)
    low, high = position * width, (position + 1) * width
    kept = []
    for start, stop in runs:
        first, last = start + max(low, 0), min(stop, start + high)
        if first < last:
            kept.append((first, last))
        low, high = low - (stop - start), high - (stop - start)
    return tuple(kept)
