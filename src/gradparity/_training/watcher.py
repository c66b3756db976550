"""Finds the updates in a running program, whatever loop or framework drives them.

[Note: Updates]
An *update* is one outermost `step` of any optimizer, or one that a `GradScaler` skips. It *starts*
at the first forward with gradients after the update before. A subclass acts at three moments: the
start, just before the optimizer uses the gradients, and just after it.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from gradparity._compat import in_autograd_task, is_compiler_running, uncompiled
from gradparity._randomness import drew_numbers, random_state
from gradparity._shards.compat import plain_data
from gradparity._shards.reader import Slot
from gradparity._training import compat
from gradparity._training.data import Call, inputs_of, needs_gradient
from gradparity._training.events import Backward, Refusal
from gradparity._training.models import Models, has_parameters, parameters_of

_SAMPLED_ELEMENTS = 4096
_MOST_INPUT_BYTES = 1 << 30


@dataclass
class _Update:
    """What has been seen since the update before."""

    has_started: bool = False
    calls: list[Call] = field(default_factory=list)
    input_bytes: int = 0
    losses: list[Tensor] = field(default_factory=list)
    drew_numbers: bool = False
    is_announced: bool = False


class Watcher(ABC):
    def __init__(self, device: torch.device, emit: Any, first_step: int = 0) -> None:
        self.device = device
        self.emit = emit
        self.step = first_step
        self.models = Models()
        self.autocast: set[torch.dtype] = set()
        self.repeats_order = False
        self.is_paused = False
        """While it is, steps of an optimizer are the checker's own."""
        self._first_step = first_step
        self._update = _Update()
        self._pid = os.getpid()
        self._optimizers: list[weakref.ref[Any]] = []
        self._forwards = 0
        self._forwards_at_step: dict[int, int] = {}
        self._depth = 0
        self._is_counted = False
        self._clipping: dict[int, float] = {}
        self._is_clipping = False
        self._wraps_fsdp1 = False
        self._orders: set[object] = set()
        self._as_outermost: compat.Around

    @abstractmethod
    def on_new_model(self) -> None:
        """A model is about to run for the first time."""

    @abstractmethod
    def on_start(self) -> None: ...

    @abstractmethod
    def before_update(self, optimizer: Any, overflowed: bool) -> bool:
        """Returns whether a `GradScaler` is to skip the update."""

    @abstractmethod
    def after_update(self, optimizer: Any) -> None: ...

    def after_backward(self) -> None:  # noqa: B027 (only the reference has a use for it)
        pass

    @compat.never_a_frame
    def forward(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return call(*args, **kwargs)

    def install(self) -> None:
        self._as_outermost = compat.around_module_calls(self._is_watched, self._around_call)
        compat.around_optimizer_steps(self._enter_step, self._leave_step)
        compat.wrap(torch.optim.Optimizer, "__init__", self._noting_optimizers)
        compat.wrap(torch.amp.GradScaler, "step", self._around_scaler)
        compat.wrap(torch.autograd, "backward", self._around_backward)
        compat.wrap(torch.autocast, "__enter__", self._noting_autocast)
        compat.wrap(DistributedSampler, "__iter__", self._noting_order)
        clipping = compat.clipping_replacements(self._around_clipping)
        compat.replace_everywhere({**clipping, **compat.Dropout.replacements()})

    def optimizers(self) -> list[Any]:
        alive = (reference() for reference in self._optimizers)
        return [each for each in alive if hasattr(each, "param_groups")]

    def backward(self, slots: Mapping[str, Slot]) -> Backward:
        """What forward and backward have given the optimizer that holds `slots`."""
        update, clipping = self._update, self._clipping
        return Backward(
            grads={name: slot.grad() for name, slot in slots.items()},
            clipping={
                n: clipping[id(s.trained)] for n, s in slots.items() if id(s.trained) in clipping
            },
            calls=update.calls if update.input_bytes <= _MOST_INPUT_BYTES else None,
            loss=sum(map(float, update.losses)) if update.losses else None,
            drew_numbers=update.drew_numbers,
        )

    def refuse(self, reason: str) -> NoReturn:
        """Not by an exception, which the program might catch. The checker never answers."""
        self.emit.ask(Refusal(reason))
        raise AssertionError(reason)

    # Forward and backward.

    def _is_watched(self) -> bool:
        """A DataLoader's workers and threads may call modules too."""
        is_main = threading.current_thread() is threading.main_thread()
        return os.getpid() == self._pid and (is_main or in_autograd_task())

    @uncompiled
    def _admit(self, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        """The module's name, if this call is part of training."""
        if self.is_paused or in_autograd_task() or is_compiler_running():
            return None
        if self.models.notice(module):
            self.on_new_model()
        if not torch.is_grad_enabled():
            return None
        # A criterion counts, since it gets the labels. A transform in the data set does not.
        if not has_parameters(module) and not needs_gradient(args, kwargs):
            return None
        self._forwards += 1
        self._start()
        return self.models.name_of(module)

    @compat.never_a_frame
    def _around_call(self, module: nn.Module, args: Any, kwargs: Any, original: Any) -> Any:
        if (name := self._admit(module, args, kwargs)) is None:
            return original(module, *args, **kwargs)

        @compat.never_a_frame
        def call(*args: Any, **kwargs: Any) -> Any:
            update = self._update
            if update.input_bytes <= _MOST_INPUT_BYTES:
                update.calls.append(Call(name, inputs_of(args, kwargs)))
                update.input_bytes += sum(t.nbytes for t in update.calls[-1].inputs.values())
            before = random_state(self.device)
            output = original(module, *args, **kwargs)
            update.drew_numbers |= drew_numbers(before, random_state(self.device))
            return output

        return self.forward(name, call, args, kwargs)

    def _start(self) -> None:
        if self._update.has_started:
            return
        self._update.has_started = True
        if self.step == self._first_step:
            self.models.look_again()
        for optimizer in self.optimizers():
            self.models.add_trained_by(optimizer)
        self._wraps_fsdp1 = self._wraps_fsdp1 or compat.around_fsdp1_clipping(self._around_clipping)
        self.on_start()

    def _around_backward(self, backward: Any) -> Any:
        @uncompiled
        def note(tensors: Any) -> None:
            if not in_autograd_task() and not is_compiler_running() and not self.is_paused:
                if isinstance(tensors, Tensor) and tensors.numel() == 1:
                    self._update.losses.append(plain_data(tensors).clone())
                self._clipping.clear()
                self.after_backward()

        @wraps(backward)
        def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
            backward(tensors, *args, **kwargs)
            note(tensors)

        return compat.never_a_frame(watched)

    def _around_clipping(self, parameters: list[Tensor], clip: Callable[[], Any]) -> Any:
        """Measures the factor that was applied, since reading the norm can take a collective."""
        if self._is_clipping:
            return clip()
        self._is_clipping, before = True, sampled_norm(parameters)
        try:
            outcome = clip()
        finally:
            self._is_clipping = False
        if before and 0 < (factor := sampled_norm(parameters) / before) < math.inf:
            self._clipping |= {id(p): factor * self._clipping.get(id(p), 1.0) for p in parameters}
        return outcome

    def _noting_autocast(self, enter: Any) -> Any:
        def watched(context: Any) -> Any:
            if dtype := compat.autocast_dtype(context):
                self.autocast.add(dtype)
            return enter(context)

        return watched

    def _noting_order(self, iterate: Any) -> Any:
        def watched(sampler: Any) -> Any:
            if sampler.shuffle:
                order = sampler.total_size, sampler.seed, sampler.epoch
                self.repeats_order |= order in self._orders
                self._orders.add(order)
            return iterate(sampler)

        return watched

    # The optimizer.

    def _noting_optimizers(self, initialise: Any) -> Any:
        @wraps(initialise)
        def watched(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            if not self._optimizers:  # By now, the program has imported its framework.
                compat.around_lightnings_step(self._as_outermost)
            if not self.is_paused:
                self._optimizers.append(weakref.ref(optimizer))

        return watched

    @uncompiled
    def _enter_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self.is_paused:
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        if in_autograd_task():
            self.refuse(
                "its optimizer steps inside backward, so there is no moment with all gradients"
            )
        self._is_counted = True
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._announcing(closure, optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._announcing(args[1], optimizer), *args[2:]), kwargs
        self._is_counted = not self._only_makes_state(optimizer)
        if self._is_counted and not self._update.is_announced:
            self._announce(optimizer)
        return None

    @uncompiled
    def _leave_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.is_paused:
            return
        self._depth -= 1
        if self._depth == 0 and self._is_counted:
            if not self._update.is_announced:
                self.refuse("its optimizer is given a closure, and does not call it")
            self._end_update(optimizer)

    def _announcing(self, closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
        """Lightning runs forward and backward inside the step."""

        def watched() -> Any:
            if self._update.is_announced:
                self.refuse("its optimizer computes the gradients several times for one update")
            loss = closure()
            self._announce(optimizer)
            return loss

        return watched

    def _around_scaler(self, step: Any) -> Any:
        @wraps(step)
        def watched(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled() or self._depth:
                return step(scaler, optimizer, *args, **kwargs)
            flags = compat.unscale(scaler, optimizer)
            skips = self._announce(optimizer, overflowed=any(map(bool, flags)))
            for flag in flags:
                flag.fill_(skips)
            self._depth += 1  # A fused optimizer is called even to skip, and another is not.
            try:
                outcome = step(scaler, optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            self._end_update(optimizer)
            return outcome

        return watched

    def _only_makes_state(self, optimizer: Any) -> bool:
        """`get_state_dict` steps a fresh optimizer on zeros, at a learning rate of zero."""
        follows_forward = self._forwards > self._forwards_at_step.get(id(optimizer), 0)
        if follows_forward and (
            optimizer.state or any(g.get("lr") for g in optimizer.param_groups)
        ):
            return False
        grads = (param.grad for param in parameters_of(optimizer) if param.grad is not None)
        return not any(plain_data(grad).any() for grad in grads)

    @uncompiled
    def _announce(self, optimizer: Any, overflowed: bool = False) -> bool:
        if not self._forwards:
            self.refuse(
                "its optimizer steps, but no module was called before. Call model(x) and not "
                "model.forward(x), and compile the model and not the function that calls it"
            )
        self._update.is_announced = True
        self._start()
        self.models.add_trained_by(optimizer)
        with torch.no_grad():
            return self.before_update(optimizer, overflowed)

    def _end_update(self, optimizer: Any) -> None:
        with torch.no_grad():
            self.after_update(optimizer)
        for param in parameters_of(optimizer):
            self._clipping.pop(id(param), None)
        if compat.Dropout.was_used:
            # Dropout would have moved the generator on, which a checkpoint has to keep.
            torch.rand(1, device=self.device)
        self._forwards_at_step[id(optimizer)] = self._forwards
        self.step += 1
        self._update = _Update()


def sampled_norm(parameters: Iterable[Tensor]) -> float:
    """Of the first elements of this process's gradients: enough to measure a common factor."""
    grads: Sequence[Tensor] = [plain_data(p.grad) for p in parameters if p.grad is not None]
    samples = [grad.reshape(-1)[:_SAMPLED_ELEMENTS].abs().double() for grad in grads]
    norm = _norm(samples)
    return norm or _norm([grad.abs().max().double()[None] for grad in grads if grad.numel()])


def _norm(parts: Sequence[Tensor]) -> float:
    return float(torch.cat([part.to(parts[0].device) for part in parts]).norm()) if parts else 0.0
