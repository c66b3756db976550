"""Names the cause of each failure from evidence, or says that none fits. Runs only on failure."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradparity._base.findings import Finding
from gradparity._base.mesh import Layout
from gradparity._base.wording import name_dtype, name_ranks
from gradparity._judge.assemble import Whole, take
from gradparity._judge.compare import Result, copies_of
from gradparity._judge.distance import Distance, measure, norm, sketch
from gradparity._judge.noise import Tensors
from gradparity._judge.places import locate, shard_factors
from gradparity._judge.verdict import FACTOR_DOMINANCE, FEW_ELEMENTS, MARGIN, eps

# Rounding the same values in the same way gives the same error, not merely one of its size.
_SAME_ROUNDING = 0.3
_LARGEST_ROUNDING = 0.5


@dataclass(frozen=True)
class Clues:
    """What is known about a stage besides its tensors. The replays run only if they are needed."""

    layout: Layout
    micro_batches: int = 1
    before: Tensors | None = None
    """Where the stage started, if it is its change that should be explained."""
    own_gradients: Callable[[], Iterable[Tensors]] = tuple
    """For each data rank, the gradients of its batch alone."""
    lower_precisions: Callable[[], Iterable[tuple[str, Tensors]]] = tuple
    """The stage's result in precisions that were not declared, each with its description."""
    factors: Sequence[float] = field(default_factory=tuple)
    """Factors found elsewhere, which make one credible in a tensor too small to show it."""


@dataclass(frozen=True)
class _Case:
    result: Result
    whole: Whole | None
    value: Tensor
    got: Tensor
    want: Tensor
    distance: Distance


def diagnose(
    stage: str,
    step: int,
    failed: Sequence[Result],
    got: Mapping[str, Whole],
    want: Tensors,
    clues: Clues,
) -> list[Finding]:
    def cases(causes: Iterable[str]) -> Iterator[_Case]:
        """Builds each case anew, so that only one failing tensor is in memory at a time."""
        for result in failed:
            if not result.problem and found[result.name].cause in causes:
                yield _case(result, got.get(result.name), want[result.name], clues)

    found = {r.name: _unexplained(stage, step, r, got.get(r.name), clues.layout) for r in failed}
    for case in cases({"unknown"}):
        found[case.result.name] = _from_values(found[case.result.name], case, clues)
    open_causes = {"unknown", "localized", "replicas_differ", "scaled"}
    if any(_could_be_local(case) for case in cases(open_causes)):
        for dp_rank, own in enumerate(clues.own_gradients()):
            for case in cases({*open_causes, "not_reduced"}):
                name = case.result.name
                found[name] = _if_not_reduced(found[name], case, dp_rank, own, clues.layout)
    for name, detail in _lower_precision(lambda: cases({"unknown", "localized"}), clues).items():
        found[name] = replace(found[name], cause="precision", detail=detail)
    shared = [*clues.factors, *(f.factor for f in found.values() if f.factor is not None)]
    for case in cases({"unknown"}):
        found[case.result.name] = _if_small_and_scaled(found[case.result.name], case, shared, clues)
    return list(found.values())


def _unexplained(
    stage: str, step: int, result: Result, whole: Whole | None, layout: Layout
) -> Finding:
    ranks = whole.ranks if whole else tuple(range(layout.world_size))
    if whole and whole.copies:
        ranks = whole.copies[result.copy].ranks or ranks
    error, tolerance = result.verdict.error, result.verdict.tolerance
    return Finding(
        stage, step, result.name, ranks, error, tolerance, "unknown", None, result.problem
    )


def _case(result: Result, whole: Whole | None, want: Tensor, clues: Clues) -> _Case:
    got = value = copies_of(whole, want)[result.copy].to(want.device)
    if clues.before is not None:
        work = torch.promote_types(want.dtype, torch.float32)
        before = clues.before[result.name].to(want.device, work)
        got, want = got - before, want - before
    return _Case(result, whole, value, got, want, measure(got, want))


def _from_values(finding: Finding, case: _Case, clues: Clues) -> Finding:
    """The causes that the tensor shows by itself."""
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
    return replace(finding, detail=by_shard)


