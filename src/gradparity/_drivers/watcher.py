"""Finds the updates in a running program, whatever loop or framework drives them."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial, wraps
from itertools import count
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.utils.data import DistributedSampler

from gradparity._compat import in_autograd_task, is_compiler_running, uncompiled
from gradparity._drivers import compat
from gradparity._drivers.calls import (
    Arguments,
    add_gradient,
    watch_outputs,
    watched_input,
    with_tensors,
)
from gradparity._drivers.gradients import Gradients, Read
from gradparity._drivers.models import Changes, Models, has_parameters
from gradparity._drivers.sources import WatchedSources
from gradparity._drivers.updates import Phase, Steps, Window
from gradparity._drivers.without_gpu import OnTheCpu
from gradparity._events import Call
from gradparity._nested import tensors_in
from gradparity._randomness import RandomState, drew_numbers, random_state
from gradparity._record.stack import script_line
from gradparity._reference.compat import BatchNorm
from gradparity._reference.recipe import parameters_of
from gradparity._reference.wrapped import whole
from gradparity._shards.compat import own_buffers, plain_data
from gradparity._shards.names import join
from gradparity._shards.plain import generator_states
from gradparity._shards.shard import Shard

_JOIN = (
    "it trains on uneven inputs under Join, which makes collectives in the place of a rank that "
    "has ended. Check it without join(), with as many batches on every rank"
)


class Watcher(ABC):
    sources: WatchedSources

    def __init__(self, device: torch.device, first_step: int = 0) -> None:
        self.device = device
        self.step = first_step
        self.models = Models()
        self.window = Window()
        self.weights = Changes()
        self.buffers = Changes()
        self.gradients = Gradients(self.optimizers)
        self.module_calls = compat.ModuleCalls(self._is_watched, self._around_call)
        self.on_the_cpu = OnTheCpu()
        self.repeats_order = False
        self.is_checkers_turn = False
        self._pid = os.getpid()
        self._optimizers: list[weakref.ref[Any]] = []
        self._numbers = count()
        self._has_called = False
        self.running: tuple[Call, nn.Module] | None = None
        self._random: RandomState | None = None
        """After the latest call, backward or update."""
        self._earlier_calls: list[Call] = []
        self._judged: set[str] = set()
        """The gradients that an update has shown since the latest backward."""
        self._counts_backward = False
        self._is_clipping = False
        self._wraps_fsdp1 = False
        self._orders: set[object] = set()
        self._stepping = ExitStack()

    @abstractmethod
    def refuse(self, reason: str) -> NoReturn:
        """Ends the run. It raises no exception, which the program might catch."""

    @abstractmethod
    def take_in_models(self, begins: bool) -> None:
        """Names the models that are new. `begins` says that the pass is about to."""

    @abstractmethod
    def enter_call(self, call: Call, module: nn.Module, arguments: Arguments, function: Any) -> Any:
        """Returns the inputs, by place, that the call is to have in place of its own."""

    @abstractmethod
    def before_update(self, optimizer: Any, grads: Read, calls: list[Call]) -> None: ...

    @abstractmethod
    def after_update(self, optimizer: Any) -> None: ...

    def follow_output(self, call: Call, place: str, values: Tensor) -> Tensor | None:
        return None

    def follow_input_grad(self, call: Call, place: str, grad: Tensor) -> Tensor | None:
        return None

    # Only the reference has a use for these three.

    def after_call(self, call: Call, inputs: Any, output: Any) -> None:  # noqa: B027
        pass

    def before_backward(self, roots: list[Tensor]) -> None:  # noqa: B027
        pass

    def after_backward(self) -> None:  # noqa: B027
        pass

    def install(self, replaced: Mapping[Any, Any]) -> None:
        """`replaced` has other functions of torch, each with what now stands in its place."""
        self.module_calls.install()
        self.sources.install()
        compat.on_new_modules(self.models.note_made)
        compat.wrap(Join, "__enter__", lambda _: lambda join: self.refuse(_JOIN))
        Steps(self).install()
        compat.after_buffer_broadcast(self._note_broadcast)
        compat.wrap(torch.optim.Optimizer, "__init__", self._noting_optimizers)
        compat.wrap(DistributedSampler, "__iter__", self._noting_order)
        compat.wrap(torch.amp.GradScaler, "__init__", self._noting_scalers)
        replacements = compat.clipping_replacements(self._around_clipping)
        for name in ("backward", "grad"):
            original = getattr(torch.autograd, name)
            compat.wrap(torch.autograd, name, self._around_backward)
            replacements[original] = getattr(torch.autograd, name)
        compat.replace_everywhere({**replacements, **replaced})

    def optimizers(self) -> list[Any]:
        alive = (reference() for reference in self._optimizers)
        return [optimizer for optimizer in alive if hasattr(optimizer, "param_groups")]

    def aside(self) -> AbstractContextManager[None]:
        """Without our function modes, which a model and our own work have no use for."""
        unused = [] if self.on_the_cpu.was_needed else [self.on_the_cpu]
        return compat.modes_taken_out(self.sources.mode, *unused)

    def is_between_calls(self) -> bool:
        is_busy = self.running is not None or self.window.phase is Phase.STEPPING
        return self._is_watched() and not is_busy

    def loss(self) -> float | None:
        """The sum of those that the pass ran backward from."""
        if not self.window.losses:
            return None
        return sum(map(float, self.window.losses)) / self.gradients.loss_scale()

    def take_changes(self) -> dict[str, Shard]:
        self.models.copies.catch_up(retires=False)
        return self.weights.take(self.models.weights()) | self.buffers.take(self.models.buffers())

    def note_changes(self) -> None:
        """Adds what has changed to the window. An evaluation is no part of the update before."""
        window = self.window
        statistics = self._statistics() if window.calls else set()
        for name, shard in self.take_changes().items():
            record = window.evaluated if name in statistics else window.changed
            record[name] = shard

    # Forward.

    def _is_watched(self) -> bool:
        """Whether this is the program's main thread. A loader's workers may call modules too."""
        is_main = threading.current_thread() is threading.main_thread()
        return os.getpid() == self._pid and is_main

    @compat.never_a_frame
    def _around_call(self, module: nn.Module, args: Any, kwargs: Any, function: Any) -> Any:
        if _draws_for_the_loop(module):
            with self.aside():
                _, args, kwargs = self._enter_call(module, args, kwargs, function)
            return function(module, *args, **kwargs)
        with self.aside():
            call, args, kwargs = self._enter_call(module, args, kwargs, function)
            if call is None:
                return function(module, *args, **kwargs)
            self.running = call, module
            try:
                output = function(module, *args, **kwargs)
            finally:
                self.running = None
            return self._leave_call(call, (args, kwargs), output)

    @uncompiled
    def _enter_call(self, module: nn.Module, args: Any, kwargs: Any, function: Any) -> Any:
        if (name := self._admit(module, tensors_in((args, kwargs)))) is None:
            return None, args, kwargs
        arguments = Arguments.of(args, kwargs)
        call = self._new_call(name, module, arguments)
        changed = self.enter_call(call, module, arguments, function)
        if call.is_model:
            for place in call.differentiable:
                tensor = changed.get(place, arguments.tensors[place])
                changed[place] = watched_input(call, place, tensor, self._on_gradient)
        self.window.calls[call.number] = call
        by_id = {id(arguments.tensors[place]): tensor for place, tensor in changed.items()}
        return (call, *with_tensors(args, kwargs, by_id))

    def _admit(self, module: nn.Module, inputs: list[Tensor]) -> str | None:
        """The module's name, if this call may be a part of training."""
        if self.window.phase is Phase.STEPPING or in_autograd_task() or is_compiler_running():
            return None
        if compat.is_transforming() or torch.is_inference_mode_enabled():
            return None
        tensors = (*inputs, *module.parameters())
        if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            return None
        if not has_parameters(module):
            # A criterion counts, since it gets the labels. A transform in the data set does not.
            is_criterion = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
            return type(module).__name__ if is_criterion else None
        self._has_called = True
        self.models.notice(module)
        self._begin_if_due(module)
        return self.models.name_of(module)

    def _begin_if_due(self, called: nn.Module | None) -> None:
        """Begins the update's pass, or begins it again, where [Note: Updates] says so."""
        window = self.window
        begins = window.phase is Phase.BETWEEN
        if window.phase is Phase.FORWARD and called is not None:
            changed = self.weights.find(self.models.weights())
            name = self.models.name_of(called)
            evaluates = not any(call.has_graph for call in window.calls.values())
            repeats = any(call.module == name for call in window.calls.values())
            begins = any(n in self.weights.latest for n in changed) or (evaluates and repeats)
        if begins or called is None:
            for optimizer in self.optimizers():
                self.models.add_trained_by(optimizer)
            if not self._wraps_fsdp1:
                self._wraps_fsdp1 = compat.around_fsdp1_clipping(self._around_clipping)
        self.take_in_models(begins)
        if not begins:
            # Only the tensors of a model that has just been found.
            window.changed |= self.weights.take_new(self.models.weights())
            window.changed |= self.buffers.take_new(self.models.buffers())
            return
        self.note_changes()
        window.calls = {}
        window.phase = Phase.FORWARD

    def _statistics(self) -> set[str]:
        names = self.models.names.of_modules(self.models.collection)
        norms = (module for module in names if isinstance(module, BatchNorm))
        return {join(names[norm], leaf) for norm in norms for leaf in own_buffers(norm)}

    def _new_call(self, name: str, module: nn.Module, arguments: Arguments) -> Call:
        is_model = has_parameters(module)
        tensors = arguments.tensors
        has_graph = torch.is_grad_enabled()
        differentiable = {place for place, t in tensors.items() if t.requires_grad and has_graph}
        # DDP may move the inputs itself.
        moves = bool(getattr(module, "device_ids", None))
        self.note_draws()
        assert self._random is not None
        return Call(
            number=next(self._numbers),
            step=self.step,
            backward=self.window.backwards,
            module=name,
            line=script_line(),
            is_model=is_model,
            has_graph=has_graph,
            arguments=None,
            inputs={
                place: plain_data(tensor).clone()
                for place, tensor in tensors.items()
                if is_model or place not in differentiable
            },
            differentiable=frozenset(differentiable),
            on_device=frozenset(place for place, t in tensors.items() if moves or not t.is_cpu),
            random=self._random,
            generators=generator_states(self.models.collection, self.models.names),
            buffers=self._copy_buffers(module),
        )

    def _copy_buffers(self, module: nn.Module) -> dict[str, Tensor]:
        """Those that have not changed are shared by all calls, and are sent once."""
        state = self.models.buffers(module)
        changed = self.buffers.find(state)
        known = {name: self.buffers.latest[name] for name in state if name not in changed}
        plain = whole({n: shard for n, shard in (state | known).items() if shard.box is None})
        return {name: t.clone() if name in changed else t for name, t in plain.items()}

    def _note_broadcast(self) -> None:
        if self.running is not None:
            call, module = self.running
            call.buffers = self._copy_buffers(module)

    @uncompiled
    def _leave_call(self, call: Call, inputs: Any, output: Any) -> Any:
        self._random = random_state(self.device)
        generators = generator_states(self.models.collection, self.models.names)
        call.drew_numbers = drew_numbers(call.random, self._random) or bool(generators)
        output = watch_outputs(call, output, self._on_gradient, partial(self.follow_output, call))
        self.after_call(call, inputs, output)
        return output

    def note_draws(self) -> None:
        """Notes in the window whether a generator has moved since it was last read."""
        before = self._random
        self.forget_draws()
        if before is not None and self._optimizers and self._random is not None:
            self.window.drew_in_loop |= drew_numbers(before, self._random)

    def forget_draws(self) -> None:
        self._random = random_state(self.device)

    # Backward.

    def _around_backward(self, backward: Any) -> Any:
        signature = inspect.signature(backward)

        @uncompiled
        def counts(args: Any, kwargs: Any) -> bool:
            """Whether this backward trains. One for a penalty or for an attack does not."""
            if not self._is_watched() or in_autograd_task() or is_compiler_running():
                return False
            if compat.is_transforming() or self.running is not None or self._counts_backward:
                return False
            given = signature.bind(*args, **kwargs).arguments
            inputs = tensors_in(given.get("inputs"))
            trains = not inputs or any(isinstance(tensor, nn.Parameter) for tensor in inputs)
            if not trains or given.get("create_graph"):
                return False
            self._enter_backward(tensors_in(next(iter(given.values()))))
            return True

        @wraps(backward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # A generator of parameters can be read only once.
            args = tuple(tuple(a) if isinstance(a, Iterator) else a for a in args)
            kwargs = {k: tuple(a) if isinstance(a, Iterator) else a for k, a in kwargs.items()}
            with self.aside():
                if not counts(args, kwargs):
                    return backward(*args, **kwargs)
                try:
                    with self.module_calls.taken_out():
                        return backward(*args, **kwargs)
                finally:
                    self._leave_backward()

        return compat.never_a_frame(watched)

    def _enter_backward(self, roots: list[Tensor]) -> None:
        window = self.window
        if window.phase is Phase.BETWEEN:
            self._begin_if_due(None)
        self.note_draws()
        window.losses += [plain_data(root).clone() for root in roots if root.numel() == 1]
        window.backward_line = script_line()
        self._counts_backward = True
        self.before_backward(roots)

    @uncompiled
    def _leave_backward(self) -> None:
        self._counts_backward = False
        self._random = random_state(self.device)
        self._judged = set()
        self.window.backwards += 1
        if self.window.phase is Phase.FORWARD:
            self.window.phase = Phase.ACCUMULATING
        self.gradients.forget_clipping()
        self.after_backward()

    def _on_gradient(self, call: Call, grads: Any, place: str, grad: Tensor) -> Tensor | None:
        window = self.window
        if not self._counts_backward:
            if torch.is_grad_enabled():
                window.penalised.add(call.number)
            return None
        if call.number not in window.reached:
            window.reached.add(call.number)
            window.calls[call.number] = call
            call.backward = window.backwards
            call.output_grads.clear()
            call.input_grads.clear()
        is_input = grads is call.input_grads
        if not (is_input and call.number in window.penalised):
            add_gradient(grads, place, grad)
        return self.follow_input_grad(call, place, grad) if is_input else None

    def _around_clipping(self, parameters: list[Tensor], clip: compat.Clip, do_it: Any) -> Any:
        if self._is_clipping or not self._is_watched():
            return do_it()
        for optimizer in self.optimizers():
            self.models.add_trained_by(optimizer)
        clipped = set(map(id, parameters))
        slots = {n: s for n, s in self.models.slots().items() if id(s.trained) in clipped}
        self._is_clipping = True
        try:
            return self.gradients.around_clipping(slots, clip, do_it)
        finally:
            self._is_clipping = False

    def _noting_scalers(self, initialise: Any) -> Any:
        @wraps(initialise)
        def watched(scaler: Any, *args: Any, **kwargs: Any) -> None:
            initialise(scaler, *args, **kwargs)
            self.gradients.scalers.append(scaler)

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
                compat.around_lightnings_step(self.module_calls)
            self._optimizers.append(weakref.ref(optimizer))
            self._random = random_state(self.device)

        return watched

    def only_makes_state(self, optimizer: Any) -> bool:
        """Whether this step is no update.

        `get_state_dict` steps a fresh optimizer on zeros, at a learning rate of zero.
        """
        has_rate = any(group.get("lr") for group in optimizer.param_groups)
        if self.window.backwards and (optimizer.state or has_rate):
            return False
        grads = (param.grad for param in parameters_of(optimizer) if param.grad is not None)
        return not any(plain_data(grad).any() for grad in grads)

    @uncompiled
    def begin_update(self, optimizer: Any, scaler: Any = None) -> None:
        if not self._has_called:
            self.refuse(
                "its optimizer steps, but no module was called before. Call model(x) and not "
                "model.forward(x), and compile the model and not the function that calls it"
            )
        self._stepping.enter_context(self.aside())
        self.models.add_trained_by(optimizer)
        self.models.add_idle()
        self.models.add_copies(self.step)
        self._begin_if_due(None)
        self.window.phase = Phase.STEPPING
        held = self.models.held_by(optimizer)
        grads = self.gradients.read(self.models.slots(), held, is_scaled=scaler is not None)
        flags = None if scaler is None else compat.overflow_flags(scaler, optimizer)
        if flags:
            grads = replace(grads, overflowed=any(map(bool, flags)))
        calls = sorted(self.window.calls.values(), key=lambda call: call.number)
        if not self.window.backwards and not self._judged.issuperset(held):
            calls = self._earlier_calls + calls  # Several optimizers share one backward.
        self._judged.update(grads.raw)
        self._earlier_calls = list(calls) if len(self.optimizers()) > 1 else []
        with torch.no_grad():
            self.before_update(optimizer, grads, calls)

    def end_update(self, optimizer: Any) -> None:
        with torch.no_grad():
            self.after_update(optimizer)
        self.step += 1
        self.window = Window()
        self._random = random_state(self.device)
        self._stepping.close()


@uncompiled
def _draws_for_the_loop(module: nn.Module) -> bool:
    """Whether random draws inside this module count as the loop's, and so stay watched.

    A criterion or a transform is no model, and a lazy model has yet to draw its weights.
    """
    return not has_parameters(module) or any(map(nn.parameter.is_lazy, module.parameters()))
