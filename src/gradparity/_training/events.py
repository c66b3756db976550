"""What the processes of a program tell the checker, and what the reference is answered.

For each update the ranks send `BeforeUpdate` and `AfterUpdate`. The reference sends `Waiting` and
gets a `Lead`, sends `OwnBackward` and gets a `Follow`, and then sends `UpdateJudged`. Weights and
buffers travel only when they have changed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from gradparity._errors import HealthCheckError
from gradparity._files.guard import Confinement
from gradparity._findings import Comparison, Exemption, Finding
from gradparity._mesh import Layout
from gradparity._parity.events import OptimizerView
from gradparity._record.events import Recorded
from gradparity._shards.reader import ParamFacts
from gradparity._shards.shard import Shards
from gradparity._tolerance.noise import Perturbation, Tensors
from gradparity._training.data import Call
from gradparity._training.models import ModelKey, Naming


@dataclass(frozen=True, kw_only=True)
class Task:
    """What one run of the program is to do."""

    function: str
    """The argument of `check_training` that it runs."""
    confinement: Confinement
    seed: int
    first_step: int = 0
    restarted: bool = False
    is_replay: bool = False
    kill_at: int | None = None
    steps: int | None = None
    splits_batch: bool = False
    """Whether there are several ranks, before a restart or after it."""
    probes: tuple[str, ...] = ()
    namings: Mapping[ModelKey, Naming] = field(default_factory=dict)
    declared_update: torch.dtype | None = None
    waived: Collection[str] = ()
    follows_from: int = 0
    """Before this update, a replay asks nothing."""


@dataclass(frozen=True)
class Refusal:
    """Continues the sentence "This program cannot be checked: "."""

    reason: str


@dataclass(frozen=True)
class Ended:
    step: int
    """The number of updates that were made."""
    result: Shards
    unread: Sequence[str]
    """The parts of the result that are neither numbers nor tensors."""
    recorded: Recorded | None = None


@dataclass(frozen=True, kw_only=True)
class Backward:
    grads: Shards
    """Of the parameters that the optimizer holds, as it gets them."""
    clipping: Mapping[str, float]
    """The factor by which torch's clipping has multiplied each."""
    calls: Sequence[Call] | None
    """`None` if they were too large to keep."""
    loss: float | None
    drew_numbers: bool


@dataclass(frozen=True, kw_only=True)
class BeforeUpdate:
    step: int
    recorded: Recorded
    namings: Mapping[ModelKey, Naming]
    trained: Collection[ModelKey]
    facts: Mapping[str, ParamFacts]
    at_start: Shards
    """The weights and buffers that had changed when the update started."""
    since_start: Shards
    backward: Backward
    overflowed: bool
    optimizers: int
    random: str
    """A digest of the generators' state at the start."""
    has_dropout: bool
    frozen_norms: Collection[str]
    """The buffers of the BatchNorm layers that were frozen."""
    freezes_norms: bool
    repeats_order: bool
    wrappers: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class AfterUpdate:
    recorded: Recorded
    weights: Shards
    optimizer: OptimizerView


@dataclass(frozen=True)
class Waiting:
    step: int


@dataclass(frozen=True, kw_only=True)
class Lead:
    """How the ranks started an update. Without `state`, the reference makes it on its own."""

    namings: Mapping[ModelKey, Naming]
    freezes_norms: bool
    state: Tensors | None = None
    changed_later: Collection[str] = ()
    """What the ranks changed between the start and the optimizer."""
    inputs: Sequence[Sequence[Call]] | None = None
    """Each rank's, to be used in place of the reference's own."""
    perturbation: Perturbation | None = None
    unit: float = 0.0
    reseeds: bool = False
    """Whether forward is to draw other random numbers."""


@dataclass(frozen=True, kw_only=True)
class OwnBackward:
    known: Collection[ModelKey]
    trained: Collection[ModelKey]
    facts: Mapping[str, ParamFacts]
    misfits: Collection[str]
    """The ranks' tensors that have another shape here."""
    at_start: Shards
    """Its own values, before it took the ranks', of what either side had changed."""
    since_start: Shards
    backward: Backward
    overflowed: bool
    rescaled: float
    """The factor on the gradients since backward that torch's clipping does not account for."""
    coarsest: torch.dtype | None
    """The lowest precision that it computes in."""
    imported: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Follow:
    """How the ranks ended an update."""

    skips: bool
    before: Tensors
    grads: Tensors
    after: Sequence[Shards]
    """By rank, here and below."""
    optimizers: Sequence[OptimizerView]
    layout: Layout
    tolerances: Mapping[str, float]


@dataclass(frozen=True)
class Finish:
    """Ends a replay's last update with these weights, for the noise in what `train` returns."""

    weights: Tensors
    perturbation: Perturbation
    unit: float


@dataclass(frozen=True, kw_only=True)
class UpdateJudged:
    """The `update` stage, which is judged where the optimizer is."""

    findings: Sequence[Finding]
    comparisons: Sequence[Comparison]
    exemptions: Sequence[Exemption]
    caveats: Mapping[str, str]
    """Those that hold if this update is the last."""
    refusal: HealthCheckError | None
    has_moved: bool
