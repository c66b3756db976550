"""The `loss` and `grad` stages: the ranks' pass against the reference's replay of it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from gradparity._checker import health
from gradparity._checker.causes import FailedPass
from gradparity._checker.first_pass import comparable, first_pass
from gradparity._checker.gradients import has_same_forward, judge_grads, with_zeros
from gradparity._checker.plan import Check, State, rewound
from gradparity._checker.pooling import pooled_ends
from gradparity._checker.readings import (
    SplitQuestion,
    forced_reading,
    joined_only,
    joined_readings,
    require_synchronised_norms,
)
from gradparity._checker.replay import LOSS, Reading, StepReplay, replay_of
from gradparity._checker.scorecard import Mismatch
from gradparity._errors import CannotCheck, HealthCheckError, WorkerError
from gradparity._events import BackwardDone, mean_losses
from gradparity._findings import Finding
from gradparity._reference.passes import End, Pass, Start
from gradparity._shards.assemble import FullTensor, Gathered, Replica
from gradparity._tolerance.compare import Result, compare, eps, first_bound
from gradparity._tolerance.distance import fingerprints, gap
from gradparity._tolerance.noise import Noise
from gradparity._tolerance.values import ValueTolerance


class PassMismatch(Mismatch):
    """A wrong loss or gradient. `replay` can trace the pass, to find where it starts."""

    def __init__(self, findings: Sequence[Finding], replay: StepReplay, may_be_masks: bool) -> None:
        super().__init__(findings, may_be_masks)
        self.replay = replay


@dataclass(frozen=True)
class Deferred:
    """A failure that stands unless the ranks' own `after_backward` finishes the reduction."""

    names: Sequence[str]
    failure: Callable[[], PassMismatch]


@dataclass(kw_only=True)
class Backward:
    """A step after its pass. The reference holds the buffers that `ends[0]` has."""

    replay: StepReplay
    ends: Sequence[End]
    rank_ends: Sequence[End]
    """Of the replay of each rank's own batch, whichever reading the ranks matched."""
    pooled_ends: Callable[[], Sequence[tuple[str, End]]]
    """What the pass leaves if the ranks pool their buffers, in each way that they may."""
    with_gradient: frozenset[str]
    fingerprints: Mapping[str, Tensor]
    actual: Gathered | None
    """The ranks' gradients; `None` if they cannot be seen, or overflowed."""
    reference_grads: Mapping[str, Tensor] | None
    """The reference's gradients, kept only where the ranks' cannot take their place."""
    overflowed: bool
    deferred: Deferred | None
    written: Mapping[str, Tensor]
    """The weights that the replay's forward wrote to."""

    def release_gradients(self) -> None:
        self.actual = None
        self.reference_grads = None
        self.deferred = None

    @contextmanager
    def unless_mended(self) -> Iterator[None]:
        """Wrong gradients come before whatever they make the ranks' hook do."""
        try:
            yield
        except WorkerError:
            if self.deferred is None:
                raise
            raise self.deferred.failure() from None


@dataclass(frozen=True)
class Attempt:
    """The ranks against one reading of the batches."""

    replay: StepReplay
    done: Pass
    expected: Mapping[str, Tensor]
    loss: list[Result]
    """For a program, the outputs of its calls stand in its place."""
    grads: list[Result]
    has_same_forward: bool
    as_split: Sequence[Start]

    @property
    def has_right_loss(self) -> bool:
        return all(result.passed for result in self.loss)

    @property
    def failed_grads(self) -> list[Result]:
        return [result for result in self.grads if not result.passed]

    def failure(self, actual: Gathered | None) -> FailedPass:
        return FailedPass(
            self.replay,
            self.done,
            self.expected,
            actual,
            self.grads,
            self.has_same_forward,
            self.as_split,
        )


