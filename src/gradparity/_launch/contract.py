"""What the checker knows about a launcher, wherever its ranks run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from gradparity._mesh import Context, Layout
from gradparity._options import Options

Emit = Callable[[Any], None]
Program = Callable[[Context, Mapping[str, Any], Any, Emit], None]
"""`program(ctx, arguments, payload, emit)`: runs on each rank, and calls `emit(event)`.

All ranks emit equally many. An event is any picklable value. Its tensors may be live and on any
device: they are copied out before `emit` returns.
"""


class Monitor(Protocol):
    """Follows the ranks through files in the run's private folder, to explain a hang or a death."""

    def on_rank(self, folder: Path, rank: int) -> AbstractContextManager[Any]:
        """Entered on each rank around its program."""

    def deadlock(self, folder: Path) -> str | None:
        """Proof that the ranks cannot go on, if there is any. Polled while the caller waits."""

    def out_of_step(self, folder: Path, held: Collection[int]) -> str | None:
        """Says so if a rank waits for one of those that are `held` back until it catches up."""

    def describe(self, folder: Path) -> str:
        """What each rank was doing, for a `WorkerError`; empty if there is nothing to say."""


@dataclass(frozen=True)
class Job:
    """The ranks that are wanted, and the user's arguments by name, which each rank gets."""

    layout: Layout
    device: Literal["cpu", "cuda"]
    options: Options
    arguments: Mapping[str, Any]
    monitor: Monitor | None = None
    notes_warnings: bool = False
    """Whether the warnings of ranks that the launcher starts go into its notes, not to stderr."""
    is_quiet: bool = False
    """Whether what the ranks print is shown only if the work ends in an error."""
    has_reference: bool = False
    """Whether the work trains a reference, which must be out of reach of the ranks."""
    reuses_ranks: bool = False
    """Whether it may run on the ranks of an earlier job, and leave its own for a later one."""
    receives_on_gpu: bool = False
    """Whether large CUDA tensors may arrive on the launcher's device, and not on the CPU."""
    ranks_only: tuple[str, ...] = ()
    """The arguments that the reference never calls, so that they need not reach its process."""


class Ranks(Protocol):
    """Running ranks. They go on while the caller judges, but only a little way ahead."""

    @property
    def are_ahead(self) -> bool:
        """Whether `gather` would return at once, without letting any rank's code run here."""

    def gather(self) -> list[Any]:
        """The next message of every rank, by rank, or `WorkerError`.

        Tensors must not be written to, since equal ones of one round may be one object. They
        are on the CPU, unless the job `receives_on_gpu`.
        """

    def finish(self) -> None:
        """Waits until every program has returned, or raises `WorkerError`."""


class Launcher(Protocol):
    """Runs the programs of one job, one after the other, each on fresh ranks where it can."""

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The job's arguments, for use in the process that this launcher is in."""

    @property
    def device(self) -> torch.device:
        """Where the reference runs."""

    @property
    def threads(self) -> int:
        """How many threads torch uses on each rank."""

    @property
    def notes(self) -> Sequence[str]:
        """What a report should say about how the ranks ran."""

    def start(self, program: Program, payloads: Sequence[Any]) -> AbstractContextManager[Ranks]:
        """Returns without waiting for the ranks. Leaving the block stops them wherever they are.

        A later program repeats the first, so what it prints need not be shown.
        """
