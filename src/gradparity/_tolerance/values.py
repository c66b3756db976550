"""The rule for values: each tensor is held to its own measured noise.

Replays are costly, so they are drawn only while a tensor is still in doubt. It passes at the first
rule that it meets. The numbers are those of the table in `docs/method.md`.

1. `_within_first_bound`: a few roundings of fp32, with no replay.
2. `_against_models`: the modelled replays, such as the declared precision, one by one.
3. `_against_smooth_noise`: two opposite perturbations.
4. `_against_one_rounding`: two more, for noise that all four have in half precision.
5. `_without_jumps`: six more, whose jumps are taken out of the error. See [Note: Jumps].
6. `_without_jumps` again: 16 more, with what they leave unexplained of each other as the noise.

In fp32, four strong replays come before rule 4 (`_is_beyond_rounding`). An error that even these
cannot reach is a fault, and ends the search for all tensors.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import Tensor

from gradparity._shards.assemble import same_bits
from gradparity._tolerance.compare import (
    FACTOR_DOMINANCE,
    FEW_ELEMENTS,
    MARGIN,
    Verdict,
    closest,
    eps,
    first_bound,
    tolerance_for,
)
from gradparity._tolerance.distance import (
    Distance,
    Slices,
    measure,
    measure_stack,
    sketch_stack,
    stacks,
)
from gradparity._tolerance.noise import (
    Noise,
    Perturbation,
    Sample,
    Tensors,
    jumped,
    leftover_noise,
    quantile,
    unexplained,
)

# A unit that is nearly tied flips in at most one of the two.
_OPPOSITE = (Perturbation(0, 1), Perturbation(0, -1))
# These flip whatever rounding could flip, so an error beyond them needs no closer look.
_STRONG = tuple(Perturbation(seed, sign * 64) for seed in (1, 2) for sign in (1, -1))
_STRONG_NEEDS_UNIT_BELOW = 1e-5
_SEARCH = tuple(Perturbation(seed, 3) for seed in range(3, 27))
_SHORT_SEARCH = _SEARCH[:8]
_BEFORE_SEARCH = _OPPOSITE + _SEARCH[:2]
# Noise of more rounding units than this may be jumps, even if every replay has it.
_SMOOTH_UNITS = 32
# A tensor whose noise is this share of its size is nothing but noise.
_ALL_NOISE = 0.25
# The worst of many rows lies about this far above the whole tensor's relative error.
_SLICE_SPREAD = 4
# A row that is off by this share of its own size has its noise measured, however small it is.
_GROSS_SLICE_ERROR = 0.1
# The noise of a smaller tensor can by chance be near zero in one replay.
_STEADY_ELEMENTS = 16
_UNSTEADY_QUANTILE = 0.25
# Jumps are the error only if they leave less than this share of it.
_LEFT_BY_JUMPS = 0.5
_PURE_FACTOR = 100
# A rounded value is off by about this share of its dtype's epsilon.
_MEAN_ROUNDING = 0.25


@dataclass(frozen=True)
class _Pending:
    """A tensor whose error is above the first bound."""

    name: str
    distance: Distance
    sketch: Tensor
    elements: int
    first_bound: float
    eps: float
    """Of the coarsest dtype that it passes through."""
    factor_eps: float
    """The same, for the dtypes whose rounding can act on all elements alike."""
    subnormal: float
    """The norm of one rounding of each element, if all were too small for full precision."""

    @property
    def least_noise(self) -> float:
        """One rounding of the result, which a replay can miss by landing on the same values."""
        return max(_MEAN_ROUNDING * self.eps * self.distance.size, self.subnormal)

    @property
    def is_steady(self) -> bool:
        return self.elements >= _STEADY_ELEMENTS


@dataclass(frozen=True)
class ValueTolerance:
    noise: Noise
    coarsest_eps: float = 0.0
    """The epsilon of any coarser dtype that the values pass through."""
    fixed: Mapping[str, float] = field(default_factory=dict)
    """The user's own relative tolerances, by name."""
    computed_eps: float = 0.0
    """The epsilon of a dtype in which both sides compute, but with other kernels."""
    factor_roundings: int = 1
    """How many roundings can add up to a common factor."""
    reference_eps: float = 0.0
    """The epsilon of the dtype in which the reference computes."""
    has_failed: bool = False
    """Whether the stage fails whatever this rule finds, so that a search would only cost time."""

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        # By position, since each replica of a tensor comes under the same name.
        verdicts: dict[int, Verdict] = {}
        pending: dict[int, _Pending] = {}
        names = set()
        for index, (name, look) in sorted(self._first_looks(tensors).items()):
            names.add(name)
            if isinstance(look, Verdict):
                verdicts[index] = look
            else:
                pending[index] = look

        def decide(judge: Callable[[_Pending], Verdict | None], is_last: bool = False) -> None:
            """Keeps the verdicts that pass. From the last judge, it keeps those that fail too."""
            for index, tensor in list(pending.items()):
                verdict = judge(tensor)
                if verdict is not None and (verdict.passed or is_last):
                    verdicts[index] = verdict
                    del pending[index]
            self.noise.settle(names - {tensor.name for tensor in pending.values()})

        decide(self._against_models)
        while pending and self.noise.draw_modelled():
            decide(self._against_models)
        decide(self._against_smooth_noise)
        if self.has_failed:
            decide(partial(self._against_noisiest, _OPPOSITE), is_last=True)
        if any(map(self._is_beyond_rounding, pending.values())):
            decide(partial(self._against_noisiest, _OPPOSITE + _STRONG), is_last=True)
        decide(self._against_one_rounding)
        decide(partial(self._without_jumps, _OPPOSITE + _SHORT_SEARCH))
        decide(partial(self._without_jumps, _OPPOSITE + _SEARCH), is_last=True)
        return [verdicts[index] for index in range(len(verdicts))]

    def _first_looks(
        self, tensors: Iterable[tuple[str, Tensor]]
    ) -> dict[int, tuple[str, Verdict | _Pending]]:
        """Applies rule 1 to each tensor, and returns its name and the outcome by position."""
        expected = self.noise.expected
        entries = (
            ((index, name), (actual, expected[name]))
            for index, (name, actual) in enumerate(tensors)
        )
        looks = {}
        for keys, sides in stacks(entries):
            names = [name for _, name in keys]
            outcomes = self._within_first_bound(names, *sides)
            for (index, name), look in zip(keys, outcomes, strict=True):
                looks[index] = name, look
        return looks

    def _within_first_bound(
        self, names: Sequence[str], actual: Tensor, expected: Tensor
    ) -> Iterator[Verdict | _Pending]:
        """For each entry of two stacks, its verdict if that needs no noise measured."""
        first = first_bound(expected.dtype)
        elements = expected[0].numel()
        # Integers are not rounded.
        coarsest = max(self.coarsest_eps, eps(expected.dtype)) if first else 0.0
        if not elements or same_bits(actual, expected):
            for name, has_values in zip(names, _have_values(expected), strict=True):
                yield self._as_equal(name, expected.dtype, coarsest, has_values)
            return
        sketches = cache(partial(sketch_stack, actual, expected))
        smallest = torch.finfo(expected.dtype).tiny * eps(expected.dtype) if first else 0.0
        for index, distance in enumerate(measure_stack(actual, expected)):
            name = names[index]
            error = distance.error / (distance.size or 1.0)
            if not error and actual.dtype == expected.dtype:
                yield self._as_equal(name, expected.dtype, coarsest, bool(distance.size))
            elif name in self.fixed or math.isinf(error) or _is_close(distance, first):
                equal = self._as_equal(name, expected.dtype, coarsest, has_values=True)
                verdict = replace(equal, error=error, allowed=equal.tolerance * distance.size)
                if not distance.size:
                    verdict = replace(verdict, sharpness=None, resolution=None)
                yield verdict
            else:
                yield _Pending(
                    name=name,
                    distance=distance,
                    sketch=sketches()[index],
                    elements=elements,
                    first_bound=first,
                    eps=max(coarsest, self.computed_eps) if first else 0.0,
                    factor_eps=coarsest,
                    subnormal=smallest * math.sqrt(elements),
                )

    def _as_equal(
        self, name: str, dtype: torch.dtype, coarsest: float, has_values: bool
    ) -> Verdict:
        """The verdict of a tensor with no error, which still says how large an error could hide."""
        first = first_bound(dtype)
        unit = min(eps(dtype), eps(torch.float32))
        bound = self.fixed.get(name, first)
        if not has_values:
            return Verdict(0.0, bound)
        return Verdict(
            0.0,
            bound,
            allowed_slice=bound,
            sharpness=self.fixed.get(name, max(first, coarsest * self.factor_roundings)),
            # An error above the first bound is still held to its noise, up to this much.
            resolution=self.fixed.get(name, (MARGIN + 1) * _SMOOTH_UNITS * unit),
            exemption="own_tolerance" if name in self.fixed else "",
        )

    def _against_models(self, tensor: _Pending) -> Verdict | None:
        return self._judge(tensor, 0.0, []) if self.noise.modelled(tensor.name) else None

    def _against_smooth_noise(self, tensor: _Pending) -> Verdict:
        samples = self.noise.samples(tensor.name, _OPPOSITE)
        if not samples:
            return self._judge(tensor, 0.0, [])
        # The quieter of the two has not jumped. But a small tensor can be quiet by chance.
        pick = min if tensor.is_steady else max
        smooth = pick(samples, key=lambda sample: sample.noise)
        return self._judge(tensor, min(smooth.noise, self._most_smooth_noise(tensor)), [smooth])

    def _most_smooth_noise(self, tensor: _Pending) -> float:
        """The most noise that is taken to be smooth without a search for jumps."""
        size = tensor.distance.size
        if all(s.noise >= _ALL_NOISE * size for s in self.noise.samples(tensor.name, _OPPOSITE)):
            return math.inf
        return _SMOOTH_UNITS * self.noise.replays.unit * size

    def _is_beyond_rounding(self, tensor: _Pending) -> bool:
        """Whether the strong replays show that no search for jumps could explain the error."""
        if self.noise.replays.unit > _STRONG_NEEDS_UNIT_BELOW:
            return False
        if self._against_noisiest(_OPPOSITE + _STRONG, tensor).passed:
            return False
        strong = self.noise.samples(tensor.name, _STRONG)
        reach = max((sample.distance.error for sample in strong), default=0.0)
        return tensor.distance.error > MARGIN * reach or tensor.distance.is_factor(_PURE_FACTOR)

    def _against_noisiest(self, perturbations: Sequence[Perturbation], tensor: _Pending) -> Verdict:
        samples = self.noise.samples(tensor.name, perturbations)
        return self._judge(tensor, max((s.noise for s in samples), default=0.0), samples)

    def _against_one_rounding(self, tensor: _Pending) -> Verdict:
        """Allows the noise that four replays all have, up to one rounding.

        In half precision, one atomic add in another order soon moves every later rounding, and so
        does each replay. Noise that all of them have is no jump. Only a share of it counts, so that
        this allows no more than the search would.
        """
        samples = self.noise.samples(tensor.name, _BEFORE_SEARCH)
        quietest = min((sample.noise for sample in samples), default=0.0)
        rounding = _MEAN_ROUNDING * self.reference_eps * tensor.distance.size
        return self._judge(tensor, min(_LEFT_BY_JUMPS * quietest, rounding), samples)

    def _without_jumps(self, perturbations: Sequence[Perturbation], tensor: _Pending) -> Verdict:
        """Judges the error as it is and, if that fails, what the replays' jumps leave of it.

        The quietest replays give the smooth noise, and those far above it have jumped. A short
        search has too few replays to explain each other, so it allows the smooth noise alone. The
        last one allows what the replays leave of each other, as they leave of the ranks' error.
        """
        samples = self.noise.samples(tensor.name, perturbations)
        share = 0 if tensor.is_steady else _UNSTEADY_QUANTILE
        quietest = quantile([sample.noise for sample in samples], share)
        smooth = min(quietest, self._most_smooth_noise(tensor))
        jumps = jumped(samples, max(smooth, tensor.least_noise))
        is_full_search = _SEARCH[-1] in perturbations
        noise = leftover_noise(samples, jumps) if is_full_search else smooth
        as_it_is = self._judge(tensor, noise, samples)
        left = unexplained(tensor.sketch, jumps)
        if as_it_is.passed or left > _LEFT_BY_JUMPS:
            return as_it_is
        # Of what is left, only the norm is known. The rows keep their test against their own
        # noise, which includes their jumps.
        error = tensor.distance.error
        size = tensor.distance.size
        rest = replace(tensor.distance, error=left * error, offset=0.0, worst_slice=0.0)
        verdict = self._judge(replace(tensor, distance=rest), noise, samples)
        if not verdict.passed:
            return as_it_is
        return replace(
            verdict,
            resolution=(error + verdict.allowed) / size if size else None,
            # Some combination fits a few elements, whatever moved them.
            exemption="flipped_unit" if tensor.is_steady else "",
        )

    def _judge(self, tensor: _Pending, noise: float, samples: Sequence[Sample]) -> Verdict:
        """Applies the criteria: the whole tensor, its rows and columns, and a common factor."""
        distance = tensor.distance
        scale = tensor.distance.size or 1.0
        models = self.noise.modelled(tensor.name)
        samples = [*samples, *models]
        noise = max(noise, tensor.least_noise, *(model.noise for model in models))
        allowed = tolerance_for(noise, distance.size, tensor.elements)
        allowed = max(allowed, tensor.first_bound * distance.size)
        slice_noise = max((s.distance.worst_slice / s.strength for s in samples), default=0.0)
        allowed_slice = max(MARGIN * slice_noise, _SLICE_SPREAD * allowed / scale)
        allowed_factor = self._allowed_factor(tensor, noise, samples)
        error, tolerance = closest(
            (distance.error / scale, allowed / scale),
            (distance.worst_slice, allowed_slice),
            (abs(distance.offset), allowed_factor),
            _against_own_noise(tensor, allowed / scale, samples),
        )
        verdict = Verdict(error, tolerance, allowed=allowed, allowed_slice=allowed_slice)
        if not distance.size:
            return verdict
        sharpness = min(allowed / scale, allowed_factor)
        return replace(
            verdict,
            sharpness=sharpness,
            resolution=(allowed + noise) / scale,
            exemption="all_noise" if sharpness >= 1 else "",
        )

    def _allowed_factor(self, tensor: _Pending, noise: float, samples: Sequence[Sample]) -> float:
        """How far a common factor may be from 1.

        Rounding scatters, so an error along the tensor is a fault, even inside the noise.
        """
        distance = tensor.distance
        is_noise_rounded_to_zero = math.isclose(distance.offset, -1) and 2 * noise >= distance.size
        if tensor.elements < FEW_ELEMENTS or not distance.size or is_noise_rounded_to_zero:
            return math.inf
        # Unless rounding does act as a factor here, as behind a scalar that is badly conditioned.
        drifts = [abs(s.distance.offset) / s.strength for s in samples if s.distance.is_factor(1)]
        return max(
            tensor.first_bound,
            (tensor.factor_eps if tensor.is_steady else tensor.eps) * self.factor_roundings,
            FACTOR_DOMINANCE * max(distance.residual, tensor.subnormal) / distance.size,
            MARGIN * max(drifts, default=0.0),
        )


