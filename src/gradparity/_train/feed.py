"""The batches of every step, cut for the data ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RankBatch:
    """One data rank's batch for one step, whole and in micro-batches."""

    whole: Any
    micro: Sequence[Any]


@dataclass(frozen=True)
class StepBatches:
    by_rank: Sequence[RankBatch]
    joined: Any
    """The global batch, or `None` if the ranks' batches cannot be joined."""


@dataclass(frozen=True)
class Feed:
    steps: Sequence[StepBatches]
    description: str
    """How `inputs` was read."""
