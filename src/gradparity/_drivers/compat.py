"""The places where the watcher stands inside torch.

Nothing here is undone: a process that is watched runs one program, and is then killed.
"""

import multiprocessing
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import _utils, dataloader

from gradparity._compat import Function, require, uncompiled
from gradparity._nested import map_tensors

Around = Callable[[nn.Module, Any, Any, Any], Any]
"""`around(module, args, kwargs, function)`, which calls `function(module, *args, **kwargs)`."""
Clip = Callable[[list[Tensor]], object]
"""Clips the gradients of these parameters as the program did."""
AroundClipping = Callable[[list[Tensor], Clip, Callable[[], Any]], Any]
"""`around(parameters, clip, do_it)`."""

_PACKAGE = __name__.partition(".")[0]

MOVES: dict[Any, int] = {torch.device: 0, Tensor.to: 1, torch._C._nn._parse_to: 0}
"""The functions that take a device by position, each with that position."""


@dataclass
class ModuleCalls:
    """Sends each outermost call of a module to `around`.

    The hook takes itself out for the length of that call. So inner modules cost nothing, and
    `torch.compile` traces and guards on torch as it is.
    """

    is_watched: Callable[[], bool]
    around: Around

    def install(self) -> None:
        self._original = original = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.is_watched():
                return original(module, *args, **kwargs)
            return self.as_outermost(module, args, kwargs, original)

        never_a_frame(ModuleCalls.as_outermost)
        _set_module_call(never_a_frame(call))

    def as_outermost(self, module: nn.Module, args: Any, kwargs: Any, function: Any) -> Any:
        with self.taken_out():
            return self.around(module, args, kwargs, function)

    @contextmanager
    def taken_out(self) -> Iterator[None]:
        present = nn.Module.__call__
        _set_module_call(self._original)
        try:
            yield
        finally:
            _set_module_call(present)

    @contextmanager
    def put_in(self, hook: Any) -> Iterator[None]:
        with self.taken_out():
            _set_module_call(hook)
            yield


def _set_module_call(function: Any) -> None:
    nn.Module.__call__ = function  # type: ignore[method-assign]


def never_a_frame(function: Function) -> Function:
    """Keeps Dynamo from compiling a function by itself. Traced into, it breaks no graph."""
    vars(uncompiled(function, callees=False)).pop("_torchdynamo_disable", None)
    return function


@contextmanager
def modes_taken_out(*modes: Any) -> Iterator[None]:
    """Takes these function modes off the stack, wherever they are in it, and leaves the others."""
    stack = torch.overrides._get_current_function_mode_stack()
    _set_modes([mode for mode in stack if not any(mode is ours for ours in modes)])
    try:
        yield
    finally:
        _set_modes(stack)