def resolution_of(noise: Noise, name: str, dtype: torch.dtype) -> float:
    """The relative error that would pass, going by one replay."""
    least = _MEAN_ROUNDING * eps(dtype)
    for sample in noise.samples(name, _OPPOSITE[:1]):
        least = max(least, sample.noise / (sample.distance.size or math.inf))
    return (MARGIN + 1) * least


def exactly(expected: Tensors, tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
    """The rule for values that were copied, not computed."""
    verdicts = []
    for name, actual in tensors:
        error = 0.0
        if not same_bits(actual.to(expected[name].device), expected[name]) and actual.numel():
            distance = measure(actual, expected[name])
            error = distance.error / (distance.size or 1.0)
        verdicts.append(Verdict(error, 0.0))
    return verdicts


def _is_close(distance: Distance, bound: float) -> bool:
    """Whether an error passes with no noise measured."""
    if distance.error > bound * distance.size or distance.worst_slice > _SLICE_SPREAD * bound:
        return False
    if (wide := distance.wide) is None:
        return True
    allowed = _GROSS_SLICE_ERROR * wide.sizes.sqrt() + _dust(wide)
    return bool((wide.errors.sqrt() <= allowed).all())


def _against_own_noise(
    tensor: _Pending, allowed_share: float, samples: Sequence[Sample]
) -> tuple[float, float]:
    """The row or column that is worst for its own size and noise, however small it is."""
    if (wide := tensor.distance.wide) is None or not tensor.distance.size:
        return 0.0, math.inf
    errors = wide.errors.sqrt()
    sizes = wide.sizes.sqrt()
    allowed = sizes * max(allowed_share, _GROSS_SLICE_ERROR)
    for sample in samples:
        if sample.slice_noise is not None:
            allowed = torch.maximum(allowed, MARGIN * sample.slice_noise)
    allowed += _dust(wide) + MARGIN * tensor.subnormal
    worst = (errors / allowed).argmax()
    scale = float(sizes[worst] or wide.typical().sqrt())
    return float(errors[worst]) / scale, float(allowed[worst]) / scale


def _dust(slices: Slices) -> Tensor:
    """What a kernel that mixes rows, such as an FFT, leaves in a row that should be zero."""
    return MARGIN * eps(torch.float32) * slices.typical().sqrt()


def _have_values(stack: Tensor) -> list[bool]:
    """For each entry of the stack, whether any element is not zero."""
    rows = stack.reshape(len(stack), stack[0].numel())
    # Nearly always settled by the first elements, which spares a pass over a large tensor.
    found = rows[:, :64].any(1).tolist()
    return found if all(found) else rows.any(1).tolist()
