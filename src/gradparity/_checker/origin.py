"""Runs a failing step again on new ranks, with hooks on every module, to find its origin."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from gradparity._checker.backward_stage import PassMismatch
from gradparity._checker.replay import StepReplay
from gradparity._diagnosis.origin import (
    Pattern,
    earliest_start,
    origin_without_ranks,
    with_pattern,
)
from gradparity._diagnosis.patterns import unless_localized
from gradparity._diagnosis.sites import FIRST_BOUND, Sides
from gradparity._diagnosis.trace import Trace, TracedPass, tracing, uncompiled_if
from gradparity._errors import WorkerError
from gradparity._events import mean_losses
from gradparity._findings import Finding, Origin
from gradparity._reference.passes import Start
from gradparity._tolerance.noise import Perturbation

# The same fault gives the same loss, to within this share of its error.
_SAME_FAULT = 0.25


def find_origin(
    mismatch: PassMismatch,
    trace_ranks: Callable[[int, bool], Sequence[TracedPass]],
    isolated: Callable[[], AbstractContextManager[None]],
) -> tuple[list[Finding], Origin]:
    """Also returns the findings, with the cause that the origin shows for those that had none.

    `trace_ranks(step, compiles)` takes new ranks to that step, and gives each one's trace of it.
    """
    findings = mismatch.findings
    replay = mismatch.replay
    try:
        passes = trace_ranks(replay.step, replay.ranks_compile)
    except WorkerError:
        passes = []
    try:
        with isolated():
            return _compare(findings, replay, passes)
    except Exception as error:  # the verdict stands, whatever the hooks make of the model
        reason = str(error).partition("\n")[0]
        return findings, Origin(None, f"The modules could not be watched: {reason}")


def _compare(
    findings: list[Finding], replay: StepReplay, passes: Sequence[TracedPass]
) -> tuple[list[Finding], Origin]:
    if not passes:
        obstacle = "the ranks failed when the step was run again with hooks"
        return findings, _without_ranks(findings, replay, obstacle)
    losses = mean_losses([traced.loss for traced in passes])
    if findings[0].stage == "loss" and not _is_same_fault(replay, list(losses.values())):
        how = "without compilation" if replay.ranks_compile else "with hooks"
        obstacle = f"the ranks gave another loss when the step was run again {how}"
        obstacle += ", so look at what is compiled" if replay.ranks_compile else ""
        return findings, _without_ranks(findings, replay, obstacle)
    start = earliest_start(findings, _sides(replay, [traced.trace for traced in passes]))
    origin = start.origin
    pattern = start.pattern
    if not start.is_at_param:
        findings = list(map(unless_localized, findings))
    if start.is_in_loss and _differ_on_the_same_data(replay, losses):
        pattern = Pattern("replicas_differ", "ranks that have the same data got different losses")
    if replay.ranks_compile:
        origin = replace(origin, detail=f"{origin.detail} For this, nothing was compiled.")
    return with_pattern(findings, pattern), origin


def _is_same_fault(replay: StepReplay, losses: Sequence[float]) -> bool:
    card = replay.check.card
    again = sum(losses) / (len(losses) or 1)
    first = card.losses[-1]
    expected = card.reference_losses[-1]
    if not math.isfinite(first):
        return not math.isfinite(again)
    return abs(again - first) <= _SAME_FAULT * abs(first - expected)


def _differ_on_the_same_data(replay: StepReplay, losses: Mapping[int, float]) -> bool:
    layout = replay.check.layout
    first = {layout.dp_rank(rank): loss for rank, loss in losses.items()}
    return "cp" not in layout.axes and not all(  # there each has the loss of its own tokens
        math.isclose(loss, first[layout.dp_rank(rank)], rel_tol=max(FIRST_BOUND, replay.unit))
        for rank, loss in losses.items()
    )


def _without_ranks(findings: Sequence[Finding], replay: StepReplay, obstacle: str) -> Origin:
    if findings[0].stage in ("forward", "loss"):
        return Origin(None, f"The modules' outputs could not be compared: {obstacle}.")
    return origin_without_ranks(findings, _traced(replay, replay.reading.starts[0]), obstacle)


def _sides(replay: StepReplay, traces: Sequence[Trace]) -> Iterator[Sides]:
    """One for each data rank, or one for all of them if the reference joins their batches."""
    check = replay.check
    starts = replay.reading.starts
    layout = check.layout
    is_cut = (
        layout.world_size > layout.dp_size
        or replay.ranks_exchange_rows
        or check.overrides.forward_backward
        or replay.reading.is_joined
    )
    for index, start in enumerate(starts):
        ranks = [r for r in range(len(traces)) if len(starts) == 1 or layout.dp_rank(r) == index]
        # Other kernels may flip a nearly tied unit, which only one of the two signs does too.
        signs = (1, -1) if replay.runs_other_kernels else (1,)
        perturbations = [Perturbation(0, sign) for sign in signs]
        yield Sides(
            reference=_traced(replay, start),
            ranks={rank: traces[rank] for rank in ranks},
            perturbed=partial(map, partial(_traced, replay, start), perturbations),
            layout=layout,
            micro_batches=len(start.micro_batches),
            is_cut=is_cut,
            ranks_exchange_rows=replay.ranks_exchange_rows,
        )


def _traced(replay: StepReplay, start: Start, perturbation: Perturbation | None = None) -> Trace:
    plain = replay.check.reference.plain
    with uncompiled_if(replay.ranks_compile), tracing(plain.model, plain.names) as traced:
        if perturbation is None:
            replay.run([start])
        else:
            replay.perturbed(perturbation, [start])
    return traced
