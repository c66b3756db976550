"""Does a program ask the same of its models on the ranks as on one process?

The reference's loss code has gone on from the ranks' outputs. So what it sent back must be one
factor times what came back on the ranks. Where an output is the loss itself, the reference alone is
asked how the ranks' passes must be weighted in order to give the gradients of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradparity._checker.readings import FP32_STRENGTH, GAP_MARGIN, LEAST_GAP
from gradparity._checker.repeats import Passes, own_tag
from gradparity._checker.replay import Reading, StepReplay
from gradparity._reference.arithmetic import Arithmetic, rounding_unit
from gradparity._reference.calls import OwnCall
from gradparity._reference.compat import BatchNorm
from gradparity._reference.following import RankCall, first_replica
from gradparity._reference.passes import Pass, Start
from gradparity._reference.quiet import Quiet
from gradparity._reference.wrapped import whole
from gradparity._tolerance.compare import eps, first_bound
from gradparity._tolerance.distance import common_factor, folded_together, gap, norm
from gradparity._tolerance.noise import Perturbation

# Each side rounds the gradient of an output once.
_ROUNDINGS = 2
# Weights are real if what they explain is this share of what they leave, or more.
_WEIGHTS_EXPLAIN = 0.5
# Losses that differ by this share show weights that are off by a thousandth.
_LEAST_SPREAD = 5e-4
_SAME_LOSS = 4 * eps(torch.float32)

Key = tuple[int, int]


@dataclass(frozen=True)
class Answer:
    factor: float | None = None
    """What the mean of the ranks' passes must be multiplied by. `None` if it cannot be told."""
    reading: Reading | None = None
    """What the reference asks for, if no one factor gives it."""
    is_weighting: bool = False
    """Whether that is each of the ranks' passes with a weight of its own."""
    gap: float = 0.0
    """How far one process is from any weighting of the ranks' passes."""
    why_not: str = ""


def ask(passes: Passes, replay: StepReplay, done: Pass, has_same_rows: bool) -> Answer:
    """`done` is the replay of the ranks' calls."""
    own = passes.own
    trained = [each for each in passes.own_calls if each.call.output_grads]
    if own.overflowed:
        return Answer(why_not="one process overflows at the scaler's scale")
    if not trained:
        return Answer(factor=1.0)
    if not has_same_rows and any(each.link is None for each in trained):
        return Answer(why_not="one process has other rows, and could not be given the ranks'")
    if all(each.followed.keys() >= each.call.output_grads.keys() for each in trained):
        answer = _at_the_outputs(passes, replay)
    else:
        answer = _by_weights(passes, replay, done)
    is_whole = answer.factor is not None and is_whole_ratio(answer.factor, 0.0)
    if is_whole or answer.why_not:
        return answer
    # The labels, counts or noise of its loss are then not those that the ranks had.
    if not has_same_rows:
        return Answer(why_not="its loss has labels or counts of other rows than the ranks'")
    if own.drew_in_loop and answer.factor is None and not answer.is_weighting:
        return Answer(why_not="its loss may use random numbers that the ranks drew otherwise")
    if any(each.passes_own_masks for each in trained):
        return Answer(why_not="the gradients between its models went through other masks")
    return answer


def ask_of_some(passes: Passes, replay: StepReplay, done: Pass) -> Answer:
    """For a reference with as many rows as one rank. The others must ask as those that it has."""
    linked = {part.source for own in passes.own_calls if own.link for part in own.link.parts}
    calls = [each for by_rank in passes.rank_calls for each in by_rank if each in linked]
    if not calls:
        return Answer(why_not="one process has fewer rows, and could not be given the ranks'")
    some = replace(passes, own=replace(passes.own, rank_calls=[calls]))
    return ask(some, replace(replay, rank_starts=some.rank_starts()), done, has_same_rows=False)


def is_whole_ratio(factor: float, close: float) -> bool:
    return 0 < factor < math.inf and abs(factor / _nearest_whole_ratio(factor) - 1) <= close


def snapped(factor: float, close: float) -> float:
    """Sums and means differ by whole numbers, and only these leave the replay exact to the bit."""
    return _nearest_whole_ratio(factor) if is_whole_ratio(factor, close) else factor


def _nearest_whole_ratio(factor: float) -> float:
    return float(round(factor)) if factor >= 1 else 1 / round(1 / factor)


