"""The places where the watcher stands inside torch.

Nothing here is undone: a process that is watched runs one program, and is then killed.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradparity._compat import Function, is_instance, require, uncompiled

Around = Callable[[nn.Module, Any, Any, Any], Any]
"""`around(module, args, kwargs, function)`, which calls `function(module, *args, **kwargs)`."""
Clip = Callable[[list[Tensor], Callable[[], Any]], Any]
"""`clip(parameters, do_it)`."""

_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)
_DROPOUT_POSITION_IN_ATTENTION = 4
_OWN_PACKAGE = __name__.partition(".")[0]


def around_module_calls(is_watched: Callable[[], bool], around: Around) -> Around:
    """Sends each outermost call to `around`. Returns what does the same for any other function.

    The hook takes itself out for the length of that call. So inner modules cost nothing, and
    `torch.compile` traces and guards on torch as it is.
    """
    modules: Any = nn.Module
    original = modules.__call__

    def as_outermost(module: nn.Module, args: Any, kwargs: Any, function: Any) -> Any:
        modules.__call__ = original
        try:
            return around(module, args, kwargs, function)
        finally:
            modules.__call__ = call

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_watched():
            return original(module, *args, **kwargs)
        return as_outermost(module, args, kwargs, original)

    for hook in (call, as_outermost):
        never_a_frame(hook)
    modules.__call__ = call
    return as_outermost


def never_a_frame(function: Function) -> Function:
    """Dynamo does not compile it by itself, and yet breaks no graph where it traces into it."""
    vars(uncompiled(function, callees=False)).pop("_torchdynamo_disable", None)
    return function


def around_lightnings_step(as_outermost: Around) -> None:
    """On several ranks Lightning calls the whole module with the batch, and on one only its parts.

    Its training step is the same on both, so that counts as the call.
    """

    def wrapper(training_step: Any) -> Any:
        def watched(strategy: Any, *args: Any, **kwargs: Any) -> Any:
            def step(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                return training_step(strategy, *args, **kwargs)

            module = strategy.lightning_module
            if not module.automatic_optimization:  # Then it holds whole updates.
                return step(module, *args, **kwargs)
            return as_outermost(module, args, kwargs, step)

        return watched

    for package in ("lightning.pytorch", "pytorch_lightning"):
        if strategy := getattr(sys.modules.get(f"{package}.strategies"), "Strategy", None):
            wrap(strategy, "training_step", wrapper)


def around_optimizer_steps(before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Hooks every optimizer, inside the program's own hooks, which may change what it sees."""

    @uncompiled
    def add_hooks(optimizer: Any, *arguments: Any) -> None:
        for hooks, hook, is_last in (
            (optimizer._optimizer_step_pre_hooks, before, True),
            (optimizer._optimizer_step_post_hooks, after, False),
        ):
            hooks[_OWN_PACKAGE] = hook
            hooks.move_to_end(_OWN_PACKAGE, last=is_last)

    register_optimizer_step_pre_hook(add_hooks)


