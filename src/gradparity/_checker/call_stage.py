"""The `forward` and `grad` stages of a program: its ranks' calls against their replay.

[Note: Two questions]
Do the ranks compute what the plain model computes? Each of their calls is repeated from its own
inputs, buffers and random state, and backward runs from the gradient that came back to it. That
needs no loss function and no common data. Does the program ask for the same as on one process?
`asking.py` answers that with the factor by which the replay is multiplied.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from gradparity._checker import health
from gradparity._checker.backward_stage import (
    Attempt,
    Backward,
    PassMismatch,
    check_grads,
    conclude,
    pass_mismatch,
)
from gradparity._checker.call_readings import Tried, best_reading, differs_by_chance
from gradparity._checker.data_stage import Data, check_data
from gradparity._checker.plan import Check, State
from gradparity._checker.readings import LEAST_GAP
from gradparity._checker.repeats import Passes, repeats_in
from gradparity._checker.replay import Reading
from gradparity._checker.scorecard import Mismatch, mismatch
from gradparity._events import BackwardDone, mean_losses
from gradparity._findings import Finding
from gradparity._reference.arithmetic import restoring
from gradparity._reference.dropout import layer_rates
from gradparity._reference.found import FoundReference
from gradparity._shards.assemble import Gathered
from gradparity._tolerance.compare import FEW_ELEMENTS, MARGIN, Result, worst_of
from gradparity._tolerance.distance import common_factor, norm
from gradparity._tolerance.noise import Tensors


def check_calls(check: Check, state: State, events: Sequence[BackwardDone]) -> Backward:
    reference = check.reference
    assert isinstance(reference, FoundReference)
    own = reference.own
    passes = Passes(check, state, events, own)
    data = check_data(check, events, own)
    overflowed = _overflows(passes)
    actual = None if overflowed else check.gathered(event.grads for event in events)
    with _weights_as_called(passes):
        tried = best_reading(passes, data, actual)
        attempt = tried.attempt
        health.note_masks(attempt.replay, events)
        check.card.masks_cannot_match |= tried.is_one_process and check.plan.dropout_off
        _check_forward(passes, tried)
        if not overflowed:
            health.require_finite(check.card, passes.step, attempt.done.grads)
            _check_gradients(passes, tried, data, actual)
    _record(passes, tried)
    own_reading = Reading("one process", [passes.own_start()], is_joined=True)
    # One that the replay lacks was zeroed and not unset, or the ranks' masks skipped its layer.
    on_ranks = actual.tensors() if actual is not None else own.grads
    unreached = own.grads.keys() - attempt.done.grads.keys()
    zeroed = [name for name in unreached if name in on_ranks or not own.grads[name].any()]
    backward = conclude(state, attempt, tried.per_rank, [own_reading], actual, zeroed)
    backward.overflowed = overflowed
    own.grads.clear()
    return backward


@contextmanager
def _weights_as_called(passes: Passes) -> Iterator[None]:
    plain = passes.check.reference.plain
    earlier = passes.weights_of_earlier_calls()
    if not earlier:
        yield
        return
    with restoring(plain.memory()):
        plain.load_params(earlier)
        yield


def _overflows(passes: Passes) -> bool:
    """Whether the ranks' `GradScaler` rightly skips this update."""
    events = passes.events
    own = passes.own
    card = passes.check.card
    step = passes.step
    skipping = [rank for rank, event in enumerate(events) if event.overflowed]
    if not skipping:
        return False
    if len(skipping) < len(events):
        detail = "only these ranks' GradScaler skipped the update; FSDP1 needs ShardedGradScaler"
        raise mismatch("grad", step, "overflow", skipping, "replicas_differ", detail)
    if card.exempt("overflow", "grad", step, own.judged, evidence=own.overflowed):
        return True
    # In float16, a smaller batch has larger gradients for each row, and overflows at another scale.
    losses = mean_losses([event.loss for event in events]).values()
    if not (all(map(math.isfinite, losses)) and _uses_float16(passes)):
        detail = (
            "the ranks' gradients are not finite and the reference's are, which no scale explains"
        )
        raise mismatch("grad", step, "overflow", skipping, "non_finite", detail)
    card.exempt("skipped_update", "grad", step, own.judged, evidence=True)
    text = "At step {}, only the ranks' GradScaler found an overflow. Lower its init_scale."
    card.caveat("skipped_steps", text, [step])
    return True


def _uses_float16(passes: Passes) -> bool:
    precision = passes.check.plan.precision
    dtypes = {precision.compute, precision.reduce, passes.check.reference.arithmetic.reduce_dtype}
    for each in passes.own_calls:
        dtypes.add(each.setting.autocast)
        dtypes.update(s.data.dtype for s in each.call.outputs.values() if s.data is not None)
    if torch.float16 in dtypes:
        return True
    # A model may cast inside its calls, as under Accelerate.
    replayer = passes.check.reference.replayer
    replayer.run([passes.own_start()], passes.check.reference.arithmetic)
    return replayer.graph is not None and torch.float16 in replayer.graph.dtypes


def _check_forward(passes: Passes, tried: Tried) -> None:
    attempt = tried.attempt
    passes.check.card.score("forward", passes.step, _by_output(attempt.loss))
    if failed := [result for result in attempt.loss if not result.passed]:
        passes.check.card.fail(_call_failure(passes, tried, "forward", failed))


