"""Measures what rounding alone does to each tensor, from replays with shaken inputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradparity._judge.distance import Distance, measure, sketch

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Shake:
    """A random nudge of every input by up to `strength` rounding units.

    The same seed with the opposite sign gives the opposite nudge.
    """

    seed: int
    strength: float


@dataclass(frozen=True)
class Replays:
    """Ways to compute a stage again that are as right as the reference's own result."""

    shaken: Callable[[Shake], Tensors]
    modelled: Callable[[], Iterable[Tensors]] = tuple
    """Results with a rounding that shaking does not show, such as a declared precision."""
    unit: float = torch.finfo(torch.float32).eps
    """The relative size of a shake of strength 1."""


@dataclass(frozen=True)
class Sample:
    """What one replay did to one tensor."""

    distance: Distance
    sketch: Tensor
    strength: float

    @property
    def noise(self) -> float:
        return self.distance.error / self.strength


class Noise:
    """Runs each replay at most once, on demand, and keeps only a summary of it."""

    def __init__(self, want: Tensors, replays: Replays) -> None:
        self.want = want
        self.replays = replays
        self._drawn: dict[Shake, dict[str, Sample]] = {}

    def samples(self, name: str, shakes: Sequence[Shake]) -> list[Sample]:
        for shake in shakes:
            if shake not in self._drawn:
                self._drawn[shake] = self._summary(self.replays.shaken(shake), abs(shake.strength))
        return [self._drawn[shake][name] for shake in shakes if name in self._drawn[shake]]

    def modelled(self, name: str) -> list[Sample]:
        return [summary[name] for summary in self._models if name in summary]

    @cached_property
    def _models(self) -> list[dict[str, Sample]]:
        return [self._summary(result, 1.0) for result in self.replays.modelled()]

    def _summary(self, result: Tensors, strength: float) -> dict[str, Sample]:
        summary = {}
        for name, want in self.want.items():
            value = result[name] if name in result else torch.zeros_like(want)
            if value.shape == want.shape and want.numel():
                distance = measure(value, want)
                if math.isfinite(distance.error):  # a replay that overflowed shows no rounding
                    summary[name] = Sample(distance, sketch(value, want), strength)
        return summary
