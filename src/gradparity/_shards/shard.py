"""A rank's local tensor, and where in the plain tensor it belongs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradparity._shards import compat

Runs = tuple[tuple[int, int], ...]
"""Indices along one dimension, as runs of `(start, stop)`."""
Box = tuple[Runs, ...]


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor of `shape`. A plain tensor is a shard that covers all of it.

    `data` is `None` where a rank holds a parameter but no gradient for it.
    """

    data: Tensor | None
    shape: tuple[int, ...]
    box: Box | None = None
    """The indices that it covers along each dimension; `None` for all."""
    span: tuple[int, int] | None = None
    """The part of the flattened box that it covers, as in FSDP1; `None` for all."""
    order: tuple[int, ...] | None = None
    """The order of the dimensions in which the box was flattened, if not the usual one."""
    term: int = 0
    terms: int = 1
    weight: float = 1.0
    """A partial tensor is the sum of its `terms`, each times `weight`."""
    other_box: Box | None = None
    """FSDP2 and `distribute_tensor` cut an uneven strided shard in two ways, under one label."""
    memory: tuple[Tensor, ...] = ()
    """The codes and scales of a quantized parameter, which `data` could not give back."""
    with_padding: Tensor | None = None
    """The local tensor, if it has the plain one's shape and yet is said to be a padded shard."""
    is_fallback: bool = False
    """Read from `.data` or `.grad`. It is ignored if the user's reader gave it on any rank."""


Shards = Mapping[str, Shard]


class Cut(NamedTuple):
    """What one axis of the mesh does to one dimension. `factor` is 1 unless it is strided."""

    factor: int
    size: int
    position: int


def shard_of(tensor: Tensor | None, like: Tensor | None = None) -> Shard:
    """Places `tensor`. An absent or unlabelled gradient is placed `like` its parameter."""
    source = tensor if tensor is not None else like
    assert source is not None
    spec = compat.sharding_spec(source)
    if spec is None and like is not None and not compat.is_dtensor(like):
        spec = compat.sharding_spec(like)
    data = None if tensor is None else compat.plain_data(tensor)
    return place(Shard(data, tuple(source.shape)), spec)


def place(local: Shard, spec: Any) -> Shard:
    """Adds what a DTensor's `spec` says to a shard of the local tensor."""
    if spec is None:
        return local
    shape = tuple(spec.shape)
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:  # this rank is outside the tensor's mesh
        return Shard(None, shape, span=(0, 0))
    cuts: list[list[Cut]] = [[] for _ in shape]
    term = 0
    terms = 1
    weight = 1.0
    for placement, size, position in zip(spec.placements, spec.mesh.shape, coordinate, strict=True):
        if placement.is_partial():
            if not compat.is_linear(placement):
                raise TypeError(f"Cannot assemble a tensor that is {placement}: redistribute it.")
            term = term * size + position
            terms = terms * size
            if placement.reduce_op == "avg":
                weight /= size
        elif (sharded := compat.sharded_dim(placement)) and size > 1:
            cuts[sharded[0]].append(Cut(sharded[1], size, position))
    placed = replace(local, shape=shape, term=term, terms=terms, weight=weight)
    if not any(cuts):
        return placed
    box = tuple(map(shard_runs, shape, cuts))
    other = tuple(shard_runs(*pair, as_fsdp=False) for pair in zip(shape, cuts, strict=True))
    return replace(placed, box=box, other_box=None if other == box else other)


