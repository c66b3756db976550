"""Refusals of a check that would prove nothing, and caveats on a pass that proves too little."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from gradparity._batches.batches import Feed, same_batch
from gradparity._checker.replay import StepReplay
from gradparity._checker.scorecard import Scorecard
from gradparity._events import BackwardDone
from gradparity._mesh import Layout
from gradparity._record.events import Issued
from gradparity._reference.dropout import layer_rates
from gradparity._reference.passes import Draws, Pass
from gradparity._shards.assemble import same_bits
from gradparity._tolerance.compare import eps
from gradparity._tolerance.distance import gap, not_finite
from gradparity._wording import some

# Atomic adds reorder sums. More than this, in fp32, is another computation.
_REPEAT_BOUND = 1e-4
# In backward, TF32 and half precision magnify that from layer to layer.
_BACKWARD_REPEAT_BOUND = 2e-2


def require_distinct_data(card: Scorecard, feed: Feed) -> None:
    for step in feed.steps:
        first, *others = (batch.whole for batch in step.by_rank)
        if not others or not all(same_batch(first, other) for other in others):
            return
    card.refuse(
        "equal_data",
        "all data ranks get equal data, so a missing reduction would change nothing. Give each "
        "rank its own rows.",
    )


def require_trainable(card: Scorecard, params: Iterable[Tensor]) -> None:
    if not any(param.requires_grad for param in params):
        reason = "the model has no parameter that trains. Unfreeze at least one."
        card.refuse("nothing_compared", reason)


def require_finite(card: Scorecard, step: int, outputs: Mapping[str, Tensor]) -> None:
    if broken := [name.strip("()") for name in not_finite(outputs)]:
        card.refuse(
            "non_finite_reference",
            f"at step {step} the plain model itself gives NaN or infinity, in {some(broken)}. "
            "Check the data, the loss and the learning rate.",
        )


def require_repeatable(replay: StepReplay, first: Pass) -> bool:
    """Returns whether the pass repeats to the bit, and refuses one that is far from it."""
    again = replay.run()
    differing = [
        name
        for name in {**first.grads, **again.grads}
        if name not in first.grads.keys() & again.grads.keys()
        or not same_bits(first.grads[name], again.grads[name])
    ]
    losses = [replay.mean_loss(done.ends) for done in (first, again)]
    same_loss = losses[0] == losses[1] or all(map(math.isnan, losses))
    if same_loss and not differing:
        return True
    bound = max(_REPEAT_BOUND, 2 * eps(replay.reference_dtype))
    has_near_loss = same_loss or math.isclose(*losses, rel_tol=bound)
    if same_loss or replay.check.reference.device.type == "cuda":
        bound = max(bound, _BACKWARD_REPEAT_BOUND)
    # Judged together, since a gradient that is pure noise need not repeat at all.
    if has_near_loss and gap(again.grads, first.grads) <= bound:
        return False
    replay.check.card.refuse(
        "unrepeatable_reference",
        "the plain model gives other results when it is run again from the same weights, buffers "
        f"and random state ({some(differing if has_near_loss else ['loss'])}). Remove what else it "
        "depends on, such as a generator or counter outside its modules, or the time.",
    )
    return True  # The refusal was waived, but a difference of this size is no noise.


def remark_on_randomness(card: Scorecard, now: Sequence[Draws], before: Sequence[Draws]) -> None:
    """Takes what each data rank's pass drew in this step, and in the one before."""
    card.caveat(
        "shared_randomness",
        "Data ranks draw the same numbers from {}, and so the same dropout masks or noise, which "
        "the rows of one batch would not. Seed them by ctx.dp_rank.",
        (name for pair in itertools.combinations(now, 2) for name in _same_draws(*pair)),
    )
    card.caveat(
        "repeated_randomness",
        "A step draws the same numbers from {} as the step before, and so the same dropout masks "
        "or noise. Look for a seed that is set inside the loop.",
        (name for pair in zip(now, before, strict=False) for name in _same_draws(*pair)),
    )


def note_masks(replay: StepReplay, events: Sequence[BackwardDone]) -> None:
    """With dropout off, looks for evidence that the ranks' masks could not have been matched."""
    reference = replay.check.reference
    if reference.replayer.dropout_off is None:
        return
    expected = reference.replayer.dropout_off.masks | layer_rates(reference.plain.model)
    actual = frozenset().union(*(event.masks for event in events))
    if replay.ranks_compile:  # Compiled code reports no masks, so only the layers' rates count.
        expected = {mask for mask in expected if not mask.shape}
        actual = frozenset(mask for mask in actual if not mask.shape)
    if {mask.rate for mask in actual} != {mask.rate for mask in expected}:
        return
    layout = replay.check.layout
    replay.check.card.masks_cannot_match |= (
        actual != expected
        or any(event.uses_inductor for event in events)
        or layout.axes.get("pp", 1) > 1
        or (replay.ranks_compile and layout.world_size > layout.dp_size)
        or any(isinstance(module, nn.SyncBatchNorm) for module in reference.plain.modules())
    )


def _same_draws(left: Draws, right: Draws) -> list[str]:
    """A seed that is set inside the pass shows only in the state afterwards."""
    return [
        f"the {name} generator"
        for name in left
        if name in right and any(a == b for a, b in zip(left[name], right[name], strict=True))
    ]


def axes_used(layout: Layout, rank: int, calls: Iterable[Issued]) -> set[str]:
    used = set()
    for call in calls:
        is_pair = call.kind in ("send", "recv") and call.peer is not None
        # A group that torch.distributed does not know may span any ranks.
        ranks = (rank, call.peer or 0) if is_pair else call.ranks or range(layout.world_size)
        if call.kind not in ("barrier", "monitored_barrier"):
            used |= {
                axis for axis in layout.axes if len({layout.along(axis, r) for r in ranks}) > 1
            }
    return used


def remark_on_axes(card: Scorecard, layout: Layout, used: set[str]) -> None:
    if not used:
        text = "No collective ran between ranks in any step, so nothing distributed was checked."
        card.caveat("nothing_distributed", f"{text} Does the wrapper match any module?")
        return
    card.caveat(
        "nothing_distributed",
        "No collective ran along the mesh's axis {}, so nothing is distributed along it. Does the "
        "wrapper use ctx.mesh for it?",
        (repr(axis) for axis, size in layout.axes.items() if size > 1 and axis not in used),
    )


def require_training(card: Scorecard, steps: int, has_moved: bool) -> None:
    skipped = card.exempted_steps("overflow") | card.exempted_steps("skipped_update")
    if len(skipped) == steps:
        card.refuse(
            "nothing_compared",
            "the ranks skipped every update, so none was compared. With a GradScaler, lower its "
            "init_scale; if that does not help, their gradients are never finite.",
        )
    elif not card.had_gradient:
        card.refuse(
            "zero_gradients",
            "the plain model's gradients are all zero. Use a loss and data that depend on its "
            "parameters.",
        )
    elif not has_moved:
        card.refuse(
            "no_movement",
            "the optimizer never changed a parameter of the plain model. Raise the learning rate, "
            "or run enough steps to leave the warm-up.",
        )
    if 2 * len(skipped) > steps:
        card.caveat(
            "skipped_steps",
            f"{len(skipped)} of the {steps} updates were skipped. With a GradScaler, lower its "
            "init_scale or check more steps.",
        )
