"""A run of `check_parity`: our loop on the ranks, and the checker in the caller."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gradparity._checker import health
from gradparity._checker.backward_stage import PassMismatch
from gradparity._checker.inbox import Inbox, Recordings
from gradparity._checker.origin import find_origin
from gradparity._checker.plan import Check, Plan, State
from gradparity._checker.restart_stage import after_restart, check_restart, weights_digest
from gradparity._checker.scorecard import Mismatch, Scorecard
from gradparity._checker.setup_stage import check_setup, with_set_up
from gradparity._checker.step import check_step, update_check
from gradparity._checker.summary import (
    describe_check,
    note_what_was_not_exercised,
    remark_on_the_plan,
)
from gradparity._checker.update_stage import UpdateCheck
from gradparity._diagnosis.trace import TracedPass
from gradparity._drivers import loop
from gradparity._drivers.checkpoints import Resumption
from gradparity._events import SetupDone
from gradparity._launch.contract import Launcher
from gradparity._launch.isolation import Isolation
from gradparity._launch.local import LocalLauncher
from gradparity._reference.built import build_reference
from gradparity._reference.dropout import DropoutOff
from gradparity._reference.model import ReferenceModel
from gradparity._reference.passes import Draws
from gradparity._reference.recipe import Recipe
from gradparity._report.progress import Progress
from gradparity._report.report import Report
from gradparity._runs.outcome import Outcome, conclude_pass, with_masks_if_possible, write_outcome
from gradparity._shards.names import matching


@dataclass(frozen=True)
class WrapperWork:
    plan: Plan
    in_place: bool
    """Whether the ranks are the caller's own processes."""
    restart: Resumption | None

    def by_rank(self, steps: int, **restart: Any) -> list[loop.RankWork]:
        plan = self.plan
        works = []
        for rank in range(plan.layout.world_size):
            dp_rank = plan.layout.dp_rank(rank)
            batches = [step.by_rank[dp_rank] for step in plan.feed.steps[:steps]]
            work = loop.RankWork(batches, plan.options, plan.probes, self.in_place, **restart)
            works.append(replace(work, dropout_off=plan.dropout_off))
        return works


def run_check(work: WrapperWork, launcher: Launcher) -> Report:
    def run(dropout_off: bool) -> Outcome:
        plan = replace(work.plan, dropout_off=dropout_off)
        with ExitStack() as cleanup:
            return _run(replace(work, plan=plan), launcher, cleanup)

    return with_masks_if_possible(run, work.plan.options.waive)


def _run(work: WrapperWork, launcher: Launcher, cleanup: ExitStack) -> Outcome:
    plan = work.plan
    steps = len(plan.feed.steps)
    card = Scorecard(plan.options.waive)
    recipe = Recipe(**launcher.arguments)
    isolated = Isolation(launcher.device, launcher.threads)
    health.require_distinct_data(card, plan.feed)
    with isolated():
        reference = build_reference(recipe, plan.reference, plan.options, launcher.device, cleanup)
    if plan.dropout_off:
        reference.replayer.dropout_off = DropoutOff()
    health.require_trainable(card, reference.plain.params.values())
    check = _before_set_up(plan, reference, card)
    recordings = Recordings(plan.layout, card)
    stop = work.restart.after if work.restart else steps
    save = work.restart.save if work.restart else None
    checked = {}
    failure = None
    origin = None
    has_restarted = False
    try:
        with (
            launcher.start(loop.train, work.by_rank(stop, save=save)) as ranks,
            Progress(steps) as progress,
        ):
            inbox = Inbox(ranks, recordings, isolated)
            cleanup.callback(inbox.end_turn)  # for Ctrl-C between two stages
            with inbox.receive(SetupDone) as events:
                check = with_set_up(check, events)
                checked = describe_check(check, recipe, events)
                remark_on_the_plan(check, events)
                state = check_setup(check, reference, events)
            updates = update_check(check)
            past = _Past()
            for step in range(stop):
                progress.show(step)
                if work.restart is not None:
                    past.remember(check, step, state)
                state = check_step(check, updates, state, inbox)
            ranks.finish()
        if work.restart is not None:
            has_restarted = True
            past.remember(check, stop, state)
            _resume(work, check, updates, state, past, inbox, launcher)
    except Mismatch as mismatch:
        failure = mismatch
        if has_restarted:
            failure.findings = after_restart(failure)
        elif isinstance(failure, PassMismatch):
            trace_ranks = partial(_trace_ranks, work, launcher)
            failure.findings, origin = find_origin(failure, trace_ranks, isolated)
    else:
        conclude_pass(check, updates, recordings, steps)
        note_what_was_not_exercised(check, recipe)
    try:
        return write_outcome(check, recordings, failure, origin, checked, steps, launcher.notes)
    finally:
        del failure  # Its traceback holds this frame, in a cycle that would keep the model.


def _trace_ranks(
    work: WrapperWork, launcher: Launcher, step: int, compiles: bool
) -> list[TracedPass]:
    payloads = [(rank_work, compiles) for rank_work in work.by_rank(step + 1)]
    with launcher.start(loop.trace, payloads) as ranks:
        for _ in range(step):
            ranks.gather()
        return ranks.gather()


@dataclass
class _Past:
    """What shows that restarted ranks have gone back to an earlier step."""

    digests: dict[int, str] = field(default_factory=dict)
    first_draws: Sequence[Draws] = ()

    def remember(self, check: Check, step: int, state: State) -> None:
        self.digests[step] = weights_digest(state.params.tensors(), check.reference.plain.params)
        self.first_draws = self.first_draws or state.draws


def _resume(
    work: WrapperWork,
    check: Check,
    updates: UpdateCheck,
    state: State,
    past: _Past,
    inbox: Inbox,
    launcher: Launcher,
) -> None:
    """Takes new ranks through the rest of the steps. The reference goes on as it is."""
    restart = work.restart
    assert restart is not None and isinstance(launcher, LocalLauncher)
    steps = len(restart.feed.steps)
    plan = replace(check.plan, layout=restart.layout, feed=restart.feed)
    killed = check
    check = replace(check, plan=plan)
    updates.layout = plan.layout
    inbox.recordings.start_over(plan.layout)
    payloads = replace(work, plan=plan).by_rank(steps, first_step=restart.after, load=restart.load)
    with launcher.for_layout(plan.layout).start(loop.train, payloads) as ranks:
        inbox.ranks = ranks
        with inbox.receive(SetupDone) as events:
            check = with_set_up(check, events)
            state = check_restart(killed, check, state, events, past.digests)
            state = replace(state, draws=past.first_draws)
        for _ in range(restart.after, steps):
            state = check_step(check, updates, state, inbox)
        ranks.finish()


def _before_set_up(plan: Plan, reference: ReferenceModel, card: Scorecard) -> Check:
    """Matches the user's patterns, so that a wrong one fails before any rank starts."""
    plain = reference.plain
    options = plan.options
    buffers = plain.buffer_names()
    names = [*plain.first_names, *buffers, "loss"]
    return Check(
        plan=plan,
        reference=reference,
        card=card,
        tolerances={
            plain.first_names.get(name, name): float(bound)
            for pattern, bound in options.tolerances.items()
            for name in matching("Options(tolerances=...)", pattern, names)
        },
        replicated_buffers=frozenset(
            name
            for pattern in options.replicated_buffers
            for name in matching("Options(replicated_buffers=...)", pattern, buffers)
        ),
    )
