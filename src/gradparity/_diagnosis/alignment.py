"""Lines the ranks' activations up with the reference's, though nothing says how they are cut.

Parts are matched by their values, slice by slice. That covers halves, zigzags, fused projections,
flattened tokens and padding alike, and needs no word from the user.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered, same_bits
from gradparity._shards.shard import Shard
from gradparity._tolerance.distance import Distance, as_matrix, measure_whole, norm

_KEY_WIDTH = 16
_SLICES_AT_ONCE = 2048

Parts = Mapping[int, Tensor]
"""By the first rank that holds each."""


@dataclass(frozen=True)
class Match:
    """How the ranks' parts compare with one tensor of the reference's."""

    form: Literal["whole", "replicas", "split"]
    distance: Distance
    stray: float = 0.0
    """For a split tensor, the relative error of the ranks' slices from the nearest of any."""
    as_sum: float = math.inf
    """For replicas that differ, the relative error of their sum or mean."""

    @property
    def error(self) -> float:
        return max(relative(self.distance), self.stray)


def relative(distance: Distance) -> float:
    return distance.error / distance.size if distance.size else math.inf if distance.error else 0.0


def parts_of(shards: Mapping[int, Shard], layout: Layout, device: torch.device) -> Parts:
    """Joins what DTensors label, and leaves the rest as it is. An absent gradient is zero."""
    present = {rank: s.data.to(device) for rank, s in shards.items() if s.data is not None}
    if not present or all(shard.box is None and shard.terms == 1 for shard in shards.values()):
        return {
            rank: present[rank] if rank in present else torch.zeros(shard.shape, device=device)
            for rank, shard in shards.items()
        }
    local = {rank: {"": replace(s, data=present.get(rank))} for rank, s in shards.items()}
    return {replica.ranks[0]: replica.tensor for replica in Gathered(local, layout)[""].replicas}


