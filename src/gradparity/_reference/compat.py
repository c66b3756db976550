"""Private names of torch that a training step needs: scalers, sync flags, autograd's graph."""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from gradparity._compat import is_instance, patched, uncompiled
from gradparity._launch.compat import read_flags, write_flags
from gradparity._shards.compat import is_dtensor, is_fsdp2_module, is_linear, memory_of

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
_REPLICATE = "torch.distributed._composable.replicate"


@contextmanager
def on_unscale(notify: Callable[[], None]) -> Iterator[None]:
    """Calls `notify` whenever any `GradScaler` divides gradients by its scale."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def unscale(*args: Any, **kwargs: Any) -> Any:
            notify()
            return original(*args, **kwargs)

        return unscale

    kinds = [GradScaler]
    with ExitStack() as stack:
        for kind in kinds:  # The list grows, until it has all subclasses.
            kinds += kind.__subclasses__()
            if "_unscale_grads_" in vars(kind):
                stack.enter_context(patched(kind, "_unscale_grads_", wrap))
        yield


@contextmanager
def without_sync(model: nn.Module) -> Iterator[None]:
    """Turns gradient sync off, whichever wrapper does it, and then back to what it was."""
    with ExitStack() as stack:
        for module in _outermost(model, "no_sync"):
            stack.enter_context(module.no_sync())
        for module in _outermost(model, "set_requires_gradient_sync"):
            flags = list(_sync_flags(module))
            for owner, name in flags:
                stack.callback(setattr, owner, name, getattr(owner, name))
            if not flags:  # a wrapper of the user's own, whose flag cannot be read
                stack.callback(module.set_requires_gradient_sync, True)
            module.set_requires_gradient_sync(False)
        yield


def _outermost(module: nn.Module, method: str) -> Iterator[Any]:
    # Asked of the class, since wrappers forward attributes to what they wrap.
    if hasattr(type(module), method):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, method)


def _sync_flags(model: Any) -> Iterator[tuple[object, str]]:
    for module in model.modules():
        if is_instance(module, _REPLICATE, "DDP"):
            yield sys.modules[_REPLICATE].replicate.state(module), "_no_sync"
        elif is_fsdp2_module(module):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            if groups is None:  # torch 2.11 has only one
                groups = [state._fsdp_param_group]
            for group in filter(None, groups):
                yield group, "reduce_grads"
                yield group, "all_reduce_grads"


def write_count(tensor: Tensor) -> int:
    """Rises with each change in place."""
    return tensor._version + sum(part._version for part in memory_of(tensor))


def unfinished_reduction(loss: Any) -> tuple[tuple[int, ...], float] | None:
    """The ranks and the order of the norm or extreme that a DTensor loss has yet to take."""
    if not is_dtensor(loss):
        return None
    partials = [(dim, p) for dim, p in enumerate(loss.placements) if p.is_partial()]
    if len(partials) != 1 or is_linear(partials[0][1]):
        return None
    dim, partial = partials[0]
    extremes = {"max": math.inf, "min": -math.inf}
    order = extremes.get(partial.reduce_op) or getattr(partial, "norm_type", None)
    if order is None:
        return None
    ranks = torch.distributed.get_process_group_ranks(loss.device_mesh.get_group(dim))
    return tuple(ranks), float(order)


def compiled_graphs() -> int:
    """How many graphs this process has compiled, forward or backward."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0
    counters = utils.counters
    return int(counters["stats"]["unique_graphs"] + counters["compiled_autograd"]["captures"])


def set_tf32(enabled: bool) -> None:
    """Turns TF32 on or off for CUDA's matmuls, convolutions and recurrent layers."""
    backends: Any = torch.backends
    # Through the older switches too: their getters raise once the newer ones contradict them.
    backends.cuda.matmul.allow_tf32 = enabled
    backends.cudnn.allow_tf32 = enabled
    for switch in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        switch.fp32_precision = "tf32" if enabled else "ieee"


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    before = read_flags()
    try:
        set_tf32(enabled)
        yield
    finally:
        write_flags(before)


def graph_nodes(loss: Tensor, ends: Container[Any] = ()) -> set[Any]:
    """All that backward will pass through before it comes to one of `ends`."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node not in ends:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return seen


def output_dtypes(node: Any) -> set[torch.dtype]:
    return {metadata.dtype for metadata in node._input_metadata}


class ShiftedLogSoftmax(TorchDispatchMode):
    """Gives each log-softmax the error that one rounding of its sum would.

    That sum is at least 1, so the error is absolute. Near a loss of zero it is all the noise there
    is, and no perturbation of the weights shows it.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._log_softmax.default:
            result -= torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
        return result


def step_hooks(optimizer: Any) -> list[Callable[..., Any]]:
    """The hooks that are registered on this optimizer, to run before and after its step."""
    kinds = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    return [hook for kind in kinds for hook in vars(optimizer).get(kind, {}).values()]


@contextmanager
def before_step(optimizer: Any, notify: Callable[[Any], None]) -> Iterator[None]:
    """Calls `notify(optimizer)` as it steps, if it is one that has torch's hooks."""
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        yield
        return

    def hook(stepping: Any, *arguments: Any) -> None:
        notify(stepping)

    with optimizer.register_step_pre_hook(uncompiled(hook)):
        yield


def before_any_step(notify: Callable[[Any], None]) -> Any:
    """A context in which each optimizer calls `notify(optimizer)` as it steps."""

    def hook(stepping: Any, *arguments: Any) -> None:
        notify(stepping)

    return register_optimizer_step_pre_hook(uncompiled(hook))


@contextmanager
def in_backward_too(mode: Any) -> Iterator[None]:
    """Keeps a function mode on during backward.

    `backward` is a torch function itself, and so would run with the mode taken off.
    """

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with mode:
                return run(*args, **kwargs)

        return in_mode

    with patched(torch.autograd, "_engine_run_backward", wrap):
        yield


def uses_inductor() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.get("inductor", {}).values())


def keeping_versions(tensors: Iterable[Tensor]) -> Any:
    """A context that puts the tensors' version counters back.

    A program's graph may outlive an update, as a GAN's does, and must not notice our writes.
    """
    versioned = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(versioned)


def blank_copy(optimizer: Any) -> Any:
    """Copies an optimizer without its hooks or the `step` that a scheduler has bound to it."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    twin._optimizer_step_pre_hooks = OrderedDict()
    twin._optimizer_step_post_hooks = OrderedDict()
    return twin


def drop_gathered_weights(model: nn.Module) -> None:
    """Reshards FSDP2's units. After a forward with no backward, the root keeps its old weights."""
    for module in model.modules():
        if is_fsdp2_module(module):
            state = module._get_fsdp_state()  # type: ignore[operator]
            if state._is_root is not None:
                module.reshard()  # type: ignore[operator]


def reduce_dtype(model: nn.Module) -> torch.dtype | None:
    """The coarsest dtype in which FSDP sums the model's gradients, if it has a policy."""
    policies: list[Any] = []
    for module in model.modules():
        if is_fsdp2_module(module):
            policies.append(module._get_fsdp_state()._mp_policy)  # type: ignore[operator]
        elif is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            policies.append(module.mixed_precision)
    dtypes = filter(None, (policy.reduce_dtype or policy.param_dtype for policy in policies))
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=None)
