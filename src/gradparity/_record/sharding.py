"""Records when FSDP units gather and free their parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gradparity._compat import TorchChanged
from gradparity._options import require_callable
from gradparity._record import stack
from gradparity._record.compat import sharding
from gradparity._record.compat.frames import Role
from gradparity._record.events import ShardingEvent
from gradparity._record.hooks import OnMissed, Position, SharedHook, fail, position_from_stack, tick
from gradparity._shards.names import Names, join


@contextmanager
def record_sharding(
    model: nn.Module, on_event: Callable[[ShardingEvent], object] | None = None
) -> Iterator[list[ShardingEvent]]:
    """Yields a list that gains an event whenever an FSDP1 or FSDP2 unit of `model` changes state.

    A call that finds the parameters already gathered, or leaves them gathered, is no event.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"record_sharding takes the sharded nn.Module; got {type(model).__name__}.")
    require_callable("on_event", on_event, optional=True)
    recorder = ShardingRecorder(model, Names(), position_from_stack, on_event)
    with SHARDING.listening(recorder):
        yield recorder.events


class ShardingRecorder:
    def __init__(
        self,
        model: nn.Module,
        names: Names,
        position: Position,
        on_event: Callable[[ShardingEvent], object] | None = None,
        on_missed: OnMissed = fail,
    ) -> None:
        self.missed = on_missed
        self.events: list[ShardingEvent] = []
        self._names = names
        self._position = position
        self._on_event = on_event
        self._module_names = names.of_modules(model)
        self._places: dict[nn.Module, tuple[int, str]] = {}
        # Each module's position in the model, and its first name.
        for _, name, module in names.walk(model):
            self._places.setdefault(module, (len(self._places), name))

    def changed(self, unit: Any, gathered: bool, index: int) -> None:
        modules = sharding.unit_modules(unit)
        if not all(module in self._module_names for module in modules):
            return
        phase, step = self._position()
        event = ShardingEvent(
            kind="unshard" if gathered else "reshard",
            module=", ".join(self._module_names[module] for module in modules),
            params=self._parameter_names(unit),
            phase=phase,
            prefetch=gathered and any(role is Role.PREFETCH for role, _ in stack.roles()),
            step=step,
            index=index,
        )
        self.events.append(event)
        if self._on_event:
            self._on_event(event)

    def take(self) -> tuple[ShardingEvent, ...]:
        events = self.events
        self.events = []
        return tuple(events)

    def _parameter_names(self, unit: Any) -> tuple[str, ...]:
        """The names in the order of `named_parameters`. FSDP1 and FSDP2 each use another."""

        def order(holder: tuple[nn.Module, str]) -> int:
            return self._places[holder[0]][0]

        owners = [min(holders, key=order) for holders in sharding.unit_parameters(unit)]
        return tuple(
            self._names.of_tensor(join(self._places[module][1], name))
            for module, name in sorted(owners, key=order)
        )


@contextmanager
def _report_change(unit: Any) -> Iterator[None]:
    # The clock is read first, so that an unshard comes before its own all-gather.
    before = None
    index = tick()
    with _unless_torch_changed():
        before = sharding.is_gathered(unit)
    yield
    with _unless_torch_changed():
        if before is not None and sharding.is_gathered(unit) != before:
            for recorder in SHARDING.listeners:
                recorder.changed(unit, gathered=not before, index=index)


@contextmanager
def _unless_torch_changed() -> Iterator[None]:
    try:
        yield
    except TorchChanged as error:
        for recorder in SHARDING.listeners:
            recorder.missed(error)


SHARDING: SharedHook[ShardingRecorder] = SharedHook(lambda: sharding.intercept(_report_change))
