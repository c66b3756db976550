"""Judges the change of each parameter, element by element, in last places of its dtype."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradparity._judge.bits import same_bits
from gradparity._judge.distance import chunks, measure, norm
from gradparity._judge.noise import Replays, Shake, Tensors
from gradparity._judge.verdict import (
    FACTOR_DOMINANCE,
    FEW_ELEMENTS,
    Verdict,
    closest,
    eps,
    with_ceiling,
)

# Weight decay and the step are each rounded into the parameter.
_LAST_PLACES = 2
# Fused and capturable optimizers hold their betas in fp32, where 1 - 0.999 is off by 1.3e-5, and
# use it both in the moment and in its correction.
_FP32_SLACK = 5e-5
# A step that is worked out in a low precision passes through about this many roundings.
_STEP_ROUNDINGS = 4
_ROUNDS = tuple(tuple(Shake(seed, 2) for seed in seeds) for seeds in (range(2), range(2, 10)))


@dataclass(frozen=True)
class _Look:
    name: str
    verdict: Verdict
    excess: float = 0.0
    """The norm of what lies beyond each element's allowance."""
    change: float = 0.0
    factor: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class LastPlaces:
    """The rule for updates. `replays` is `None` where both sides do the same to each element."""

    before: Tensors
    want: Tensors
    replays: Replays | None = None
    grain: float = 0.0
    """The epsilon of the precision declared for the optimizer."""
    fixed: Mapping[str, float] | None = None
    carried: dict[str, float] = field(default_factory=dict)
    """Noise by name, raised in place. Pass it on where noise can stay in the optimizer's state."""

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        looks = [self._look(name, got) for name, got in tensors]
        for shakes in _ROUNDS if self.replays else ():
            if all(self._verdict(look).passed for look in looks):
                break
            self._measure_noise([look for look in looks if look.excess], shakes)
        return [self._verdict(look) for look in looks]

    def _look(self, name: str, got: Tensor) -> _Look:
        want = self.want[name]
        got = got.to(want.device)
        if same_bits(got, want) or not want.numel():
            return _Look(name, Verdict(0.0, _LAST_PLACES))
        before = self.before[name].to(want.device)
        work = torch.promote_types(want.dtype, torch.float32)
        change = want.to(work) - before
        size = norm(change)
        stored = max(got.dtype, want.dtype, key=eps)
        excess, allowed, worst = self._excess(got, want, before, size, stored)
        fixed = (self.fixed or {}).get(name)
        if not excess and fixed is None:
            return _Look(name, Verdict(*worst))
        distance = measure(got.to(work) - before, change)
        if fixed is not None:
            bound = max(allowed, fixed * size)
            criterion = _in_last_places(worst[0], (distance.error, bound))
            return _Look(name, Verdict(*criterion, bound, fixed, fixed))
        if math.isinf(distance.error):
            return _Look(name, Verdict(math.inf, _LAST_PLACES))
        verdict = Verdict(*worst, allowed, 4 * allowed / (size or 1.0))
        if not size or want.numel() < FEW_ELEMENTS:
            return _Look(name, verdict, excess, size)
        allowed_factor = max(allowed, FACTOR_DOMINANCE * distance.residual) / size
        return _Look(name, verdict, excess, size, (abs(distance.offset), allowed_factor))

    def _excess(
        self, got: Tensor, want: Tensor, before: Tensor, change: float, stored: torch.dtype
    ) -> tuple[float, float, tuple[float, float]]:
        """The norms of the excess and of the allowance, and the worst element in last places."""
        excess = allowed = 0.0
        worst = (0.0, float(_LAST_PLACES))
        for error, allowance, place in self._elements(got, want, before, change, stored):
            index = (error / allowance).argmax()
            sums = [(error - allowance).relu().square().sum(), allowance.square().sum()]
            at_worst = [error[index] / place[index], allowance[index] / place[index]]
            over, total, *element = torch.stack(sums + at_worst).tolist()
            excess, allowed = excess + over, allowed + total
            worst = closest(worst, (element[0], element[1]))
        return math.sqrt(excess), math.sqrt(allowed), worst

    def _elements(
        self, got: Tensor, want: Tensor, before: Tensor, change: float, stored: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        info = torch.finfo(stored)
        slack = max(_STEP_ROUNDINGS * max(self.grain, eps(stored)), _FP32_SLACK)
        # Momentum can cancel, which leaves a small change with the rounding of a typical one.
        typical = change / math.sqrt(want.numel()) if math.isfinite(change) else 0.0
        for ranks, start, reference in chunks(got, before, want):
            size = torch.maximum(start.abs(), reference.abs()).clamp(min=info.tiny)
            place = torch.exp2(size.log2().floor()) * info.eps
            allowance = _LAST_PLACES * place + slack * (reference - start).abs().clamp(min=typical)
            alike = (ranks == reference) | (ranks.isnan() & reference.isnan())
            error = (ranks - reference).abs().masked_fill(alike, 0).nan_to_num(math.inf, math.inf)
            allowance, place = (part.nan_to_num(1.0, 1.0) for part in (allowance, place))
            yield error.flatten(), allowance.flatten(), place.flatten()

    def _measure_noise(self, looks: Sequence[_Look], shakes: Sequence[Shake]) -> None:
        assert self.replays is not None
        for shake in shakes if looks else ():
            result = self.replays.shaken(shake)
            for look in looks:
                name, want = look.name, self.want[look.name]
                before = self.before[name]
                excess, _, _ = self._excess(result[name], want, before, look.change, want.dtype)
                if math.isfinite(excess):
                    self.carried[name] = max(self.carried.get(name, 0.0), excess)

    def _verdict(self, look: _Look) -> Verdict:
        noise = self.carried.get(look.name, 0.0)
        if not look.excess or not noise:
            return look.verdict
        scale = look.change or 1.0
        allowed = with_ceiling(noise, look.change, self.want[look.name].numel())
        criterion = closest((look.excess, allowed), look.factor)
        error, tolerance = _in_last_places(look.verdict.error, criterion)
        allowed += look.verdict.allowed
        sharpness = min(allowed / scale, look.factor[1])
        return Verdict(error, tolerance, allowed, 4 * allowed / scale, sharpness)


def _in_last_places(worst: float, criterion: tuple[float, float]) -> tuple[float, float]:
    """Restates a criterion on the whole tensor for its worst element, keeping the ratio."""
    error, tolerance = criterion
    return worst, worst * (tolerance / error) if 0 < error < math.inf else _LAST_PLACES