def one_after_another(calls: Sequence[Tensor], other: Tensor, total: int) -> Tensor | None:
    """The last calls as one tensor, of the size that `total` calls like `other` have, or less.

    The first calls of a pipeline's stage may only have measured shapes.
    """
    if not other.dim() or any(call.dim() != other.dim() for call in calls):
        return None
    dim = next((d for d in range(other.dim()) if calls[-1].size(d) != other.size(d)), 0)
    count = max(other.size(dim) * total // max(calls[-1].size(dim), 1), 1)
    try:
        return torch.cat(list(calls[-count:]), dim)
    except RuntimeError:  # they differ along another dimension too
        return None


def match(parts: Parts, expected: Tensor, layout: Layout) -> Match | None:
    """`None` if the parts cannot be lined up."""
    parts = {
        rank: part.reshape(expected.shape) if part.numel() == expected.numel() else part
        for rank, part in parts.items()
        if part.numel()
    }
    if not parts or not expected.numel() or any(p.dim() != expected.dim() for p in parts.values()):
        return None
    dims = sorted(
        {d for p in parts.values() for d in range(p.dim()) if p.size(d) != expected.size(d)}
    )
    if not dims:
        return _of_whole(parts, expected, layout)
    if len(dims) == 1:
        return _of_split(list(parts.values()), expected, dims[0])
    # Cut twice, as by tokens and by heads: one of the mesh's axes must undo the last cut.
    joined = (
        {group[0]: torch.cat([parts[rank] for rank in group], dims[-1]) for group in groups}
        for groups in _groupings(parts, layout)
        if all(sum(parts[r].size(dims[-1]) for r in g) == expected.size(dims[-1]) for g in groups)
        if all(len({parts[r].shape[: dims[-1]] for r in g}) == 1 for g in groups)
    )
    matches = (match(fewer, expected, layout) for fewer in joined)
    return min(filter(None, matches), key=lambda found: found.error, default=None)


def typical_ratio(parts: Parts, expected: Tensor) -> float:
    """How much larger the ranks' values are, however they are cut."""
    count = sum(part.numel() for part in parts.values())
    size = math.hypot(*map(norm, parts.values())) * math.sqrt(expected.numel() / (count or 1))
    ratio = size / (norm(expected) or math.inf)
    return ratio if 0 < ratio < math.inf else 1.0


def in_another_order(actual: Tensor, expected: Tensor, dim: int) -> float:
    """The relative error that is left once the slices along `dim` are put in order."""
    return _of_split([actual], expected, dim).error


def counterpart(part: Tensor, whole: Tensor, other: Tensor) -> Tensor | None:
    """The slices of `other` that lie where `part` lies in `whole`, if it is cut along one dim."""
    if part.dim() != whole.dim():
        return None
    dims = [dim for dim in range(part.dim()) if part.size(dim) != whole.size(dim)]
    if len(dims) != 1:
        return None
    _, places = _nearest(_keys(part, dims[0]), _keys(whole, dims[0]))
    return other.index_select(dims[0], places)


def distance_of(actual: Tensor, expected: Tensor) -> Distance:
    if same_bits(actual, expected):  # as most are before the origin, and far cheaper to show
        return Distance(0.0, 0.0, 0.0, 0.0)
    # By rows of the last dimension, since a row of the first may be a whole sequence's logits.
    width = expected.size(-1) if expected.dim() else 1
    return measure_whole(actual.reshape(-1, width), expected.reshape(-1, width))


def _of_whole(parts: Parts, expected: Tensor, layout: Layout) -> Match:
    first, *others = parts.values()
    others = [other for other in others if not same_bits(other, first)]
    worst = max((distance_of(part, expected) for part in (first, *others)), key=relative)
    if not others:
        return Match("whole", worst)
    sums = (
        max(
            relative(distance_of(torch.stack([parts[r] for r in g]).sum(0) / share, expected))
            for g in groups
        )
        for groups in _groupings(parts, layout)
        for share in (1, len(groups[0]))
    )
    return Match("replicas", worst, as_sum=min(sums, default=math.inf))


def _groupings(parts: Parts, layout: Layout) -> Iterator[list[list[int]]]:
    """The ranks in groups: along each axis, and all together."""
    for axis in layout.axes:
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in sorted(parts):
            others = tuple(layout.along(other, rank) for other in layout.axes if other != axis)
            groups.setdefault(others, []).append(rank)
        if 1 < len(groups) < len(parts):
            yield list(groups.values())
    yield [sorted(parts)]


def _of_split(parts: Sequence[Tensor], expected: Tensor, dim: int) -> Match:
    actual = torch.cat(list(parts), dim)
    own = _keys(actual, dim)
    others = _keys(expected, dim)
    distance = distance_of(actual.index_select(dim, _nearest(others, own)[1]), expected)
    gaps, places = _nearest(own, others)
    # What is left over from whole copies of the tensor may be padding, and may be anything.
    padding = len(own) % len(others) if len(own) > len(others) else 0
    real = gaps.argsort()[: len(own) - padding]
    stray = distance_of(actual.index_select(dim, real), expected.index_select(dim, places[real]))
    return Match("split", distance, relative(stray))


def _keys(tensor: Tensor, dim: int) -> Tensor:
    """A short vector for each slice, which keeps the distances between slices."""
    slices = as_matrix(tensor.movedim(dim, 0)).double().nan_to_num(0.0, 0.0, 0.0)
    if slices.size(1) <= _KEY_WIDTH:
        return slices
    generator = torch.Generator(slices.device).manual_seed(0)
    return slices @ slices.new_empty(slices.size(1), _KEY_WIDTH).normal_(generator=generator)


def _nearest(keys: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """For each key, its distance from the nearest of `among`, and that one's index."""
    found = [torch.cdist(block, among).min(1) for block in keys.split(_SLICES_AT_ONCE)]
    return torch.cat([block.values for block in found]), torch.cat([b.indices for b in found])