def check_batches(check: Check, state: State, events: Sequence[BackwardDone]) -> Backward:
    card = check.card
    plain = check.reference.plain
    step = events[0].step
    losses = mean_losses([event.loss for event in events])
    actual = _visible_grads(check, events)
    replay, done, overflowed = _first_pass(replay_of(check, state, events), state, losses, actual)
    health.note_masks(replay, events)
    question = SplitQuestion(replay, done)
    compared = None if overflowed else actual
    attempt = _best_attempt(question, events, losses, compared)

    outputs = attempt.replay.outputs(attempt.done)
    health.require_finite(card, step, {LOSS: outputs[LOSS]} if overflowed else outputs)
    card.losses.append(_mean(losses.values()))
    card.reference_losses.append(outputs[LOSS].item())
    _require_room(question, attempt)
    _check_loss(attempt, losses, compared)
    deferred = check_grads(attempt, compared)
    require_synchronised_norms(attempt.replay, attempt.done)
    _remark_on_split(question, attempt.replay)

    # A gradient that was zeroed rather than unset is still there, even if the pass adds none.
    zeroed = [name for name, param in plain.params.items() if param.grad is not None]
    join = None
    if plain.buffer_names() or check.reference.has_hook("after_step"):
        join = question.join
    joined = joined_readings(replay.rank_starts[0], join) if join is not None else []
    backward = conclude(state, attempt, done, joined, compared, zeroed)
    backward.overflowed = overflowed
    backward.deferred = deferred
    backward.written = done.ends[0].params
    if deferred is not None:
        backward.reference_grads = attempt.done.grads
    return backward


def _first_pass(
    replay: StepReplay, state: State, losses: Mapping[int, float], actual: Gathered | None
) -> tuple[StepReplay, Pass, bool]:
    """A reference that is to take the joined batch need not be able to take a part of it."""
    try:
        return first_pass(replay, state, losses, actual)
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        if isinstance(error, HealthCheckError) or (joined := joined_only(replay)) is None:
            raise
    return first_pass(joined, state, losses, actual)


def _require_room(question: SplitQuestion, attempt: Attempt) -> None:
    """Ranks that agree with each other may rightly have the result of the joined batch."""
    has_failed = attempt.failed_grads or not attempt.has_right_loss
    if question.out_of_memory and has_failed and all(r.replicas == 1 for r in attempt.grads):
        raise CannotCheck(
            "the ranks do not have the mean of their own batches, and the joined batch, whose "
            "result they may rightly have, does not fit into memory "
            f"({question.out_of_memory[0]}). Check with a smaller batch."
        )


def conclude(
    state: State,
    attempt: Attempt,
    per_rank: Pass,
    joined: Sequence[Reading],
    actual: Gathered | None,
    with_gradient: Iterable[str],
) -> Backward:
    """Leaves the reference as the pass that the ranks matched has left it."""
    check = attempt.replay.check
    card = check.card
    grads = attempt.done.grads
    ends = attempt.done.ends
    card.had_gradient |= {n for n, grad in grads.items() if n in card.had_gradient or grad.any()}
    health.remark_on_randomness(card, [end.draws for end in per_rank.ends], state.draws)
    check.reference.plain.load_buffers(ends[0].buffers)
    check.reference.plain.load_attributes(ends[0].attributes)
    return Backward(
        replay=attempt.replay,
        ends=ends,
        rank_ends=per_rank.ends,
        pooled_ends=cache(partial(_pooled_ends, state, attempt.replay, per_rank.ends, joined)),
        with_gradient=frozenset({*grads, *with_gradient}),
        fingerprints=fingerprints(grads.items()),
        actual=actual,
        reference_grads=grads if actual is None else None,
        overflowed=False,
        deferred=None,
        written={},
    )


def _pooled_ends(
    state: State, replay: StepReplay, rank_ends: Sequence[End], joined: Sequence[Reading]
) -> list[tuple[str, End]]:
    with rewound(replay.check, state):
        return list(pooled_ends(replay, rank_ends, joined))


def _visible_grads(check: Check, events: Sequence[BackwardDone]) -> Gathered | None:
    grads = check.gathered(event.grads for event in events)
    # An engine, or an optimizer that steps during backward, keeps its gradients to itself.
    is_hidden = any(event.grads is None for event in events) or (
        check.overrides.step and not grads.tensors()
    )
    names = check.reference.plain.params
    if not check.card.exempt("unseen_gradients", "grad", events[0].step, names, evidence=is_hidden):
        return grads
    check.card.caveat(
        "unseen_gradients",
        "The gradients could not be seen, so they were judged through the update, which Adam makes "
        "nearly blind to a wrong factor. Setup(read_grads=...) would show them.",
    )
    return None


