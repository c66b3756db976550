"""Where in a tensor its error lies, and whether that place says anything about the fault.

An error is often confined by the data and not by the fault: to the rows of the tokens that a batch
has, to the units that a ReLU lets through, to the elements that a clamp reaches. So `localized` is
named only for a place that a layout could make, and only if nothing else is wrong throughout.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from gradparity._diagnosis.failure import Failure
from gradparity._findings import Finding
from gradparity._shards.assemble import Held
from gradparity._shards.shard import Shard, take
from gradparity._tolerance.compare import FEW_ELEMENTS, Verdict
from gradparity._tolerance.distance import Slices, as_matrix, measure_whole, slices
from gradparity._wording import name_ranks, runs_of

PURE_FACTOR = 100
"""A factor is all of the error if its part is this many times the rest."""
# In a wrong row, this share of the elements is wrong. Fewer are single elements that stand out.
_FILLED = 0.25
_MOST_RUNS = 4
_SAME_FACTOR = 1e-3


def if_localized(finding: Finding, failure: Failure) -> Finding | None:
    """The finding with the place of its error, if it has one. Its cause may remain unknown."""
    actual = failure.actual
    expected = failure.expected
    verdict = failure.result.verdict
    if finding.stage == "result":  # its elements are metrics, and no layout's
        return None
    where, is_regular = _in_slices(actual, expected, verdict)
    ranks = _in_shards(failure)
    if not where and not ranks:
        return None
    detail = f"only {where} wrong"
    if ranks:
        shard = f"the shard of {name_ranks(ranks)}"
        detail = f"{detail}, in {shard}" if where else f"only {shard} is wrong"
    is_place = is_regular or (bool(ranks) and _fills_shards(failure, ranks))
    cause = "localized" if is_place else "unknown"
    return replace(finding, cause=cause, detail=detail, ranks=ranks or finding.ranks)


def unless_localized(finding: Finding) -> Finding:
    """For a finding that only follows from a fault elsewhere. Its place is still a fact."""
    return replace(finding, cause="unknown") if finding.cause == "localized" else finding


def shard_factors(actual: Tensor, expected: Tensor, shards: Sequence[Held]) -> str:
    """Says so if each shard is off by a factor of its own."""
    factors = {}
    doubt = 0.0
    for shard, ranks in _shards(shards):
        distance = measure_whole(take(actual, shard), take(expected, shard))
        if not distance.is_factor(PURE_FACTOR) or take(expected, shard).numel() < FEW_ELEMENTS:
            return ""
        factors[ranks[0]] = 1 + distance.offset
        doubt = max(doubt, distance.residual / distance.size, _SAME_FACTOR * abs(factors[ranks[0]]))
    if not factors or max(factors.values()) - min(factors.values()) <= doubt:
        return ""
    listed = ", ".join(f"{factor:.4g} on rank {rank}" for rank, factor in list(factors.items())[:4])
    return f"each shard has a factor of its own ({listed}), as if each rank used its own norm"


def _shards(shards: Sequence[Held]) -> list[tuple[Shard, list[int]]]:
    by_place: dict[object, tuple[Shard, list[int]]] = {}
    for rank, shard in shards:
        if shard.data is not None and shard.data.numel():
            by_place.setdefault((shard.box, shard.span), (shard, []))[1].append(rank)
    return list(by_place.values())


def _in_shards(failure: Failure) -> tuple[int, ...]:
    actual = failure.actual
    expected = failure.expected
    verdict = failure.result.verdict
    total = failure.distance.error
    shards = failure.full.shards if failure.full else ()
    wrong: list[int] = []
    some_right = False
    for shard, ranks in _shards(shards):
        distance = measure_whole(take(actual, shard), take(expected, shard))
        if distance.error <= min(verdict.allowed, total / 3):
            some_right |= distance.size > verdict.allowed
        else:
            wrong += ranks
    return tuple(sorted(wrong)) if some_right else ()


def _fills_shards(failure: Failure, ranks: Sequence[int]) -> bool:
    shards = (
        shard
        for shard, held in _shards(failure.full.shards if failure.full else ())
        if held[0] in ranks
    )
    return all(_is_filled(take(failure.actual, s), take(failure.expected, s)) for s in shards)


def _in_slices(actual: Tensor, expected: Tensor, verdict: Verdict) -> tuple[str, bool]:
    """The wrong rows or columns in words, and whether offsets or padding could make them."""
    kinds = ("element",) if expected.dim() < 2 else ("row", "column")
    for dim, (kind, found) in enumerate(zip(kinds, slices(actual, expected), strict=False)):
        if wrong := _wrong_slices(found, verdict):
            # Slices that are zero on both sides do not part the wrong ones around them.
            is_used = (found.sizes > 0) | (found.errors > 0)
            is_regular = _is_regular(wrong) or _is_regular(is_used.cumsum(0)[wrong].tolist())
            sides = (as_matrix(side).movedim(dim, 0)[wrong] for side in (actual, expected))
            return _named(kind, wrong), is_regular and _is_filled(*sides)
    return "", False


def _is_regular(indices: Sequence[int]) -> bool:
    """One run, or several of one length at one stride, as the parts of a fused weight are."""
    starts = [0, *(i for i in range(1, len(indices)) if indices[i] != indices[i - 1] + 1)]
    lengths = {stop - start for start, stop in pairwise([*starts, len(indices)])}
    strides = {indices[stop] - indices[start] for start, stop in pairwise(starts)}
    is_chance = lengths == {1} and 1 < len(starts) < _MOST_RUNS
    return len(lengths) == 1 and len(strides) <= 1 and not is_chance


def _is_filled(actual: Tensor, expected: Tensor) -> bool:
    errors = (actual - expected).abs()
    in_use = int(((actual != 0) | (expected != 0)).sum())
    return int((errors > errors.mean() / 10).sum()) >= _FILLED * in_use


def _wrong_slices(found: Slices, verdict: Verdict) -> list[int]:
    """The slices that hold the error, if they are at most half of those in use."""
    wrong = found.relative() > verdict.allowed_slice
    rest = math.sqrt(found.errors[~wrong].sum())
    total = math.sqrt(found.errors.sum())
    in_use = int((wrong | (found.sizes > 0)).sum())
    if rest > min(verdict.allowed, total / 1.5) or 2 * int(wrong.sum()) > in_use:
        return []
    indices: list[int] = wrong.nonzero().flatten().tolist()
    return indices


def _named(kind: str, indices: Sequence[int]) -> str:
    return f"{kind} {indices[0]} is" if len(indices) == 1 else f"{kind}s {runs_of(indices)} are"