@dataclass(frozen=True)
class HandCut:
    """How a local tensor was cut by hand from the plain one, as `Setup(layouts=...)` says."""

    name: str
    shape: tuple[int, ...]
    dim: int
    parts: tuple[int, ...]
    """The sizes of the fused parts in the plain tensor."""
    size: int
    position: int

    def place(self, local: Shard) -> Shard:
        """Places a shard of the local tensor. Padding beyond the end of a part is dropped."""
        dim = self.dim
        box = list(local.box or (((0, size),) for size in local.shape))
        places = self._places(local.shape)
        indices = torch.cat([places[slice(*run)] for run in box[dim] or [(0, 0)]])
        is_real = indices >= 0
        box[dim] = _as_runs(indices[is_real])
        placed = replace(local, shape=self.shape, box=tuple(box), other_box=None)
        if local.data is None or is_real.all():
            return placed
        if local.span is not None:
            raise ValueError("Setup(layouts=...) cannot drop padding from FSDP1's flat parameters.")
        data = local.data.index_select(dim, is_real.nonzero().flatten().to(local.data.device))
        may_be_whole = local.data.shape == self.shape
        return replace(placed, data=data, with_padding=local.data if may_be_whole else None)

    def _places(self, local: tuple[int, ...]) -> Tensor:
        """For each local index, the one in the plain tensor, or -1 for padding."""
        dim = self.dim
        total = sum(self.parts)
        others = [(*shape[:dim], *shape[dim + 1 :]) for shape in (local, self.shape)]
        is_alike = len(local) == len(self.shape) and others[0] == others[1]
        if not is_alike or any(local[dim] * part % total for part in self.parts):
            raise ValueError(
                f"Setup(layouts=...) cuts {self.name} along dim {dim}, in parts of {self.parts}. "
                f"Its shape is {self.shape}, so this rank's {local} is no such shard."
            )
        places = []
        start = 0
        for part in self.parts:
            held = local[dim] * part // total
            first = self.position * max(held, -(-part // self.size))  # the last one may be short
            inside = torch.arange(first, first + held, device="cpu")
            places.append((start + inside).where(inside < part, -1))
            start += part
        return torch.cat(places)


def _as_runs(indices: Tensor) -> Runs:
    if not len(indices):
        return ()
    breaks = ((indices.diff() != 1).nonzero().flatten() + 1).tolist()
    return tuple((int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(breaks))


def shard_runs(length: int, cuts: list[Cut], as_fsdp: bool = True) -> Runs:
    """The indices left after each cut, in mesh order."""
    runs: Runs = ((0, length),)
    deferred = []
    for index, (factor, size, position) in enumerate(cuts):
        # FSDP over tensor parallel says "cut after the later axes" by a factor of their size.
        later = math.prod(cut.size for cut in cuts[index + 1 :])
        if as_fsdp and factor > 1 and factor == later:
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
    low = position * width
    high = (position + 1) * width
    kept = []
    for start, stop in runs:
        first = start + max(low, 0)
        last = min(stop, start + high)
        if first < last:
            kept.append((first, last))
        low -= stop - start
        high -= stop - start
    return tuple(kept)


def unscaled(shard: Shard, scale: float) -> Shard:
    """A gradient without its loss scale."""
    if shard.data is None or scale == 1:
        return shard
    return replace(shard, data=shard.data / scale)


def size_of(shard: Shard) -> int:
    if shard.span is not None:
        return shard.span[1] - shard.span[0]
    if shard.box is None:
        return math.prod(shard.shape)
    return math.prod(sum(stop - start for start, stop in runs) for runs in shard.box)


def take(full: Tensor, shard: Shard) -> Tensor:
    """The elements of `full` that `shard` covers, flattened."""
    flat = _in_order(full[_index(shard)], shard).flatten()
    return flat if shard.span is None else flat[slice(*shard.span)]


def put(full: Tensor, shard: Shard, values: Tensor) -> None:
    """The inverse of `take`."""
    if shard.box is None and shard.order is None:
        start, stop = shard.span or (None, None)
        full.view(-1)[start:stop] = values
        return
    box = full[_index(shard)]
    ordered = _in_order(box, shard)
    if shard.span is not None:
        values = ordered.flatten().slice_scatter(values, 0, *shard.span)
    ordered.copy_(values.view(ordered.shape))
    full[_index(shard)] = box  # which is a copy if its indices have gaps


def _in_order(box: Tensor, shard: Shard) -> Tensor:
    return box if shard.order is None else box.permute(shard.order)


def _index(shard: Shard) -> Any:
    if shard.box is None:
        return ...
    if all(len(runs) <= 1 for runs in shard.box):
        return tuple(slice(*runs[0]) if runs else slice(0) for runs in shard.box)
    lists = [[i for run in runs for i in range(*run)] for runs in shard.box]
    return torch.meshgrid([torch.tensor(i, dtype=torch.long) for i in lists], indexing="ij")