def _call_failure(
    passes: Passes, tried: Tried, stage: str, failed: Sequence[Result]
) -> PassMismatch:
    attempt = tried.attempt
    calls = {repeat.tag: repeat.call for repeat in repeats_in(attempt.replay.reading.starts)}
    findings: dict[str, Finding] = {}
    for finding in attempt.failure(None).call_findings(stage, failed, tried.values):
        name = finding.name.partition("#")[0]
        known = findings.setdefault(name, replace(finding, name=name))
        findings[name] = replace(known, ranks=tuple(sorted({*known.ranks, *finding.ranks})))
    failure = pass_mismatch(list(findings.values()), attempt)
    failure.line = calls[failed[0].name.partition("#")[2]].line if stage == "forward" else ""
    is_joined = passes.cuts_rows or tried.is_one_process
    failure.may_be_masks |= attempt.done.drew_numbers and is_joined
    return failure


def _by_output(results: Sequence[Result]) -> list[Result]:
    """The worst of all ranks and calls."""
    return worst_of([], [replace(each, name=each.name.partition("#")[0]) for each in results])


def _check_gradients(passes: Passes, tried: Tried, data: Data, actual: Gathered | None) -> None:
    card = passes.check.card
    attempt = _without_the_untold(passes, tried, actual)
    try:
        check_grads(attempt, actual)
    except PassMismatch as failure:
        failure.may_be_masks |= attempt.done.drew_numbers and tried.is_one_process
        raise
    card.score("grad", passes.step, _by_output(tried.input_grads))
    if failed := [result for result in tried.input_grads if not result.passed]:
        card.fail(_call_failure(passes, tried, "grad", failed))
    if tried.answer.gap:
        detail = (
            "the ranks are right about their own calls, but no weighting of those gives the "
            f"gradients of one process (off by {tried.answer.gap:.1e}), so the rows act on each "
            "other"
        )
        ranks = range(len(passes.events))
        card.fail(mismatch("grad", passes.step, "loss", ranks, "depends_on_split", detail))
    if card.exempt(
        "unseen_loss",
        "grad",
        passes.step,
        ["loss"],
        evidence=bool(tried.answer.why_not),
        detail=tried.answer.why_not,
    ):
        card.caveat(
            "unseen_loss",
            f"It could not be asked whether one process has the same loss: {tried.answer.why_not}. "
            f"The ranks' gradients are {tried.answer.factor:.4g} times the mean over their calls.",
        )


def _without_the_untold(passes: Passes, tried: Tried, actual: Gathered | None) -> Attempt:
    """A remainder that came through the reference's own masks or rows is not the ranks'."""
    attempt = tried.attempt
    card = passes.check.card
    if actual is None or not attempt.failed_grads or not differs_by_chance(passes):
        return attempt
    untold = _untold(attempt, tried.remainder, actual.tensors())
    has_dropout = bool(layer_rates(passes.check.reference.plain.model))
    is_all = len(untold) == len(attempt.failed_grads)
    if is_all and has_dropout and not passes.check.plan.dropout_off:
        # A run without dropout can judge these too, which is better than to excuse them.
        card.masks_cannot_match = True
        raise Mismatch(attempt.failure(actual).grad_findings(), may_be_masks=True)
    if card.exempt("beyond_calls", "grad", passes.step, untold, evidence=bool(untold)):
        card.caveat(
            "unseen_gradients",
            "The gradients of {} come in part from outside the calls of the models, as from a "
            "gradient penalty, and one process has other masks, statistics or rows there.",
            untold,
        )
    return replace(attempt, grads=[result for result in attempt.grads if result.name not in untold])


def _untold(attempt: Attempt, remainder: Tensors, actual: Tensors) -> list[str]:
    """The gradients that fail by no more than another remainder could explain."""
    sizes = {name: norm(attempt.expected[name]) for name in remainder}
    parts = {name: norm(part) for name, part in remainder.items()}
    # One tensor's remainder can be small by chance, which the ranks' then need not be.
    overall = math.hypot(*parts.values()) / (math.hypot(*sizes.values()) or 1.0)
    untold = []
    for result in attempt.failed_grads:
        name = result.name
        if name not in remainder or result.unequal_replicas:
            continue
        share = parts[name] / (sizes[name] or 1.0)
        if share <= LEAST_GAP or _is_multiple(actual, attempt.expected, name):
            continue
        if result.verdict.error <= MARGIN * max(share, overall):
            untold.append(name)
    return untold


def _is_multiple(actual: Tensors, expected: Tensors, name: str) -> bool:
    """Other masks never give the same gradient times a factor."""
    if name not in actual or expected[name].numel() < FEW_ELEMENTS:
        return False
    return common_factor({name: actual[name]}, {name: expected[name]})[1] <= LEAST_GAP


def _record(passes: Passes, tried: Tried) -> None:
    card = passes.check.card
    reading = tried.attempt.replay.reading
    card.readings[reading.description] = None
    card.exempt(
        "joined_batch", "grad", passes.step, tried.attempt.expected, evidence=tried.is_one_process
    )
    for own in passes.own_calls:
        if own.call.output_grads.keys() - own.followed.keys():
            card.has_unfollowed_loss = True
            card.has_own_masks |= own.call.drew_numbers
    losses = mean_losses([event.loss for event in passes.events])
    if losses and passes.own.loss is not None:
        card.losses.append(statistics.fmean(losses.values()))
        card.reference_losses.append(passes.own.loss)
