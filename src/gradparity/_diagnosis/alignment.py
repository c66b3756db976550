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
"""The ranks' parts of one activation or gradient, each under the first rank that holds it."""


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
    if distance.size:
        return distance.error / distance.size
    return math.inf if distance.error else 0.0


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


def join_last_calls(calls: Sequence[Tensor], other: Tensor, total: int) -> Tensor | None:
    """Concatenates as many of the last `calls` as fit into `total` tensors like `other`.

    The last ones are taken since a pipeline's stage may make its first only to measure shapes.
    """
    if not other.dim() or any(call.dim() != other.dim() for call in calls):
        return None
    dim = next(iter(_unequal_dims(calls[-1], other)), 0)
    count = max(other.size(dim) * total // max(calls[-1].size(dim), 1), 1)
    try:
        return torch.cat(list(calls[-count:]), dim)
    except RuntimeError:  # they differ along another dimension too
        return None


def match(parts: Parts, expected: Tensor, layout: Layout) -> Match | None:
    """Compares the ranks' parts with `expected`. `None` if they cannot be lined up."""
    parts = {
        rank: part.reshape(expected.shape) if part.numel() == expected.numel() else part
        for rank, part in parts.items()
        if part.numel()
    }
    if not parts or not expected.numel() or any(p.dim() != expected.dim() for p in parts.values()):
        return None
    dims = sorted({dim for part in parts.values() for dim in _unequal_dims(part, expected)})
    if not dims:
        return _of_whole(parts, expected, layout)
    if len(dims) == 1:
        return _of_split(list(parts.values()), expected, dims[0])
    # Cut twice, as by tokens and by heads: one of the mesh's axes must undo the last cut.
    dim = dims[-1]
    matches = []
    for groups in _groupings(parts, layout):
        grouped = {group[0]: [parts[rank] for rank in group] for group in groups}
        if all(_span_dim(pieces, expected, dim) for pieces in grouped.values()):
            joined = {rank: torch.cat(pieces, dim) for rank, pieces in grouped.items()}
            matches.append(match(joined, expected, layout))
    return min(filter(None, matches), key=lambda found: found.error, default=None)


def _span_dim(pieces: Sequence[Tensor], expected: Tensor, dim: int) -> bool:
    """Whether the pieces can be joined along `dim`, and then are as long there as `expected`."""
    has_length = sum(piece.size(dim) for piece in pieces) == expected.size(dim)
    return has_length and len({piece.shape[:dim] for piece in pieces}) == 1


def _unequal_dims(left: Tensor, right: Tensor) -> list[int]:
    return [dim for dim in range(left.dim()) if left.size(dim) != right.size(dim)]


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
    dims = _unequal_dims(part, whole)
    if len(dims) != 1:
        return None
    _, places = _nearest(_keys(part, dims[0]), _keys(whole, dims[0]))
    return other.index_select(dims[0], places)


def distance_of(actual: Tensor, expected: Tensor) -> Distance:
    if same_bits(actual, expected):  # true of most sites before the origin, and cheap to test
        return Distance(0.0, 0.0, 0.0, 0.0)
    # By rows of the last dimension, since a row of the first may be a whole sequence's logits.
    width = expected.size(-1) if expected.dim() else 1
    return measure_whole(actual.reshape(-1, width), expected.reshape(-1, width))


def _of_whole(parts: Parts, expected: Tensor, layout: Layout) -> Match:
    """Compares parts that each have the whole shape: equal copies, or the terms of a sum."""
    first, *others = parts.values()
    others = [other for other in others if not same_bits(other, first)]
    worst = max((distance_of(part, expected) for part in (first, *others)), key=relative)
    if not others:
        return Match("whole", worst)

    def error_of_sum(group: list[int], divisor: int) -> float:
        total = torch.stack([parts[rank] for rank in group]).sum(0)
        return relative(distance_of(total / divisor, expected))

    errors = []
    for groups in _groupings(parts, layout):
        for divisor in (1, len(groups[0])):  # their sum, and their mean
            errors.append(max(error_of_sum(group, divisor) for group in groups))
    return Match("replicas", worst, as_sum=min(errors))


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
    """Compares parts that are cut along `dim`. Each slice is paired with its nearest, both ways."""
    actual = torch.cat(list(parts), dim)
    actual_keys = _keys(actual, dim)
    expected_keys = _keys(expected, dim)
    _, order = _nearest(expected_keys, actual_keys)
    distance = distance_of(actual.index_select(dim, order), expected)
    gaps, places = _nearest(actual_keys, expected_keys)
    # What is left over from whole copies of the tensor may be padding, and may be anything.
    count = len(actual_keys)
    if count > len(expected_keys):
        count -= count % len(expected_keys)
    real = gaps.argsort()[:count]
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
