"""Runs a failing step again on new ranks, with hooks on every module, to find its origin."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from gradparity._diagnosis.origin import (
    Trace,
    origin_from_traces,
    origin_without_ranks,
    tracing,
    tracing_params,
)
from gradparity._errors import WorkerError
from gradparity._findings import Finding, Origin
from gradparity._launch.contract import Emit, Launcher
from gradparity._launch.isolation import Isolation
from gradparity._mesh import Context
from gradparity._parity.backward_stage import PassMismatch
from gradparity._parity.rank import RankWork, set_up, work_of
from gradparity._parity.recipe import Recipe
from gradparity._parity.replay import StepReplay
from gradparity._tolerance.noise import Perturbation


def find_origin(
    mismatch: PassMismatch, launcher: Launcher, isolated: Isolation
) -> tuple[list[Finding], Origin]:
    findings, replay = mismatch.findings, mismatch.replay
    check, steps = replay.check, replay.step + 1
    obstacle, traces = "", []
    if replay.ranks_compile:
        obstacle = "hooks would change what is compiled"
    elif check.overrides.forward_backward and findings[0].stage != "loss":
        obstacle = "Setup.forward_backward may scale or cut the backward pass in its own way"
    else:
        try:
            with launcher.start(trace, work_of(check.plan, steps)) as ranks:
                traces = [ranks.gather() for _ in range(steps)][-1]
        except WorkerError:
            obstacle = "the ranks failed when the step was run again with hooks"
    try:
        with isolated():
            if obstacle:
                return findings, origin_without_ranks(findings, partial(_traced, replay), obstacle)
            return findings, origin_from_traces(
                findings, partial(_traced, replay), traces, check.layout
            )
    except RuntimeError as error:  # the verdict stands, whatever the hooks make of the model
        return findings, Origin(None, f"The reference's modules could not be watched: {error}")


def trace(ctx: Context, arguments: Mapping[str, Any], work: RankWork, emit: Emit) -> None:
    """Trains as before, emitting `None` for each step but the last, and that one's `Trace`."""
    with ExitStack() as stack:
        rank = set_up(ctx, Recipe(**arguments), replace(work, probes=()), stack)
        last = len(work.batches) - 1
        for step in range(last):
            rank.run_step(step, lambda event: None)
            emit(None)
        with tracing(rank.setup.model, rank.names) as traced:
            rank.backward(last)
        emit(traced)


def _traced(replay: StepReplay, dp_rank: int, perturbation: Perturbation | None) -> Trace:
    plain, starts = replay.check.reference.plain, replay.reading.starts
    start = (starts if len(starts) > 1 else replay.rank_starts)[dp_rank]
    with tracing(plain.model, plain.names) as trace, tracing_params(plain.params, trace):
        if perturbation is None:
            replay.run([start])
        else:
            replay.perturbed(perturbation, [start])
    return trace
