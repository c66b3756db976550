"""Finds the moment in an optimizer's step at which all its gradients are there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import wraps
from typing import Any, NoReturn, Protocol

import torch

from gradparity._compat import in_autograd_task, uncompiled
from gradparity._drivers import compat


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
