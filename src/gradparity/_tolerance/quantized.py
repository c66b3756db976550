"""The rule for updates of weights that are quantized at random, as in int8 training.

A rank draws other numbers for its shard than the reference does for the whole, and one rounding can
be larger than the update. So the reference steps several times, each with other numbers, and the
ranks' result must look like one more of those: no element further off than rounding takes it, no
lean along the step, and neither more nor less scatter.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradparity._shards.assemble import same_bits
from gradparity._tolerance.compare import Rule, Verdict, closest
from gradparity._tolerance.noise import Tensors

_DRAWS = 8
# Terms whose signs are random pass this once in 100,000 tensors at most, whatever their sizes.
_DEVIATIONS = 5
# One rounding moves a value by a gap at most, and the mean of the draws lies within another.
_GAPS = 2


@dataclass(frozen=True)
class QuantizedTolerance:
    """For a step that draws random numbers. It leaves the weights that have no gap to `usual`."""

    usual: Rule
    before: Tensors
    expected: Tensors
    gaps: Mapping[str, float]
    """For each quantized weight, the widest gap between two neighbouring values."""
    redraw: Callable[[int], Tensors]
    """The reference's step, with the random numbers of this seed."""

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        verdicts: list[Verdict | None] = []

        def others() -> Iterable[tuple[str, Tensor]]:
            for name, actual in tensors:
                verdicts.append(self._verdict(name, actual))
                if verdicts[-1] is None:
                    yield name, actual

        # `usual` reads all of `others`, which fills `verdicts`.
        rest = iter(self.usual(others()))
        return [verdict or next(rest) for verdict in verdicts]

    @cached_property
    def _means(self) -> dict[str, Tensor]:
        """Each weight's mean change over the draws. `expected` is not one of them."""
        means = {name: torch.zeros_like(self.expected[name].float()) for name in self.gaps}
        for result in map(self.redraw, range(_DRAWS)):
            for name, mean in means.items():
                mean += self._change(name, result[name]) / _DRAWS
        return means

    def _change(self, name: str, values: Tensor) -> Tensor:
        device = self.expected[name].device
        return values.to(device, torch.float32) - self.before[name].to(device, torch.float32)

    def _verdict(self, name: str, actual: Tensor) -> Verdict | None:
        if name not in self.gaps or same_bits(actual.to(self.expected[name]), self.expected[name]):
            return None
        mean = self._means[name]
        expected = self._change(name, self.expected[name])
        gap = max(self.gaps[name], float((expected - mean).abs().max())) or 1.0
        worst, tolerance = _judge(self._change(name, actual), expected, mean, gap)
        # How an update that was lost would be judged.
        lost, its_tolerance = _judge(torch.zeros_like(expected), expected, mean, gap)
        return Verdict(
            worst,
            tolerance,
            allowed=_GAPS * float((expected - mean).norm()),
            allowed_slice=math.inf,
            resolution=its_tolerance / lost if lost else None,
            exemption="other_rounding",
        )


def _judge(change: Tensor, expected: Tensor, mean: Tensor, gap: float) -> tuple[float, float]:
    """The worst element's error in gaps, and what the closest criterion allows it."""
    worst = float((change - mean).abs().max().nan_to_num(math.inf, math.inf)) / gap
    # If both changes are draws of one step, each term is as likely positive as negative.
    lean = (change - expected) * mean
    scatter = (change - mean).abs() - (expected - mean).abs()
    error, allowed = closest((worst, _GAPS), *map(_sum_against_chance, (lean, scatter)))
    if not 0 < error < math.inf:
        return worst, _GAPS
    return worst, worst * allowed / error


def _sum_against_chance(terms: Tensor) -> tuple[float, float]:
    wide = terms.double()
    return abs(float(wide.sum())), _DEVIATIONS * float(wide.norm())
