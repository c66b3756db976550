"""The causes that a tensor's own values show."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradparity._diagnosis.failure import Evidence, Failure
from gradparity._diagnosis.places import PURE_FACTOR, if_localized, shard_factors, unless_localized
from gradparity._findings import Finding
from gradparity._tolerance.compare import FACTOR_DOMINANCE, FEW_ELEMENTS, MARGIN, eps
from gradparity._tolerance.distance import (
    Distance,
    as_matrix,
    measure_whole,
    norm,
    sketch,
)
from gradparity._wording import name_dtype, name_ranks

# A factor accounts for the error if its part is this many times the rest.
CLEAR_FACTOR = 20
# Fewer can fit a pattern by chance.
_MANY_ELEMENTS = 8
# The fingerprint of a small tensor is exact, and that of a large one only roughly so.
_SAME_PART = 1e-3
_LIKE_A_PART = 0.15
# A norm is summed in another order after a permutation, even where no error is allowed.
_SAME_NORM = 1e-9


def from_values(finding: Finding, failure: Failure, evidence: Evidence) -> Finding:
    distance = failure.distance
    shards = failure.full.shards if failure.full else ()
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
    by_shard = shard_factors(failure.actual, failure.expected, shards)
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
    if localized := if_localized(finding, failure):
        if off_a_part < _SAME_PART:
            detail = f"{localized.detail}, by the gradient of the step before"
            return replace(localized, cause="not_zeroed", detail=detail)
        return unless_localized(localized) if off_a_part < _LIKE_A_PART else localized
    if evidence.before is not None and (decay := _decay(failure, evidence.before[finding.name])):
        side = "more" if decay < 0 else "less"
        detail = f"the ranks shrink it by {abs(decay):.3g} of its value {side} than the reference"
        return replace(finding, cause="weight_decay", detail=detail)
    return replace(finding, detail=by_shard)


def _permuted(failure: Failure) -> str:
    """Which slices have changed places, if that is all."""
    actual = failure.actual
    expected = failure.expected
    if expected.numel() < _MANY_ELEMENTS or expected.is_complex():
        return ""
    distance = failure.distance
    close = min(failure.result.verdict.allowed, distance.error / MARGIN)
    size = math.hypot((1 + distance.offset) * distance.size, distance.residual)
    if not math.isclose(size, distance.size, rel_tol=_SAME_NORM, abs_tol=close):  # spares sorting
        return ""
    for dim, kind in enumerate(("rows", "columns") if expected.dim() > 1 else ()):
        sides = [as_matrix(side.transpose(0, dim)).double() for side in (actual, expected)]
        generator = torch.Generator().manual_seed(0)
        key = torch.randn(sides[0].shape[1], generator=generator, device="cpu").to(sides[0])
        ordered = [side[(side @ key).argsort()] for side in sides]
        if measure_whole(*ordered).error <= close:
            return kind
    # Once sorted, any two long samples of one distribution are alike too.
    by_chance = distance.size / math.sqrt(expected.numel())
    ordered = [side.flatten().sort().values for side in (actual, expected)]
    return "elements" if measure_whole(*ordered).error <= min(close, by_chance / MARGIN) else ""


def _against_earlier(failure: Failure, earlier: Tensor | None) -> tuple[bool, float]:
    """Whether the error is the earlier gradient, and how far it is from being a part of that.

    `earlier` is a fingerprint. Clipping may have scaled the gradient since it was taken.
    """
    if earlier is None or not earlier.any() or failure.expected.numel() < _MANY_ELEMENTS:
        return False, math.inf
    error = sketch(failure.actual, failure.expected)
    along = measure_whole(earlier + error, earlier)
    # A part of a tensor is its own projection on the whole.
    off_a_part = abs(float(error @ earlier / (error @ error)) - 1)
    return along.offset > 0 and along.is_factor(PURE_FACTOR), off_a_part


def _decay(failure: Failure, before: Tensor) -> float:
    """The share of the parameter's own value that makes up the whole error, if one does."""
    before = before.to(failure.expected)
    along = measure_whole(before + (failure.actual - failure.expected), before)
    fits = along.is_factor(FACTOR_DOMINANCE) and along.residual <= failure.result.verdict.allowed
    return along.offset if fits and before.numel() >= FEW_ELEMENTS else 0.0


