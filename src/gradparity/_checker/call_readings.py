"""What a program's gradients are expected to be: the replay of the ranks' calls, or one process's.

Where a call cannot be repeated alone, as under a synchronised norm or context parallel, the ranks
are held to the reference's own pass.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradparity._checker.asking import (
    Answer,
    ask,
    ask_of_some,
    has_batch_norm,
    is_whole_ratio,
    snapped,
)
from gradparity._checker.backward_stage import Attempt
from gradparity._checker.data_stage import Data
from gradparity._checker.first_pass import comparable, first_pass
from gradparity._checker.gradients import judge_grads, value_rule, with_zeros
from gradparity._checker.readings import LEAST_GAP
from gradparity._checker.repeats import CannotRepeat, Passes, repeats_in
from gradparity._checker.replay import Reading, StepReplay, exchange_rows, units_for
from gradparity._checker.scorecard import Mismatch
from gradparity._errors import CannotCheck, HealthCheckError
from gradparity._reference.passes import Pass, Start, add_remainder
from gradparity._reference.wrapped import WrappedModel, whole
from gradparity._shards.assemble import FullTensor, Gathered
from gradparity._tolerance.compare import (
    FEW_ELEMENTS,
    MARGIN,
    Result,
    compare,
    eps,
    first_bound,
)
from gradparity._tolerance.distance import common_factor, gap
from gradparity._tolerance.noise import Noise, Tensors

_ONE_PROCESS = "the pass of one process"
# Gradients that differ by this share of their norm need no replay to be told from rounding.
_GROSS = 0.3
_SAMPLED_TENSORS = 15
# A reading is clearly nearer to the ranks if it leaves no more than this share of the error.
_CLEARLY_NEARER = 0.75


@dataclass(frozen=True)
class Tried:
    """The ranks against one reading of a program's update."""

    attempt: Attempt
    values: Mapping[str, FullTensor]
    """What the ranks' calls returned and passed back."""
    input_grads: Sequence[Result]
    per_rank: Pass
    answer: Answer
    remainder: Tensors

    @property
    def is_one_process(self) -> bool:
        return self.attempt.replay.reading.description == _ONE_PROCESS

    @property
    def passed(self) -> bool:
        results = *self.attempt.loss, *self.attempt.grads, *self.input_grads
        return all(result.passed for result in results) and not self.answer.gap


