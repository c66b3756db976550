"""The causes that a tensor's own values show, and where in the tensor its error lies.

An error is often confined by the data and not by the fault: to the rows of the tokens that a batch
has, to the units that a ReLU lets through, to the elements that a clamp reaches. So `localized` is
named only for a place that a layout could make, and only if nothing else is wrong throughout.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from gradparity._diagnosis.failure import Evidence, TensorFailure
from gradparity._findings import Finding
from gradparity._shards.assemble import Held
from gradparity._shards.shard import Shard, take
from gradparity._tolerance.compare import FACTOR_DOMINANCE, FEW_ELEMENTS, MARGIN, Verdict, eps
from gradparity._tolerance.distance import (
    Distance,
    Slices,
    as_matrix,
    measure_whole,
    norm,
    sketch,
    slices,
)
from gradparity._wording import name_dtype, name_ranks, runs_of

# A factor accounts for the error if its part is this many times the rest.
CLEAR_FACTOR = 20
# A factor is all of the error if its part is this many times the rest.
_PURE_FACTOR = 100
# Fewer elements can fit a pattern by chance.
_MANY_ELEMENTS = 8
# The fingerprint of a small tensor is exact, and that of a large one only roughly so.
_SAME_PART = 1e-3
_LIKE_A_PART = 0.15
# A norm is summed in another order after a permutation, even where no error is allowed.
_SAME_NORM = 1e-9
# In a wrong row, this share of the elements is wrong. Fewer are single elements that stand out.
_FILLED = 0.25
# Fewer single slices than this can lie at one stride by chance.
_MANY_RUNS = 4
_SAME_FACTOR = 1e-3


def from_values(finding: Finding, failure: TensorFailure, evidence: Evidence) -> Finding:
    """The finding with the first cause that the values show. The order of the tests matters."""
    distance = failure.distance
    what = "change" if evidence.before is not None else "value"
    if math.isinf(distance.error) and not failure.value.isfinite().all():
        count = int((~failure.value.isfinite()).sum())
        detail = f"it is not finite in {count} of {failure.value.numel()} elements"
        return replace(finding, cause="non_finite", detail=detail if failure.value.dim() else "")
    if differing := _differing_replicas(finding, failure):
        return differing
    if distance.size and not failure.actual.any():
        return replace(
            finding, cause="missing", detail=f"its {what} is absent or zero on the ranks"
        )
    if not distance.size:
        detail = f"its {what} is absent or zero in the reference only"
        return replace(finding, cause="unexpected", detail=detail)
    if dtype := _rounded_to(failure):
        return replace(finding, cause="precision", detail=f"it was rounded to {name_dtype(dtype)}")
    by_shard = shard_factors(failure.actual, failure.expected, failure.shards)
    if failure.expected.numel() >= FEW_ELEMENTS and _is_scaled(failure):
        scaled = _scaled(finding, 1 + distance.offset, distance, evidence)
        return replace(scaled, detail=f"{scaled.detail}; {by_shard}") if by_shard else scaled
    if by_shard and finding.stage == "after_backward":
        return replace(finding, cause="local_norm", detail=by_shard)
    if moved := _permuted(failure):
        return replace(
            finding, cause="permuted", detail=f"it has the right {moved}, in another order"
        )
    earlier = evidence.earlier.get(finding.name)
    is_left_over, off_a_part = _against_earlier(failure, earlier)
    if is_left_over:
        detail = "its error is the gradient of the step before"
        return replace(finding, cause="not_zeroed", detail=detail)
    if localized := _if_localized(finding, failure):
        if off_a_part < _SAME_PART:
            detail = f"{localized.detail}, by the gradient of the step before"
            return replace(localized, cause="not_zeroed", detail=detail)
        return unless_localized(localized) if off_a_part < _LIKE_A_PART else localized
    if evidence.before is not None and (decay := _decay(failure, evidence.before[finding.name])):
        side = "more" if decay < 0 else "less"
        detail = f"the ranks shrink it by {abs(decay):.3g} of its value {side} than the reference"
        return replace(finding, cause="weight_decay", detail=detail)
    return replace(finding, detail=by_shard)


def _permuted(failure: TensorFailure) -> str:
    """Names the rows, columns or elements if only their order is wrong. Otherwise it is empty."""
    actual = failure.actual
    expected = failure.expected
    if expected.numel() < _MANY_ELEMENTS or expected.is_complex():
        return ""
    distance = failure.distance
    close = min(failure.allowed, distance.error / MARGIN)
    size = math.hypot((1 + distance.offset) * distance.size, distance.residual)
    if not math.isclose(size, distance.size, rel_tol=_SAME_NORM, abs_tol=close):  # spares sorting
        return ""
    if expected.dim() > 1:
        for dim, kind in enumerate(("rows", "columns")):
            ordered = [_sorted_slices(side, dim) for side in (actual, expected)]
            if measure_whole(*ordered).error <= close:
                return kind
    # Once sorted, any two long samples of one distribution are alike too.
    by_chance = distance.size / math.sqrt(expected.numel())
    ordered = [side.flatten().sort().values for side in (actual, expected)]
    return "elements" if measure_whole(*ordered).error <= min(close, by_chance / MARGIN) else ""


def _sorted_slices(tensor: Tensor, dim: int) -> Tensor:
    """The slices along `dim` as rows, sorted by a random projection that is always the same."""
    rows = as_matrix(tensor.transpose(0, dim)).double()
    generator = torch.Generator().manual_seed(0)
    key = torch.randn(rows.shape[1], generator=generator, device="cpu").to(rows)
    return rows[(rows @ key).argsort()]


def _against_earlier(failure: TensorFailure, earlier: Tensor | None) -> tuple[bool, float]:
    """Whether the error is the earlier gradient, and how far it is from being a part of that.

    `earlier` is a fingerprint. Clipping may have scaled the gradient since it was taken.
    """
    if earlier is None or not earlier.any() or failure.expected.numel() < _MANY_ELEMENTS:
        return False, math.inf
    error = sketch(failure.actual, failure.expected)
    along = measure_whole(earlier + error, earlier)
    # A part of a tensor is its own projection on the whole.
    off_a_part = abs(float(error @ earlier / (error @ error)) - 1)
    return along.offset > 0 and along.is_factor(_PURE_FACTOR), off_a_part


def _decay(failure: TensorFailure, before: Tensor) -> float:
    """The share of the parameter's own value that makes up the whole error, if one does."""
    before = before.to(failure.expected)
    along = measure_whole(before + (failure.actual - failure.expected), before)
    fits = along.is_factor(FACTOR_DOMINANCE) and along.residual <= failure.allowed
    return along.offset if fits and before.numel() >= FEW_ELEMENTS else 0.0