def _differing_copies(finding: Finding, case: _Case) -> Finding | None:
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


def _rounded_to(case: _Case) -> torch.dtype | None:
    """A lower precision that holds the ranks' values exactly, and can explain their error."""
    if case.value.dtype not in (torch.float32, torch.float64) or case.value.numel() < FEW_ELEMENTS:
        return None
    size = norm(case.value)
    for dtype in (torch.bfloat16, torch.float16):
        fits = torch.equal(case.value.to(dtype).to(case.value.dtype), case.value)
        if fits and case.distance.error <= eps(dtype) * size and not case.distance.is_factor(3):
            return dtype
    return None


def _is_scaled(case: _Case) -> bool:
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


def _if_small_and_scaled(
    finding: Finding, case: _Case, shared: Sequence[float], clues: Clues
) -> Finding:
    distance, factor = case.distance, 1 + case.distance.offset
    if case.want.numel() >= FEW_ELEMENTS or not distance.is_factor(20):
        return finding
    close = min(case.result.verdict.allowed / distance.size, abs(distance.offset) / 3)
    if _meaning(factor, close, clues) or any(abs(factor - f) <= close * abs(f) for f in shared):
        return _scaled(finding, factor, distance, clues)
    return finding


def _could_be_local(case: _Case) -> bool:
    """A single value that is a multiple of the mean needs no replay to rule this out."""
    return case.result.copies > 1 or not case.distance.is_factor(20)


def _if_not_reduced(
    finding: Finding, case: _Case, dp_rank: int, own: Tensors, layout: Layout
) -> Finding:
    if case.whole is None or finding.name not in own or not case.distance.size:
        return finding
    local, ranks = own[finding.name], set()
    close = max(case.result.verdict.allowed / case.distance.size, 1e-5)
    for rank, piece in case.whole.pieces:
        if layout.dp_rank(rank) != dp_rank or piece.data is None or not piece.data.numel():
            continue
        to_own = measure(piece.data.flatten(), take(local, piece))
        to_mean = measure(piece.data.flatten(), take(case.want, piece))
        # A rank may have divided its gradient for a sum that never came.
        gap = min(abs(1 + to_own.offset - f) for f in (1, 1 / layout.dp_size)) * to_own.size
        error = math.hypot(gap, to_own.residual)
        if to_own.size and error <= close * to_own.size and 3 * error < to_mean.error:
            only_a_factor = to_mean.is_factor(20) and case.result.copies == 1
            ranks |= set() if only_a_factor else {rank}
    if not ranks:
        return finding
    ranks |= set(finding.ranks if finding.cause == "not_reduced" else ())
    detail = f"on {name_ranks(sorted(ranks))} it is the gradient of the rank's own batch alone"
    return replace(
        finding, cause="not_reduced", factor=None, detail=detail, ranks=(*sorted(ranks),)
    )


def _lower_precision(cases: Callable[[], Iterator[_Case]], clues: Clues) -> dict[str, str]:
    """The tensors whose error is the one that some undeclared precision gives."""
    errors = {
        case.result.name: sketch(case.got, case.want)
        for case in cases()
        if case.distance.error < _LARGEST_ROUNDING * case.distance.size
    }
    best, explained = _SAME_ROUNDING, {}
    for description, result in clues.lower_precisions() if errors else ():
        models = {
            case.result.name: sketch(result[case.result.name], case.want)
            for case in cases()
            if case.result.name in result
        }
        fits = [_likeness(errors[n], models[n]) for n in errors if n in models]
        if fits and (fit := statistics.median(fits)) > best:
            best = fit
            explained = {
                case.result.name: f"the error is what {description} gives"
                for case in cases()
                if case.result.name in models
                and case.distance.error <= MARGIN * float(models[case.result.name].norm())
            }
        if best > 0.99:
            break
    return explained


def _likeness(left: Tensor, right: Tensor) -> float:
    """1 for equal vectors, and near 0 for those that differ in direction or in length."""
    if left.count_nonzero() < 2 * FEW_ELEMENTS:
        return 0.0
    return float(left @ right / max(left @ left, right @ right))
