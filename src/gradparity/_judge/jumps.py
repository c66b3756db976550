"""Tells a flipped unit from a fault.

ReLU, max-pooling and top-k routing make discrete choices, and rounding flips one that is nearly
tied. Each flip moves the result by a fixed vector, far larger than the smooth noise. Shaken
replays flip the same near-ties, in varying combinations. So the ranks' error is a flip exactly if a
small combination of those replays cancels it, and what is left over is held to the smooth noise.
A fault points in another direction, however small it is beside the jumps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradparity._judge.noise import Sample

# A replay has jumped if its noise is this many times that of a calm one.
_JUMP = 8
# Isolating one flip takes a few replays with weights near ±1. Larger weights would let the
# replays of a tensor with few elements explain any error.
_LARGEST_WEIGHTS = 3.0
_RIDGES = torch.logspace(-15, 6, 64, dtype=torch.float64, device="cpu")


def jumped(samples: Sequence[Sample], calm: float) -> list[Sample]:
    return [sample for sample in samples if sample.noise > _JUMP * calm]


def unexplained(error: Tensor, jumps: Sequence[Sample]) -> float:
    """The share of the sketched `error` that no small combination of the jumps accounts for."""
    if not jumps or not error.any():
        return 1.0
    basis = torch.stack([sample.sketch for sample in jumps])
    scales, axes = torch.linalg.eigh(basis @ basis.T)
    if not scales.max() > 0:
        return 1.0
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
    return quantile(left, 0.75)


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * len(values))] if values else 0.0
