"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass

from gradparity._base.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._base.findings import Comparison, Finding, Origin, Sharpness
from gradparity._report.text import as_text


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of `check_parity`: returned if parity holds, else on `ParityError.report`."""

    findings: list[Finding]
    """The tensors of the first stage that fails, in the reference's order."""
    comparisons: list[Comparison]
    losses: list[float]
    """The mean loss of the ranks, at each step that was reached."""
    reference_losses: list[float]
    notes: list[str]
    sharpness: Sharpness | None
    origin: Origin | None
    inputs: str
    """How `inputs` was read."""
    steps: int
    mesh: dict[str, int]
    environment: dict[str, str]
    sharding: list[list[ShardingEvent]]
    collectives: list[list[CollectiveEvent]]
    memory: list[list[MemoryEvent]]

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def worst(self) -> Comparison | None:
        """The comparison whose error is largest for its tolerance."""
        return max(self.comparisons, key=lambda comparison: comparison.ratio, default=None)

    def __repr__(self) -> str:
        return as_text(self)