def best_reading(passes: Passes, data: Data, actual: Gathered | None) -> Tried:
    """The replay of the ranks' calls, unless they are nearer to the reference's own pass."""
    drew = passes.drew_numbers
    has_own_pass = actual is not None and not passes.own.overflowed
    if data.fault is not None:
        return _despite_the_rows(passes, data.fault, actual)
    try:
        tried = _call_by_call(passes, data, actual)
    except (HealthCheckError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The plain model cannot take a part of a sequence, for one.
        reason = str(error).partition("\n")[0] or "its arguments cannot be sent"
        return _for_want_of_a_replay(passes, data, actual, reason)
    if not tried.attempt.has_right_loss and not _repeats_own_calls(passes, tried.attempt.replay):
        return _for_want_of_a_replay(passes, data, actual, "the model changes between the calls")
    if tried.passed or not has_own_pass or not data.is_same:
        return tried
    assert actual is not None
    # Its noise is far larger, and must not excuse ranks that are further from it.
    ranks = actual.tensors()
    if _is_as_wrong_for_one_process(passes, tried, ranks):
        return tried
    is_nearer = _scatter(ranks, passes.own.grads) < _scatter(ranks, tried.attempt.expected)
    if is_nearer or gap(ranks, passes.own.grads) < gap(ranks, tried.attempt.expected):
        joined = _as_one_process(passes, actual)
        if joined.passed or (is_nearer and _has_forward_of_one_process(joined, tried, drew)):
            return replace(joined, per_rank=tried.per_rank)
    # Both readings fail. A part of a row that is replayed alone would blame the wrong module.
    if passes.cuts_rows and not tried.attempt.has_right_loss:
        joined = _as_one_process(passes, actual)
        if not joined.passed:
            return replace(joined, per_rank=tried.per_rank)
    return tried


def _is_as_wrong_for_one_process(passes: Passes, tried: Tried, ranks: Tensors) -> bool:
    """Whether only gradients have failed, and one process's are not clearly nearer to those."""
    attempt = tried.attempt
    if not attempt.has_right_loss or tried.answer.gap:
        return False
    names = {result.name for result in attempt.failed_grads} & ranks.keys()

    def distance(grads: Tensors) -> float:
        return gap(ranks, {name: grads[name] for name in names}, names)

    if not names or not names <= passes.own.grads.keys():
        return False
    return distance(passes.own.grads) > _CLEARLY_NEARER * distance(attempt.expected)


def _repeats_own_calls(passes: Passes, replay: StepReplay) -> bool:
    """Not if the program changes its model within an update, as sharpness-aware training does."""
    start = passes.own_start()
    replayed = replay.outputs(replay.run([start]))
    computed = {
        repeat.output(place): output
        for repeat in repeats_in([start])
        for place, output in whole(repeat.call.outputs).items()
        if output.is_floating_point()
    }
    distance = gap(computed, {name: replayed[name] for name in computed if name in replayed})
    return not distance > max(LEAST_GAP, MARGIN * eps(replay.reference_dtype))


def _for_want_of_a_replay(
    passes: Passes, data: Data, actual: Gathered | None, reason: str
) -> Tried:
    """Only the reference's own pass is left, which must not differ from the ranks' by chance."""
    if data.is_same:
        tried = _as_one_process(passes, actual)
        # Dropout is no obstacle, since a second run can turn it off.
        has_other_draws = passes.drew_numbers and passes.check.plan.dropout_off
        if tried.passed or not (has_other_draws or has_batch_norm(passes)):
            return tried
    raise CannotCheck(
        f"one process cannot repeat a call that the ranks make ({reason}), and has other rows, "
        "statistics or random numbers itself. Use check_parity, with Setup(forward_backward=...)."
    )


def _despite_the_rows(passes: Passes, fault: Mismatch, actual: Gathered | None) -> Tried:
    """Ranks that cut their rows in an unknown way may still get the gradients of one process."""
    is_handed = any(own.is_handed for own in passes.own_calls)
    if actual is None or passes.own.overflowed or is_handed:
        raise fault
    fault.may_be_masks = passes.drew_numbers
    if not gap(actual.tensors(), passes.own.grads) < _GROSS:
        raise fault
    joined = _as_one_process(passes, actual)
    if not joined.passed:
        raise fault
    return joined


def _has_forward_of_one_process(joined: Tried, tried: Tried, drew: bool) -> bool:
    """Both fail, and the one that gives the ranks' outputs says best what else they got wrong."""
    if tried.attempt.has_right_loss:
        return False
    return joined.attempt.has_right_loss and (bool(joined.attempt.loss) or not drew)


def _scatter(actual: Tensors, expected: Tensors) -> float:
    """The error apart from a common factor, which a fault may add."""
    is_alike = all(actual[n].shape == expected[n].shape for n in actual.keys() & expected.keys())
    return common_factor(actual, expected)[1] if is_alike else math.inf


def _replay(passes: Passes, starts: Sequence[Start], reading: Reading) -> StepReplay:
    check = passes.check
    compiles = any(event.is_compiled for event in passes.events)
    dtype = max((param.dtype for param in check.reference.plain.params.values()), key=eps)
    return StepReplay(
        check=check,
        step=passes.step,
        rank_starts=starts,
        reading=reading,
        arithmetic=replace(check.reference.arithmetic, units=units_for(check, dtype, compiles)),
        ranks_with_loss=(),
        ranks_compile=compiles,
        ranks_exchange_rows=exchange_rows(check, passes.events),
        earlier=passes.state.fingerprints,
    )


def _call_by_call(passes: Passes, data: Data, actual: Gathered | None) -> Tried:
    starts = passes.rank_starts()
    batches = (batch for start in starts for batch in start.micro_batches)
    sums_otherwise = any(sum(bool(each.output_grads) for each in batch) > 1 for batch in batches)
    reading = Reading("each rank's calls apart", starts, sums_otherwise=sums_otherwise)
    replay, per_rank, _ = first_pass(_replay(passes, starts, reading), passes.state, {}, actual)
    outputs, input_grads = passes.rank_values(starts)
    computed = replay.outputs(per_rank)
    if any(
        name not in computed or _shape(full) != computed[name].shape
        for name, full in outputs.items()
    ):
        raise CannotRepeat("it returns other shapes there")
    if actual is None:
        return _judged(replay, per_rank, None, outputs, {}, per_rank, Answer(1.0), {}, ())

    if data.is_partial:
        answer = ask_of_some(passes, replay, per_rank)
    else:
        answer = ask(passes, replay, per_rank, data.is_same)
    as_found = _typical_factor(actual, per_rank.grads)
    as_split = _scaled(starts, as_found) if answer.is_weighting else ()
    done = per_rank
    if answer.reading is not None:
        replay = replace(replay, reading=answer.reading)
        done = replay.run()
        input_grads = {}  # They follow from the gradients that the ranks got.
    factor = 1.0 if answer.reading is not None else answer.factor
    by_hand, remainder = _beyond_the_calls(passes, replay, done, factor, as_found)
    if factor is None or answer.gap:
        factor = _typical_factor(actual, per_rank.grads, remainder)
        answer = replace(answer, factor=factor)
    else:
        factor *= by_hand
    if factor != 1:
        for grad in done.grads.values():
            grad.mul_(factor)
    add_remainder(done, remainder)
    scaled = _scaled(replay.reading.starts, factor, remainder)
    replay = replace(replay, rank_starts=scaled, reading=replace(replay.reading, starts=scaled))
    return _judged(
        replay, done, actual, outputs, input_grads, per_rank, answer, remainder, as_split
    )


def _as_one_process(passes: Passes, actual: Gathered | None) -> Tried:
    """What the reference's program got is expected. Its replays only measure the noise."""
    start = passes.own_start()
    reading = Reading(_ONE_PROCESS, [start], is_joined=True)
    replay = _replay(passes, [start], reading)
    done = replay.run()
    followed, computed = passes.own_values(start)
    replayed = replay.outputs(done)
    remainder = _difference({**passes.own.grads, **computed}, replayed)
    _leave_out_cancelled(passes, done.grads, done)
    add_remainder(done, remainder)
    starts = [replace(start, remainder=remainder)]
    replay = replace(replay, rank_starts=starts, reading=replace(reading, starts=starts))
    return _judged(replay, done, actual, followed, {}, done, Answer(1.0), {}, ())


def _judged(
    replay: StepReplay,
    done: Pass,
    actual: Gathered | None,
    outputs: Mapping[str, FullTensor],
    input_grads: Mapping[str, FullTensor],
    per_rank: Pass,
    answer: Answer,
    remainder: Tensors,
    as_split: Sequence[Start],
) -> Tried:
    computed = replay.outputs(done)
    expected = with_zeros(replay.check, done.grads, actual)
    values = {**outputs, **input_grads}
    noise = Noise({name: computed[name] for name in values} | expected, replay.replays())
    rule = value_rule(replay, noise)
    forward = compare(outputs, {name: computed[name] for name in outputs}, rule)
    passed_back = compare(input_grads, {name: computed[name] for name in input_grads}, rule)
    is_same = bool(forward) and all(result.verdict.is_exact for result in forward)
    is_sharper = (
        is_same and not replay.runs_other_kernels and not replay.check.plan.precision.compute
    )
    grads = [] if actual is None else judge_grads(replay, noise, expected, actual, is_sharper)
    attempt = Attempt(replay, done, expected, forward, grads, is_same, as_split)
    return Tried(attempt, values, passed_back, per_rank, answer, remainder)


def _beyond_the_calls(
    passes: Passes, replay: StepReplay, done: Pass, factor: float | None, as_found: float
) -> tuple[float, Tensors]:
    """What the program adds to the gradients of its calls: a factor by hand, or a remainder.

    The reference shows that by itself, where the replay of its own calls leaves something over.
    A weight penalty does that, and a head that is applied outside `forward`.
    """
    own = passes.own
    close = first_bound(torch.float32)
    if own.overflowed or not own.may_go_beyond_calls:
        return 1.0, {}
    if factor is not None and own.grads.keys() <= done.grads.keys():
        found, residual = common_factor(own.grads, done.grads)
        if residual <= close / MARGIN and abs(found - factor) <= close * factor:
            return 1.0, {}
    replayed = replay.run([passes.own_start()]).grads
    _leave_out_cancelled(passes, replayed, done)
    replayed = {name: grad for name, grad in replayed.items() if name in own.grads}
    if not (remainder := _difference(own.grads, replayed)):
        return 1.0, {}
    coarsest = max((eps(grad.dtype) for grad in own.grads.values()), default=0.0)
    rounding = max(close, 2 * coarsest)
    by_hand, residual = common_factor(own.grads, replayed)
    if residual > rounding or abs(by_hand - 1) <= rounding:
        return 1.0, remainder
    if is_whole_ratio(by_hand, min(rounding, LEAST_GAP)):
        return snapped(by_hand, rounding), {}
    passes.check.card.caveat(
        "unseen_gradients",
        "The program rescales its gradients by hand, which can hide a wrong factor. Clip with "
        "torch's clip_grad_norm_, or check once more without.",
    )
    # A norm depends on the masks and the rows, and each side rounds it.
    on_the_ranks = as_found / (factor or as_found)
    is_other_pass = (
        differs_by_chance(passes) or abs(on_the_ranks / by_hand - 1) <= MARGIN * rounding
    )
    return on_the_ranks if is_other_pass else by_hand, {}


def _leave_out_cancelled(passes: Passes, replayed: Tensors, done: Pass) -> None:
    """The reference's own calls give these a gradient, so its program has set that to `None`."""
    cancelled = set() if passes.own.overflowed else replayed.keys() - passes.own.grads.keys()
    plain = passes.check.reference.plain
    assert isinstance(plain, WrappedModel)
    plain.judged = [name for name in plain.judged if name not in cancelled]
    for name in cancelled:
        done.grads.pop(name, None)


def differs_by_chance(passes: Passes) -> bool:
    """Whether the reference's own gradients rightly differ from the ranks'."""
    is_random = passes.drew_numbers or any(own.is_handed for own in passes.own_calls)
    return is_random or has_batch_norm(passes) or passes.check.history.has_other_inputs


def _difference(whole_values: Tensors, replayed: Tensors) -> dict[str, Tensor]:
    differences = {
        name: value - replayed[name].to(value) if name in replayed else value
        for name, value in whole_values.items()
        if value.is_floating_point() or value.is_complex()
    }
    if not differences:
        return {}
    device = next(iter(differences.values())).device
    is_left = torch.stack([value.any().to(device) for value in differences.values()]).tolist()
    return {
        name: value
        for (name, value), left in zip(differences.items(), is_left, strict=True)
        if left
    }


def _typical_factor(actual: Gathered, grads: Tensors, remainder: Tensors | None = None) -> float:
    """Of the ranks' gradients over these. A fault in a few of them does not move the median."""
    ranks = actual.tensors()
    names = [name for name in comparable(actual, grads) if grads[name].numel() >= FEW_ELEMENTS]
    factors = []
    for name in sorted(names, key=lambda name: grads[name].numel())[:_SAMPLED_TENSORS]:
        from_calls = ranks[name].to(grads[name].device) - (remainder or {}).get(name, 0)
        factor, residual = common_factor({name: from_calls}, {name: grads[name]})
        if 0 < factor < math.inf:
            factors.append((residual, factor))
    # A gradient that is zero in theory is all noise, and has any factor.
    best = [factor for _, factor in sorted(factors)[: len(factors) // 2 + 1]]
    if not best:
        return 1.0
    coarsest = max(eps(grads[name].dtype) for name in names)
    return snapped(statistics.median_low(best), max(first_bound(torch.float32), coarsest / MARGIN))


def _scaled(
    starts: Sequence[Start], factor: float, remainder: Tensors | None = None
) -> list[Start]:
    return [replace(s, factor=s.factor * factor, remainder=remainder or {}) for s in starts]


def _shape(full: FullTensor) -> torch.Size | None:
    return full.replicas[0].tensor.shape if full.replicas else None