def _differing_replicas(finding: Finding, failure: TensorFailure) -> Finding | None:
    result = failure.result
    replicas = failure.full.replicas if failure.full else ()
    if len(replicas) < 2:
        return None
    gap = max(measure_whole(replica.tensor, replicas[0].tensor).error for replica in replicas[1:])
    if not result.unequal_replicas and gap <= result.verdict.allowed:
        return None
    groups = " and ".join(name_ranks(replica.ranks) for replica in replicas[:2])
    detail = f"{groups} hold different values"
    if len(replicas) > 2:
        detail += ", as do others"
    if finding.stage == "grad" and not result.verdict.passed:
        detail += _if_pooled_rightly(failure)
    finding = replace(
        finding,
        cause="replicas_differ",
        detail=detail,
        ranks=result.unequal_replicas or tuple(sorted({r for c in replicas for r in c.ranks})),
    )
    if not result.verdict.passed:
        return finding
    # Each replica is close enough to the reference, but replicas must be equal to the bit.
    size = norm(replicas[0].tensor)
    return replace(finding, error=gap / (size or 1.0), tolerance=0.0)


def _if_pooled_rightly(failure: TensorFailure) -> str:
    """A sentence to add if the sum or the mean of the replicas is right."""
    assert failure.full is not None
    replicas = failure.full.replicas
    total = torch.zeros_like(failure.expected)
    for replica in replicas:
        total += replica.tensor.to(total)
    # Each part is rounded as the whole would be.
    close = min(len(replicas) * failure.allowed, failure.distance.error / MARGIN)
    for word, count in (("sum", 1), ("mean", len(replicas))):
        if measure_whole(total / count, failure.expected).error <= close:
            return f". Their {word} is right, so all-reduce it over those ranks"
    return ""


def _rounded_to(failure: TensorFailure) -> torch.dtype | None:
    """A lower precision that holds the ranks' values exactly, and can explain their error."""
    value = failure.value
    if value.dtype not in (torch.float32, torch.float64) or value.numel() < FEW_ELEMENTS:
        return None
    if failure.distance.is_factor(FACTOR_DOMINANCE):
        return None
    size = norm(value)
    for dtype in (torch.bfloat16, torch.float16):
        fits = torch.equal(value.to(dtype).to(value.dtype), value)
        if fits and failure.distance.error <= eps(dtype) * size:
            return dtype
    return None


def _is_scaled(failure: TensorFailure) -> bool:
    distance = failure.distance
    within_noise = distance.residual <= failure.allowed * max(1, 1 + distance.offset)
    return distance.is_factor(CLEAR_FACTOR) or (
        within_noise and distance.is_factor(FACTOR_DOMINANCE)
    )


def _scaled(finding: Finding, factor: float, distance: Distance, evidence: Evidence) -> Finding:
    digits = max(4, 2 - math.floor(math.log10(abs(factor - 1))))
    detail = f"it is {factor:.{digits}g} times the reference's"
    meaning = _meaning(factor, distance.residual / distance.size, evidence)
    if meaning:
        detail += f", which is {meaning}"
    return replace(finding, cause="scaled", factor=factor, detail=detail)


