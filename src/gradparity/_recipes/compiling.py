"""Compiles a set-up, and proves in each pass that compiled code ran."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._mesh import Context, call_with_context
from gradparity._options import Setup, as_setup, require_callable
from gradparity._recipes import compat

Forward = bool | type[nn.Module] | tuple[type[nn.Module], ...]


def compiled(
    wrapper: Callable[..., Any],
    *,
    forward: Forward = True,
    compiled_autograd: bool = False,
    backend: str | Callable[..., Any] = "inductor",
    fullgraph: bool = False,
    inductor_options: Mapping[str, Any] | None = None,
) -> Callable[[nn.Module, Context], Setup]:
    """A `dist_wrapper` that applies `wrapper` and compiles the result.

    The check fails with a `WorkerError` if a pass that was meant to be compiled runs no graph.

    Args:
        wrapper: Any `dist_wrapper`, such as `DistributedDataParallel`.
        forward: `True` compiles the wrapped model, and module classes compile each such submodule
            apart. `False` leaves forward eager.
        compiled_autograd: Compiles all of backward with its hooks. DDP and `replicate` then use
            the Python reducer, whose collectives are part of the graph.
        backend: As for `torch.compile`.
        fullgraph: As for `torch.compile`, in forward and in compiled autograd.
        inductor_options: Inductor's settings, as in `torch.compile(options=...)`.
    """
    require_callable("compiled(wrapper=...)", wrapper)
    _check_targets(forward, compiled_autograd)
    compat.graph_compiler(backend, inductor_options)  # A wrong name fails before any rank starts.

    def wrap_and_compile(model: nn.Module, ctx: Context) -> Setup:
        if compiled_autograd:
            compat.use_python_reducer()
        setup = as_setup(call_with_context(wrapper, model, ctx), model)
        _reject_forward_backward(setup)
        compile_graph = compat.graph_compiler(backend, inductor_options)
        forwards = _Compiler("forward", compile_graph, fullgraph)
        backwards = _Compiler("backward", compile_graph, fullgraph)
        run_backward = setup.backward or Tensor.backward

        def backward(loss: Tensor) -> None:
            if forward:
                forwards.require_run()
            if not compiled_autograd:
                run_backward(loss)
                return
            with compat.compiled_autograd(backwards.compile):
                run_backward(loss)
            backwards.require_run()

        model = _compile_forward(setup.model, forward, forwards)
        return replace(setup, model=model, backward=backward)

    return wrap_and_compile


class _Compiler:
    """Notes when its graphs run. A count of compilations would miss a later fall back to eager."""

    def __init__(self, phase: str, compile_graph: Callable[..., Any], fullgraph: bool) -> None:
        self._phase = phase
        self._compile_graph = compile_graph
        self._fullgraph = fullgraph
        self._has_run = False

    def compile(self, target: Any) -> Any:
        return torch.compile(target, backend=self._backend, fullgraph=self._fullgraph)

    def require_run(self) -> None:
        if not self._has_run:
            raise RuntimeError(
                f"This check was meant to compile {self._phase}, but no compiled graph ran in it. "
                "Look for TORCHDYNAMO_DISABLE, torch.compiler.disable, set_stance, a reached "
                "recompile limit, or a model made of torch.nn's classes alone, which dynamo skips "
                "inside DDP. TORCH_LOGS=dynamo shows what was skipped."
            )
        self._has_run = False

    def _backend(self, graph: Any, example_inputs: Any) -> Callable[..., Any]:
        run_graph = self._compile_graph(graph, example_inputs)

        def run(*inputs: Any) -> Any:
            self._has_run = True
            return run_graph(*inputs)

        return run


def _compile_forward(model: nn.Module, forward: Forward, compiler: _Compiler) -> Any:
    if isinstance(forward, bool):
        return compiler.compile(model) if forward else model
    blocks = [module for module in model.modules() if isinstance(module, forward)]
    if not blocks:
        raise ValueError(f"forward={forward} matches no module. Name a class that the model has.")
    for block in blocks:
        # The method alone, so that FSDP's hooks stay outside the graph and cannot break it.
        block.forward = compiler.compile(block.forward)  # type: ignore[method-assign]
    return model


def _check_targets(forward: object, compiled_autograd: bool) -> None:
    kinds = forward if isinstance(forward, tuple) else (forward,)
    are_classes = all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds)
    if not isinstance(forward, bool) and not (kinds and are_classes):
        raise TypeError(f"forward must be True, False or module classes; got {forward!r}.")
    if not forward and not compiled_autograd:
        raise ValueError("forward=False leaves nothing to compile. Add compiled_autograd=True.")


def _reject_forward_backward(setup: Setup) -> None:
    if setup.forward_backward is not None:
        raise ValueError(
            "compiled() cannot see into Setup(forward_backward=...). Use Setup(loss_fn=..., "
            "backward=...) instead, or call torch.compile in your own wrapper."
        )
