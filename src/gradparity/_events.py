"""What a rank tells the checker: one event after set-up, and four for each step.

A program may bring a new model at any step, so each of its steps starts with a `SetupDone`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradparity._randomness import RandomState
from gradparity._record.events import Recorded
from gradparity._shards.reader import ParamFacts
from gradparity._shards.shard import Shard, Shards
from gradparity._sources import DrawId, Reads
from gradparity._tolerance.optimizers import OptimizerSettings, StateSummary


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
    layouts: bool = False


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

    settings: Mapping[str, OptimizerSettings]
    """Empty for an optimizer that did not step."""
    state: Mapping[str, StateSummary]


class ModelKey(NamedTuple):
    """The same for one of a program's models in every process, however it is wrapped there."""

    parameters: frozenset[Any]
    occurrence: int
    """Among the models with these parameters, in the order in which they were first used."""


class Naming(NamedTuple):
    """What the ranks put before the names of a model's tensors."""

    label: str
    """Tells it from other models. It is empty for the only one that trains."""
    path: str
    """From the outermost module to the innermost that still holds every parameter."""


@dataclass(kw_only=True)
class Call:
    """One outermost call of a module by a program. Its tensors are copies, by their place."""

    number: int
    """Counts the calls of one process."""
    step: int
    """The update during which it was made. Its gradient may come during a later one."""
    backward: int
    """Which backward of its update reaches it, counting from 0."""
    module: str
    line: str
    is_model: bool
    """Of a module without parameters, such as a criterion, only the inputs are kept."""
    has_graph: bool
    arguments: bytes | None
    """`(args, kwargs)` without their tensors, pickled. `None` if they cannot be."""
    inputs: dict[str, Tensor]
    differentiable: frozenset[str]
    on_device: frozenset[str]
    random: RandomState
    generators: Mapping[str, Any]
    buffers: dict[str, Tensor]
    drew_numbers: bool = False
    communicates: bool = False
    """Whether the model itself has launched a collective, as one does whose work is cut."""
    outputs: dict[str, Shard] = field(default_factory=dict)
    output_grads: dict[str, Shard] = field(default_factory=dict)
    input_grads: dict[str, Shard] = field(default_factory=dict)

    def batch(self) -> dict[str, Tensor]:
        """The inputs that have one entry for each row, going by the first."""
        sized = {place: t for place, t in self.inputs.items() if t.dim() and t.numel()}
        rows = len(next(iter(sized.values()), ()))
        return {place: tensor for place, tensor in sized.items() if len(tensor) == rows}

    def lengths(self) -> Counter[str]:
        """The number of tensors in each list among its arguments, by `list_of` their places."""
        return Counter(map(list_of, self.inputs))


def list_of(place: str) -> str:
    """A place without the indices inside its argument, such as that of an image in a list."""
    kind, argument, *inner = place.split(".")
    return ".".join([kind, argument, *("*" if key.isdigit() else key for key in inner)])


@dataclass(frozen=True, kw_only=True)
class Event:
    step: int
    recorded: Recorded
    """What the probes saw since the event before."""
    line: str = ""
    """Where in a program the stage was run."""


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
    namings: Mapping[ModelKey, Naming] = field(default_factory=dict)
    """Of a program's models."""
    trained: frozenset[ModelKey] = frozenset()
    """Those that have a gradient for this update."""
    has_group: bool = True
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    """The buffers of new models that no checkpoint holds, from before their first call."""
    draws: frozenset[DrawId] = frozenset()
    """Those that a program has made before its first update."""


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
    uses_inductor: bool = False
    masks: frozenset[Any] = frozenset()
    """With dropout off, the masks that it would have drawn."""
    calls: Sequence[Call] | None = None
    """What a program asked of its models. Our own loop has batches instead."""
    overflowed: bool = False
    """Whether a program's `GradScaler` is about to skip the update."""
    repeats_order: bool = False
    """Whether a sampler that shuffles has given an epoch the order of an earlier one."""
    data_peers: frozenset[int] = frozenset()
    """The ranks that DDP or FSDP averages over, if a program's model communicates by itself."""
    reads: Reads = field(default_factory=Reads)
    scaler: Mapping[str, float] = field(default_factory=dict)
    """The state of a program's `GradScaler`."""


@dataclass(frozen=True, kw_only=True)
class AfterBackwardDone(Event):
    random: RandomState | None
    """`None`, here and after the step, if the reference has no such hook to run from it."""
    grads: Shards | None
    """`None` if the rank has no such hook, or they cannot be seen."""
    params: Shards | None = None
    """A program's, if any has changed since its pass began."""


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
    is_last: bool = False


@dataclass(frozen=True)
class Ended:
    """A program has returned."""

    step: int
    """The number of updates that it made."""
    result: Shards
    unread: Sequence[str]
    """The parts of the result that are neither numbers nor tensors."""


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
