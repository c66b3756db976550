"""Holds each tensor to its own measured noise, drawing no more replays than the verdict needs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from gradparity._judge import jumps
from gradparity._judge.bits import same_bits
from gradparity._judge.distance import Distance, measure, sketch
from gradparity._judge.noise import Noise, Sample, Shake, Tensors
from gradparity._judge.verdict import (
    FACTOR_DOMINANCE,
    FEW_ELEMENTS,
    MARGIN,
    Verdict,
    closest,
    eps,
    first_bound,
    with_ceiling,
)

# Opposite shakes: a unit that is nearly tied flips in at most one of the two.
_FIRST = (Shake(0, 1), Shake(0, -1))
# These flip whatever rounding could flip, so an error beyond them needs no closer look.
_STRONG = tuple(Shake(seed, sign * 64) for seed in (1, 2) for sign in (1, -1))
_STRONG_NEEDS_UNIT_BELOW = 1e-5
_SEARCH = tuple(Shake(seed, 3) for seed in range(3, 27))
_SHORT_SEARCH = _SEARCH[:8]
# Noise of more rounding units than this may be jumps, even if every replay has it.
_SMOOTH_UNITS = 32
# The worst of many rows lies about this far above the whole tensor's relative error.
_LINE_SPREAD = 4
# The noise of a smaller tensor can by chance be near zero in one replay.
_STEADY_ELEMENTS = 16


@dataclass(frozen=True)
class _Suspect:
    """A tensor whose error is above the first bound."""

    name: str
    distance: Distance
    sketch: Tensor
    elements: int
    tight: float
    grain: float


@dataclass(frozen=True)
class Tolerance:
    """The rule for values. `grain` is the epsilon of any coarser dtype that they pass through."""

    noise: Noise
    grain: float = 0.0
    fixed: Mapping[str, float] | None = None
    """The user's own relative tolerances, by name."""
    factor_roundings: int = 1
    """How many roundings can add up to a common factor."""

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        looks = [self._first_look(name, got) for name, got in tensors]
        settled = iter(self._settle([look for look in looks if isinstance(look, _Suspect)]))
        return [next(settled) if isinstance(look, _Suspect) else look for look in looks]

    def _first_look(self, name: str, got: Tensor) -> Verdict | _Suspect:
        want = self.noise.want[name]
        tight = first_bound(want.dtype)
        grain = max(self.grain, eps(want.dtype)) if tight else 0.0  # integers are not rounded
        fixed = (self.fixed or {}).get(name)
        sharpness = max(tight, grain * self.factor_roundings) if fixed is None else fixed
        bound = tight if fixed is None else fixed
        got = got.to(want.device)
        if same_bits(got, want) or not want.numel():
            return Verdict(0.0, bound, sharpness=sharpness if _has_values(want) else None)
        distance = measure(got, want)
        error = distance.error / (distance.size or 1.0)
        close = distance.error <= tight * distance.size and distance.line <= _LINE_SPREAD * tight
        if close or fixed is not None or math.isinf(error):
            allowed = bound * distance.size
            return Verdict(error, bound, allowed, bound, sharpness if distance.size else None)
        return _Suspect(name, distance, sketch(got, want), want.numel(), tight, grain)

    def _settle(self, suspects: Sequence[_Suspect]) -> list[Verdict]:
        verdicts = [self._against_calm(suspect) for suspect in suspects]
        doubtful = [s for s, v in zip(suspects, verdicts, strict=True) if v is None]
        closer_look = self._against_all if any(map(self._is_blatant, doubtful)) else self._search
        return [v or closer_look(s) for s, v in zip(suspects, verdicts, strict=True)]

    def _against_calm(self, suspect: _Suspect) -> Verdict | None:
        """A pass, if two replays are enough to show one."""
        samples = self.noise.samples(suspect.name, _FIRST)
        pick = min if suspect.elements >= _STEADY_ELEMENTS else max
        calm = [pick(samples, key=lambda sample: sample.noise)] if samples else []
        noise = min(max((s.noise for s in calm), default=0.0), self._smooth_limit(suspect))
        verdict = self._weigh(suspect, noise, calm)
        return verdict if verdict.passed else None

    def _smooth_limit(self, suspect: _Suspect) -> float:
        """The most noise that is taken to be smooth without a search for jumps."""
        size = suspect.distance.size
        if all(4 * sample.noise >= size for sample in self.noise.samples(suspect.name, _FIRST)):
            return math.inf  # the tensor is nothing but noise
        return _SMOOTH_UNITS * self.noise.replays.unit * size

    def _is_blatant(self, suspect: _Suspect) -> bool:
        if self.noise.replays.unit > _STRONG_NEEDS_UNIT_BELOW:
            return False
        strong = self.noise.samples(suspect.name, _STRONG)
        if self._against_all(suspect).passed:
            return False
        reach = max((sample.distance.error for sample in strong), default=0.0)
        return suspect.distance.error > MARGIN * reach or suspect.distance.is_factor(100)

    def _against_all(self, suspect: _Suspect) -> Verdict:
        samples = self.noise.samples(suspect.name, _FIRST + _STRONG)
        return self._weigh(suspect, max((s.noise for s in samples), default=0.0), samples)

    def _search(self, suspect: _Suspect) -> Verdict:
        """Looks for flipped units that explain the error, and measures the noise more closely."""
        verdict = self._beside_jumps(suspect, _FIRST + _SHORT_SEARCH, calm_only=True)
        if verdict.passed:
            return verdict
        return self._beside_jumps(suspect, _FIRST + _SEARCH, calm_only=False)

    def _beside_jumps(self, suspect: _Suspect, shakes: Sequence[Shake], calm_only: bool) -> Verdict:
        samples = self.noise.samples(suspect.name, shakes)
        share = 0.0 if suspect.elements >= _STEADY_ELEMENTS else 0.25
        calm = min(jumps.quantile([s.noise for s in samples], share), self._smooth_limit(suspect))
        jumped = jumps.jumped(samples, max(calm, _floor(suspect)))
        noise = calm if calm_only else jumps.leftover_noise(samples, jumped)
        plain = self._weigh(suspect, noise, samples)
        left = jumps.unexplained(suspect.sketch, jumped)
        if plain.passed or left > 0.5:
            return plain
        # A flip moves single rows, so only the whole of what it leaves can be judged.
        rest = Distance(left * suspect.distance.error, suspect.distance.size, offset=0.0, line=0.0)
        verdict = self._weigh(replace(suspect, distance=rest), noise, samples)
        # Some combination fits a few elements, whatever moved them.
        flipped = suspect.elements >= _STEADY_ELEMENTS
        return replace(verdict, flipped=flipped) if verdict.passed else plain

    def _weigh(self, suspect: _Suspect, noise: float, samples: Sequence[Sample]) -> Verdict:
        """Applies the three criteria: the whole tensor, its worst line, and a common factor."""
        distance, scale = suspect.distance, suspect.distance.size or 1.0
        models = self.noise.modelled(suspect.name)
        noise = max(noise, _floor(suspect), *(model.noise for model in models))
        allowed = max(
            with_ceiling(noise, distance.size, suspect.elements), suspect.tight * distance.size
        )
        samples = [*samples, *models]
        line_noise = max((s.distance.line / s.strength for s in samples), default=0.0)
        allowed_line = max(MARGIN * line_noise, _LINE_SPREAD * allowed / scale)
        allowed_factor = self._allowed_factor(suspect, noise, samples)
        error, tolerance = closest(
            (distance.error / scale, allowed / scale),
            (distance.line, allowed_line),
            (abs(distance.offset), allowed_factor),
        )
        sharpness = min(allowed / scale, allowed_factor) if distance.size else None
        return Verdict(error, tolerance, allowed, allowed_line, sharpness)

    def _allowed_factor(self, suspect: _Suspect, noise: float, samples: Sequence[Sample]) -> float:
        """Rounding scatters. An error along the tensor is a fault, even inside the noise."""
        distance = suspect.distance
        flushed_noise = math.isclose(distance.offset, -1) and 2 * noise >= distance.size
        if suspect.elements < FEW_ELEMENTS or not distance.size or flushed_noise:
            return math.inf
        # Unless rounding does act as a factor here, as behind a scalar that is badly conditioned.
        drifts = [abs(s.distance.offset) / s.strength for s in samples if s.distance.is_factor(1)]
        return max(
            suspect.tight,
            suspect.grain * self.factor_roundings,
            FACTOR_DOMINANCE * distance.residual / distance.size,
            MARGIN * max(drifts, default=0.0),
        )


def exactly(want: Tensors, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
    """The rule for values that were copied, not computed."""
    verdicts = []
    for name, got in tensors:
        same = same_bits(got.to(want[name].device), want[name]) or not got.numel()
        distance = None if same else measure(got, want[name])
        verdicts.append(Verdict(distance.error / (distance.size or 1.0) if distance else 0.0, 0.0))
    return verdicts


def _floor(suspect: _Suspect) -> float:
    """One rounding of the result, which a replay can miss by landing on the same values."""
    return suspect.grain / 4 * suspect.distance.size


def _has_values(tensor: Tensor) -> bool:
    # Nearly always settled by the first elements, which spares a pass over a large tensor.
    return bool(tensor.flatten()[:64].any()) or bool(tensor.any())
