"""Measures what rounding alone does to each tensor, by replays with perturbed inputs.

[Note: Jumps]
ReLU, max-pooling and top-k routing make discrete choices, and rounding flips one that is nearly
tied. Each flip moves the result by a fixed vector, a *jump*, far larger than the *smooth* noise.
Perturbed replays flip the same near-ties, in varying combinations. So the ranks' error is a flip
exactly if a small combination of those replays cancels it, and what is left over is held to the
smooth noise. A fault points in another direction, however small it is beside the jumps.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gradparity._tolerance.distance import Distance, measure_stack, sketch_stack, stacks

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Perturbation:
    """A random change of every input by up to `strength` rounding units.

    The same seed with the opposite sign gives the opposite change.
    """

    seed: int
    strength: float


@dataclass(frozen=True)
class Replays:
    """Ways to compute a stage again that are as right as the reference's own result."""

    perturbed: Callable[[Perturbation], Tensors]
    modelled: Callable[[], Iterable[Tensors]] = tuple
    """Results with a rounding that perturbing does not show, such as a declared precision."""
    unit: float = torch.finfo(torch.float32).eps
    """The relative size of a perturbation of strength 1."""


@dataclass(frozen=True)
class Sample:
    """What one replay did to one tensor."""

    distance: Distance
    sketch: Tensor
    strength: float
    slice_noise: Tensor | None
    """Like `noise`, for each wide row and column."""

    @property
    def noise(self) -> float:
        return self.distance.error / self.strength


class Noise:
    """Runs each replay at most once, on demand, and keeps only a summary of it."""

    def __init__(self, expected: Tensors, replays: Replays) -> None:
        self.expected = expected
        self.replays = replays
        self._settled: set[str] = set()
        self._drawn: dict[Perturbation, dict[str, Sample]] = {}
        self._models: list[dict[str, Sample]] = []

    def settle(self, names: Iterable[str]) -> None:
        """Notes that these tensors have their verdict, so later replays need not measure them."""
        self._settled.update(names)

    def samples(self, name: str, perturbations: Sequence[Perturbation]) -> list[Sample]:
        """What each perturbation does to one tensor. Runs the replays that are missing."""
        assert name not in self._settled
        for perturbation in perturbations:
            if perturbation not in self._drawn:
                self._drawn[perturbation] = self._summary(
                    self.replays.perturbed(perturbation), abs(perturbation.strength)
                )
        return [
            self._drawn[perturbation][name]
            for perturbation in perturbations
            if name in self._drawn[perturbation]
        ]

    def modelled(self, name: str) -> list[Sample]:
        """What the modelled replays that have been drawn so far did to one tensor."""
        return [summary[name] for summary in self._models if name in summary]

    def draw_modelled(self) -> bool:
        """Draws the next modelled replay, if there is one."""
        result = next(self._undrawn, None)
        if result is None:
            return False
        self._models.append(self._summary(result, 1.0))
        return True

    @cached_property
    def _undrawn(self) -> Iterator[Tensors]:
        return iter(self.replays.modelled())

    def _pairs(self, result: Tensors) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
        """Each unsettled tensor of a replay, with the expected one. One that it lacks is zero."""
        for name, expected in self.expected.items():
            if name in self._settled or not expected.numel():
                continue
            if name not in result:
                yield name, (torch.zeros_like(expected), expected)
            elif result[name].shape == expected.shape:
                yield name, (result[name], expected)

    def _summary(self, result: Tensors, strength: float) -> dict[str, Sample]:
        summary = {}
        for names, sides in stacks(self._pairs(result)):
            measured = zip(names, measure_stack(*sides), sketch_stack(*sides), strict=True)
            for name, distance, sketch in measured:
                if not math.isfinite(distance.error):  # a replay that overflowed shows no rounding
                    continue
                wide = distance.wide
                summary[name] = Sample(
                    distance=replace(distance, wide=None),
                    sketch=sketch,
                    strength=strength,
                    slice_noise=wide.errors.sqrt() / strength if wide else None,
                )
        return summary


# A replay has jumped if its noise is this many times that of the smooth ones.
_JUMP = 8
# Isolating one flip takes a few replays with weights near ±1. Larger weights would let the
# replays of a tensor with few elements explain any error.
_LARGEST_WEIGHTS = 3.0
# A flip that one replay alone has is explained by no other, so the largest leftovers are left out.
_TYPICAL_LEFTOVER = 0.75
_RIDGES = torch.logspace(-15, 6, 64, dtype=torch.float64, device="cpu")


def jumped(samples: Sequence[Sample], smooth: float) -> list[Sample]:
    return [sample for sample in samples if sample.noise > _JUMP * smooth]


def unexplained(error: Tensor, jumps: Sequence[Sample]) -> float:
    """The share of the sketched `error` that no small combination of the jumps accounts for."""
    if not jumps or not error.any():
        return 1.0
    basis = torch.stack([sample.sketch for sample in jumps])
    scales, axes = torch.linalg.eigh(basis @ basis.T)
    if not scales.max() > 0:
        return 1.0
    # Ridge regression for all ridges at once. The least one whose weights are small enough counts.
    ridges = _RIDGES[:, None] * scales.max()
    weights = (axes.T @ (basis @ error)) / (scales.clamp(min=0) + ridges)
    allowed = weights[weights.norm(dim=1) <= _LARGEST_WEIGHTS]
    if not len(allowed):
        return 1.0
    return float((error - (axes @ allowed[0]) @ basis).norm() / error.norm())


def leftover_noise(samples: Sequence[Sample], jumps: Sequence[Sample]) -> float:
    """The noise that stays when each replay is explained by the others, as the ranks' error is.

    With a few near-ties, that is the smooth noise. With more than the replays can tell apart, it
    is the size of the jumps, which then are the noise.
    """
    left = [
        sample.noise * unexplained(sample.sketch, [jump for jump in jumps if jump is not sample])
        for sample in samples
    ]
    return quantile(left, _TYPICAL_LEFTOVER)


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * len(values))] if values else 0.0
