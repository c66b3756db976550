"""What a rule says about one tensor, and the bounds that all rules share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

MARGIN = 8
"""How many times its measured noise a tensor may be off."""
FACTOR_DOMINANCE = 3
"""A factor is the error if it accounts for this many times as much as all else (90% in squares)."""
FEW_ELEMENTS = 4
"""Below this, some factor fits any error."""


@dataclass(frozen=True)
class Verdict:
    """`error` and `tolerance` are those of the criterion that came closest to failing."""

    error: float
    tolerance: float
    allowed: float = 0.0
    """The norm of the error that rounding can explain."""
    allowed_line: float = 0.0
    """The same for one row or column, relative to its size."""
    sharpness: float | None = None
    """The smallest `|factor - 1|` that would have failed; `None` if the tensor is zero."""
    flipped: bool = False
    """The error was explained by a unit that rounding flipped."""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


Rule = Callable[[Iterable[tuple[str, Tensor]]], list[Verdict]]
"""Judges each `(name, the ranks' tensor)`, and keeps none of them."""


def closest(*criteria: tuple[float, float]) -> tuple[float, float]:
    """The `(error, tolerance)` with the highest ratio, or the first one that fails."""
    failing = (pair for pair in criteria if not pair[0] <= pair[1])
    return next(failing, None) or max(criteria, key=lambda pair: pair[0] / (pair[1] or math.inf))


def eps(dtype: torch.dtype | None) -> float:
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return torch.finfo(dtype).eps


def first_bound(dtype: torch.dtype) -> float:
    """The relative error below which nothing is measured: a few roundings, in fp32 or finer."""
    return 16 * min(eps(dtype), eps(torch.float32))


def with_ceiling(noise: float, size: float, elements: int) -> float:
    """The tolerance for `noise`. The margin yields, down to 3, before it would hide a doubling."""
    # The norm of many errors varies little from run to run, so a smaller margin is safe for them.
    if elements >= 64 and size >= 4 * noise:
        return min(MARGIN * noise, 0.75 * size)
    return MARGIN * noise
