"""The causes that a tensor's own values show."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.case import Case, Clues
from gradparity._judge.distance import Distance, measure, norm
from gradparity._judge.places import locate, shard_factors
from gradparity._judge.verdict import FACTOR_DOMINANCE, FEW_ELEMENTS, eps
from gradparity._wording import name_dtype, name_ranks


def from_values(finding: Finding, case: Case, clues: Clues) -> Finding:
    distance, pieces = case.distance, case.whole.pieces if case.whole else ()
    what = "change" if clues.before is not None else "value"
    if math.isinf(distance.error) and not case.value.isfinite().all():
        count = int((~case.value.isfinite()).sum())
        return replace(
            finding, cause="non_finite", detail=f"{count} of its elements are not finite"
        )
    if differing := _differing_copies(finding, case):
        return differing
    if distance.size and not case.got.any():
        return replace(
            finding, cause="missing", detail=f"its {what} is absent or zero on the ranks"
        )
    if not distance.size:
        detail = f"its {what} is absent or zero in the reference only"
        return replace(finding, cause="unexpected", detail=detail)
    if dtype := _rounded_to(case):
        return replace(finding, cause="precision", detail=f"it was rounded to {name_dtype(dtype)}")
    by_shard = shard_factors(case.got, case.want, pieces)
    if case.want.numel() >= FEW_ELEMENTS and _is_scaled(case):
        scaled = _scaled(finding, 1 + distance.offset, distance, clues)
        return replace(scaled, detail=f"{scaled.detail}; {by_shard}") if by_shard else scaled
    if place := locate(case.got, case.want, pieces, case.result.verdict):
        return replace(finding, cause="localized", detail=place[0], ranks=place[1] or finding.ranks)
    if clues.before is not None and (decay := _decay(case, clues.before[finding.name])):
        side = "more" if decay < 0 else "less"
        detail = f"the ranks shrink it by {abs(decay):.3g} of its value {side} than the reference"
        return replace(finding, cause="weight_decay", detail=detail)
    return replace(finding, detail=by_shard)


def _decay(case: Case, before: Tensor) -> float:
    """The share of the parameter's own value that makes up the whole error, if one does."""
    before = before.to(case.want)
    along = measure(before + (case.got - case.want), before)
    fits = along.is_factor(FACTOR_DOMINANCE) and along.residual <= case.result.verdict.allowed
    return along.offset if fits and before.numel() >= FEW_ELEMENTS else 0.0


def _differing_copies(finding: Finding, case: Case) -> Finding | None:
    result, copies = case.result, case.whole.copies if case.whole else ()
    if len(copies) < 2:
        return None
    gap = max(measure(copy.tensor, copies[0].tensor).error for copy in copies[1:])
    if not result.unequal_replicas and gap <= result.verdict.allowed:
        return None
    groups = " and ".join(name_ranks(copy.ranks) for copy in copies[:2])
    finding = replace(
        finding,
        cause="replicas_differ",
        detail=f"{groups} hold different values" + (", as do others" if copies[2:] else ""),
        ranks=result.unequal_replicas or tuple(sorted({r for c in copies for r in c.ranks})),
    )
    if not result.verdict.passed:
        return finding
    # Each copy is close enough to the reference, but replicas must be equal to the bit.
    size = norm(copies[0].tensor)
    return replace(finding, error=gap / (size or 1.0), tolerance=0.0)


def _rounded_to(case: Case) -> torch.dtype | None:
    """A lower precision that holds the ranks' values exactly, and can explain their error."""
    if case.value.dtype not in (torch.float32, torch.float64) or case.value.numel() < FEW_ELEMENTS:
        return None
    size = norm(case.value)
    for dtype in (torch.bfloat16, torch.float16):
        fits = torch.equal(case.value.to(dtype).to(case.value.dtype), case.value)
        if fits and case.distance.error <= eps(dtype) * size and not case.distance.is_factor(3):
            return dtype
    return None


def _is_scaled(case: Case) -> bool:
    distance = case.distance
    within_noise = distance.residual <= case.result.verdict.allowed * max(1, 1 + distance.offset)
    return distance.is_factor(20) or (within_noise and distance.is_factor(FACTOR_DOMINANCE))


def _scaled(finding: Finding, factor: float, distance: Distance, clues: Clues) -> Finding:
    digits = max(4, 2 - math.floor(math.log10(abs(factor - 1))))
    detail = f"it is {factor:.{digits}g} times the reference's"
    meaning = _meaning(factor, distance.residual / distance.size, clues)
    detail += f", which is {meaning}" if meaning else ""
    return replace(finding, cause="scaled", factor=factor, detail=detail)


def _meaning(factor: float, spread: float, clues: Clues) -> str:
    layout = clues.layout
    counts = {f"the size of axis {axis!r}": size for axis, size in layout.axes.items()}
    counts["the number of micro-batches"] = clues.micro_batches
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
    finding: Finding, case: Case, shared: Sequence[float], clues: Clues
) -> Finding:
    distance, factor = case.distance, 1 + case.distance.offset
    if case.want.numel() >= FEW_ELEMENTS or not distance.is_factor(20):
        return finding
    close = min(case.result.verdict.allowed / distance.size, abs(distance.offset) / 3)
    if _meaning(factor, close, clues) or any(abs(factor - f) <= close * abs(f) for f in shared):
        return _scaled(finding, factor, distance, clues)
    return finding