def _at_the_outputs(passes: Passes, replay: StepReplay) -> Answer:
    calls = [each for by_rank in passes.rank_calls for each in by_rank]
    actual = {
        (each.key, place): grad
        for each in calls
        for place, grad in each.output_grads.tensors().items()
    }
    asked = _asked_of_the_ranks(passes, {each.key: each for each in calls})
    dtypes = (replay.reference_dtype, passes.check.plan.precision.compute)
    coarsest = max(map(eps, (*dtypes, *(grad.dtype for grad in actual.values()))))
    bound = max(LEAST_GAP, _ROUNDINGS * coarsest)
    # The loss counts padding, of which the sides have other amounts.
    if (left_over := _share_of_padding(passes, replay)) > bound:
        return Answer(gap=left_over)
    factor, residual = common_factor(asked, actual)
    parts = []
    for each in calls:
        keys = [key for key in actual if key[0] == each.key]
        if keys:
            of_call = {key: asked[key] for key in keys if key in asked}
            parts.append(common_factor(of_call, {key: actual[key] for key in keys}))
    close = max(first_bound(torch.float32), coarsest)
    # Per part the factor is far sharper than the residual, which has every element's rounding.
    is_even = all(abs(weight - factor) <= close * abs(factor) for weight, _ in parts)
    if residual <= bound and is_even:
        return Answer(factor=snapped(factor, close))

    def read_grads(each: RankCall) -> dict[str, Tensor]:
        return {place: grad for (key, place), grad in asked.items() if key == each.key}

    description = "each rank's calls, with the gradients that one process asks for"
    reading = Reading(description, passes.rank_starts(read_grads), is_joined=True)
    return Answer(reading=reading, is_weighting=all(rest <= bound for _, rest in parts))


def _asked_of_the_ranks(
    passes: Passes, calls: Mapping[Key, RankCall]
) -> dict[tuple[Key, str], Tensor]:
    """The reference's gradients, cut into the ranks' outputs."""
    # As the ranks' would be if they took the mean over the data ranks.
    scale = len(passes.rank_calls) * passes.events[0].grad_scale / passes.own.grad_scale
    asked: dict[tuple[Key, str], Tensor] = {}
    for own in passes.own_calls:
        for place, grad in whole(own.call.output_grads).items():
            assert own.link is not None
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) * scale
            for part in own.link.parts:
                key = part.source.key, place
                if key not in asked:
                    like = first_replica(part.source.outputs, place)
                    assert like is not None
                    asked[key] = torch.zeros_like(like, dtype=grad.dtype)
                own.link.cut(grad, part, asked[key])
    return asked


def _share_of_padding(passes: Passes, replay: StepReplay) -> float:
    """How much of the reference's gradients comes from places that no rank's outputs have.

    A gradient that comes back to such a place may end there, if the model has masked it.
    """
    beyond = {own: _beyond_the_ranks(own) for own in passes.own_calls}
    if not any(grad.any() for grads in beyond.values() for grad in grads.values()):
        return 0.0
    grads = replay.run([passes.own_start(beyond.__getitem__)]).grads
    total = math.hypot(*map(norm, passes.own.grads.values()))
    return math.hypot(*map(norm, grads.values())) / (total or 1.0)


def _beyond_the_ranks(own: OwnCall) -> dict[str, Tensor]:
    if own.link is None or not own.link.is_ragged:
        return {}
    beyond = {}
    for place, grad in whole(own.call.output_grads).items():
        rest = own.link.join(grad, partial(_zeros_like_output, place))
        beyond[place] = grad if rest is None else rest
    return beyond


def _zeros_like_output(place: str, source: RankCall) -> Tensor | None:
    output = first_replica(source.outputs, place)
    return None if output is None else torch.zeros_like(output)


