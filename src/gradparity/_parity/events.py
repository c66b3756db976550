"""What a rank tells the checker: one event after set-up, and four for each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradparity._randomness import RandomState
from gradparity._record.events import Recorded
from gradparity._shards.reader import ParamFacts
from gradparity._shards.shard import Shards
from gradparity._tolerance.optimizers import Settings, StateSummary


@dataclass(frozen=True)
class Overrides:
    """Which parts of the step the wrapper has replaced through its `Setup`."""

    loss_fn: bool = False
    forward_backward: bool = False
    after_backward: bool = False
    optimizer: bool = False
    step: bool = False
    grad_scale: bool = False
    read_params: bool = False
    own_init: bool = False


@dataclass(frozen=True)
class Loss:
    """One rank's loss in each micro-batch."""

    values: tuple[float, ...]
    dtype: torch.dtype
    partial_over: tuple[int, ...] = ()
    """The ranks whose values make up the loss, if it is a DTensor's unfinished norm or extreme."""
    order: float = 1.0
    """Of that norm; infinite for a maximum, and negative infinite for a minimum."""


@dataclass(frozen=True)
class OptimizerView:
    """A rank's optimizers, by the name of each parameter that they hold."""

    settings: Mapping[str, Settings]
    """Empty for an optimizer that did not step."""
    state: Mapping[str, StateSummary]


@dataclass(frozen=True, kw_only=True)
class Event:
    step: int
    recorded: Recorded
    """What the probes saw since the event before."""


@dataclass(frozen=True, kw_only=True)
class SetupDone(Event):
    params: Shards
    buffers: Shards
    facts: Mapping[str, ParamFacts]
    overrides: Overrides
    wrappers: frozenset[str]
    units: Mapping[str, torch.dtype | None]
    """FSDP's units, each with the dtype that it casts its inputs to."""
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class BackwardDone(Event):
    random: RandomState
    """From before the stage, here and in the events below."""
    generators: Mapping[str, Any]
    """The states of the generators that modules hold."""
    loss: Loss | None
    grads: Shards | None
    """Without any loss scale. `None` if they cannot be seen."""
    grad_scale: float
    is_compiled: bool
    broadcast_buffers: Mapping[str, int]
    """The buffers that DDP overwrites before a forward, and the rank that each comes from."""


@dataclass(frozen=True, kw_only=True)
class AfterBackwardDone(Event):
    random: RandomState | None
    """`None`, here and after the step, if the reference has no such hook to run from it."""
    grads: Shards | None
    """`None` if the rank has no such hook, or they cannot be seen."""


@dataclass(frozen=True, kw_only=True)
class UpdateDone(Event):
    random: RandomState
    params: Shards
    optimizer: OptimizerView
    skipped: bool
    """`Setup(step=...)` said so."""


@dataclass(frozen=True, kw_only=True)
class AfterStepDone(Event):
    random: RandomState | None
    params: Shards | None
    """`None` if the rank has no such hook."""
    optimizer: OptimizerView | None
    """Only after the last step's hook: no later update would show what that did to the state."""
    buffers: Shards


def mean_losses(losses: Sequence[Loss | None]) -> dict[int, float]:
    """For each rank that has a loss, its mean over the micro-batches."""
    means = {}
    for rank, loss in enumerate(losses):
        if loss is not None:
            parts = [part.values for r in loss.partial_over if (part := losses[r]) is not None]
            whole = [_completed(terms, loss.order) for terms in zip(*parts, strict=True)]
            means[rank] = sum(whole or loss.values) / len(loss.values)
    return means


def _completed(terms: Sequence[float], order: float) -> float:
    values = torch.tensor(terms, dtype=torch.float64, device="cpu")
    if math.isinf(order):
        return float(values.max() if order > 0 else values.min())
    return float(torch.linalg.vector_norm(values, order))