def _differing_replicas(finding: Finding, failure: Failure) -> Finding | None:
    result = failure.result
    replicas = failure.full.replicas if failure.full else ()
    if len(replicas) < 2:
        return None
    gap = max(measure_whole(replica.tensor, replicas[0].tensor).error for replica in replicas[1:])
    if not result.unequal_replicas and gap <= result.verdict.allowed:
        return None
    groups = " and ".join(name_ranks(replica.ranks) for replica in replicas[:2])
    detail = f"{groups} hold different values" + (", as do others" if replicas[2:] else "")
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


def _if_pooled_rightly(failure: Failure) -> str:
    assert failure.full is not None
    replicas = failure.full.replicas
    total = torch.zeros_like(failure.expected)
    for replica in replicas:
        total += replica.tensor.to(total)
    # Each part is rounded as the whole would be.
    close = min(len(replicas) * failure.result.verdict.allowed, failure.distance.error / MARGIN)
    for word, count in (("sum", 1), ("mean", len(replicas))):
        if measure_whole(total / count, failure.expected).error <= close:
            return f". Their {word} is right, so all-reduce it over those ranks"
    return ""


def _rounded_to(failure: Failure) -> torch.dtype | None:
    """A lower precision that holds the ranks' values exactly, and can explain their error."""
    if (
        failure.value.dtype not in (torch.float32, torch.float64)
        or failure.value.numel() < FEW_ELEMENTS
    ):
        return None
    size = norm(failure.value)
    for dtype in (torch.bfloat16, torch.float16):
        fits = torch.equal(failure.value.to(dtype).to(failure.value.dtype), failure.value)
        if (
            fits
            and failure.distance.error <= eps(dtype) * size
            and not failure.distance.is_factor(FACTOR_DOMINANCE)
        ):
            return dtype
    return None


def _is_scaled(failure: Failure) -> bool:
    distance = failure.distance
    within_noise = distance.residual <= failure.result.verdict.allowed * max(1, 1 + distance.offset)
    return distance.is_factor(CLEAR_FACTOR) or (
        within_noise and distance.is_factor(FACTOR_DOMINANCE)
    )


def _scaled(finding: Finding, factor: float, distance: Distance, evidence: Evidence) -> Finding:
    digits = max(4, 2 - math.floor(math.log10(abs(factor - 1))))
    detail = f"it is {factor:.{digits}g} times the reference's"
    meaning = _meaning(factor, distance.residual / distance.size, evidence)
    detail += f", which is {meaning}" if meaning else ""
    return replace(finding, cause="scaled", factor=factor, detail=detail)


def _meaning(factor: float, spread: float, evidence: Evidence) -> str:
    layout = evidence.layout
    counts = {f"the size of axis {axis!r}": size for axis, size in layout.axes.items()}
    counts["the number of micro-batches"] = evidence.micro_batches
    if layout.dp_size not in layout.axes.values():
        counts["the number of data ranks"] = layout.dp_size
    if layout.world_size not in counts.values():
        counts["the world size"] = layout.world_size
    close = min(max(spread, 1e-4), 0.05)
    return " or ".join(
        f"{prefix}{name}"
        for name, count in counts.items()
        for prefix, value in (("", count), ("one over ", 1 / count))
        if count > 1 and math.isclose(factor, value, rel_tol=close)
    )


def if_small_and_scaled(
    finding: Finding, failure: Failure, shared: Sequence[float], evidence: Evidence
) -> Finding:
    distance = failure.distance
    factor = 1 + failure.distance.offset
    if failure.expected.numel() >= FEW_ELEMENTS or not distance.is_factor(CLEAR_FACTOR):
        return finding
    close = min(failure.result.verdict.allowed / distance.size, abs(distance.offset) / 3)
    if _meaning(factor, close, evidence) or any(abs(factor - f) <= close * abs(f) for f in shared):
        return _scaled(finding, factor, distance, evidence)
    return finding
