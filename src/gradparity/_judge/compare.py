"""Applies a rule to every copy of every tensor of one stage."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradparity._judge.assemble import Whole
from gradparity._judge.bits import digest
from gradparity._judge.noise import Tensors
from gradparity._judge.verdict import Rule, Verdict, closest


@dataclass(frozen=True)
class Result:
    """One tensor. `copy` is the index of the worst of its `copies`, and `verdict` is for that."""

    name: str
    verdict: Verdict
    digest: str = ""
    copy: int = 0
    copies: int = 1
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
    digest: str = ""
    copies: int = 0
    unequal_replicas: tuple[int, ...] = ()
    problem: str = ""
    verdicts: list[Verdict] = field(default_factory=list)


def compare(
    got: Mapping[str, Whole], want: Tensors, rule: Rule, first_copy_only: Container[str] = ()
) -> list[Result]:
    """One result for each name in `want`, in its order. What the ranks lack counts as zero."""
    seen: list[_Seen] = []
    owners: list[_Seen] = []

    def copies() -> Iterator[tuple[str, Tensor]]:
        for name, expected in want.items():
            whole = got.get(name)
            seen.append(entry := _describe(name, whole, expected))
            tensors = [] if entry.problem else copies_of(whole, expected)
            for tensor in tensors[: 1 if name in first_copy_only else None]:
                owners.append(entry)
                yield name, tensor

    verdicts = rule(copies())
    for entry, verdict in zip(owners, verdicts, strict=True):
        entry.verdicts.append(verdict)
    return [_result(entry) for entry in seen]


def copies_of(whole: Whole | None, want: Tensor) -> list[Tensor]:
    if whole is None or not whole.copies:
        return [torch.zeros_like(want)]
    return [copy.tensor for copy in whole.copies]


def _describe(name: str, whole: Whole | None, want: Tensor) -> _Seen:
    if whole is None or not whole.copies:
        return _Seen(name, problem=whole.problem if whole else "")
    shape = tuple(whole.copies[0].tensor.shape)
    problem = ""
    if shape != want.shape:
        problem = (
            f"its shape is {shape} on the ranks and {tuple(want.shape)} in the reference. If it is "
            "a shard, return it as a DTensor from Setup(read_params=..., read_grads=...)"
        )
    hashed = digest(*(copy.tensor for copy in whole.copies))
    return _Seen(name, hashed, len(whole.copies), whole.unequal_replicas, problem)


def _result(seen: _Seen) -> Result:
    verdicts = seen.verdicts or [Verdict(math.inf, 0.0)]
    pairs = [(verdict.error, verdict.tolerance) for verdict in verdicts]
    worst = pairs.index(closest(*pairs))
    return Result(
        seen.name,
        verdicts[worst],
        seen.digest,
        worst,
        seen.copies,
        seen.unequal_replicas,
        seen.problem,
    )