def _meaning(factor: float, spread: float, evidence: Evidence) -> str:
    """The counts of ranks or micro-batches that the factor or its inverse equals, in words."""
    layout = evidence.layout
    counts = {f"the size of axis {axis!r}": size for axis, size in layout.axes.items()}
    counts["the number of micro-batches"] = evidence.micro_batches
    if layout.dp_size not in layout.axes.values():
        counts["the number of data ranks"] = layout.dp_size
    if layout.world_size not in counts.values():
        counts["the world size"] = layout.world_size
    close = min(max(spread, 1e-4), 0.05)
    meanings = []
    for name, count in counts.items():
        if count > 1 and math.isclose(factor, count, rel_tol=close):
            meanings.append(name)
        if count > 1 and math.isclose(factor, 1 / count, rel_tol=close):
            meanings.append(f"one over {name}")
    return " or ".join(meanings)


def if_small_and_scaled(
    finding: Finding, failure: TensorFailure, shared: Sequence[float], evidence: Evidence
) -> Finding:
    """Names `scaled` for a tensor of few elements, which any error could make look scaled.

    So its factor must have a meaning, or be among the `shared` factors of other tensors.
    """
    distance = failure.distance
    factor = 1 + distance.offset
    if failure.expected.numel() >= FEW_ELEMENTS or not distance.is_factor(CLEAR_FACTOR):
        return finding
    close = min(failure.allowed / distance.size, abs(distance.offset) / 3)
    if _meaning(factor, close, evidence) or any(abs(factor - f) <= close * abs(f) for f in shared):
        return _scaled(finding, factor, distance, evidence)
    return finding


def _if_localized(finding: Finding, failure: TensorFailure) -> Finding | None:
    """The finding with the place of its error, if it has one. Its cause may remain unknown."""
    if finding.stage == "result":  # its elements are metrics, which no layout cuts
        return None
    where, is_regular = _in_slices(failure.actual, failure.expected, failure.result.verdict)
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
    """Drops the cause `localized`, where the fault lies elsewhere. The detail keeps the place."""
    return replace(finding, cause="unknown") if finding.cause == "localized" else finding


def shard_factors(actual: Tensor, expected: Tensor, shards: Sequence[Held]) -> str:
    """Describes the factors if each shard is off by another one. Otherwise it is empty."""
    factors = {}
    doubt = 0.0
    for shard, ranks in _distinct_shards(shards):
        distance = measure_whole(take(actual, shard), take(expected, shard))
        if not distance.is_factor(_PURE_FACTOR) or take(expected, shard).numel() < FEW_ELEMENTS:
            return ""
        factors[ranks[0]] = 1 + distance.offset
        doubt = max(doubt, distance.residual / distance.size, _SAME_FACTOR * abs(factors[ranks[0]]))
    if not factors or max(factors.values()) - min(factors.values()) <= doubt:
        return ""
    listed = ", ".join(f"{factor:.4g} on rank {rank}" for rank, factor in list(factors.items())[:4])
    return f"each shard has a factor of its own ({listed}), as if each rank used its own norm"


def _distinct_shards(shards: Sequence[Held]) -> list[tuple[Shard, list[int]]]:
    """One shard for each part of the tensor, with the ranks that hold that part."""
    by_place: dict[object, tuple[Shard, list[int]]] = {}
    for rank, shard in shards:
        if shard.data is not None and shard.data.numel():
            by_place.setdefault((shard.box, shard.span), (shard, []))[1].append(rank)
    return list(by_place.values())


def _in_shards(failure: TensorFailure) -> tuple[int, ...]:
    """The ranks whose shards are wrong, provided that some other shard is clearly right."""
    wrong: list[int] = []
    some_right = False
    for shard, ranks in _distinct_shards(failure.shards):
        distance = measure_whole(take(failure.actual, shard), take(failure.expected, shard))
        if distance.error <= min(failure.allowed, failure.distance.error / 3):
            some_right |= distance.size > failure.allowed
        else:
            wrong += ranks
    return tuple(sorted(wrong)) if some_right else ()


def _fills_shards(failure: TensorFailure, ranks: Sequence[int]) -> bool:
    shards = [shard for shard, holders in _distinct_shards(failure.shards) if holders[0] in ranks]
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
    """Whether they form one run, or runs of one length and stride as in a fused weight."""
    starts = [0, *(i for i in range(1, len(indices)) if indices[i] != indices[i - 1] + 1)]
    lengths = {stop - start for start, stop in pairwise([*starts, len(indices)])}
    strides = {indices[stop] - indices[start] for start, stop in pairwise(starts)}
    is_chance = lengths == {1} and 1 < len(starts) < _MANY_RUNS
    return len(lengths) == 1 and len(strides) <= 1 and not is_chance


def _is_filled(actual: Tensor, expected: Tensor) -> bool:
    """Whether the error is spread over the elements in use, and not confined to a few."""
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
