"""What the ranks send to the caller: local pieces of tensors, and facts about each stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradparity._randomness import RandomState as RandomState

if TYPE_CHECKING:
    from gradparity._record.events import Recorded

Runs = tuple[tuple[int, int], ...]
"""Indices along one dimension, as runs of `(start, stop)`."""


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor of `shape`, and where it belongs.

    `box` has the indices that it covers along each dimension (`None`: all), and `span` the part of
    that box, flattened (`None`: all). A partial tensor is the sum of its `terms`, each times
    `weight`. `data` is `None` where a rank holds a parameter but no gradient for it.
    """

    data: Tensor | None
    shape: tuple[int, ...]
    box: tuple[Runs, ...] | None = None
    span: tuple[int, int] | None = None
    term: int = 0
    terms: int = 1
    weight: float = 1.0
    fallback: bool = False
    """Read from `.data` or `.grad`, and void if any rank's own reader gave this tensor."""


Pieces = Mapping[str, Piece]


@dataclass(frozen=True)
class ParamFacts:
    """`first_name` is the first of the names under which this rank holds the same parameter."""

    first_name: str
    requires_grad: bool
    in_optimizer: bool


@dataclass(frozen=True)
class SetupFacts:
    params: Mapping[str, ParamFacts]
    overrides: frozenset[str]
    """The fields of `Setup` that the wrapper gave."""


@dataclass(frozen=True)
class Loss:
    value: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Snapshot:
    """One rank after one stage. `tensors` is `None` if the stage did nothing or can't be seen."""

    recorded: Recorded
    tensors: Pieces | None = None
    buffers: Pieces = field(default_factory=dict)
    random: RandomState | None = None
    """From before the stage."""
    setup: SetupFacts | None = None
    loss: Loss | None = None
    grad_scale: float = 1.0
    compiled: bool = False
    broadcasts_buffers: bool = False
    skipped: bool = False
