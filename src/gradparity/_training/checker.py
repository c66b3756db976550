"""Runs one check of a program: takes the reference through each update, and writes the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import torch

from gradparity._files.guard import Confinement, guarding
from gradparity._findings import Finding
from gradparity._launch.contract import Job
from gradparity._launch.devices import place_alone
from gradparity._launch.forking import preload_next_time
from gradparity._launch.local import LocalLauncher
from gradparity._parity import health
from gradparity._parity.arithmetic import rounding_unit
from gradparity._parity.inbox import Recordings
from gradparity._parity.restart import after_restart
from gradparity._parity.scorecard import Mismatch, Scorecard
from gradparity._record.monitor import CollectiveMonitor
from gradparity._report.progress import Progress
from gradparity._report.report import Report, describe_environment
from gradparity._shards.names import matching
from gradparity._shards.reader import ParamFacts
from gradparity._training import runs
from gradparity._training.backward_stage import check_backward
from gradparity._training.events import (
    AfterUpdate,
    BeforeUpdate,
    Ended,
    Follow,
    Lead,
    Task,
    UpdateJudged,
)
from gradparity._training.ranks import run_ranks
from gradparity._training.reference import run_reference
from gradparity._training.restart_stage import restart_if_due
from gradparity._training.result_stage import REFERENCE, check_end, ended_early
from gradparity._training.runs import start_run
from gradparity._training.setup_stage import (
    check_after_step,
    check_setup,
    readable,
    require_same_models,
)
from gradparity._training.state import (
    ProgramCheck,
    ProgramPlan,
    Ranks,
    RankState,
    data_layout,
    gather,
    mismatch,
    names_in,
    state_at_start,
)
from gradparity._wording import counted


def check_update(check: ProgramCheck, ranks: Ranks, events: Sequence[BeforeUpdate]) -> None:
    """One update, stage by stage, each from the ranks' own state. Raises `Mismatch`."""
    step, reference = events[0].step, check.reference
    at_start = state_at_start(ranks.state, events)
    before = at_start.updated(event.since_start for event in events)

    reference.answer(_lead(check, at_start, events))
    own = reference.next()
    if isinstance(own, Ended):
        raise ended_early(step, REFERENCE, len(events), must_go_on=False)
    require_same_models(events, own, at_start)
    preload_next_time(own.imported)
    check.unit = rounding_unit(own.coarsest, check.precision.compute, check.precision.reduce)

    check_setup(check, events, own, ranks.state, at_start)
    check_after_step(check, step - 1, own, at_start)
    check_backward(check, events, own, before)
    _remark_on_what_was_turned_off(check.card, events)

    facts = own.facts
    del own
    updates: list[AfterUpdate] = ranks.receive(step)
    ranks.state = before.updated(update.weights for update in updates)
    reference.answer(_follow(check, events, updates, before, ranks.state, facts))
    _take_verdict(check, step, reference.next())


def run_check(plan: ProgramPlan) -> Report:
    card = Scorecard(plan.options.waive)
    layout = data_layout(plan.world_size)
    recordings = Recordings(layout, card)
    launchers = _prepare(plan)
    findings: list[Finding] = []
    writable = [str(path) for path in plan.options.writable]
    with ExitStack() as cleanup:
        guard = cleanup.enter_context(guarding(plan.options.env, writable))
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(launchers["ranks"].threads)
        task = _task(plan, guard.new_run("ranks"))
        side = f"On the ranks (world size {plan.world_size})"
        run = start_run(launchers["ranks"], run_ranks, task, side, guard, cleanup)
        ranks = Ranks(run, recordings, RankState([{}] * plan.world_size))
        function = "against" if "against" in plan.functions else "train"
        alone = replace(
            task, function=function, confinement=guard.new_run("reference"), kill_at=None
        )
        check = ProgramCheck(
            options=plan.options,
            precision=plan.precision,
            card=card,
            reference=start_run(
                launchers["reference"], run_reference, alone, REFERENCE, guard, cleanup
            ),
            replays=runs.Replays(launchers["reference"], alone, guard, cleanup),
        )
        progress = cleanup.enter_context(Progress(plan.steps))
        step = 0
        try:
            for step in range(plan.steps) if plan.steps else count():
                progress.show(step)
                events = ranks.receive(step)
                if isinstance(events[0], Ended):
                    check_end(check, plan, ranks, events)
                    break
                if plan.restart is not None and step <= plan.restart.after:
                    events = restart_if_due(check, plan, ranks, events, launchers, task, cleanup)
                if isinstance(check.reference.next(), Ended):
                    raise ended_early(step, REFERENCE, len(events), plan.steps is not None)
                ranks.latest = [
                    replace(
                        event,
                        at_start={},
                        since_start={},
                        backward=replace(event.backward, grads={}),
                    )
                    for event in events
                ]
                check_update(check, ranks, events)
                del events
            else:
                step += 1
        except Mismatch as failure:
            has_restarted = plan.restart is not None and step >= plan.restart.after
            findings = after_restart(failure.findings) if has_restarted else failure.findings
        else:
            _conclude(check, ranks, step)
    return Report(
        findings=findings,
        comparisons=card.comparisons,
        losses=card.losses,
        reference_losses=card.reference_losses,
        notes=list(dict.fromkeys([*card.notes(), *launchers["ranks"].notes])),
        caveats={} if findings else card.caveats(),
        exemptions=card.exemptions(),
        checked=_describe(plan, ranks.latest),
        sharpness=None if findings else card.sharpness(),
        origin=None,
        inputs="the program's own",
        steps=plan.steps or step + bool(findings),
        mesh=dict(layout.axes),
        environment=describe_environment(launchers["ranks"].device),
        sharding=recordings.sharding,
        collectives=recordings.collectives,
        memory=recordings.memory,
    )


