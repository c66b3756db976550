"""Names the cause of each failure from evidence, or says that none fits. Runs only on failure."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from torch import Tensor

from gradparity._diagnosis.failure import Evidence, Mistake, TensorFailure, make_failure
from gradparity._diagnosis.patterns import (
    CLEAR_FACTOR,
    from_values,
    if_small_and_scaled,
    unless_localized,
)
from gradparity._findings import Finding
from gradparity._mesh import Layout
from gradparity._shards.assemble import FullTensor
from gradparity._shards.shard import take
from gradparity._tolerance.compare import FEW_ELEMENTS, MARGIN, Result
from gradparity._tolerance.distance import Distance, measure_whole, sketch
from gradparity._tolerance.noise import Tensors
from gradparity._wording import name_ranks

# Rounding the same values in the same way gives the same error, not merely one of its size.
SAME_ROUNDING = 0.3
_LARGEST_ROUNDING = 0.5
_SAMPLE = 15

# The causes that better evidence from a replay may still replace.
_VAGUE = ("unknown", "localized")
_MAYBE_NOT_REDUCED = (*_VAGUE, "replicas_differ", "scaled")


def diagnose(
    stage: str,
    step: int,
    failed: Sequence[Result],
    actual: Mapping[str, FullTensor],
    expected: Tensors,
    evidence: Evidence,
) -> list[Finding]:
    """A finding for each failed result. A replay runs only if it could still explain one."""
    layout = evidence.layout
    found = {r.name: _unexplained(stage, step, r, actual.get(r.name), layout) for r in failed}
    distances: dict[str, Distance] = {}

    def failures(*causes: str) -> Iterator[TensorFailure]:
        """Those that have one of `causes` now. Each is built anew, to hold only one in memory."""
        for result in failed:
            name = result.name
            if not result.problem and found[name].cause in causes:
                known = distances.get(name)
                failure = make_failure(result, actual.get(name), expected[name], evidence, known)
                distances[name] = failure.distance
                yield failure

    # What the values alone show.
    for failure in failures("unknown"):
        found[failure.name] = from_values(found[failure.name], failure, evidence)

    # Gradients that are those of one rank's batch.
    if any(_could_be_local(failure) for failure in failures(*_MAYBE_NOT_REDUCED)):
        dp_rank = 0  # `enumerate` would keep one rank's gradients alive during the next pass.
        for rank_grads in evidence.rank_gradients():
            for failure in failures(*_MAYBE_NOT_REDUCED, "not_reduced"):
                name = failure.name
                found[name] = _if_not_reduced(found[name], failure, dp_rank, rank_grads, layout)
            dp_rank += 1  # noqa: SIM113
            del rank_grads

    # Mistakes that the reference makes on purpose. Asking for the next one runs its replay.
    mistakes = iter(evidence.mistakes())
    while any(failures(*_VAGUE)):
        mistake = next(mistakes, None)
        if mistake is None:
            break
        for failure in failures(*_VAGUE):
            if _is_reproduced(failure, mistake):
                name = failure.name
                found[name] = replace(found[name], cause=mistake.cause, detail=mistake.detail)
        del mistake

    # Precisions that were not declared.
    for name, detail in _by_lower_precision(lambda: failures(*_VAGUE), evidence).items():
        found[name] = replace(found[name], cause="precision", detail=detail)

    # Tensors that are too small to show a factor by themselves.
    factors = [*evidence.factors, *(f.factor for f in found.values() if f.factor is not None)]
    for failure in failures("unknown"):
        found[failure.name] = if_small_and_scaled(found[failure.name], failure, factors, evidence)

    # If some tensor is wrong throughout, an error in a part of another may only follow from that.
    if any(finding.cause == "unknown" for finding in found.values()):
        return list(map(unless_localized, found.values()))
    return list(found.values())


def _unexplained(
    stage: str, step: int, result: Result, full: FullTensor | None, layout: Layout
) -> Finding:
    ranks = full.ranks if full else tuple(range(layout.world_size))
    if full and full.replicas:
        ranks = full.replicas[result.replica].ranks or ranks
    error = result.verdict.error
    tolerance = result.verdict.tolerance
    return Finding(
        stage, step, result.name, ranks, error, tolerance, "unknown", None, result.problem
    )


def _could_be_local(failure: TensorFailure) -> bool:
    """Whether it may be one rank's gradient. Not if all ranks hold one multiple of the mean."""
    return failure.result.replicas > 1 or not failure.distance.is_factor(CLEAR_FACTOR)


