"""Runs one check: starts the ranks, takes the reference through each step, writes the report."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace

from gradparity._findings import Finding
from gradparity._launch.contract import Launcher
from gradparity._launch.isolation import Isolation
from gradparity._launch.local import LocalLauncher
from gradparity._parity import health, rank
from gradparity._parity.arithmetic import perturb
from gradparity._parity.backward_stage import Backward, PassMismatch, check_backward
from gradparity._parity.buffer_stage import check_buffers
from gradparity._parity.events import (
    AfterBackwardDone,
    AfterStepDone,
    BackwardDone,
    Overrides,
    SetupDone,
    UpdateDone,
)
from gradparity._parity.hook_stages import FinalGrads, check_after_backward, check_after_step
from gradparity._parity.inbox import Inbox, Recordings
from gradparity._parity.passes import Draws
from gradparity._parity.plan import Check, Plan, State
from gradparity._parity.recipe import Recipe
from gradparity._parity.reference import ReferenceModel, build_reference
from gradparity._parity.restart import after_restart, check_restart, weights_digest
from gradparity._parity.scorecard import Mismatch, Scorecard
from gradparity._parity.setup_stage import check_setup
from gradparity._parity.summary import describe_check, note_what_was_not_exercised
from gradparity._parity.tracing import find_origin
from gradparity._parity.update_stage import Update, UpdateCheck
from gradparity._report.progress import Progress
from gradparity._report.report import Report, describe_environment
from gradparity._shards.assemble import Gathered
from gradparity._shards.names import matching
from gradparity._shards.plain import Attributes, with_changes
from gradparity._tolerance.compare import eps
from gradparity._tolerance.noise import Perturbation


def check_step(check: Check, updates: UpdateCheck, state: State, inbox: Inbox) -> State:
    """One step, stage by stage, each from the ranks' own state. Raises `Mismatch` at a failure."""
    reference = check.reference

    with inbox.receive(BackwardDone) as passes:
        backward = check_backward(check, state, passes)

    with backward.unless_mended(), inbox.receive(AfterBackwardDone) as hooks:
        grads = check_after_backward(check, state, backward, hooks)
        backward = replace(
            backward, actual=None, own=None, deferred=None
        )  # frees the raw gradients

    with inbox.receive(UpdateDone) as steps:
        update = _update(check, state, backward, grads, steps)
        updates.check(update, check.model_ranks())
        reference.optimization.schedule()
        writes = reference.optimization.gradient_writes()

    with inbox.receive(AfterStepDone) as ends:
        params = check_after_step(check, update.after, backward, ends)
        if views := [end.optimizer for end in ends if end.optimizer is not None]:
            updates.check_state(update.step, views)
        repeat_hooks = _hooks_again(check, grads, update.after, ends[0])
        check_buffers(check, state, backward, repeat_hooks, ends, inbox.has_broadcast)
        trained = reference.plain.params.values()
        reference.optimization.clear_grads(trained, check.plan.options.set_to_none, writes)
        return State(
            params=params,
            buffers=[end.buffers for end in ends],
            attributes=_attributes(check, backward),
            fingerprints=backward.fingerprints,
            draws=[end.draws for end in backward.rank_ends],
            repeats_itself=state.repeats_itself
            if backward.overflowed
            else backward.replay.repeats_itself,
        )


