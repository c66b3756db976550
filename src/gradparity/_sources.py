"""What a program reads before its models get it: a loader's batches, and torch's random draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gradparity._nested import Place


@dataclass(frozen=True)
class DataSet:
    """What tells one data set from another. Of a `Subset`, the *whole* is what it is a part of."""

    kind: str
    size: int | None
    """`None` for one that has no indices."""
    whole_size: int | None = None
    members: str = ""
    """A digest of the indices that it has in the whole."""
    contents: str | None = None
    """A digest of some samples of the whole, under one seed. `None` if they do not repeat."""
    is_random: bool = False
    """Whether its samples are augmented as they are read."""

    def has_samples_of(self, other: "DataSet") -> bool:
        """Whether an index is shown to mean the same sample in both."""
        return self.contents is not None and self.whole() == other.whole()

    def whole(self) -> tuple[object, ...]:
        return self.kind, self.whole_size, self.contents


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One pass over a `DataLoader`."""

    number: int
    """Counts the passes of one process."""
    data: DataSet
    trains: bool
    batch_size: int = 0
    first_batch: str = ""
    """A digest, which ranks that read the same share."""
    order: Sequence[int] | None = None
    """The indices in the whole that its sampler will give, or the first of them."""
    is_whole_order: bool = False
    planned: int | None = None
    """About how many indices its sampler gives, if it says."""

    def is_shared_out(self, ranks: int) -> bool:
        """Whether its sampler gives one of so many equal parts of the data set."""
        if self.planned is None or self.data.size is None:
            return False
        is_part = self.planned < self.data.size
        return is_part and abs(self.planned * ranks - self.data.size) <= ranks * self.batch_size


def distinct_epochs(by_rank: Mapping[int, Epoch]) -> dict[int, Epoch]:
    """Only the first of the ranks that read the same."""
    firsts: dict[str, int] = {}
    return {r: e for r, e in by_rank.items() if firsts.setdefault(e.first_batch, r) == r}


@dataclass(frozen=True, eq=False)
class Batch:
    epoch: int
    rows: int
    indices: Sequence[int] | None
    tensors: Mapping[Place, Tensor]


class DrawId(NamedTuple):
    """Draws with the same one give the same numbers."""

    state: str
    is_global: bool
    """Whether it came from a default generator, which every other draw moves too."""


@dataclass(frozen=True, eq=False)
class Draw:
    """Random numbers with one entry for each row, from outside the models."""

    kind: tuple[Any, ...]
    """The same for the draws that one line of the program makes, on any number of rows."""
    id: DrawId
    values: Tensor
    given: Sequence[Tensor]
    """The tensors that it was drawn from, such as probabilities."""
    is_ahead: bool = False
    """Whether it came after the update's last call, so that it may be for the next update."""


@dataclass(frozen=True)
class Reads:
    """Of one rank, since the update before."""

    epochs: Sequence[Epoch] = ()
    """Those that began."""
    batches: Sequence[Batch] = ()
    draws: Sequence[Draw] = ()


@dataclass
class Handed:
    """What the reference took from the ranks' reads, since the update before."""

    epochs: list[tuple[Epoch, Mapping[int, Epoch]]] = field(default_factory=list)
    """Each that began, with those of the ranks that it follows."""
    has_batches: bool = False
    """Whether it reads the ranks' samples by their indices."""
    has_changed: bool = False
    """Whether it got other samples or numbers than it had itself."""
    is_unshown: bool = False
    """Whether it got rows that are not shown to come from its own data set."""
    is_incomplete: bool = False
    """Whether it went on with some samples or labels of its own."""
    joined_draws: set[int] = field(default_factory=set)
    """For the draws that it got from several ranks, the number of rows of one rank."""
    has_spare_draws: bool = False
    """Whether the ranks drew rows that it did not ask for."""
    shared: list[str] = field(default_factory=list)
    """The lines at which data ranks drew the same numbers, and one process draws others."""
    repeated: list[str] = field(default_factory=list)
    """Those at which they drew what they had drawn before, and one process does not."""
    widened: tuple[int, int] | None = None
    """The rows that it asked for at a time, and those that it was given."""