def _prepare(plan: ProgramPlan) -> dict[str, LocalLauncher]:
    def launcher(size: int) -> LocalLauncher:
        monitor = CollectiveMonitor() if size > 1 else None
        layout, functions = data_layout(size), plan.functions
        job = Job(layout, plan.device, plan.options, functions, monitor, notes_warnings=True)
        return LocalLauncher.prepare(job, joins_group=False)

    ranks = launcher(plan.world_size)
    # It works while the ranks run ahead, so it gets one rank's share of the threads.
    alone = replace(launcher(1), threads=ranks.threads, label="reference")
    alone.placement = place_alone(ranks.device, plan.options.env)
    launchers = {"ranks": ranks, "reference": alone}
    if plan.restart is not None:
        again = launcher(plan.restart.world_size or plan.world_size)
        launchers["restarted"] = replace(again, label="restarted rank {}", notes=ranks.notes)
    return launchers


def _task(plan: ProgramPlan, confinement: Confinement) -> Task:
    restart = plan.restart
    return Task(
        function="train",
        confinement=confinement,
        seed=plan.options.seed,
        kill_at=restart.after if restart else None,
        steps=plan.steps,
        splits_batch=max(plan.world_size, (restart and restart.world_size) or 1) > 1,
        probes=plan.probes,
        declared_update=plan.precision.optimizer,
        waived=plan.options.waive,
    )


def _lead(check: ProgramCheck, at_start: RankState, events: Sequence[BeforeUpdate]) -> Lead:
    """For the reference, which needs only what has changed. The replays get everything."""
    lead = Lead(
        namings={key: n for event in reversed(events) for key, n in event.namings.items()},
        freezes_norms=any(event.freezes_norms for event in events),
        changed_later=names_in(event.since_start for event in events),
    )
    inputs = [event.backward.calls or () for event in events]
    whole_lead = replace(lead, state=at_start.gathered().tensors(), inputs=inputs)
    check.replays.remember(events[0].step, whole_lead, events[0].optimizers)
    changed = at_start.gathered(names_in(event.at_start for event in events))
    return replace(lead, state=readable(changed))


def _follow(
    check: ProgramCheck,
    events: Sequence[BeforeUpdate],
    updates: Sequence[AfterUpdate],
    before: RankState,
    after: RankState,
    facts: Mapping[str, ParamFacts],
) -> Follow:
    step, changed = events[0].step, names_in(update.weights for update in updates)
    grads = gather([event.backward.grads for event in events])
    held = [name for name, own in facts.items() if own.in_optimizer]
    for name in changed:
        if name in facts and not facts[name].in_optimizer:
            detail = "the ranks' optimizer changes it, and the reference's does not hold it"
            raise mismatch("update", step, name, range(len(events)), "unexpected", detail)
    return Follow(
        skips=events[0].overflowed,
        before=readable(before.gathered(names_in(event.since_start for event in events))),
        grads=readable(grads),
        after=after.only({*held, *changed}),
        optimizers=[update.optimizer for update in updates],
        layout=after.layout,
        tolerances=check.tolerances(held),
    )


def _take_verdict(check: ProgramCheck, step: int, judged: UpdateJudged) -> None:
    check.card.comparisons.extend(judged.comparisons)
    for each in judged.exemptions:
        check.card.exempt(
            each.kind, each.stage, step, each.names, evidence=True, detail=each.evidence
        )
    check.has_moved, check.update_caveats = judged.has_moved, judged.caveats
    if judged.findings:
        raise Mismatch(judged.findings)
    if judged.refusal is not None:
        raise judged.refusal


def _remark_on_what_was_turned_off(card: Scorecard, events: Sequence[BeforeUpdate]) -> None:
    if any(event.has_dropout for event in events):
        card.note(
            "Dropout was turned off on both sides, since one process cannot draw the ranks' masks."
        )
        if events[0].step == 0 and len({event.random for event in events}) < len(events):
            card.note(
                "The ranks' generators are in the same state, so they would draw the same masks."
            )
    if any(event.freezes_norms for event in events):
        card.note(
            "BatchNorm was frozen on both sides, since it normalises by each rank's own batch. Its "
            "running statistics were not checked."
        )


def _conclude(check: ProgramCheck, ranks: Ranks, steps: int) -> None:
    card = check.card
    for pattern in check.options.tolerances.keys() - check.matched_patterns:
        matching("Options(tolerances=...)", pattern, list(ranks.state.gathered()))
    health.require_training(card, steps, check.has_moved)
    for name, text in check.update_caveats.items():
        card.caveat(name, text)
    if len(ranks.state.by_rank) > 1:
        ranks.recordings.remark_on_axes()


def _describe(plan: ProgramPlan, events: Sequence[BeforeUpdate]) -> dict[str, str]:
    wrappers = sorted({name for event in events for name in event.wrappers})
    function = "against" if "against" in plan.functions else "the same program"
    checked = {
        "wrapper": ", ".join(wrappers) or "none of torch's",
        "reference": f"{function}, on one process",
    }
    if plan.restart is not None:
        size = plan.restart.world_size or plan.world_size
        checked["restart"] = f"before update {plan.restart.after}, on {counted(size, 'rank')}"
    return checked