def run_check(plan: Plan, launcher: Launcher) -> Report:
    card, recipe = Scorecard(plan.options.waive), Recipe(**launcher.arguments)
    isolated, steps = Isolation(launcher.device, launcher.threads), len(plan.feed.steps)
    health.require_distinct_data(card, plan.feed)
    with ExitStack() as cleanup:
        with isolated():
            reference = build_reference(
                recipe,
                plan.reference,
                plan.options.seed,
                launcher.device,
                cleanup,
            )
        health.require_trainable(card, reference.plain.params.values())
        unwrapped = _before_set_up(plan, reference, card)
        recordings = Recordings(plan.layout, card)
        findings: list[Finding] = []
        origin, checked, has_restarted = None, {}, False
        stop, save = (plan.restart.after, plan.restart.save) if plan.restart else (steps, None)
        try:
            with (
                launcher.start(rank.train, rank.work_of(plan, stop, save=save)) as ranks,
                Progress(steps) as progress,
            ):
                inbox = Inbox(ranks, recordings, isolated, last_step=stop - 1)
                cleanup.callback(inbox.end_turn)  # for Ctrl-C between two stages
                with inbox.receive(SetupDone) as events:
                    check = _after_set_up(unwrapped, events)
                    checked = describe_check(check, events)
                    state = check_setup(check, events)
                updates = _update_check(check)
                past = _Past()
                for step in range(stop):
                    progress.show(step)
                    past.remember(check, step, state)
                    state = check_step(check, updates, state, inbox)
                ranks.finish()
            if has_restarted := plan.restart is not None:
                past.remember(check, stop, state)
                _resume(check, updates, state, past, inbox, launcher)
        except PassMismatch as mismatch:
            findings = mismatch.findings
            if not has_restarted:
                findings, origin = find_origin(mismatch, launcher, isolated)
        except Mismatch as mismatch:
            findings = mismatch.findings
        else:
            health.require_training(card, steps, updates.has_moved)
            updates.remark_on_blunt_updates(are_weights_coarser=bool(check.storage_eps))
            recordings.remark_on_axes()
            note_what_was_not_exercised(check)
    if card.readings:
        checked["reference"] = ", ".join(
            filter(None, [" or ".join(card.readings), checked["reference"]])
        )
    return Report(
        findings=after_restart(findings) if has_restarted else findings,
        comparisons=card.comparisons,
        losses=card.losses,
        reference_losses=card.reference_losses,
        notes=[*card.notes(), *launcher.notes],
        caveats={} if findings else card.caveats(),
        exemptions=card.exemptions(),
        checked={topic: text for topic, text in checked.items() if text},
        sharpness=None if findings else card.sharpness(),
        origin=origin,
        inputs=plan.feed.description,
        steps=steps,
        mesh=dict(plan.layout.axes),
        environment=describe_environment(launcher.device),
        sharding=recordings.sharding,
        collectives=recordings.collectives,
        memory=recordings.memory,
    )


@dataclass
class _Past:
    """What shows that restarted ranks have gone back to an earlier step."""

    digests: dict[int, str] = field(default_factory=dict)
    first_draws: Sequence[Draws] = ()

    def remember(self, check: Check, step: int, state: State) -> None:
        if check.plan.restart is not None:
            self.digests[step] = weights_digest(
                state.params.tensors(), check.reference.plain.params
            )
            self.first_draws = self.first_draws or state.draws


def _resume(
    check: Check, updates: UpdateCheck, state: State, past: _Past, inbox: Inbox, launcher: Launcher
) -> None:
    """Takes new ranks through the rest of the steps. The reference goes on as it is."""
    restart, plain, card = check.plan.restart, check.reference.plain, check.card
    assert restart is not None and isinstance(launcher, LocalLauncher)
    transient, old = (
        plain.transient_buffers(),
        zip(state.params.by_rank.values(), state.buffers, strict=True),
    )
    before = check.gathered(
        {n: s for n, s in {**p, **b}.items() if n not in transient} for p, b in old
    )
    plan, steps = (
        replace(check.plan, layout=restart.layout, feed=restart.feed),
        len(restart.feed.steps),
    )
    check = replace(check, plan=plan)
    updates.layout = inbox.recordings.layout = plan.layout
    inbox.recordings.start_over()
    work = rank.work_of(plan, steps, first_step=restart.after, load=restart.load)
    with launcher.for_layout(plan.layout).start(rank.train, work) as ranks:
        inbox.ranks, inbox.last_step = ranks, steps - 1
        with inbox.receive(SetupDone) as events:
            check = _after_set_up(check, events)
            after = check.gathered({**event.params, **event.buffers} for event in events)
            check_restart(
                card,
                restart.after,
                before,
                after,
                plan.layout,
                plain.params,
                past.digests,
                plain.params,
            )
            state = replace(
                state,
                params=check.gathered(event.params for event in events),
                buffers=[event.buffers for event in events],
                attributes=[state.attributes[0]] * plan.layout.dp_size,
                draws=past.first_draws,
            )
        for _ in range(restart.after, steps):
            state = check_step(check, updates, state, inbox)
        ranks.finish()


