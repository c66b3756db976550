"""Holds the ranks' gradients to those of one replay, for both calls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradparity._checker.plan import Check
from gradparity._checker.replay import StepReplay
from gradparity._reference.passes import Pass
from gradparity._shards.assemble import Gathered
from gradparity._tolerance.compare import Result, compare, eps
from gradparity._tolerance.noise import Noise
from gradparity._tolerance.values import ValueTolerance, resolution_of

# Means over micro-batches are taken in float64 on both sides, but in another order.
_SAME_SUM = 1e-12
_BLUNT = 0.25


def value_rule(replay: StepReplay, noise: Noise) -> ValueTolerance:
    return ValueTolerance(
        noise,
        replay.coarsest_eps,
        replay.check.tolerances,
        replay.computed_eps,
        reference_eps=eps(replay.reference_dtype),
    )


def judge_grads(
    replay: StepReplay,
    noise: Noise,
    expected: Mapping[str, Tensor],
    actual: Gathered,
    is_same: bool,
) -> list[Result]:
    """`is_same` says that the ranks' forward is the reference's to the bit."""
    rule = value_rule(replay, noise)
    results = compare(actual, expected, rule)
    _measure_what_could_hide(replay, expected, results)
    return _sharpened(results, actual, rule, replay) if is_same else results


def _measure_what_could_hide(
    replay: StepReplay, expected: Mapping[str, Tensor], results: Sequence[Result]
) -> None:
    """Equal gradients need no noise measured, and yet a fault within that noise would have passed.

    In half precision that is far more than the first bound, so one pass of the first step shows it.
    """
    card = replay.check.card
    if eps(replay.reference_dtype) <= eps(torch.float32) or not all(r.passed for r in results):
        return
    names = [r.name for r in results if r.verdict.resolution and r.name not in card.could_hide]
    noise = Noise({name: expected[name] for name in names}, replay.replays())
    for name in names:
        card.could_hide[name] = resolution_of(noise, name, replay.reference_dtype)


def has_same_forward(replay: StepReplay, done: Pass, losses: Mapping[int, float]) -> bool:
    if replay.runs_other_kernels or replay.check.plan.precision.compute is not None:
        return False
    dp_rank = replay.check.layout.dp_rank
    same = [
        math.isclose(done.ends[dp_rank(r)].loss, loss, rel_tol=_SAME_SUM)
        for r, loss in losses.items()
    ]
    return bool(same) and all(same) and eps(done.ends[0].loss_dtype) <= eps(torch.float32)


def _sharpened(
    results: Sequence[Result], actual: Gathered, rule: ValueTolerance, replay: StepReplay
) -> list[Result]:
    """In half precision, perturbed weights can make a deep net all noise where no noise is."""
    blunt = {
        result.name: rule.noise.expected[result.name]
        for result in results
        if result.passed and result.verdict.exemption in ("", "all_noise")
        if (result.verdict.resolution or 0) >= _BLUNT
    }
    noise = Noise(blunt, replay.backward_replays())
    # The ranks' own hook may yet mend the failures, and the others would then decide.
    has_failed = not (replay.check.overrides.after_backward or all(r.passed for r in results))
    rule = replace(rule, noise=noise, has_failed=has_failed)
    again = {result.name: result for result in compare(actual, blunt, rule)}
    return [again.get(result.name, result) for result in results]


def with_zeros(
    check: Check, grads: Mapping[str, Tensor], actual: Gathered | None
) -> dict[str, Tensor]:
    """The reference's gradients, with zeros for those that only the ranks have."""
    on_ranks = actual.tensors() if actual is not None else {}
    return {
        name: grads[name] if name in grads else torch.zeros_like(value)
        for name, value in check.reference.plain.values().items()
        if name in grads or name in on_ranks
    }