def blank_copy(optimizer: Any) -> Any:
    """With its settings, but without its hooks or the `step` that a scheduler has bound to it."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    return twin


def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrapper(require(owner, name)))


def replace_everywhere(replacements: Mapping[Any, Any]) -> None:
    """Also where a module has taken a function by `from ... import`, under any name."""
    by_id = {id(original): new for original, new in replacements.items()}
    for name, module in sys.modules.copy().items():
        is_torchs = name.partition(".")[0] == "torch"
        if (is_torchs and not name.startswith("torch.nn")) or name.startswith(_OWN_PACKAGE):
            continue
        namespace = getattr(module, "__dict__", {})
        if not by_id.keys().isdisjoint(map(id, namespace.values())):
            namespace.update({k: by_id[id(v)] for k, v in namespace.items() if id(v) in by_id})


def clipping_replacements(clip: Clip) -> dict[Any, Any]:
    """For the helper behind `clip_grad_norm_`, which is public as `clip_grads_with_norm_`."""
    original = require(torch.nn.utils, "clip_grad._clip_grads_with_norm_")

    @uncompiled
    def clip_grads_with_norm_(parameters: Tensor | Iterable[Tensor], *args: Any, **kw: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        return clip(listed, lambda: original(listed, *args, **kw))

    return {original: clip_grads_with_norm_}


def around_fsdp1_clipping(clip: Clip) -> bool:
    """Whether FSDP1, which clips by itself, has been imported."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if fsdp is None:
        return False
    original = fsdp.clip_grad_norm_

    def clip_grad_norm_(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return clip(list(model.parameters()), lambda: original(model, *args, **kwargs))

    fsdp.clip_grad_norm_ = clip_grad_norm_
    return True


def unscale(scaler: GradScaler, optimizer: Any) -> list[Tensor]:
    """Unscales now what `step` would. Returns the flags by which it decides to skip the update."""
    state = scaler._per_optimizer_states[id(optimizer)]
    if state["stage"] is OptState.READY:
        scaler.unscale_(optimizer)
    return list(state["found_inf_per_device"].values())


class Dropout:
    """Turns dropout off, and remembers that the program has some."""

    was_used = False

    @classmethod
    def replacements(cls) -> dict[Any, Any]:
        # Not named like the originals, under which a compiled graph could call or cache them.
        attention = F.scaled_dot_product_attention

        def note_use() -> bool:
            cls.was_used = True
            return True

        torch.compiler.assume_constant_result(note_use)  # Run while tracing, and not in the graph.

        def no_dropout(
            input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
        ) -> Tensor:
            if training and p:
                note_use()
            return input

        def attention_without_dropout(*args: Any, **kwargs: Any) -> Tensor:
            at = _DROPOUT_POSITION_IN_ATTENTION
            if len(args) > at:
                kwargs["dropout_p"] = args[at]
                kwargs.update(zip(["is_causal"], args[at + 1 :], strict=False))
            if kwargs.pop("dropout_p", 0.0):
                note_use()
            return attention(*args[:at], **kwargs)

        # TorchScript cannot compile it. With the original, the check refuses and says why.
        dropout = F.dropout
        vars(no_dropout)["__prepare_scriptable__"] = lambda: dropout
        found = {getattr(F, name): no_dropout for name in _DROPOUTS}
        return {**found, attention: attention_without_dropout}

    @classmethod
    def turn_off_in(cls, model: nn.Module) -> None:
        """Recurrent layers drop inside their kernel."""
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and module.dropout:
                module.dropout, cls.was_used = 0.0, True


def local_batch_norms(model: nn.Module) -> list[nn.Module]:
    """The layers that normalise by the statistics of one process's batch."""
    return [
        module
        for module in model.modules()
        if isinstance(module, _BatchNorm)
        and not isinstance(module, nn.SyncBatchNorm)
        and (module.training or module.running_mean is None)
    ]


def freeze_batch_norm() -> None:
    """From here on they normalise by their running statistics, which stay as they are."""

    def forward(norm: Any, input: Tensor) -> Tensor:
        mean, variance = norm.running_mean, norm.running_var
        if mean is None:
            mean, variance = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
        elif norm.training:
            norm.num_batches_tracked.add_(1)  # so that a restart that loses the buffers shows
        return F.batch_norm(input, mean, variance, norm.weight, norm.bias, False, 0.0, norm.eps)

    _BatchNorm.forward = forward  # type: ignore[method-assign, assignment]


def autocast_dtype(context: Any) -> torch.dtype | None:
    return context.fast_dtype if context._enabled else None


def mixed_precision_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Those in which FSDP runs the model, or keeps its gradients for a while."""
    policies: list[Any] = []
    for module in model.modules():
        if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            policies.append(module._get_fsdp_state()._mp_policy)  # type: ignore[operator]
        elif is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            policies.append(module.mixed_precision)
    return {dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype) if dtype}


def uses_tf32() -> bool:
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return any(switch.fp32_precision == "tf32" for switch in switches)


def holder_of(tensors: Mapping[str, Tensor]) -> nn.Module:
    """A module with these as its parameters, whatever their type and their names."""
    holder = nn.Module()
    holder._parameters.update(tensors)  # type: ignore[arg-type]
    return holder


def drop_gathered_weights(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2's root would go on using the weights of before."""
    for module in model.modules():
        if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            if state._is_root is not None:
                module.reshard()  # type: ignore[operator]


def tcp_store(port: int, listening_socket: int) -> Any:
    """A server on a socket that is bound already. Left to itself, it listens on every interface."""
    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listening_socket
    )