def _if_not_reduced(
    finding: Finding, failure: TensorFailure, dp_rank: int, rank_grads: Tensors, layout: Layout
) -> Finding:
    """Names `not_reduced` where a rank holds `rank_grads`, the gradient of its batch alone."""
    if failure.full is None or finding.name not in rank_grads or not failure.distance.size:
        return finding
    local = rank_grads[finding.name]
    ranks = set()
    close = max(failure.allowed / failure.distance.size, 1e-5)
    for rank, shard in failure.full.shards:
        if layout.dp_rank(rank) != dp_rank or shard.data is None or not shard.data.numel():
            continue
        to_local = measure_whole(shard.data.flatten(), take(local, shard))
        # A rank may have divided its gradient for a sum that never came.
        gap = min(abs(1 + to_local.offset - f) for f in (1, 1 / layout.dp_size)) * to_local.size
        error = math.hypot(gap, to_local.residual)
        if not to_local.size or not error <= close * to_local.size:
            continue
        to_mean = measure_whole(shard.data.flatten(), take(failure.expected, shard))
        only_a_factor = to_mean.is_factor(CLEAR_FACTOR) and failure.result.replicas == 1
        if 3 * error < to_mean.error and not only_a_factor:
            ranks.add(rank)
    if not ranks:
        return finding
    if finding.cause == "not_reduced":  # on the ranks of an earlier data rank
        ranks.update(finding.ranks)
    detail = f"on {name_ranks(sorted(ranks))} it is the gradient of the rank's own batch alone"
    return replace(
        finding, cause="not_reduced", factor=None, detail=detail, ranks=tuple(sorted(ranks))
    )


def _is_reproduced(failure: TensorFailure, mistake: Mistake) -> bool:
    """Whether the mistake gives the ranks' value, and comes far nearer than the reference."""
    if failure.name not in mistake.result:
        return False
    distance = measure_whole(failure.actual, mistake.result[failure.name])
    close = failure.allowed * max(1, distance.size / (failure.distance.size or 1.0))
    return distance.error <= min(close, failure.distance.error / MARGIN)


def _by_lower_precision(
    failures: Callable[[], Iterator[TensorFailure]], evidence: Evidence
) -> dict[str, str]:
    """A detail for each tensor whose error is the one that some undeclared precision gives."""
    candidates = (f for f in failures() if f.distance.error < _LARGEST_ROUNDING * f.distance.size)
    # Only a few are sampled, since each costs a sketch for every precision that is tried.
    few = islice((f for f in candidates if f.expected.numel() >= 2 * FEW_ELEMENTS), _SAMPLE)
    sample = [(f.name, sketch(f.actual, f.expected), f.expected) for f in few]
    if not sample:
        return {}
    best = SAME_ROUNDING
    explained = {}
    for description, rounded in evidence.lower_precisions():
        fits = [
            likeness(error, sketch(rounded[name], expected))
            for name, error, expected in sample
            if name in rounded
        ]
        fit = statistics.median(fits) if fits else 0.0
        if fit > best:
            best = fit
            detail = f"the error is what {description} gives"
            explained = {f.name: detail for f in failures() if _is_within_rounding(f, rounded)}
        del rounded  # before the next replay runs
        if best > 0.99:
            break
    return explained


def _is_within_rounding(failure: TensorFailure, rounded: Tensors) -> bool:
    if failure.name not in rounded:
        return False
    rounding = measure_whole(rounded[failure.name], failure.expected)
    return failure.distance.error <= MARGIN * rounding.error


def likeness(left: Tensor, right: Tensor) -> float:
    """1 for equal vectors, and near 0 for those that differ in direction or in length."""
    if left.count_nonzero() < 2 * FEW_ELEMENTS:
        return 0.0
    return float(left @ right / max(left @ left, right @ right))
