"""What is fixed for the whole of one check, and what passes from one step to the next."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradparity._batches.batches import Feed
from gradparity._checker.rows import History
from gradparity._checker.scorecard import Scorecard
from gradparity._diagnosis.failure import Evidence
from gradparity._events import Overrides
from gradparity._mesh import Layout
from gradparity._options import Options, Precision, Reference
from gradparity._reference.arithmetic import restoring
from gradparity._reference.model import ReferenceModel
from gradparity._reference.passes import Draws
from gradparity._shards.assemble import Gathered
from gradparity._shards.plain import Attributes
from gradparity._shards.shard import Shards


@dataclass(frozen=True)
class Plan:
    """What the user asked for, but for the callables, which are the `Recipe`."""

    layout: Layout
    feed: Feed
    """Has no steps for a program, which brings its own data."""
    accumulate: int
    reference: Reference
    precision: Precision
    probes: tuple[str, ...]
    options: Options
    dropout_off: bool = False


@dataclass(frozen=True, kw_only=True)
class Check:
    """Both sides, as they are after set-up. Only `reference` and `card` change from then on."""

    plan: Plan
    reference: ReferenceModel
    card: Scorecard
    tolerances: Mapping[str, float]
    """The user's own, by name."""
    replicated_buffers: frozenset[str]
    overrides: Overrides = field(default_factory=Overrides)
    """Those that any rank has."""
    units: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    history: History = field(default_factory=History)
    """Of a program's rows."""
    storage_eps: float = 0.0
    """The epsilon of the lower precision that the ranks keep their weights in, as declared."""

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    def gathered(
        self, by_rank: Iterable[Shards | None], otherwise: Gathered | None = None
    ) -> Gathered:
        """A rank that sent nothing still has what it sent for `otherwise`."""
        earlier = otherwise.by_rank if otherwise is not None else {}
        shards = {r: earlier.get(r, {}) if s is None else s for r, s in enumerate(by_rank)}
        plain = self.reference.plain
        if self.card.unshared:
            shards = _without_replicas(shards, self.card.unshared)
        return Gathered(shards, self.layout, plain.first_names, device=plain.device)

    def buffers_of(self, by_rank: Sequence[Shards], dp_rank: int) -> Gathered:
        """One data rank's own buffers. A sharded buffer is everyone's."""
        return self.gathered(
            {n: s for n, s in shards.items() if s.box or self.layout.dp_rank(rank) == dp_rank}
            for rank, shards in enumerate(by_rank)
        )

    def model_ranks(self) -> Sequence[int]:
        """The replicas that the reference must follow one by one, with its own, 0, coming last.

        [Note: Replicas that drift]
        Along an axis that does not split the data, each rank works out a replicated gradient for
        itself, and rounding can part them. Adam then magnifies that. From there on, each replica's
        hooks and update are judged from that replica's own gradients, weights and optimizer state.
        """
        count = self.layout.world_size // self.layout.dp_size if self.card.has_drift else 1
        return range(count)[::-1]

    def evidence(self, micro_batches: int | None = None, **known: Any) -> Evidence:
        return Evidence(self.layout, micro_batches or self.plan.accumulate, **known)


def _without_replicas(by_rank: Mapping[int, Shards], names: Container[str]) -> dict[int, Shards]:
    firsts: dict[object, int] = {}
    kept: dict[int, Shards] = {}
    for rank, shards in by_rank.items():
        kept[rank] = {
            name: shard
            for name, shard in shards.items()
            if name not in names
            or firsts.setdefault((name, shard.box, shard.span, shard.term), rank) == rank
        }
    return kept


@dataclass(frozen=True, kw_only=True)
class State:
    """The ranks between two steps. The reference's parameters are then the ranks' `params`."""

    params: Gathered
    buffers: Sequence[Shards]
    """By rank."""
    attributes: Sequence[Attributes]
    """The plain attributes of the reference's modules, by data rank."""
    draws: Sequence[Draws] = ()
    """What each data rank's last pass drew."""
    fingerprints: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Of the last pass's gradients."""
    repeats_itself: bool | None = None
    """Whether the reference's pass does so to the bit, once that has been tried."""
    earlier_params: Mapping[int, Gathered] = field(default_factory=dict)
    """By step. A program with several optimizers may step one by the pass of an earlier update."""


@contextmanager
def rewound(check: Check, state: State) -> Iterator[None]:
    """Gives the reference the weights that a step began with, for the length of the block."""
    plain = check.reference.plain
    with restoring(plain.memory()):
        plain.load_params(state.params.tensors())
        yield
