"""What a program reads outside its models: noted on the ranks, and handed to the reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from gradparity._drivers import first_values
from gradparity._drivers.draws import Draws
from gradparity._drivers.handover import DrawHandover, LoaderHandover
from gradparity._drivers.loaders import LoaderPass, Loaders, ReadLog
from gradparity._drivers.marks import Flow
from gradparity._drivers.models import Models
from gradparity._reference.following import Lead, Width
from gradparity._sources import Draw, DrawId, Handed

Make = Callable[[], tuple[Any, DrawId, Draw | None]]


class WatchedProgram(Protocol):
    device: torch.device
    step: int
    models: Models

    def is_between_calls(self) -> bool: ...

    def optimizers(self) -> Sequence[Any]: ...

    def aside(self) -> AbstractContextManager[None]: ...

    def note_draws(self) -> None: ...

    def forget_draws(self) -> None: ...


class WatchedSources(ABC):
    def __init__(self, program: WatchedProgram) -> None:
        self.device = program.device
        self.mode = Draws(self)
        self.made: set[DrawId] = set()
        """The draws before the first update."""
        self._program = program
        self._is_in_loader = False
        self._has_read_a_batch = False

    def install(self) -> None:
        Loaders(self).install()

    def is_reading(self) -> bool:
        return self._program.is_between_calls() and not self._is_in_loader

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._note_unseen_draws()
        self._is_in_loader = True
        try:
            with self._program.aside():
                yield
        finally:
            self._is_in_loader = False
            self._program.forget_draws()

    def follows_values(self) -> bool:
        return self._program.models.copies.follows_values()

    def on_function(self, flow: Flow, id_: DrawId | None) -> None:
        self._program.models.copies.follow(flow)

    def on_draw(self, make: Make, has_any_size: bool) -> Any:
        # Before there is an optimizer, draws make weights and whole data sets.
        is_in_loop = self.is_reading() and bool(self._program.optimizers())
        if is_in_loop:
            self._note_unseen_draws()
        result, id_, draw = make()
        if not self._program.step:
            self.made.add(id_)
        if not is_in_loop:
            return result
        if draw is not None:
            result = self._in_loop(result, draw, has_any_size)
        self._program.note_draws()
        return result

    def _note_unseen_draws(self) -> None:
        """Before the first batch, what moves a generator is set-up, such as a new seed."""
        if self._has_read_a_batch or self._program.step:
            self._program.note_draws()
        else:
            self._program.forget_draws()

    @abstractmethod
    def on_loader(self, loader: Any) -> None: ...

    @abstractmethod
    def on_batch(self, running: LoaderPass, indices: list[int] | None, batch: Any) -> Any: ...

    @abstractmethod
    def _in_loop(self, result: Any, draw: Draw, has_any_size: bool) -> Any: ...


class RankSources(WatchedSources):
    def __init__(self, program: WatchedProgram) -> None:
        super().__init__(program)
        self.log = ReadLog()

    def on_loader(self, loader: Any) -> None:
        pass

    def on_batch(self, running: LoaderPass, indices: list[int] | None, batch: Any) -> Any:
        self.log.add_batch(running, indices, batch)
        return batch

    def _in_loop(self, result: Any, draw: Draw, has_any_size: bool) -> Any:
        self.log.add_draw(draw)
        return result


class FollowedSources(WatchedSources):
    def __init__(
        self, program: WatchedProgram, lead: Callable[[], Lead | None], width: Width
    ) -> None:
        super().__init__(program)
        self.handed = Handed()
        self._lead = lead
        self._loaders = LoaderHandover(width, self.handed)
        self._draws = DrawHandover(width, self.handed)
        self._taken_in = -1

    def on_function(self, flow: Flow, id_: DrawId | None) -> None:
        super().on_function(flow, id_)
        if not self._program.step:
            first_values.follow(flow, id_)

    def on_loader(self, loader: Any) -> None:
        with self.reading():
            self._catch_up()
            self._loaders.widen(loader)

    def on_batch(self, running: LoaderPass, indices: list[int] | None, batch: Any) -> Any:
        self._has_read_a_batch = True
        return self._loaders.batch(running, indices, batch) if self._catch_up() else batch

    def end_update(self, has_all_rows: bool) -> Handed:
        self._catch_up()
        self._draws.end_update()
        if not has_all_rows:
            self._loaders.drop_rows()
        handed = self.handed
        self.handed = Handed(widened=handed.widened)
        self._loaders.handed = self.handed
        self._draws.handed = self.handed
        return handed

    def _in_loop(self, result: Any, draw: Draw, has_any_size: bool) -> Any:
        values = self._draws.draw(draw, has_any_size) if self._catch_up() else None
        if values is None:
            return result
        self._program.forget_draws()
        if values.shape != result.shape:
            return values.requires_grad_(result.requires_grad)
        result.data.copy_(values)
        return result

    def _catch_up(self) -> bool:
        """Takes in the ranks' reads for the coming update. `False` if their program has ended."""
        lead = self._lead()
        if lead is not None and self._taken_in < self._program.step:
            self._taken_in = self._program.step
            self._loaders.take_in(lead.reads, lead.is_restart)
            self._draws.take_in([lead.reads[rank] for rank in lead.data_ranks], lead.is_restart)
        return lead is not None
