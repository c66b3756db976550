"""Applies a rule to every replica of every tensor of one stage, and what all rules share."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from gradparity._shards.assemble import FullTensor
from gradparity._shards.digests import Content
from gradparity._tolerance.noise import Tensors

MARGIN = 8
"""How many times its measured noise a tensor may be off."""
FACTOR_DOMINANCE = 3
"""A factor is the error if it accounts for this many times as much as all else (90% in squares)."""
FEW_ELEMENTS = 4
"""Below this, some factor fits any error."""
# So many roundings of one value pass with no noise measured, which most fp32 tensors stay within.
_FIRST_BOUND_ROUNDINGS = 16
# The norm of this many errors varies little from run to run, so a smaller margin is safe.
_MANY_ELEMENTS = 64
_LEAST_MARGIN = 3
# A tolerance of this share of a tensor's size still fails one that is doubled or lost.
_CEILING = 0.75


@dataclass(frozen=True)
class Verdict:
    """`error` and `tolerance` are those of the criterion that came closest to failing."""

    error: float
    tolerance: float
    allowed: float = 0.0
    """The norm of the error that rounding can explain."""
    allowed_slice: float = 0.0
    """The same for one row or column, relative to its size."""
    sharpness: float | None = None
    """The smallest `|factor - 1|` that would have failed; `None` if the tensor is zero."""
    resolution: float | None = None
    """The largest relative error of any shape that it could hide; `None` if it is zero."""
    exemption: str = ""
    """The kind of exemption that a pass rests on, if it does."""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def is_exact(self) -> bool:
        return self.error == 0


Rule = Callable[[Iterable[tuple[str, Tensor]]], list[Verdict]]
"""Judges each `(name, the ranks' tensor)`, and keeps none of them."""


def closest(*criteria: tuple[float, float]) -> tuple[float, float]:
    """The `(error, tolerance)` with the highest ratio, or the first one that fails."""
    for error, tolerance in criteria:
        if not error <= tolerance:  # NaN fails too
            return error, tolerance
    return max(criteria, key=lambda pair: pair[0] / (pair[1] or math.inf))


def eps(dtype: torch.dtype | None) -> float:
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return torch.finfo(dtype).eps


def first_bound(dtype: torch.dtype) -> float:
    """The relative error below which nothing is measured: a few roundings, in fp32 or finer."""
    return _FIRST_BOUND_ROUNDINGS * min(eps(dtype), eps(torch.float32))


def tolerance_for(noise: float, size: float, elements: int) -> float:
    """8 times the noise. It is lowered, to no less than 3 times, where a doubling would pass."""
    if elements >= _MANY_ELEMENTS and _CEILING * size >= _LEAST_MARGIN * noise:
        return min(MARGIN * noise, _CEILING * size)
    return MARGIN * noise


@dataclass(frozen=True)
class Result:
    """One tensor. `verdict` is for the worst of its `replicas`, whose index is `replica`."""

    name: str
    verdict: Verdict
    contents: tuple[Content, ...] = ()
    """Of each replica, for the report's digest."""
    replica: int = 0
    replicas: int = 1
    unequal_replicas: tuple[int, ...] = ()
    problem: str = ""
    """Why its values could not be compared at all."""

    @property
    def passed(self) -> bool:
        return self.verdict.passed and not self.unequal_replicas

    @property
    def is_blunt(self) -> bool:
        """Whether it would have passed if it had been doubled."""
        return (self.verdict.sharpness or 0.0) >= 1


def compare(
    actual: Mapping[str, FullTensor],
    expected: Tensors,
    rule: Rule,
    first_replica_only: bool = False,
) -> list[Result]:
    """One result for each name in `expected`, in its order. What the ranks lack counts as zero.

    `first_replica_only` is for a caller that goes through the other replicas with other `expected`.
    """
    results: list[Result] = []
    names: list[str] = []

    # A generator, so that the large tensors are joined one at a time, as the rule reads them.
    def replicas() -> Iterator[tuple[str, Tensor]]:
        for name, reference in expected.items():
            full = actual.get(name)
            results.append(_unjudged(name, full, reference))
            if results[-1].problem:
                continue
            tensors = replicas_of(full, reference)
            if first_replica_only:
                tensors = tensors[:1]
            for tensor in tensors:
                names.append(name)
                yield name, tensor

    verdicts = rule(replicas())
    by_name = defaultdict(list)
    for name, verdict in zip(names, verdicts, strict=True):
        by_name[name].append(verdict)
    return [_with_worst(result, by_name[result.name]) for result in results]


def worst_of(first: Sequence[Result], *others: Sequence[Result]) -> list[Result]:
    """For each name, the result that came closest to failing, with the first one's contents."""
    worst = {result.name: result for result in first}
    for result in chain(*others):
        known = worst.setdefault(result.name, result)
        if _severity(result) > _severity(known):
            worst[result.name] = replace(result, contents=known.contents)
    return list(worst.values())


def _severity(result: Result) -> tuple[bool, float]:
    return not result.passed, result.verdict.error / (result.verdict.tolerance or math.inf)


def replicas_of(full: FullTensor | None, expected: Tensor) -> list[Tensor]:
    """The ranks' versions of a tensor, or one of zeros if they have none."""
    if full is None or not full.replicas:
        return [torch.zeros_like(expected)]
    return [replica.tensor for replica in full.replicas]


def _unjudged(name: str, full: FullTensor | None, expected: Tensor) -> Result:
    """A result that fails until it is given a verdict."""
    failed = Verdict(math.inf, 0.0)
    if full is None or not full.replicas:
        return Result(name, failed, replicas=0, problem=full.problem if full else "")
    shape = tuple(full.replicas[0].tensor.shape)
    problem = ""
    if shape != expected.shape:
        problem = (
            f"its shape is {shape} on the ranks and {tuple(expected.shape)} in the reference. "
            "If it is a shard, say so with Setup(layouts=...)"
        )
    return Result(
        name=name,
        verdict=failed,
        contents=tuple(replica.content for replica in full.replicas),
        replicas=len(full.replicas),
        unequal_replicas=full.unequal_replicas,
        problem=problem,
    )


def _with_worst(result: Result, verdicts: Sequence[Verdict]) -> Result:
    """Gives a result the worst of its replicas' verdicts, if it has any."""
    if not verdicts:
        return result
    pairs = [(verdict.error, verdict.tolerance) for verdict in verdicts]
    worst = pairs.index(closest(*pairs))
    return replace(result, verdict=verdicts[worst], replica=worst)
