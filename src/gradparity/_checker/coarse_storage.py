"""What weights and optimizer state in few bits do to an update, on both sides or on one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradparity._checker.scorecard import Scorecard
from gradparity._events import OptimizerView
from gradparity._findings import Finding
from gradparity._nested import leaves
from gradparity._shards.assemble import same_bits
from gradparity._shards.compat import is_quantized, memory_of, plain_data
from gradparity._tolerance.compare import eps
from gradparity._tolerance.noise import Tensors
from gradparity._tolerance.optimizers import OptimizerSettings, States
from gradparity._wording import name_dtype

# These keep neither a master copy nor what rounding has left over. Another optimizer may.
_FORGETFUL = ("torch.optim.", "torchao.optim.adam.")
_MOSTLY = 0.75
_SAMPLED_ELEMENTS = 256


@dataclass
class RoundedAway:
    """Finds weights in half precision that hardly train, which both sides would agree on."""

    least_share: float | None = None
    """Of the elements with a gradient that an update left as they were, in the liveliest step."""

    def count(
        self,
        params: Mapping[str, Tensor],
        before: Tensors,
        settings: Mapping[str, OptimizerSettings],
    ) -> None:
        """After a step of the reference that drew no random numbers."""
        if self.least_share is not None and self.least_share <= _MOSTLY:
            return
        pushed = unmoved = 0
        for name, setting in settings.items():
            param = params[name]
            if param.grad is None or not setting.values.get("lr"):
                continue
            has_gradient = plain_data(param.grad) != 0
            pushed += int(has_gradient.sum())
            is_half = param.dtype in (torch.bfloat16, torch.float16)
            if is_half and setting.classes[0].startswith(_FORGETFUL):
                values = plain_data(param)
                unmoved += int((has_gradient & (values == before[name].to(values))).sum())
        if pushed:
            self.least_share = min(unmoved / pushed, self.least_share or 1.0)

    def remark(self, card: Scorecard) -> None:
        if self.least_share is not None and self.least_share > _MOSTLY:
            card.caveat(
                "blunt_update",
                f"At every step, {self.least_share:.0%} or more of the weights' elements lost "
                "their whole update to rounding, in the plain model too. Keep fp32 master weights, "
                "round stochastically, or check at a higher learning rate.",
            )


def lost_master_weights(
    params: Mapping[str, Tensor],
    optimizers: Sequence[Any],
    views: Sequence[OptimizerView],
    step: int,
) -> list[Finding]:
    """Where the reference's optimizer keeps a finer copy of a weight, and that of the ranks none.

    The reference follows the ranks' weights, so what they round away would show only much later.
    """
    forgetful = {
        name: [r for r, view in enumerate(views) if name in view.settings and _forgets(view, name)]
        for name, param in params.items()
        if param.dtype in (torch.bfloat16, torch.float16) and param.grad is not None
    }
    if not any(forgetful.values()):
        return []
    kept = [tensor for optimizer in optimizers for tensor in _kept_by(optimizer)]
    findings = []
    for name, ranks in forgetful.items():
        value = plain_data(params[name])
        finer = (t for t in kept if t.shape == value.shape and 0 < eps(t.dtype) < eps(value.dtype))
        if (
            ranks
            and value.any()
            and any(same_bits(_first_of(t).to(value), _first_of(value)) for t in finer)
        ):
            detail = (
                f"the reference's optimizer keeps a master copy of it, and that of the ranks steps "
                f"it in {name_dtype(value.dtype)}, where small updates round away"
            )
            findings.append(
                Finding(
                    "update", step, name, tuple(ranks), math.inf, 0.0, "precision", None, detail
                )
            )
    return findings


def _first_of(tensor: Tensor) -> Tensor:
    """Each weight is compared with every tensor of its shape, so only a few elements are."""
    return tensor.flatten()[:_SAMPLED_ELEMENTS]


def _forgets(view: OptimizerView, name: str) -> bool:
    settings = view.settings[name]
    is_random = any("stochastic" in key and value for key, value in settings.values.items())
    return settings.classes[0].startswith(_FORGETFUL) and not is_random


def _kept_by(optimizer: Any) -> Iterator[Tensor]:
    """In its state, its attributes, or an optimizer inside it."""
    for leaf in leaves(vars(optimizer)).values():
        if isinstance(leaf, Tensor):
            yield from memory_of(leaf)
        elif isinstance(leaf, torch.optim.Optimizer) and leaf is not optimizer:
            yield from _kept_by(leaf)


def with_quantized_state_explained(
    findings: Sequence[Finding], views: Sequence[OptimizerView], states: States
) -> list[Finding]:
    """The first update uses no stored state. Later ones show that the two sides store it apart."""

    def explained(finding: Finding) -> Finding:
        state = states.get(finding.name, {}).values()
        expected = any(isinstance(value, Tensor) and is_quantized(value) for value in state)
        ranks = [view.state[finding.name] for view in views if finding.name in view.state]
        if any(summary.is_quantized != expected for summary in ranks):
            side = "in the reference" if expected else "on the ranks"
            how = f"its optimizer state is quantized {side} only"
            if expected:
                how += ", as when a shard is too small or no multiple of the block size"
        elif expected and any(summary.cuts_blocks for summary in ranks):
            how = "its optimizer state is quantized in other blocks, since the shards cut its rows"
        else:
            return finding
        remedy = "to accept that in 8 bits, declare Precision(optimizer=torch.float8_e4m3fn)"
        return replace(finding, cause="precision", factor=None, detail=f"{how}; {remedy}")

    return [explained(f) if f.step and f.cause in ("unknown", "localized") else f for f in findings]
