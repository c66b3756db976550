"""Applies a rule to every replica of every tensor of one stage, and what all rules share."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    failing = (pair for pair in criteria if not pair[0] <= pair[1])
    return next(failing, None) or max(criteria, key=lambda pair: pair[0] / (pair[1] or math.inf))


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


@dataclass
class _Seen:
    name: str
    contents: tuple[Content, ...] = ()
    replicas: int = 0
    unequal_replicas: tuple[int, ...] = ()
    problem: str = ""
    verdicts: list[Verdict] = field(default_factory=list)


def compare(
    actual: Mapping[str, FullTensor],
    expected: Tensors,
    rule: Rule,
    first_replica_only: bool = False,
) -> list[Result]:
    """One result for each name in `expected`, in its order. What the ranks lack counts as zero.

    `first_replica_only` is for a caller that goes through the other replicas with other `expected`.
    """
    seen: list[_Seen] = []
    owners: list[_Seen] = []

    def replicas() -> Iterator[tuple[str, Tensor]]:
        for name, own in expected.items():
            full = actual.get(name)
            seen.append(entry := _describe(name, full, own))
            tensors = [] if entry.problem else replicas_of(full, own)
            for tensor in tensors[: 1 if first_replica_only else None]:
                owners.append(entry)
                yield name, tensor

    verdicts = rule(replicas())
    for entry, verdict in zip(owners, verdicts, strict=True):
        entry.verdicts.append(verdict)
    return [_result(entry) for entry in seen]


def worst_of(first: Sequence[Result], *others: Sequence[Result]) -> list[Result]:
    """For each name, the result that came closest to failing, with the first one's contents."""
    worst = {result.name: result for result in first}
    for result in (result for results in others for result in results):
        known = worst.setdefault(result.name, result)
        if _severity(result) > _severity(known):
            worst[result.name] = replace(result, contents=known.contents)
    return list(worst.values())


def _severity(result: Result) -> tuple[bool, float]:
    return not result.passed, result.verdict.error / (result.verdict.tolerance or math.inf)


def replicas_of(full: FullTensor | None, expected: Tensor) -> list[Tensor]:
    if full is None or not full.replicas:
        return [torch.zeros_like(expected)]
    return [replica.tensor for replica in full.replicas]


def _describe(name: str, full: FullTensor | None, expected: Tensor) -> _Seen:
    if full is None or not full.replicas:
        return _Seen(name, problem=full.problem if full else "")
    shape = tuple(full.replicas[0].tensor.shape)
    problem = ""
    if shape != expected.shape:
        problem = (
            f"its shape is {shape} on the ranks and {tuple(expected.shape)} in the reference. "
            "If it is a shard, say so with Setup(layouts=...)"
        )
    contents = tuple(replica.content for replica in full.replicas)
    return _Seen(name, contents, len(full.replicas), full.unequal_replicas, problem)


def _result(seen: _Seen) -> Result:
    verdicts = seen.verdicts or [Verdict(math.inf, 0.0)]
    pairs = [(verdict.error, verdict.tolerance) for verdict in verdicts]
    worst = pairs.index(closest(*pairs))
    return Result(
        name=seen.name,
        verdict=verdicts[worst],
        contents=seen.contents,
        replica=worst,
        replicas=seen.replicas,
        unequal_replicas=seen.unequal_replicas,
        problem=seen.problem,
    )
