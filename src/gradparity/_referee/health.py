"""Refuses a check that would prove nothing. Each refusal has a name by which it can be waived."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from gradparity._errors import HealthCheckError
from gradparity._judge.bits import same_bits
from gradparity._judge.compare import Result
from gradparity._judge.distance import measure, norm
from gradparity._parity.batches import Feed, tensors_in
from gradparity._wording import some


class Health:
    def __init__(self, waived: Collection[str]) -> None:
        self._waived = waived
        self.saw_update = False
        self.saw_gradient = False
        self.saw_movement = False

    def refuse(self, name: str, reason: str) -> None:
        if name not in self._waived:
            raise HealthCheckError(name, reason)

    def require_distinct_data(self, feed: Feed) -> None:
        for step in feed.steps:
            first, *others = (tensors_in(batch.whole) for batch in step.by_rank)
            if not first or not others or not all(_all_same(first, other) for other in others):
                return
        self.refuse(
            "equal_data",
            "all data ranks get equal data, so a missing reduction would change nothing. Give "
            "each rank its own rows.",
        )

    def require_finite(self, step: int, outputs: Mapping[str, Tensor]) -> None:
        # A finite sum proves finite elements, and is far cheaper than asking each of them.
        broken = [n for n, t in outputs.items() if not (t.sum().isfinite() or t.isfinite().all())]
        if broken:
            self.refuse(
                "non_finite_reference",
                f"at step {step} the plain model itself gives NaN or infinity, in {some(broken)}. "
                "Check the data, the loss and the learning rate.",
            )

    def require_repeatable(
        self, first: Mapping[str, Tensor], again: Mapping[str, Tensor], allowed: float
    ) -> None:
        differing = {
            name: measure(again[name], value)
            for name, value in first.items()
            if name in again and not same_bits(again[name], value)
        }
        error = math.hypot(*(distance.error for distance in differing.values()))
        # Judged together, since a gradient that is pure noise need not repeat on a GPU.
        size = math.hypot(*map(norm, first.values())) if error else 0.0
        if error > allowed * size or first.keys() != again.keys():
            self.refuse(
                "unrepeatable_reference",
                "the plain model gives other results when it is run again from the same weights, "
                f"buffers and random state ({some(differing or first.keys() ^ again.keys())}). "
                "Remove what else it depends on, such as a generator or counter outside its "
                "modules, or the time.",
            )

    def require_sharp(self, stage: str, results: Sequence[Result]) -> None:
        """A few gradients that are pure noise are normal. A stage that is mostly noise is not."""
        rated = [r for r in results if r.verdict.sharpness is not None]
        blunt = [r.name for r in rated if r.is_blunt]
        judged = len(results) if stage == "update" else len(rated)
        if stage in ("grad", "after_backward", "update") and 2 * len(blunt) > judged:
            self.refuse(
                "too_noisy",
                f"in the {stage} stage, the tolerance of {len(blunt)} of {judged} tensors is so "
                f"wide that a doubled value would pass ({some(blunt)}). Use a like-for-like "
                "Reference instead of a declared precision, or a better conditioned model.",
            )

    def require_trainable(self, params: Iterable[Tensor]) -> None:
        if not any(param.requires_grad for param in params):
            self.refuse(
                "nothing_compared", "the model has no parameter that trains. Unfreeze at least one."
            )

    def require_training(self) -> None:
        if not self.saw_update:
            self.refuse(
                "nothing_compared",
                "the ranks skipped every update, so none was compared. With a GradScaler, lower "
                "its init_scale; if that does not help, their gradients are never finite.",
            )
        elif not self.saw_gradient:
            self.refuse(
                "zero_gradients",
                "the plain model's gradients are all zero. Use a loss and data that depend on its "
                "parameters.",
            )
        elif not self.saw_movement:
            self.refuse(
                "no_movement",
                "the optimizer never changed a parameter of the plain model. Raise the learning "
                "rate, or run enough steps to leave the warm-up.",
            )


def _all_same(left: Sequence[Tensor], right: Sequence[Tensor]) -> bool:
    return len(left) == len(right) and all(map(same_bits, left, right))