def _set_modes(stack: Iterable[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch.overrides._pop_mode()
    for mode in stack:
        torch.overrides._push_mode(mode)


def around_lightnings_step(calls: ModuleCalls) -> None:
    """On several ranks Lightning calls the whole module with the batch, and on one only its parts.

    Its training step is the same on both, so that counts as the call. A manual one holds whole
    updates, so there the calls inside it count.
    """

    def wrapper(training_step: Any) -> Any:
        def watched(strategy: Any, *args: Any, **kwargs: Any) -> Any:
            def step(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                with ExitStack() as stack:
                    if threading.current_thread() is not threading.main_thread():
                        # A replay must not add to the metrics of the program.
                        stack.enter_context(_shadowing(module, "log", lambda *a, **k: None))
                    return training_step(strategy, *args, **kwargs)

            module = strategy.lightning_module
            if module.automatic_optimization:
                return calls.as_outermost(module, args, kwargs, step)
            inside = calls.put_in(nn.Module.__call__)(module.training_step)
            with calls.taken_out(), _shadowing(module, "training_step", inside):
                return step(module, *args, **kwargs)

        return watched

    for package in ("lightning.pytorch", "pytorch_lightning"):
        if strategy := getattr(sys.modules.get(f"{package}.strategies"), "Strategy", None):
            wrap(strategy, "training_step", wrapper)


@contextmanager
def _shadowing(module: nn.Module, name: str, method: Any) -> Iterator[None]:
    before = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]
        if before is not None:
            vars(module)[name] = before


def around_optimizer_steps(before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Hooks every optimizer, inside the program's own hooks, which may change what it sees."""

    @uncompiled
    def add_hooks(optimizer: Any, *arguments: Any) -> None:
        for hooks, hook, is_last in (
            (optimizer._optimizer_step_pre_hooks, before, True),
            (optimizer._optimizer_step_post_hooks, after, False),
        ):
            hooks[_PACKAGE] = hook
            hooks.move_to_end(_PACKAGE, last=is_last)

    register_optimizer_step_pre_hook(add_hooks)


def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrapper(require(owner, name)))


def replace_everywhere(replacements: Mapping[Any, Any]) -> None:
    """Also where a module has taken a function by `from ... import`, under any name."""
    by_id = {id(original): new for original, new in replacements.items()}
    for name, module in sys.modules.copy().items():
        is_torchs = name.partition(".")[0] == "torch"
        if (is_torchs and not name.startswith("torch.nn")) or name.startswith(_PACKAGE):
            continue
        namespace = getattr(module, "__dict__", {})
        if not by_id.keys().isdisjoint(map(id, namespace.values())):
            namespace.update({k: by_id[id(v)] for k, v in namespace.items() if id(v) in by_id})


def clipping_replacements(around: AroundClipping) -> dict[Any, Any]:
    """For `clip_grad_value_`, and for the two public helpers behind `clip_grad_norm_`."""
    clip_norm = nn.utils.clip_grad_norm_
    clip_value = nn.utils.clip_grad_value_
    total_norm = require(nn.utils, "clip_grad._get_total_norm")
    clip_with_norm = require(nn.utils, "clip_grad._clip_grads_with_norm_")
    norm_types = [2.0]

    @uncompiled
    def get_total_norm(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        norm_types[0] = norm_type
        return total_norm(tensors, norm_type, *args, **kwargs)

    @uncompiled
    def clip_grads_with_norm_(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        listed = _listed(parameters)
        clip = partial(clip_norm, max_norm=max_norm, norm_type=norm_types[0])
        return around(listed, clip, lambda: clip_with_norm(listed, max_norm, *args, **kwargs))

    @uncompiled
    def clip_grad_value_(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        def clip(listed: list[Tensor]) -> None:
            clip_value(listed, *args, **kwargs)

        listed = _listed(parameters)
        return around(listed, clip, lambda: clip(listed))

    return {
        total_norm: get_total_norm,
        clip_with_norm: clip_grads_with_norm_,
        clip_value: clip_grad_value_,
    }


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def around_fsdp1_clipping(around: AroundClipping) -> bool:
    """Wraps FSDP1's own clipping. Returns `False` if FSDP1 has not been imported yet."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if fsdp is None:
        return False
    original = fsdp.clip_grad_norm_

    def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Any:
        clip = partial(nn.utils.clip_grad_norm_, max_norm=max_norm, norm_type=norm_type)
        return around(list(model.parameters()), clip, lambda: original(model, max_norm, norm_type))

    fsdp.clip_grad_norm_ = clip_grad_norm_
    return True


def has_scaled(scaler: GradScaler) -> bool:
    return scaler.is_enabled() and scaler._scale is not None


def overflow_flags(scaler: GradScaler, optimizer: Any) -> list[Tensor] | None:
    """The flags by which it skips the update, or `None` until it has unscaled these gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    if state is None or state["stage"] is OptState.READY:
        return None
    return list(state["found_inf_per_device"].values())


def after_buffer_broadcast(notify: Callable[[], None]) -> None:
    def wrapper(broadcast: Any) -> Any:
        @uncompiled
        def watched(ddp: Any) -> None:
            broadcast(ddp)
            notify()

        return watched

    wrap(DistributedDataParallel, "_sync_buffers", wrapper)


def make_ddp_inert() -> None:
    """Makes DDP only call its module.

    On one process it has nothing to reduce, and its reducer would count our replays.
    """

    def forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return ddp.module(*args, **kwargs)

    DistributedDataParallel.forward = never_a_frame(forward)  # type: ignore[method-assign, assignment]


def is_transforming() -> bool:
    """Whether a call is only traced, mapped or measured."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def seed_numpys_entropy(seed: int) -> None:
    """An unseeded `default_rng()` then draws alike in the reference and on rank 0, as torch does.

    A loader's workers keep the system's entropy, or they would all draw the same.
    """
    if "numpy" not in sys.modules:
        return
    seeded = random.Random(seed)
    pid = os.getpid()

    def seeding(entropy: Callable[[int], int]) -> Callable[[int], int]:
        return lambda bits: seeded.getrandbits(bits) if os.getpid() == pid else entropy(bits)

    wrap(import_module("numpy.random.bit_generator"), "randbits", seeding)


def holder_of(tensors: Mapping[str, Tensor]) -> nn.Module:
    """A module with these as its parameters, whatever their type and their names."""
    holder = nn.Module()
    holder._parameters.update(tensors)  # type: ignore[arg-type]
    return holder


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor with values, and of no subclass."""
    if type(value) is not Tensor and type(value) is not nn.Parameter:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)


def has_storage(tensor: Tensor) -> bool:
    """One that has escaped from `vmap` looks ordinary, and has none."""
    return is_ordinary(tensor) and bool(torch._C._has_storage(tensor))


def on_new_modules(notify: Callable[[nn.Module], None]) -> None:
    """Calls `notify` for each module that gets a parameter or a buffer, and for each copy."""

    def on_tensor(module: nn.Module, name: str, tensor: Any) -> None:
        if not torch.compiler.is_compiling():
            notify(module)

    def wrapper(restore: Any) -> Any:
        def watched(module: nn.Module, state: Any) -> None:
            restore(module, state)
            notify(module)

        return watched

    nn.modules.module.register_module_parameter_registration_hook(on_tensor)
    nn.modules.module.register_module_buffer_registration_hook(on_tensor)
    wrap(nn.Module, "__setstate__", wrapper)


class LoaderState:
    """What the watcher needs from the iterator of a `DataLoader`."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        self.dataset = loader.dataset
        self.sampler = iterator._index_sampler
        self.is_batched: bool = iterator._auto_collation
        self.collate = loader.collate_fn
        self.is_in_order: bool = loader.in_order or not loader.num_workers
        self.running: Any = None
        """For the watcher. It is `None` again at the start of each epoch."""


def around_loading(
    before_index: Callable[[LoaderState], Callable[[Any], None]],
    around_batch: Callable[[LoaderState, Callable[[], Any]], Any],
) -> None:
    """What `before_index` returns is given the sampler's next indices."""

    def starting(start: Any) -> Any:
        @wraps(start)
        def watched(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            start(iterator, loader, *args, **kwargs)
            iterator._watched = LoaderState(iterator, loader)

        return watched

    def sampling(next_index: Any) -> Any:
        def watched(iterator: Any) -> Any:
            note = before_index(iterator._watched)
            given = next_index(iterator)
            note(given)
            return given

        return watched

    def loading(next_batch: Any) -> Any:
        return lambda iterator: around_batch(iterator._watched, partial(next_batch, iterator))

    kind = require(dataloader, "_BaseDataLoaderIter")
    wrap(kind, "__init__", starting)
    wrap(kind, "_reset", starting)
    wrap(kind, "_next_index", sampling)
    wrap(kind, "__next__", loading)


def fetch(dataset: Any, indices: list[int], collate: Callable[[Any], Any]) -> Any:
    return _utils.fetch._MapDatasetFetcher(dataset, True, collate, False).fetch(indices)


def scaler_state(scaler: GradScaler | None) -> dict[str, float]:
    """The part of a scaler's state that changes in training."""
    state = {} if scaler is None else scaler.state_dict()
    return {name: state[name] for name in ("scale", "_growth_tracker") if name in state}


def on_starting_cuda(instead: Callable[[], None]) -> None:
    torch.cuda._lazy_init = instead


def tcp_store(port: int, listening_socket: int) -> Any:
    """A server on a socket that is bound already. Left to itself, it listens on every interface."""
    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listening_socket
    )


def fork_workers_by_default() -> None:
    """Replaces Python 3.14's default start method by fork.

    That default imports `__main__` anew, but a rank has only been sent parts of it.
    """
    context: Any = multiprocessing.context._default_context
    if context._default_context.get_start_method() == "forkserver":
        context._default_context = multiprocessing.get_context("fork")


def work_of(process: Any) -> Any:
    """The target of a `multiprocessing.Process`, or the class of one that has its own `run`."""
    return process._target or type(process)


def mark_as_ended(process: Any, on_join: Callable[[], int]) -> None:
    """Makes a process that was never started look finished. `on_join` gives its exit code."""
    process._popen = SimpleNamespace(
        pid=None,
        returncode=0,
        poll=lambda *flags: 0,
        wait=lambda timeout=None: on_join(),
        terminate=lambda: None,
        kill=lambda: None,
        close=lambda: None,
    )
    process._sentinel = None
