"""What all the stages of one check share: its plan, its two sides and its score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered, Whole
from gradparity._judge.case import Clues
from gradparity._judge.compare import Result
from gradparity._judge.diagnose import diagnose
from gradparity._judge.patterns import matching
from gradparity._mesh import Layout
from gradparity._options import Options, Precision, Reference
from gradparity._parity.batches import Feed
from gradparity._referee.health import Health
from gradparity._referee.scorecard import Scorecard
from gradparity._shards.plain import Attributes
from gradparity._shards.snapshot import Pieces, Snapshot
from gradparity._train.reference import ReferenceTrainer


@dataclass(frozen=True)
class Plan:
    layout: Layout
    feed: Feed
    accumulate: int
    reference: Reference
    precision: Precision
    probes: tuple[str, ...]
    options: Options


@dataclass
class Match:
    """Between stages, the reference's parameters are the ranks' `params`."""

    plan: Plan
    reference: ReferenceTrainer
    card: Scorecard
    health: Health
    params: Gathered = field(init=False)
    buffers: Sequence[Pieces] = ()
    """By rank."""
    attributes: Sequence[Attributes] = ()
    """By data rank."""
    overrides: frozenset[str] = frozenset()
    """The fields of `Setup` that any rank gave."""
    storage_grain: float = 0.0
    """The epsilon of the lower precision that the ranks keep their weights in, as declared."""
    drifting: set[str] = field(default_factory=set)
    """Parameters whose copies along a model axis have rightly come apart, by rounding."""
    update_noise: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        options, plain = self.plan.options, self.reference.plain
        buffers = plain.buffer_names()
        names = [*plain.first_names, *buffers, "loss"]
        self.tolerances = {
            plain.first_names.get(name, name): float(bound)
            for pattern, bound in options.tolerances.items()
            for name in matching("Options(tolerances=...)", pattern, names)
        }
        self.replicated = {
            name
            for pattern in options.replicated_buffers
            for name in matching("Options(replicated_buffers=...)", pattern, buffers)
        }

    def gathered(
        self, pieces: Iterable[Pieces | None], else_from: Gathered | None = None
    ) -> Gathered:
        """A rank that sent nothing still has what it sent for `else_from`."""
        earlier = else_from.by_rank if else_from is not None else {}
        by_rank = {r: earlier.get(r, {}) if p is None else p for r, p in enumerate(pieces)}
        return Gathered(by_rank, self.plan.layout, self.reference.plain.first_names)

    def buffers_of(self, dp_rank: int) -> Gathered:
        """One data rank's own buffers. A sharded buffer is everyone's."""
        layout = self.plan.layout
        return self.gathered(
            {n: p for n, p in pieces.items() if p.box or layout.dp_rank(rank) == dp_rank}
            for rank, pieces in enumerate(self.buffers)
        )

    def follow(self, params: Gathered) -> None:
        self.params = params
        self.reference.plain.load_params(params.tensors())

    def clues(self, **known: Any) -> Clues:
        return Clues(self.plan.layout, self.plan.accumulate, **known)

    def conclude(
        self,
        stage: str,
        step: int,
        results: Sequence[Result],
        got: Mapping[str, Whole],
        want: Mapping[str, Tensor],
        clues: Clues,
    ) -> list[Finding]:
        """Scores a stage's results, and explains those that fail."""
        self.card.score(stage, step, results)
        if failed := [result for result in results if not result.passed]:
            return diagnose(stage, step, failed, got, want, clues)
        if stage != "buffer":
            self.drifting.update(result.name for result in results if result.copies > 1)
        self.health.require_sharp(stage, results)
        return []


def first_rank(snapshots: Sequence[Snapshot], layout: Layout, dp_rank: int) -> Snapshot:
    return next(s for rank, s in enumerate(snapshots) if layout.dp_rank(rank) == dp_rank)