def _best_attempt(
    question: SplitQuestion,
    events: Sequence[BackwardDone],
    losses: Mapping[int, float],
    actual: Gathered | None,
) -> Attempt:
    """The reading that the ranks match, or else the one that fits best. See [Note: Readings]."""
    per_rank = question.replay
    batch = question.replay.check.plan.reference.batch

    def attempt(replay: StepReplay) -> Attempt:
        done = question.per_rank if replay is per_rank else replay.run()
        return _attempt(replay, done, events, losses, actual)

    def distance(replay: StepReplay, done: Pass) -> float:
        if actual is None:
            loss = replay.mean_loss(done.ends)
            error = abs(_mean(losses.values()) - loss) / (abs(loss) or 1.0)
            return error if math.isfinite(error) else math.inf
        return gap(actual.tensors(), done.grads, comparable(actual, done.grads))

    if batch in ("global", "across_ranks"):
        return attempt(replace(per_rank, reading=forced_reading(per_rank, batch, question)))
    candidates = []
    further = []
    if batch == "auto" and question.may_have_other_readings():
        from_per_rank = distance(per_rank, question.per_rank)
        candidates.append((from_per_rank, per_rank))
        if from_per_rank > first_bound(torch.float32):
            for reading in question.other_readings():
                replay = replace(per_rank, reading=reading)
                done = replay.try_run()
                # Its noise may be far larger, and must not excuse ranks that are further from it.
                if done is not None and (other := distance(replay, done)) < from_per_rank:
                    candidates.append((other, replay))
                elif done is not None:
                    further.append(replay)
    best = None
    for _, replay in sorted(candidates, key=lambda pair: pair[0]) or [(0.0, per_rank)]:
        tried = attempt(replay)
        if tried.has_right_loss and not tried.failed_grads:
            return tried
        if best is None or (tried.has_right_loss and not best.has_right_loss):
            best = tried
    assert best is not None
    # The ranks have failed. A reading that gives their loss says best what else they got wrong.
    if best.has_right_loss:
        return best
    for tried in map(attempt, further):
        if tried.has_right_loss and tried.failed_grads:
            return tried
    return best


def _attempt(
    replay: StepReplay,
    done: Pass,
    events: Sequence[BackwardDone],
    losses: Mapping[int, float],
    actual: Gathered | None,
) -> Attempt:
    check = replay.check
    expected = with_zeros(check, done.grads, actual)
    loss = replay.outputs(done)[LOSS]
    noise = Noise({LOSS: loss, **expected}, replay.replays())
    loss_results = []
    # The gradients come first, or each replay for the loss would measure them all.
    is_same = has_same_forward(replay, done, losses)
    grad_results = [] if actual is None else judge_grads(replay, noise, expected, actual, is_same)
    noise.settle(expected)
    if losses:
        # The ranks' loss may be as coarse as was declared, if it is.
        coarsest = max(eps(event.loss.dtype) for event in events if event.loss is not None)
        loss_eps = max(
            eps(done.ends[0].loss_dtype), min(eps(check.plan.precision.compute), coarsest)
        )
        fixed = {LOSS: check.tolerances["loss"]} if "loss" in check.tolerances else {}
        rule = ValueTolerance(noise, loss_eps, fixed)
        loss_results = compare(_as_tensors(losses, loss), {LOSS: loss}, rule)
    has_same_loss = _mean(losses.values()) == replay.mean_loss(done.ends)
    as_split = replay.rank_starts if replay.reading.is_joined else ()
    return Attempt(replay, done, expected, loss_results, grad_results, has_same_loss, as_split)


def _check_loss(attempt: Attempt, losses: Mapping[int, float], actual: Gathered | None) -> None:
    replay = attempt.replay
    card = attempt.replay.check.card
    step = attempt.replay.step
    if card.exempt("unseen_loss", "loss", step, ["loss"], evidence=not losses):
        card.caveat(
            "unseen_loss", "No rank returned a loss, so it was judged through the gradients."
        )
        return
    (result,) = attempt.loss
    card.score("loss", step, [replace(result, name="loss")])
    if result.passed:
        return
    mean = _as_tensors(losses, replay.outputs(attempt.done)[LOSS])
    card.fail(pass_mismatch([attempt.failure(actual).loss_finding(result, mean, losses)], attempt))


