"""The rule for updates of weights that are quantized at random, as in int8 training.

A rank draws other numbers for its shard than the reference does for the whole, and one rounding can
be larger than the update. So the reference steps several times, each with other numbers, and the
ranks' result must look like one more of those: no element further off than rounding takes it, no
lean along the step, and neither more nor less scatter.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradparity._shards.assemble import same_bits
from gradparity._tolerance.compare import Rule, Verdict, closest
from gradparity._tolerance.noise import Tensors

_DRAWS_IN_A_MEAN = 6
# As in the rule for other weights: independent terms pass this once in 300,000 tensors at most.
_DEVIATIONS = 5
# Each side may be rounded by one gap between codes, in opposite directions.
_GAPS = 2


@dataclass(frozen=True)
class _Draws:
    """One weight's changes, from draws that are independent of each other."""

    direction: Tensor
    centre: Tensor
    single: Tensor


@dataclass(frozen=True)
class QuantizedTolerance:
    """Leaves to `usual` each weight that is not quantized, or that is rounded the same each time."""

    usual: Rule
    before: Tensors
    expected: Tensors
    gaps: Callable[[], dict[str, float]]
    """For each quantized weight, the widest gap between two neighbouring values."""
    redraw: Callable[[int], Tensors]
    """The reference's step, with the random numbers of this seed."""

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        own: list[Verdict | None] = []

        def others() -> Iterable[tuple[str, Tensor]]:
            for name, actual in tensors:
                own.append(self._verdict(name, actual))
                if own[-1] is None:
                    yield name, actual

        rest = iter(self.usual(others()))
        return [verdict or next(rest) for verdict in own]

    @cached_property
    def _gaps(self) -> dict[str, float]:
        return self.gaps()

    @cached_property
    def _draws(self) -> dict[str, _Draws]:
        def mean(seeds: range) -> dict[str, Tensor]:
            totals = {name: torch.zeros_like(self.expected[name].float()) for name in self._gaps}
            for result in map(self.redraw, seeds):
                for name, total in totals.items():
                    total += self._change(name, result[name])
            return {name: total / len(seeds) for name, total in totals.items()}

        count = _DRAWS_IN_A_MEAN
        means = mean(range(count)), mean(range(count, 2 * count)), mean(range(-1, 0))
        return {name: _Draws(*(each[name] for each in means)) for name in self._gaps}

    def _change(self, name: str, values: Tensor) -> Tensor:
        device = self.expected[name].device
        return values.to(device, torch.float32) - self.before[name].to(device, torch.float32)

    def _verdict(self, name: str, actual: Tensor) -> Verdict | None:
        if name not in self._gaps or same_bits(actual.to(self.expected[name]), self.expected[name]):
            return None
        draws = self._draws[name]
        error = (self._change(name, actual) - draws.centre).double()
        scatter = (draws.single - draws.centre).double()
        worst = float(error.abs().max().nan_to_num(math.inf, math.inf)) / self._gaps[name]
        along, spread = _sum_and_spread(error * draws.direction)
        excess, its_spread = _sum_and_spread(error.abs() - scatter.abs())
        off, allowed = closest(
            (worst, _GAPS), (along, _DEVIATIONS * spread), (excess, _DEVIATIONS * its_spread)
        )
        step = float((draws.centre.double() * draws.direction).sum())
        hidden = _DEVIATIONS * _sum_and_spread(scatter * draws.direction)[1]
        return Verdict(
            worst,
            worst * allowed / off if 0 < off < math.inf else _GAPS,
            allowed=float(scatter.norm()) * _GAPS,
            allowed_slice=math.inf,
            resolution=hidden / step if step > 0 else None,
            exemption="other_rounding",
        )


def _sum_and_spread(terms: Tensor) -> tuple[float, float]:
    return abs(float(terms.sum())), float(terms.norm())
