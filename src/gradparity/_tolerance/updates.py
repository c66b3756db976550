"""The rule for updates: the change of each parameter, by element and as a whole.

[Note: Small updates]
Each element may be off by 2 ULPs, since weight decay and the step are each rounded into it. In
bfloat16, at a small learning rate and during warm-up, that is more than the whole update. So where
the ranks' change differs from the reference's by more than a few percent, the reference steps again
in a wider dtype. The ranks must then have rounded that exact result to the nearest value. Only an
optimizer that may round otherwise is spared this, and its errors must then scatter around zero.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from gradparity._shards.assemble import same_bits
from gradparity._tolerance.compare import (
    FACTOR_DOMINANCE,
    FEW_ELEMENTS,
    Verdict,
    closest,
    eps,
    tolerance_for,
)
from gradparity._tolerance.distance import chunks, measure, norm, stacks
from gradparity._tolerance.noise import Perturbation, Tensors

_ULPS = 2
# Fused and capturable optimizers hold their betas in fp32, where 1 - 0.999 is off by 1.3e-5, and
# use it both in the moment and in its correction.
_FP32_SLACK = 5e-5
# A step that is worked out in a low precision passes through about this many roundings.
_STEP_ROUNDINGS = 4
ROUNDS = (
    tuple(Perturbation(seed, 2) for seed in range(2)),
    tuple(Perturbation(seed, 2) for seed in range(2, 10)),
)
"""The replays that measure a step's noise. The second round runs only if a tensor still fails."""
_SLICE_SPREAD = 4
# The share of the change by which the two sides may differ before rounding must be shown.
_UNEXAMINED_SHARE = 0.05
# One implementation can still round one element in this many the other way, as in a vector's tail.
_ELEMENTS_FOR_A_TIE = 1000
# Errors that scatter sum to more than this many times their norm once in 300,000 tensors at most.
_DEVIATIONS = 5


def slack_for(coarsest_eps: float) -> float:
    """The relative error of one step that is worked out in a dtype with this epsilon."""
    return max(_STEP_ROUNDINGS * coarsest_eps, _FP32_SLACK)


@dataclass(frozen=True)
class UpdateReplays:
    """Ways to take the reference's step again."""

    perturbed: Callable[[Perturbation], Tensors]
    exact: Callable[[], Tensors | None]
    """In a wider dtype, and with other random numbers. `None` if the optimizer cannot."""
    decay: Mapping[str, float]
    """The share of its value that weight decay takes from each parameter."""
    may_round_otherwise: bool
    """Whether the user chose another optimizer, or another precision, for the ranks."""
    is_noisy: bool
    """Whether rounding elsewhere than in the last addition can move the step by much."""


@dataclass(frozen=True)
class _Measured:
    name: str
    verdict: Verdict
    change: float = 0.0
    """The norm of the reference's change."""
    excess: float = 0.0
    """The norm of what lies beyond each element's allowance."""
    factor: tuple[float, float] = (0.0, math.inf)
    """How far a common factor on the change is from 1, and how far it may be."""
    small: Tensor | None = None
    """The ranks' values, if each is within its allowance and yet the change as a whole differs."""


