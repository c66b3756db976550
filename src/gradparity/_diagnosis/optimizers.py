"""The causes that the optimizers' own settings and state show."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gradparity._findings import Finding
from gradparity._tolerance.optimizers import Difference

_SAME_FACTOR = 1e-3
_UNEXPLAINED = ("unknown", "localized")
# These say more than that the state differs, which is then only what follows from them.
_PRIOR = ("missing", "unexpected", "non_finite", "replicas_differ", "weight_decay", "precision")


def with_optimizer_causes(
    findings: Sequence[Finding], differences: Sequence[tuple[int, str, Difference]], step: int
) -> list[Finding]:
    """Explains the updates that failed, and adds those whose values were too coarse to fail."""
    found = {finding.name: finding for finding in findings}
    by_name: dict[str, list[tuple[int, Difference]]] = {}
    for rank, name, difference in differences:
        by_name.setdefault(name, []).append((rank, difference))
    for name, by_rank in by_name.items():
        ranks = tuple(sorted({rank for rank, _ in by_rank}))
        finding = found.get(name) or Finding("update", step, name, ranks, math.inf, 0.0, "unknown")
        first_rank = [difference for rank, difference in by_rank if rank == ranks[0]]
        lost = [d for d in first_rank if not d.is_setting and _is_lost(d)]
        settings = [difference for _, difference in by_rank if difference.is_setting]
        # An optimizer that starts afresh has lost its learning rate too. The lost state says more.
        if lost or not settings:
            found[name] = _by_state(finding, lost or first_rank)
        else:
            # Several ranks may report one setting. The first one's values are kept.
            by_key = {difference.key: difference for difference in reversed(settings)}
            found[name] = _by_settings(finding, list(reversed(by_key.values())))
    return list(found.values())


def _is_lost(difference: Difference) -> bool:
    """Whether the ranks' state is absent, or has seen another number of steps."""
    return difference.actual is None or difference.key == "step"


def _by_settings(finding: Finding, settings: Sequence[Difference]) -> Finding:
    sides = ", ".join(_both_sides(difference, difference.key) for difference in settings)
    if finding.cause not in _UNEXPLAINED:
        return replace(finding, detail=f"{finding.detail}; {sides}")
    keys = [difference.key for difference in settings]
    first = settings[0]
    if keys == ["lr"] and first.expected:
        return replace(finding, cause="scaled", factor=first.actual / first.expected, detail=sides)
    cause = "weight_decay" if keys == ["weight_decay"] else "hyperparameter"
    return replace(finding, cause=cause, detail=sides)


def _by_state(finding: Finding, differences: Sequence[Difference]) -> Finding:
    first = differences[0]
    if first.actual is None:
        detail = f"the ranks' optimizer has no state for it, where {first.key} should be"
    elif first.key == "step":
        detail = _both_sides(first, "its step count")
    elif not first.actual:
        detail = f"its {first.key} is zero on the ranks"
    elif not math.isfinite(first.actual):
        detail = f"its {first.key} is not finite on the ranks"
    else:
        detail = f"its {first.key} is off by {first.error:.3g} of its size"
    is_lost = _is_lost(first)
    if finding.cause in _PRIOR or (finding.cause == "scaled" and not is_lost):
        return finding
    # The first state comes from the gradients alone, so the optimizer was given other ones.
    if finding.step == 0 and not is_lost and first.actual and math.isfinite(first.actual):
        if (factor := _factor_on_gradient(differences)) is not None:
            detail = f"the optimizer got {factor:.4g} times the gradient, as its {first.key} shows"
            return replace(finding, cause="scaled", factor=factor, detail=detail)
        return replace(finding, cause="unknown", detail=f"after the step, {detail}")
    return replace(finding, cause="optimizer_state", factor=None, detail=detail)


def _factor_on_gradient(differences: Sequence[Difference]) -> float | None:
    """The factor by which the optimizer's gradient was off, if its moments agree on one.

    After one step, a first moment carries that factor, and a second moment its square.
    """
    if not all(d.actual and d.expected for d in differences):
        return None
    ratios = [difference.actual / difference.expected for difference in differences]
    # A tensor's error is the gap between the two norms only if it points the same way.
    is_parallel = math.isclose(differences[0].error, abs(ratios[0] - 1), rel_tol=_SAME_FACTOR)
    is_square = len(ratios) > 1 and math.isclose(ratios[1], ratios[0] ** 2, rel_tol=_SAME_FACTOR)
    return float(ratios[0]) if is_parallel and is_square else None


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _both_sides(difference: Difference, what: str) -> str:
    actual = _shown(difference.actual)
    expected = _shown(difference.expected)
    return f"{what} is {actual} on the ranks and {expected} in the reference"