def _before_set_up(plan: Plan, reference: ReferenceModel, card: Scorecard) -> Check:
    """Matches the user's patterns, so that a wrong one fails before any rank starts."""
    plain, options = reference.plain, plan.options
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


def _after_set_up(check: Check, events: Sequence[SetupDone]) -> Check:
    for event in events:
        for note in event.notes:
            check.card.note(note)
    given = {f.name: any(getattr(e.overrides, f.name) for e in events) for f in fields(Overrides)}
    storage, own = check.plan.precision.optimizer, check.reference.plain.params
    is_stored_so = any(
        shard.data is not None and shard.data.dtype == storage and own[name].dtype != storage
        for event in events
        for name, shard in event.params.items()
        if name in own
    )
    return replace(
        check,
        overrides=Overrides(**given),
        units={name: dtype for event in events for name, dtype in event.units.items()},
        storage_eps=eps(storage) if is_stored_so else 0.0,
    )


def _update_check(check: Check) -> UpdateCheck:
    return UpdateCheck(
        stepper=check.reference,
        card=check.card,
        layout=check.layout,
        declared=check.plan.precision.optimizer,
        tolerances=check.tolerances,
        has_own_step=check.overrides.step,
    )


def _update(
    check: Check, state: State, backward: Backward, grads: FinalGrads, events: Sequence[UpdateDone]
) -> Update:
    card, reference, step = check.card, check.reference, events[0].step

    def load_grads(model_rank: int, perturbation: Perturbation | None, unit: float) -> None:
        if perturbation is not None and grads.actual is None:
            reference.load_grads(grads.perturbed(perturbation), grads.with_gradient)
        else:
            reference.load_grads(grads.values(model_rank), grads.with_gradient)
        if perturbation is not None:
            perturb(reference.plain.grads().values(), perturbation, unit)

    says_so = not backward.overflowed and all(event.skipped for event in events)
    if card.exempt("skipped_update", "update", step, reference.plain.params, evidence=says_so):
        text = (
            "Setup(step=...) skipped the update at step {}, for no reason that the reference saw."
        )
        card.caveat("skipped_steps", text, [step])
    skipped = backward.overflowed or says_so
    card.note("The update was skipped at step {}.", [step] if skipped else [])
    return Update(
        step=step,
        before=state.params,
        after=check.gathered(event.params for event in events),
        views=[event.optimizer for event in events],
        random=events[0].random,
        load_grads=load_grads,
        skipped=skipped,
        saw_grads=grads.actual is not None,
        written=backward.rank_ends[0].params,
    )


def _hooks_again(
    check: Check, grads: FinalGrads, updated: Gathered, event: AfterStepDone
) -> Callable[[], None]:
    def repeat() -> None:
        grads.repeat_hook()
        check.reference.plain.load_params(updated.tensors())
        check.reference.run_hook(check.reference.recipe.after_step, event.step, event.random)

    return repeat


def _attributes(check: Check, backward: Backward) -> list[Attributes]:
    """Each data rank keeps what its own pass left, and gets what the hooks have set since."""
    ends, now = backward.ends, check.reference.plain.attributes()
    own = [ends[dp_rank % len(ends)].attributes for dp_rank in range(check.layout.dp_size)]
    return [with_changes(mine, ends[0].attributes, now) for mine in own]