@dataclass(frozen=True)
class UpdateTolerance:
    """The rule for updates.

    `replays` is `None` where both sides run the same code on each element, in fp32 or finer.
    """

    before: Tensors
    expected: Tensors
    replays: UpdateReplays | None = None
    declared_eps: float = 0.0
    """The epsilon of the precision declared for the optimizer."""
    fixed: Mapping[str, float] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    """By name, raised in place. Pass it on where noise can stay in the optimizer's state."""

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        entries = (
            ((index, name), (actual, self.before[name], self.expected[name]))
            for index, (name, actual) in enumerate(tensors)
        )
        looks: dict[int, _Measured] = {}
        for keys, sides in stacks(entries):
            indices, names = zip(*keys, strict=True)
            looks.update(zip(indices, self._first_looks(names, *sides), strict=True))
        measured = [self._as_a_whole(looks[index]) for index in range(len(looks))]
        if self.replays is not None:
            for perturbations in ROUNDS:
                pending = [t for t in measured if t.excess and not self._verdict(t).passed]
                if pending:
                    self._measure_noise(self.replays, pending, perturbations)
        return [self._verdict(tensor) for tensor in measured]

    def _first_looks(
        self, names: Sequence[str], actual: Tensor, before: Tensor, expected: Tensor
    ) -> list[_Measured]:
        """Judges each entry of these stacks by its elements. An equal stack takes few calls."""
        if not expected.numel():
            return [_Measured(name, Verdict(0.0, _ULPS)) for name in names]
        if not same_bits(actual, expected):
            if len(names) == 1:
                return [self._by_element(names[0], actual[0], before[0], expected[0])]
            apart = zip(names, *(side.split(1) for side in (actual, before, expected)), strict=True)
            return [self._first_looks([name], *sides)[0] for name, *sides in apart]
        change = expected.to(torch.promote_types(expected.dtype, torch.float32)) - before
        looks = []
        norms = zip(names, _quick_norms(change), _quick_norms(expected), strict=True)
        for name, size, value in norms:
            allowed = _ULPS * eps(expected.dtype) * value + self._slack(expected.dtype) * size
            resolution = min(allowed / size, _UNEXAMINED_SHARE) if size else None
            looks.append(_Measured(name, Verdict(0.0, _ULPS, resolution=resolution), size))
        return looks

    def _by_element(self, name: str, actual: Tensor, before: Tensor, expected: Tensor) -> _Measured:
        work = torch.promote_types(expected.dtype, torch.float32)
        change = expected.to(work) - before
        stored = max(actual.dtype, expected.dtype, key=eps)
        size = norm(change)
        excess, allowed, worst = self._excess(actual, expected, before, size, stored)
        distance = measure(actual.to(work) - before, change)
        if name in self.fixed:
            fixed = self.fixed[name]
            bound = max(allowed, fixed * size)
            verdict = Verdict(
                *_in_ulps(worst[0], (distance.error, bound)),
                allowed=bound,
                allowed_slice=fixed,
                sharpness=fixed,
                resolution=bound / size if size else None,
                exemption="own_tolerance",
            )
            return _Measured(name, verdict, size)
        if math.isinf(distance.error):
            return _Measured(name, Verdict(math.inf, _ULPS))
        verdict = Verdict(
            *worst, allowed=allowed, allowed_slice=_SLICE_SPREAD * allowed / (size or 1.0)
        )
        if not excess:
            resolution = min(allowed / size, _UNEXAMINED_SHARE) if size else None
            small = actual if distance.error > _UNEXAMINED_SHARE * size else None
            return _Measured(name, replace(verdict, resolution=resolution), size, small=small)
        if not size or expected.numel() < FEW_ELEMENTS:
            return _Measured(name, verdict, size, excess)
        allowed_factor = max(allowed, FACTOR_DOMINANCE * distance.residual) / size
        return _Measured(name, verdict, size, excess, factor=(abs(distance.offset), allowed_factor))

    def _as_a_whole(self, tensor: _Measured) -> _Measured:
        """Judges a change that is off only as a whole. See [Note: Small updates]."""
        if tensor.small is None:
            return tensor
        name = tensor.name
        actual = tensor.small
        expected = self.expected[name]
        error = measure(actual, expected).error
        exemption = ""
        if self.replays is None:
            ties = 1 + expected.numel() // _ELEMENTS_FOR_A_TIE
            criterion = float((actual != expected).sum()), float(ties)
        else:
            criterion = self._against_nearest(name, actual), 1.0
            is_spared = self.replays.may_round_otherwise and criterion[0] > 1
            if is_spared or not self._reference_rounds_to_nearest:
                criterion = (self._bias(name, actual), _DEVIATIONS)
                exemption = "other_rounding"
        allowed = _UNEXAMINED_SHARE * tensor.change
        verdict = Verdict(
            *_in_ulps(tensor.verdict.error, criterion),
            allowed=allowed,
            allowed_slice=_SLICE_SPREAD * _UNEXAMINED_SHARE,
            resolution=(error + allowed) / tensor.change if tensor.change else None,
            exemption=exemption,
        )
        if verdict.passed or self.replays is None or not self.replays.is_noisy:
            return _Measured(name, verdict, tensor.change)
        return replace(tensor, verdict=verdict, excess=error)

    @cached_property
    def _exact(self) -> Tensors | None:
        return self.replays.exact() if self.replays else None

    @cached_property
    def _reference_rounds_to_nearest(self) -> bool:
        return all(self._against_nearest(n, t) <= 1 for n, t in self.expected.items() if t.numel())

    def _against_nearest(self, name: str, values: Tensor) -> float:
        """The worst element's distance from the exact result, over what rounding allows."""
        if self.replays is None or self._exact is None:
            return math.inf
        exact = self._exact[name]
        decay = self.replays.decay.get(name, 0.0)
        before = self.before[name].to(exact.device)
        if not eps(values.dtype):
            return 0.0
        typical = norm(exact - before) / math.sqrt(exact.numel())
        worst = 0.0
        for rounded, start, result in chunks(values, before, exact):
            # Decay is rounded on its own, which at worst loses it or moves the value by an ULP.
            of_decay = torch.minimum(_ulp(start, values.dtype), 2 * decay * start.abs())
            of_step = self._slack(values.dtype) * (result - start).abs().clamp(min=typical)
            allowance = _ulp(result, values.dtype) / 2 + of_decay + of_step
            worst = max(worst, float(((rounded - result).abs() / allowance).max()))
        return worst

    def _bias(self, name: str, actual: Tensor) -> float:
        """How far the errors lean along the step, or to a smaller or larger one, in deviations."""
        expected = self.expected[name]
        exact = expected if self._exact is None else self._exact[name]
        sums = torch.zeros(2, 2, dtype=torch.float64, device=expected.device)
        for ranks, start, result, reference in chunks(actual, self.before[name], exact, expected):
            larger = (ranks - start).abs() - (reference - start).abs()
            along = (ranks - reference) * (result - start).sign()
            terms = torch.stack([larger, larger if self._exact is None else along]).flatten(1)
            sums += torch.stack([terms.sum(1), terms.square().sum(1)])
        return float((sums[0].abs() / sums[1].sqrt()).nan_to_num(0.0).max())

    def _slack(self, stored: torch.dtype) -> float:
        return slack_for(max(self.declared_eps, eps(stored)))

    def _excess(
        self, actual: Tensor, expected: Tensor, before: Tensor, change: float, stored: torch.dtype
    ) -> tuple[float, float, tuple[float, float]]:
        """The norms of the excess and of the allowance, and the worst element in ULPs."""
        excess = 0.0
        allowed = 0.0
        worst = (0.0, float(_ULPS))
        for error, allowance, ulp in self._elements(actual, expected, before, change, stored):
            index = (error / allowance).argmax()
            sums = [(error - allowance).relu().square().sum(), allowance.square().sum()]
            at_worst = [error[index] / ulp[index], allowance[index] / ulp[index]]
            over, total, *element = torch.stack(sums + at_worst).tolist()
            excess += over
            allowed += total
            worst = closest(worst, (element[0], element[1]))
        return math.sqrt(excess), math.sqrt(allowed), worst

    def _elements(
        self, actual: Tensor, expected: Tensor, before: Tensor, change: float, stored: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each element's error, allowance and ULP, in blocks."""
        # Momentum can cancel, which leaves a small change with the rounding of a typical one.
        typical = change / math.sqrt(expected.numel()) if math.isfinite(change) else 0.0
        for ranks, start, reference in chunks(actual, before, expected):
            ulp = _ulp(torch.maximum(start.abs(), reference.abs()), stored)
            of_step = self._slack(stored) * (reference - start).abs().clamp(min=typical)
            alike = (ranks == reference) | (ranks.isnan() & reference.isnan())
            error = (ranks - reference).abs().masked_fill(alike, 0).nan_to_num(math.inf, math.inf)
            allowance = (_ULPS * ulp + of_step).nan_to_num(1.0, 1.0)
            ulp = ulp.nan_to_num(1.0, 1.0)
            yield error.flatten(), allowance.flatten(), ulp.flatten()

    def _measure_noise(
        self,
        replays: UpdateReplays,
        tensors: Sequence[_Measured],
        perturbations: Sequence[Perturbation],
    ) -> None:
        for result in map(replays.perturbed, perturbations):
            for tensor in tensors:
                name = tensor.name
                expected = self.expected[name]
                if tensor.small is None:
                    sides = result[name], expected, self.before[name]
                    noise, _, _ = self._excess(*sides, tensor.change, expected.dtype)
                else:
                    noise = measure(result[name], expected).error
                if math.isfinite(noise):
                    self.noise[name] = max(self.noise.get(name, 0.0), noise)

    def _verdict(self, tensor: _Measured) -> Verdict:
        """The tensor's verdict, with the noise that has been measured so far."""
        noise = self.noise.get(tensor.name, 0.0)
        if not tensor.excess or not noise:
            return tensor.verdict
        scale = tensor.change or 1.0
        allowed = tolerance_for(noise, tensor.change, self.expected[tensor.name].numel())
        criterion = closest((tensor.excess, allowed), tensor.factor)
        sharpness = min(allowed / scale, tensor.factor[1])
        allowed += tensor.verdict.allowed
        return Verdict(
            *_in_ulps(tensor.verdict.error, criterion),
            allowed=allowed,
            allowed_slice=_SLICE_SPREAD * allowed / scale,
            sharpness=sharpness,
            resolution=(allowed + noise) / scale,
        )


def _ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    return torch.exp2(values.abs().clamp(min=info.tiny).log2().floor()) * info.eps


def _quick_norms(stack: Tensor) -> list[float]:
    """Each entry's norm in its own dtype, which takes no copy and is good enough for the report."""
    if not eps(stack.dtype):
        return [0.0] * len(stack)
    sizes = torch.linalg.vector_norm(stack.reshape(len(stack), -1), dim=1).tolist()
    return [size if math.isfinite(size) else 0.0 for size in sizes]


def _in_ulps(worst: float, criterion: tuple[float, float]) -> tuple[float, float]:
    """Restates a criterion on the whole tensor for its worst element, keeping the ratio."""
    error, tolerance = criterion
    if math.isinf(error):
        return worst, 0.0
    if not error:
        return worst, max(worst, _ULPS)
    return worst, worst * (tolerance / error)
