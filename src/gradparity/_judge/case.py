"""A failing tensor, and what is known about the stage that it failed in."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradparity._judge.assemble import Whole
from gradparity._judge.compare import Result, copies_of
from gradparity._judge.distance import Distance, measure
from gradparity._judge.noise import Tensors
from gradparity._mesh import Layout


@dataclass(frozen=True)
class Mistake:
    """What the stage gives when the reference makes a known mistake on purpose."""

    cause: str
    detail: str
    result: Tensors


@dataclass(frozen=True)
class Clues:
    """What is known about a stage besides its tensors. The replays run only if they are needed."""

    layout: Layout
    micro_batches: int = 1
    before: Tensors | None = None
    """Where the stage started, if it is its change that should be explained."""
    own_gradients: Callable[[], Iterable[Tensors]] = tuple
    """For each data rank, the gradients of its batch alone."""
    lower_precisions: Callable[[], Iterable[tuple[str, Tensors]]] = tuple
    """The stage's result in precisions that were not declared, each with its description."""
    mistakes: Callable[[], Iterable[Mistake]] = tuple
    factors: Sequence[float] = field(default_factory=tuple)
    """Factors found elsewhere, which make one credible in a tensor too small to show it."""


@dataclass(frozen=True)
class Case:
    result: Result
    whole: Whole | None
    value: Tensor
    got: Tensor
    want: Tensor
    distance: Distance


def make_case(result: Result, whole: Whole | None, want: Tensor, clues: Clues) -> Case:
    got = value = copies_of(whole, want)[result.copy].to(want.device)
    if clues.before is not None:
        work = torch.promote_types(want.dtype, torch.float32)
        before = clues.before[result.name].to(want.device, work)
        got, want = got - before, want - before
    return Case(result, whole, value, got, want, measure(got, want))
