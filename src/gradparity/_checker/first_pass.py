"""A step's first pass on the reference, which settles how all its replays run."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradparity._checker import health
from gradparity._checker.plan import Check, State
from gradparity._checker.replay import StepReplay
from gradparity._reference.passes import Pass
from gradparity._shards.assemble import Gathered, same_bits
from gradparity._tolerance.distance import is_finite, measure

# The ranks may overflow where the reference just does not, and the other way round.
_OVERFLOW_HEADROOM = 2
# An arithmetic is the ranks' if they are this many times nearer to it than to another.
_CLEARLY_NEARER = 4


def first_pass(
    replay: StepReplay, state: State, losses: Mapping[int, float], actual: Gathered | None
) -> tuple[StepReplay, Pass, bool]:
    """Replays each rank's pass. Also says whether a scaler must skip this step."""
    check = replay.check
    weights = state.params.tensors()
    done = check.reference.replayer.run_first(replay.rank_starts, replay.arithmetic, weights)
    if _is_rightful_overflow(replay, done, actual):
        return replay, done, True
    replay, done = _without_own_overflow(replay, done)
    repeats = state.repeats_itself
    # Until the ranks differ from it, no noise is measured that a drifting reference could inflate.
    if repeats is None and not _is_exact(check, done, losses, actual):
        repeats = health.require_repeatable(replay, done)
    return *_with_the_ranks_masks(replace(replay, repeats_itself=repeats), done, actual), False


def _is_exact(
    check: Check, done: Pass, losses: Mapping[int, float], actual: Gathered | None
) -> bool:
    """Whether the ranks have the pass's losses and gradients, to the bit."""
    dp_rank = check.layout.dp_rank
    if actual is None or any(done.ends[dp_rank(r)].loss != loss for r, loss in losses.items()):
        return False
    replicas = ((actual[name].replicas, grad) for name, grad in done.grads.items())
    return actual.tensors().keys() == done.grads.keys() and all(
        len(copies) == 1 and same_bits(copies[0].tensor, grad) for copies, grad in replicas
    )


def _is_rightful_overflow(replay: StepReplay, done: Pass, actual: Gathered | None) -> bool:
    """Whether a scaler must skip this step, since the plain model's gradients overflow too."""
    check = replay.check
    if not check.overrides.grad_scale:
        return False
    if actual is None:
        overflows = not _is_finite(done.grads.values())
    else:
        shards = (shard for held in actual.by_rank.values() for shard in held.values())
        if _is_finite(shard.data for shard in shards if shard.data is not None):
            return False
        overflows = not _is_finite(done.grads.values())
        # Ranks that round otherwise, or sum in float16, may overflow a little earlier.
        in_float16 = any(grad.dtype == torch.float16 for grad in done.grads.values())
        if not overflows and (replay.runs_other_kernels or replay.coarsest_eps or in_float16):
            higher = _scaled(replay, _OVERFLOW_HEADROOM * check.layout.dp_size)
            overflows = not _is_finite(higher.as_declared().grads.values())
    return check.card.exempt("overflow", "grad", replay.step, done.grads, evidence=overflows)


def _without_own_overflow(replay: StepReplay, done: Pass) -> tuple[StepReplay, Pass]:
    if replay.rank_starts[0].grad_scale == 1 or _is_finite(done.grads.values()):
        return replay, done
    lower = _scaled(replay, 1 / (_OVERFLOW_HEADROOM * replay.check.layout.dp_size))
    return lower, lower.run()


def _scaled(replay: StepReplay, factor: float) -> StepReplay:
    starts = [replace(start, grad_scale=start.grad_scale * factor) for start in replay.rank_starts]
    return replace(replay, rank_starts=starts, reading=replace(replay.reading, starts=starts))


def _with_the_ranks_masks(
    replay: StepReplay, done: Pass, actual: Gathered | None
) -> tuple[StepReplay, Pass]:
    """On CUDA a dropout mask depends on the dtype, so replays in another one would be all noise."""
    check = replay.check
    if check.plan.precision.compute is None or not done.drew_numbers or actual is None:
        return replay, done
    as_it_is = _scatter(actual, done)
    for arithmetic in replay.declared_arithmetics():
        try:
            declared = replay.run(arithmetic=arithmetic)
        except RuntimeError:  # the model cannot run so, and therefore the ranks did not
            continue
        other = _scatter(actual, declared)
        is_nearer = _CLEARLY_NEARER * other < as_it_is
        if check.card.exempt("masks_by_dtype", "grad", replay.step, done.grads, evidence=is_nearer):
            return replace(replay, arithmetic=arithmetic, keeps_dtype=True), declared
        if _CLEARLY_NEARER * as_it_is < other:
            replay = replace(replay, keeps_dtype=True)
    return replay, done


def _scatter(actual: Gathered, done: Pass) -> float:
    """The typical gradient's relative error, apart from a factor, which a fault may add."""
    ranks = actual.tensors()
    distances = [measure(ranks[name], done.grads[name]) for name in comparable(actual, done.grads)]
    return statistics.median([d.residual / d.size for d in distances if d.size] or [0.0])


def comparable(actual: Gathered, grads: Mapping[str, Tensor]) -> set[str]:
    """The gradients that the ranks have too, in the same shape."""
    replicas = ((name, actual[name].replicas) for name in grads if name in actual)
    return {
        name
        for name, copies in replicas
        if copies and copies[0].tensor.shape == grads[name].shape and grads[name].numel()
    }


def _is_finite(tensors: Iterable[Tensor]) -> bool:
    return all(map(is_finite, tensors))
