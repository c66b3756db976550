"""What the hooks record.

`index` and `waited_at` are readings of one clock that the sharding and collective events of a
process share. They and `source` say where an event stands, not what it is, so `==` ignores them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch


@dataclass(frozen=True)
class ShardingEvent:
    """An FSDP unit gathered its parameters (`"unshard"`) or freed them (`"reshard"`)."""

    kind: Literal["unshard", "reshard"]
    module: str
    params: tuple[str, ...]
    phase: str
    prefetch: bool = False
    step: int | None = None
    index: int = field(default=0, compare=False)


@dataclass(frozen=True)
class CollectiveEvent:
    """A collective, send or receive that this rank launched.

    `ranks` are the group's, and `peer` is the root or the other end; both are global ranks.
    `waited_at` is `None` until the wait, and where the wait happens in C++, as DDP's does.
    """

    kind: str
    dtype: torch.dtype | None
    in_bytes: int
    out_bytes: int
    ranks: tuple[int, ...]
    op: str | None = None
    phase: str = "forward"
    module: str | None = None
    peer: int | None = None
    step: int | None = None
    index: int = field(default=0, compare=False)
    waited_at: int | None = field(default=None, compare=False)
    source: str = field(default="", compare=False)


@dataclass(frozen=True)
class MemoryEvent:
    """The most bytes held during a phase, and those held at its end, above the baseline."""

    phase: str
    peak_bytes: int
    live_bytes: int
    step: int | None = None


class Issued(NamedTuple):
    """The part of a collective that the ranks must agree on, in values that JSON can hold."""

    kind: str
    group: str
    ranks: tuple[int, ...]  # empty for a group that torch.distributed does not know
    dtype: str | None = None
    sizes: tuple[int, ...] = ()  # elements in each tensor; of an all-to-all, sent to each rank
    expects: tuple[int, ...] = ()  # the elements that an all-to-all expects from each rank
    op: str | None = None
    peer: int | None = None
    tag: int = 0
    source: str = ""
    unit: str | None = None  # the FSDP unit that it serves, since equal sizes would hide a mix-up
    moves_rows: bool = False  # an all-to-all inside a module's forward, as in expert parallel


@dataclass(frozen=True)
class Recorded:
    """What one rank's probes saw between two of its messages."""

    sharding: tuple[ShardingEvent, ...] = ()
    collectives: tuple[CollectiveEvent, ...] = ()
    memory: tuple[MemoryEvent, ...] = ()
    issued: tuple[Issued, ...] = ()
    notes: tuple[str, ...] = ()
    """What could not be recorded on this version of torch. Each note is sent only once."""
    watched: bool = True
    """Whether `issued` has been complete so far. If not, it shows nothing about the ranks."""

    def followed_by(self, later: Recorded) -> Recorded:
        return Recorded(
            sharding=self.sharding + later.sharding,
            collectives=self.collectives + later.collectives,
            memory=self.memory + later.memory,
            issued=self.issued + later.issued,
            notes=self.notes + later.notes,
            watched=self.watched and later.watched,
        )
