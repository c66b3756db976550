"""Records each module's output and its gradient, to find where a failure starts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradparity._parity.batches import tensors_in
from gradparity._shards.names import Names
from gradparity._shards.pieces import piece_of
from gradparity._shards.snapshot import Piece


@dataclass
class Trace:
    """Of the first call of each module, by name, in the order in which they came to exist."""

    outputs: dict[str, Piece] = field(default_factory=dict)
    grads: dict[str, Piece] = field(default_factory=dict)
    backward: list[tuple[str, str]] = field(default_factory=list)
    """`("output", module)` and `("param", name)`, as their gradients arrived."""


@contextmanager
def tracing(model: nn.Module, names: Names) -> Iterator[Trace]:
    trace = Trace()
    hooked: set[Any] = set()

    def on_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        first = next((t for t in tensors_in(output) if t.is_floating_point()), None)
        if first is None or name in trace.outputs:
            return
        trace.outputs[name] = _kept(first)
        # A container often returns its last child's output, for which that child answers.
        if first.grad_fn is not None and first.grad_fn not in hooked:
            hooked.add(first.grad_fn)
            first.register_hook(partial(on_grad, name))

    def on_grad(name: str, grad: Tensor | None) -> None:
        if grad is not None and name not in trace.grads:
            trace.grads[name] = _kept(grad)
            trace.backward.append(("output", name))

    with ExitStack() as stack:
        for module, name in names.of_modules(model).items():
            stack.enter_context(module.register_forward_hook(partial(on_output, name)))
        yield trace


@contextmanager
def tracing_params(params: dict[str, nn.Parameter], trace: Trace) -> Iterator[None]:
    with ExitStack() as stack:
        for name, param in params.items():
            if param.requires_grad:
                arrived = partial(_note_arrival, trace, name)
                stack.enter_context(param.register_post_accumulate_grad_hook(arrived))
        yield


def _note_arrival(trace: Trace, name: str, param: Tensor) -> None:
    trace.backward.append(("param", name))


def _kept(tensor: Tensor) -> Piece:
    piece = piece_of(tensor.detach())
    assert piece.data is not None
    return replace(piece, data=piece.data.to("cpu", copy=True))
