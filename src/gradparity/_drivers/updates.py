"""Where a running program stands within an update, and the moment at which its optimizer steps.

[Note: Updates]
An *update* is one outermost `step` of any optimizer, or one that a `GradScaler` skips. Its *pass*
begins at the first call of a model after the update before. It begins again if the program changes
a weight before the first backward, as it does if it loads a checkpoint after a dry run, and with
each further batch of an evaluation. What changes before the pass is the update before's business.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import wraps
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from gradparity._compat import in_autograd_task, uncompiled
from gradparity._drivers import compat
from gradparity._events import Call
from gradparity._shards.shard import Shard


class Phase(Enum):
    BETWEEN = auto()
    """After an update, and before the next pass."""
    FORWARD = auto()
    """Before the pass's first backward."""
    ACCUMULATING = auto()
    STEPPING = auto()


@dataclass
class Window:
    """What has been seen since the update before."""

    phase: Phase = Phase.BETWEEN
    changed: dict[str, Shard] = field(default_factory=dict)
    """The weights and buffers that were new, or had changed, when the pass began."""
    evaluated: dict[str, Shard] = field(default_factory=dict)
    """Statistics that calls between the updates have changed since. The pass starts from these."""
    calls: dict[int, Call] = field(default_factory=dict)
    reached: set[int] = field(default_factory=set)
    """The calls that have got a gradient."""
    penalised: set[int] = field(default_factory=set)
    """Those whose gradient is a part of the loss, so that no replay gives that of their inputs."""
    backwards: int = 0
    backward_line: str = ""
    losses: list[Tensor] = field(default_factory=list)
    drew_in_loop: bool = False


class Updates(Protocol):
    is_checkers_turn: bool

    def only_makes_state(self, optimizer: Any) -> bool: ...

    def begin_update(self, optimizer: Any, scaler: Any = None) -> None: ...

    def end_update(self, optimizer: Any) -> None: ...

    def refuse(self, reason: str) -> NoReturn: ...


class _Step(Enum):
    NO_UPDATE = auto()
    AWAITS_CLOSURE = auto()
    BEGUN = auto()


@dataclass
class Steps:
    """Tells `updates` of each outermost step, and of one that a `GradScaler` skips."""

    updates: Updates
    _depth: int = 0
    _step: _Step = _Step.NO_UPDATE

    def install(self) -> None:
        compat.around_optimizer_steps(self._enter, self._leave)
        compat.wrap(torch.amp.GradScaler, "step", self._around_scaler)

    @uncompiled
    def _enter(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self.updates.is_checkers_turn:
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        if in_autograd_task():
            self.updates.refuse(
                "its optimizer steps inside backward, so there is no moment with all gradients"
            )
        self._step = _Step.AWAITS_CLOSURE
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watching(closure, optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watching(args[1], optimizer), *args[2:]), kwargs
        if self.updates.only_makes_state(optimizer):
            self._step = _Step.NO_UPDATE
            return None
        self._step = _Step.BEGUN
        self.updates.begin_update(optimizer)
        return None

    @uncompiled
    def _leave(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.updates.is_checkers_turn:
            return
        self._depth -= 1
        if self._depth or self._step is _Step.NO_UPDATE:
            return
        if self._step is _Step.AWAITS_CLOSURE:
            self.updates.refuse("its optimizer is given a closure, and does not call it")
        self.updates.end_update(optimizer)

    def _watching(self, closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
        """Lightning runs forward and backward inside the step."""

        def watched() -> Any:
            if self._step is _Step.BEGUN:
                self.updates.refuse(
                    "its optimizer computes the gradients several times for one update"
                )
            loss = closure()
            self._step = _Step.BEGUN
            self.updates.begin_update(optimizer)
            return loss

        return watched

    def _around_scaler(self, step: Any) -> Any:
        @wraps(step)
        def watched(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled() or self._depth:
                return step(scaler, optimizer, *args, **kwargs)
            self.updates.begin_update(optimizer, scaler)
            self._depth += 1  # A fused optimizer is called even to skip, and another is not.
            try:
                outcome = step(scaler, optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            self.updates.end_update(optimizer)
            return outcome

        return watched
