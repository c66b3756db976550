"""Names the cause of each failure from evidence, or says that none fits. Runs only on failure."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from torch import Tensor

from gradparity._diagnosis.failure import Evidence, Failure, Mistake, make_failure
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


def diagnose(
    stage: str,
    step: int,
    failed: Sequence[Result],
    actual: Mapping[str, FullTensor],
    expected: Tensors,
    evidence: Evidence,
) -> list[Finding]:
    distances: dict[str, Distance] = {}

    def failures(causes: Iterable[str]) -> Iterator[Failure]:
        """Builds each anew, so that only one failing tensor is in memory at a time."""
        for result in failed:
            if not result.problem and found[result.name].cause in causes:
                name = result.name
                full = actual.get(name)
                known = distances.get(name)
                failure = make_failure(result, full, expected[name], evidence, known)
                distances[name] = failure.distance
                yield failure

    found = {
        r.name: _unexplained(stage, step, r, actual.get(r.name), evidence.layout) for r in failed
    }
    for failure in failures({"unknown"}):
        found[failure.result.name] = from_values(found[failure.result.name], failure, evidence)
    open_causes = {"unknown", "localized", "replicas_differ", "scaled"}
    if any(could_be_local(failure) for failure in failures(open_causes)):
        dp_rank = 0  # Each set of gradients is dropped before the pass for the next one runs.
        for own in evidence.own_gradients():
            for failure in failures({*open_causes, "not_reduced"}):
                name = failure.result.name
                found[name] = if_not_reduced(found[name], failure, dp_rank, own, evidence.layout)
            dp_rank += 1  # noqa: SIM113
            del own
    mistakes = iter(evidence.mistakes())
    while any(failures({"unknown", "localized"})) and (mistake := next(mistakes, None)):
        for failure in failures({"unknown", "localized"}):
            if is_reproduced(failure, mistake):
                name = failure.result.name
                found[name] = replace(found[name], cause=mistake.cause, detail=mistake.detail)
        del mistake
    for name, detail in lower_precision(
        lambda: failures({"unknown", "localized"}), evidence
    ).items():
        found[name] = replace(found[name], cause="precision", detail=detail)
    shared = [*evidence.factors, *(f.factor for f in found.values() if f.factor is not None)]
    for failure in failures({"unknown"}):
        found[failure.result.name] = if_small_and_scaled(
            found[failure.result.name], failure, shared, evidence
        )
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


# Rounding the same values in the same way gives the same error, not merely one of its size.
SAME_ROUNDING = 0.3
_LARGEST_ROUNDING = 0.5
_SAMPLE = 15


def could_be_local(failure: Failure) -> bool:
    """A single value that is a multiple of the mean needs no replay to rule this out."""
    return failure.result.replicas > 1 or not failure.distance.is_factor(CLEAR_FACTOR)


def if_not_reduced(
    finding: Finding, failure: Failure, dp_rank: int, own: Tensors, layout: Layout
) -> Finding:
    if failure.full is None or finding.name not in own or not failure.distance.size:
        return finding
    local = own[finding.name]
    ranks = set()
    close = max(failure.result.verdict.allowed / failure.distance.size, 1e-5)
    for rank, shard in failure.full.shards:
        if layout.dp_rank(rank) != dp_rank or shard.data is None or not shard.data.numel():
            continue
        to_own = measure_whole(shard.data.flatten(), take(local, shard))
        # A rank may have divided its gradient for a sum that never came.
        gap = min(abs(1 + to_own.offset - f) for f in (1, 1 / layout.dp_size)) * to_own.size
        error = math.hypot(gap, to_own.residual)
        if not to_own.size or not error <= close * to_own.size:
            continue
        to_mean = measure_whole(shard.data.flatten(), take(failure.expected, shard))
        if 3 * error < to_mean.error:
            only_a_factor = to_mean.is_factor(CLEAR_FACTOR) and failure.result.replicas == 1
            ranks |= set() if only_a_factor else {rank}
    if not ranks:
        return finding
    ranks |= set(finding.ranks if finding.cause == "not_reduced" else ())
    detail = f"on {name_ranks(sorted(ranks))} it is the gradient of the rank's own batch alone"
    return replace(
        finding, cause="not_reduced", factor=None, detail=detail, ranks=(*sorted(ranks),)
    )


def is_reproduced(failure: Failure, mistake: Mistake) -> bool:
    if failure.result.name not in mistake.result:
        return False
    distance = measure_whole(failure.actual, mistake.result[failure.result.name])
    close = failure.result.verdict.allowed * max(1, distance.size / (failure.distance.size or 1.0))
    return distance.error <= min(close, failure.distance.error / MARGIN)


def lower_precision(
    failures: Callable[[], Iterator[Failure]], evidence: Evidence
) -> dict[str, str]:
    """The tensors whose error is the one that some undeclared precision gives."""
    candidates = (f for f in failures() if f.distance.error < _LARGEST_ROUNDING * f.distance.size)
    # A few speak for all, and each would cost a sketch for every precision that is tried.
    few = islice((f for f in candidates if f.expected.numel() >= 2 * FEW_ELEMENTS), _SAMPLE)
    sample = [(f.result.name, sketch(f.actual, f.expected), f.expected) for f in few]
    if not sample:
        return {}
    best = SAME_ROUNDING
    explained = {}
    for description, result in evidence.lower_precisions():
        fits = [likeness(error, sketch(result[n], own)) for n, error, own in sample if n in result]
        if fits and (fit := statistics.median(fits)) > best:
            best = fit
            explained = {
                failure.result.name: f"the error is what {description} gives"
                for failure in failures()
                if failure.result.name in result
                and failure.distance.error
                <= MARGIN * measure_whole(result[failure.result.name], failure.expected).error
            }
        del result
        if best > 0.99:
            break
    return explained


def likeness(left: Tensor, right: Tensor) -> float:
    """1 for equal vectors, and near 0 for those that differ in direction or in length."""
    if left.count_nonzero() < 2 * FEW_ELEMENTS:
        return 0.0
    return float(left @ right / max(left @ left, right @ right))