def _by_weights(passes: Passes, replay: StepReplay, done: Pass) -> Answer:
    plain = passes.check.reference.plain
    close = first_bound(torch.float32)
    factor, residual = common_factor(passes.own.grads, done.grads)
    if residual <= close and is_whole_ratio(factor, close):
        return Answer(factor=snapped(factor, close))

    quiet = Quiet(plain.device, plain.modules())
    links = {own_tag(own): own.link for own in passes.own_calls}
    own_start = passes.own_start()
    names = list(done.grads)

    def run_quietly(start: Start, arithmetic: Arithmetic, backward: bool) -> Pass:
        # All start from one set of buffers, as one process has.
        start = quiet.start(replace(start, buffers=own_start.buffers), links)
        quietly = passes.check.reference.replayer.run([start], arithmetic, backward=backward)
        kinds = {kind for end in quietly.ends for kind in end.draws}
        quiet.has_unmatched_draws |= bool(kinds - {"torch", "CUDA"})
        return quietly

    def loss_of(start: Start) -> float:
        return run_quietly(start, replay.arithmetic, backward=False).ends[0].loss * start.factor

    def run(start: Start, arithmetic: Arithmetic = replay.arithmetic) -> Tensor:
        return folded_together(run_quietly(start, arithmetic, True).grads, done.grads, names)

    parts = [
        replace(start, micro_batches=[batch])
        for start in replay.rank_starts
        for batch in start.micro_batches
    ]
    if _may_go_by_the_loss(passes, replay):
        losses = [loss_of(part) for part in parts]
        factor = loss_of(own_start) / (sum(losses) / len(replay.rank_starts) or math.nan)
        if _tell_the_weights(losses) and is_whole_ratio(factor, _SAME_LOSS):
            return Answer(factor=snapped(factor, _SAME_LOSS))

    columns = [run(part) for part in parts]
    basis = torch.stack(columns, 1) / len(replay.rank_starts)
    target = run(own_start)
    if not (basis.isfinite().all() and target.isfinite().all() and target.any() and basis.any()):
        return Answer(why_not="the gradients of its quiet pass are zero or not finite")

    factor, even = common_factor({"": target}, {"": basis.sum(1)})
    weights = torch.linalg.pinv(basis) @ target
    left = float((basis @ weights - target).norm() / target.norm())
    rounding = max(close, eps(replay.reference_dtype))
    explained = math.sqrt(max(even**2 - left**2, 0.0))
    is_weighted = explained > max(LEAST_GAP, rounding, _WEIGHTS_EXPLAIN * left)
    residual = left if is_weighted else even
    if residual > LEAST_GAP:
        unit = max(FP32_STRENGTH * eps(torch.float32), rounding_unit(replay.reference_dtype))
        moved = run(
            own_start, replace(replay.arithmetic, perturbation=Perturbation(0, 1), unit=unit)
        )
        if residual > GAP_MARGIN * gap({"": moved}, {"": target}):
            return _unexplained(passes, quiet, residual)
    if not is_weighted:
        return Answer(factor=snapped(factor, max(rounding, residual)))
    if _has_other_masks(passes, quiet):
        return _unexplained(passes, quiet, residual)
    return Answer(
        reading=_weighted(replay.rank_starts, weights.tolist(), residual), is_weighting=True
    )


def _may_go_by_the_loss(passes: Passes, replay: StepReplay) -> bool:
    """Forward alone takes less than half as long.

    The first step asks the gradients, since a model may scale those by the batch and not its loss.
    """
    shapes = [grad.shape for own in passes.own_calls for grad in own.call.output_grads.values()]
    are_losses = all(math.prod(shape) == 1 for shape in shapes)
    return passes.step > 0 and are_losses and eps(replay.reference_dtype) <= eps(torch.float32)


def _tell_the_weights(losses: Sequence[float]) -> bool:
    """Equal losses have the same mean, however they are weighted."""
    return max(losses) - min(losses) > _LEAST_SPREAD * max(map(abs, losses))


def _has_other_masks(passes: Passes, quiet: Quiet) -> bool:
    """A loss of outputs that were not followed has seen the reference's own masks or statistics."""
    for own in passes.own_calls:
        outputs = (s for place, s in own.call.output_grads.items() if place not in own.followed)
        has_rows = any(math.prod(shard.shape) > 1 for shard in outputs)
        if has_rows and (own.call.drew_numbers or has_batch_norm(passes)):
            return True
    return quiet.has_unmatched_draws


def _unexplained(passes: Passes, quiet: Quiet, residual: float) -> Answer:
    if _has_other_masks(passes, quiet):
        return Answer(why_not="its masks or statistics could not be matched to the ranks' rows")
    return Answer(gap=residual)


def _weighted(starts: Sequence[Start], weights: list[float], unit: float) -> Reading:
    each = iter(weights)
    weighted = [replace(s, weights=[next(each) for _ in s.micro_batches]) for s in starts]
    description = "each rank's calls, weighted as in one process"
    return Reading(description, weighted, is_joined=True, unit=unit)


def has_batch_norm(passes: Passes) -> bool:
    return any(
        isinstance(module, BatchNorm) and (saved["training"] or not module.track_running_stats)
        for own in passes.own_calls
        for module, saved in own.attributes.items()
    )
