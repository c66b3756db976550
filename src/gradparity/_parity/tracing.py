"""Runs a failing step again on new ranks, with hooks on every module, to find its origin."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gradparity._diagnosis.origin import (
    Pattern,
    earliest_start,
    origin_without_ranks,
    with_pattern,
)
from gradparity._diagnosis.places import unless_localized
from gradparity._diagnosis.sites import FIRST_BOUND, Sides
from gradparity._diagnosis.trace import Trace, tracing
from gradparity._errors import WorkerError
from gradparity._findings import Finding, Origin
from gradparity._launch.contract import Emit, Launcher
from gradparity._launch.isolation import Isolation
from gradparity._mesh import Context
from gradparity._parity.backward_stage import PassMismatch
from gradparity._parity.events import Loss, mean_losses
from gradparity._parity.passes import Start
from gradparity._parity.rank import RankWork, set_up, work_of
from gradparity._parity.recipe import Recipe
from gradparity._parity.replay import StepReplay
from gradparity._tolerance.noise import Perturbation

# The same fault gives the same loss, to within this share of its error.
_SAME_FAULT = 0.25


@dataclass(frozen=True)
class TracedPass:
    trace: Trace
    loss: Loss | None


def find_origin(
    mismatch: PassMismatch, launcher: Launcher, isolated: Isolation
) -> tuple[list[Finding], Origin]:
    """Also returns the findings, with the cause that the origin shows for those that had none."""
    findings, replay = mismatch.findings, mismatch.replay
    steps = replay.step + 1
    work = [(own, replay.ranks_compile) for own in work_of(replay.check.plan, steps)]
    try:
        with launcher.start(trace, work) as ranks:
            passes = [ranks.gather() for _ in range(steps)][-1]
    except WorkerError:
        passes = []
    try:
        with isolated():
            return _compare(findings, replay, passes)
    except Exception as error:  # the verdict stands, whatever the hooks make of the model
        reason = str(error).partition("\n")[0]
        return findings, Origin(None, f"The modules could not be watched: {reason}")


def trace(
    ctx: Context, arguments: Mapping[str, Any], payload: tuple[RankWork, bool], emit: Emit
) -> None:
    """Trains as before, emitting `None` for each step but the last, and that one's `TracedPass`."""
    work, compiles = payload
    with ExitStack() as stack:
        rank = set_up(ctx, Recipe(**arguments), replace(work, probes=()), stack)
        last = len(work.batches) - 1
        for step in range(last):
            rank.run_step(step, lambda event: None)
            emit(None)
        with _uncompiled(compiles), tracing(rank.setup.model, rank.names) as traced:
            loss = rank.backward(last).loss
        emit(TracedPass(traced, loss))


def _uncompiled(compiles: bool) -> AbstractContextManager[Any]:
    """Hooks would change what is compiled."""
    return torch.compiler.set_stance("force_eager") if compiles else nullcontext()


def _compare(
    findings: list[Finding], replay: StepReplay, passes: Sequence[TracedPass]
) -> tuple[list[Finding], Origin]:
    if not passes:
        obstacle = "the ranks failed when the step was run again with hooks"
        return findings, _without_ranks(findings, replay, obstacle)
    losses = mean_losses([own.loss for own in passes])
    if findings[0].stage == "loss" and not _is_same_fault(replay, list(losses.values())):
        how = "without compilation" if replay.ranks_compile else "with hooks"
        obstacle = f"the ranks gave another loss when the step was run again {how}"
        obstacle += ", so look at what is compiled" if replay.ranks_compile else ""
        return findings, _without_ranks(findings, replay, obstacle)
    start = earliest_start(findings, _sides(replay, [own.trace for own in passes]))
    origin, pattern = start.origin, start.pattern
    if not start.is_at_param:
        findings = list(map(unless_localized, findings))
    if start.is_in_loss and _differ_on_the_same_data(replay, losses):
        pattern = Pattern("replicas_differ", "ranks that have the same data got different losses")
    if replay.ranks_compile:
        origin = replace(origin, detail=f"{origin.detail} For this, nothing was compiled.")
    return with_pattern(findings, pattern), origin


def _is_same_fault(replay: StepReplay, losses: Sequence[float]) -> bool:
    card, again = replay.check.card, sum(losses) / (len(losses) or 1)
    first, expected = card.losses[-1], card.reference_losses[-1]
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
    if findings[0].stage == "loss":
        return Origin(None, f"The modules' outputs could not be compared: {obstacle}.")
    return origin_without_ranks(findings, _traced(replay, replay.reading.starts[0]), obstacle)


def _sides(replay: StepReplay, traces: Sequence[Trace]) -> Iterator[Sides]:
    """One for each data rank, or one for all of them if the reference joins their batches."""
    check, starts = replay.check, replay.reading.starts
    layout = check.layout
    is_cut = (
        layout.world_size > layout.dp_size
        or layout.axes.get("ep", 1) > 1
        or check.overrides.forward_backward
        or replay.reading.is_joined
    )
    for index, start in enumerate(starts):
        ranks = [r for r in range(len(traces)) if len(starts) == 1 or layout.dp_rank(r) == index]
        # Other kernels may flip a nearly tied unit, which only one of the two signs does too.
        signs = (1, -1) if replay.runs_other_kernels else (1,)
        perturbations = [Perturbation(0, sign) for sign in signs]
        yield Sides(
            own=_traced(replay, start),
            ranks={rank: traces[rank] for rank in ranks},
            perturbed=partial(map, partial(_traced, replay, start), perturbations),
            layout=layout,
            micro_batches=len(start.micro_batches),
            is_cut=is_cut,
        )


def _traced(replay: StepReplay, start: Start, perturbation: Perturbation | None = None) -> Trace:
    plain = replay.check.reference.plain
    with _uncompiled(replay.ranks_compile), tracing(plain.model, plain.names) as traced:
        if perturbation is None:
            replay.run([start])
        else:
            replay.perturbed(perturbation, [start])
    return traced
