"""One step of either call, stage by stage."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradparity._checker.backward_stage import Backward, check_batches
from gradparity._checker.buffer_stage import check_buffers
from gradparity._checker.call_stage import check_calls
from gradparity._checker.data_stage import adopt_scaled_rate
from gradparity._checker.hook_stages import (
    FinalGrads,
    check_after_backward,
    check_after_step,
    check_written_weights,
)
from gradparity._checker.inbox import Inbox
from gradparity._checker.plan import Check, State
from gradparity._checker.update_stage import Update, UpdateCheck
from gradparity._events import AfterBackwardDone, AfterStepDone, BackwardDone, UpdateDone
from gradparity._reference.arithmetic import perturb
from gradparity._shards.assemble import Gathered
from gradparity._shards.plain import Attributes, with_changes
from gradparity._tolerance.noise import Perturbation


def check_step(check: Check, updates: UpdateCheck, state: State, inbox: Inbox) -> State:
    """Each stage starts from the ranks' own state. Raises `Mismatch` at the first that fails."""
    reference = check.reference

    with inbox.receive(BackwardDone) as passes:
        if passes[0].calls is None:
            backward = check_batches(check, state, passes)
        else:
            backward = check_calls(check, state, passes)

    with backward.unless_mended(), inbox.receive(AfterBackwardDone) as hooks:
        grads = check_after_backward(check, state, backward, hooks)
        before = check_written_weights(check, state, hooks)
        backward.release_gradients()

    with inbox.receive(UpdateDone) as steps:
        adopt_scaled_rate(check, steps)
        update = _update(check, before, backward, grads, steps)
        updates.check(update, check.model_ranks())
        reference.after_update(update.before.tensors(), update.after.tensors(), update.skipped)

    with inbox.receive(AfterStepDone) as ends:
        params = check_after_step(check, update.after, backward, ends)
        if views := [end.optimizer for end in ends if end.optimizer is not None]:
            updates.check_state(update.step, views)
        repeat_hooks = _hooks_again(check, grads, update.after, ends[0])
        check_buffers(check, state, backward, repeat_hooks, ends, inbox.has_broadcast)
        reference.after_step()
        return _next_state(check, state, backward, params, ends)


def update_check(check: Check) -> UpdateCheck:
    return UpdateCheck(
        stepper=check.reference,
        card=check.card,
        layout=check.layout,
        declared=check.plan.precision.optimizer,
        tolerances=check.tolerances,
        has_own_step=check.overrides.step,
    )


def _update(
    check: Check,
    before: Gathered,
    backward: Backward,
    grads: FinalGrads,
    events: Sequence[UpdateDone],
) -> Update:
    card = check.card
    reference = check.reference
    step = events[0].step

    def load_grads(model_rank: int, perturbation: Perturbation | None, unit: float) -> None:
        if perturbation is not None and grads.actual is None:
            reference.load_grads(grads.perturbed(perturbation), grads.with_gradient)
        else:
            reference.load_grads(grads.values(model_rank), grads.with_gradient)
        if perturbation is not None:
            perturb(reference.plain.grads().values(), perturbation, unit)

    says_so = not backward.overflowed and all(event.skipped for event in events)
    if card.exempt("skipped_update", "update", step, reference.plain.params, evidence=says_so):
        text = "The ranks skipped the update at step {}, for no reason that the reference saw."
        card.caveat("skipped_steps", text, [step])
    skipped = backward.overflowed or says_so
    if skipped:
        card.note("The update was skipped at step {}.", [step])
    return Update(
        step=step,
        before=before,
        after=check.gathered(event.params for event in events),
        views=[event.optimizer for event in events],
        random=events[0].random,
        load_grads=load_grads,
        skipped=skipped,
        saw_grads=grads.actual is not None,
        written=backward.written,
    )


def _hooks_again(
    check: Check, grads: FinalGrads, updated: Gathered, event: AfterStepDone
) -> Callable[[], None]:
    def repeat() -> None:
        grads.repeat_hook()
        check.reference.plain.load_params(updated.tensors())
        check.reference.run_hook("after_step", event.step, event.random)

    return repeat


def _next_state(
    check: Check, state: State, backward: Backward, params: Gathered, ends: Sequence[AfterStepDone]
) -> State:
    if not backward.overflowed:
        state = replace(state, repeats_itself=backward.replay.repeats_itself)
    return replace(
        state,
        params=params,
        buffers=[end.buffers for end in ends],
        attributes=_attributes(check, backward),
        fingerprints=backward.fingerprints,
        draws=[end.draws for end in backward.rank_ends],
    )


def _attributes(check: Check, backward: Backward) -> list[Attributes]:
    """Each data rank keeps what its own pass left, and gets what the hooks have set since."""
    ends = backward.ends
    now = check.reference.plain.attributes()
    by_dp_rank = [ends[dp_rank % len(ends)].attributes for dp_rank in range(check.layout.dp_size)]
    return [with_changes(attributes, ends[0].attributes, now) for attributes in by_dp_rank]