def check_grads(attempt: Attempt, actual: Gathered | None) -> Deferred | None:
    """Returns the failure, in place of raising it, if the ranks' own hook may yet mend it."""
    replay = attempt.replay
    check = attempt.replay.check
    failed = attempt.failed_grads
    passed = [result for result in attempt.grads if result.passed]

    def failure() -> PassMismatch:
        check.card.score("grad", replay.step, failed)
        return pass_mismatch(attempt.failure(actual).grad_findings(), attempt)

    # Behind a hook of the reference's, which may clip, only a reduction can still be to come.
    may_be_mended = check.overrides.after_backward and (
        not check.reference.has_hook("after_backward") or all(r.replicas > 1 for r in failed)
    )
    if failed and not may_be_mended:
        check.card.score("grad", replay.step, attempt.grads)
        check.card.fail(pass_mismatch(attempt.failure(actual).grad_findings(), attempt))
        return None
    check.card.score("grad", replay.step, passed)
    _note_what_widened(replay, passed)
    return Deferred([result.name for result in failed], failure) if failed else None


def _note_what_widened(replay: StepReplay, results: Sequence[Result]) -> None:
    card = replay.check.card
    precision = replay.check.plan.precision
    step = replay.step
    inexact = [r.name for r in results if r.verdict.error > first_bound(torch.float32)]
    is_declared = precision.compute is not None or precision.reduce is not None
    is_low = eps(replay.reference_dtype) > eps(torch.float32)
    dtype = replay.arithmetic.param_dtype
    units = replay.arithmetic.units
    casting = [name for name, cast in units.items() if name and dtype is not None and cast == dtype]
    card.exempt("declared_precision", "grad", step, inexact, evidence=is_declared)
    card.exempt(
        "other_kernels", "grad", step, inexact, evidence=is_low and replay.runs_other_kernels
    )
    varies = replay.repeats_itself is False
    card.exempt("unrepeatable_kernels", "grad", step, inexact, evidence=varies)
    card.exempt("unit_inputs", "grad", step, casting, evidence=dtype is not None)


def _remark_on_split(question: SplitQuestion, matched: StepReplay) -> None:
    card = matched.check.card
    reading = matched.reading
    card.readings[reading.description] = None
    if matched.check.plan.reference.batch != "auto":
        return
    card.exempt(
        "joined_batch", "grad", matched.step, question.per_rank.grads, evidence=reading.is_joined
    )
    if reading.is_one_batch or not card.wants_caveat("depends_on_split"):
        return
    if question.gap is None:
        card.note(
            f"It was not asked whether one process would get the same, since {question.why_not}."
        )
    elif question.gap and not (reading.is_joined and question.is_same_across()):
        card.caveat(
            "depends_on_split",
            f"At step {matched.step} the ranks are right about their own batches, but the joined "
            f"batch would give other gradients (by {question.gap:.1e}). Usually each batch is "
            "averaged over its own number of tokens or rows: divide by the count of all of them.",
        )


def pass_mismatch(findings: Sequence[Finding], attempt: Attempt) -> PassMismatch:
    """Masks that the reference cannot draw make forward wrong, in a way that shows no cause.

    Replicas that should share a mask and do not have a cause, so their failure stands.
    """
    replay = attempt.replay
    layout = replay.check.layout
    is_cut = layout.world_size > layout.dp_size or replay.check.overrides.forward_backward
    modules = replay.check.reference.plain.modules()
    mixes_rows = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
    has_no_cause = findings[0].cause not in ("replicas_differ", "training_mode", "non_finite")
    may_be_masks = (
        attempt.done.drew_numbers
        and not attempt.has_right_loss
        and has_no_cause
        and (is_cut or mixes_rows or replay.ranks_compile or replay.ranks_exchange_rows)
    )
    return PassMismatch(findings, replay, may_be_masks)


def _as_tensors(losses: Mapping[int, float], like: Tensor) -> dict[str, FullTensor]:
    mean = Replica(like.new_tensor(_mean(losses.values())), tuple(losses))
    return {LOSS: FullTensor(replicas=(mean,), shards=())}


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed) if listed else math.nan
