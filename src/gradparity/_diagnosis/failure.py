"""A failing tensor, and what is known about the stage that it failed in."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradparity._mesh import Layout
from gradparity._shards.assemble import FullTensor, Held
from gradparity._tolerance.compare import Result, replicas_of
from gradparity._tolerance.distance import Distance, measure_whole
from gradparity._tolerance.noise import Tensors


@dataclass(frozen=True)
class Mistake:
    """What the stage gives when the reference makes a known mistake on purpose."""

    cause: str
    detail: str
    result: Tensors


@dataclass(frozen=True)
class Evidence:
    """What is known about a stage besides its tensors. The replays run only if they are needed."""

    layout: Layout
    micro_batches: int = 1
    before: Tensors | None = None
    """Where the stage started, if it is its change that should be explained."""
    rank_gradients: Callable[[], Iterable[Tensors]] = tuple
    """For each data rank, the gradients of its batch alone."""
    lower_precisions: Callable[[], Iterable[tuple[str, Tensors]]] = tuple
    """The stage's result in precisions that were not declared, each with its description."""
    mistakes: Callable[[], Iterable[Mistake]] = tuple
    earlier: Tensors = field(default_factory=dict)
    """The fingerprints of the gradients of the step before."""
    factors: Sequence[float] = field(default_factory=tuple)
    """Factors found elsewhere, which make one credible in a tensor too small to show it."""


@dataclass(frozen=True)
class TensorFailure:
    """A tensor that fails.

    `value` is the replica that failed. `actual` and `expected` are what is to be explained: the
    two sides' values or, if `Evidence.before` is given, their changes.
    """

    result: Result
    full: FullTensor | None
    value: Tensor
    actual: Tensor
    expected: Tensor
    distance: Distance

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def allowed(self) -> float:
        """The largest norm of an error that would have passed."""
        return self.result.verdict.allowed

    @property
    def shards(self) -> Sequence[Held]:
        return self.full.shards if self.full else ()


def make_failure(
    result: Result,
    full: FullTensor | None,
    expected: Tensor,
    evidence: Evidence,
    distance: Distance | None = None,
) -> TensorFailure:
    """Picks the replica that failed, and measures its distance unless that is given."""
    value = replicas_of(full, expected)[result.replica].to(expected.device)
    actual = value
    if evidence.before is not None:
        work = torch.promote_types(expected.dtype, torch.float32)
        before = evidence.before[result.name].to(expected.device, work)
        actual = actual - before
        expected = expected - before
    return TensorFailure(
        result, full, value, actual, expected, distance or measure_whole(actual, expected)
    )
