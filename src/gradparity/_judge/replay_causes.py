"""The causes that are shown by making the same mistake in a replay of the reference."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.assemble import take
from gradparity._judge.case import Case, Clues, Mistake
from gradparity._judge.distance import measure, sketch
from gradparity._judge.noise import Tensors
from gradparity._judge.verdict import FEW_ELEMENTS, MARGIN
from gradparity._mesh import Layout
from gradparity._wording import name_ranks

# Rounding the same values in the same way gives the same error, not merely one of its size.
_SAME_ROUNDING = 0.3
_LARGEST_ROUNDING = 0.5


def could_be_local(case: Case) -> bool:
    """A single value that is a multiple of the mean needs no replay to rule this out."""
    return case.result.copies > 1 or not case.distance.is_factor(20)


def if_not_reduced(
    finding: Finding, case: Case, dp_rank: int, own: Tensors, layout: Layout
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


def is_reproduced(case: Case, mistake: Mistake) -> bool:
    if case.result.name not in mistake.result:
        return False
    distance = measure(case.got, mistake.result[case.result.name])
    close = case.result.verdict.allowed * max(1, distance.size / (case.distance.size or 1.0))
    return distance.error <= min(close, case.distance.error / MARGIN)


def lower_precision(cases: Callable[[], Iterator[Case]], clues: Clues) -> dict[str, str]:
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
