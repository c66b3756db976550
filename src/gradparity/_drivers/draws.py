"""Watches torch's random functions outside a program's models, and what is made of their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradparity._compat import uncompiled
from gradparity._drivers import compat
from gradparity._drivers.marks import Flow, flow_of
from gradparity._record.stack import script_line
from gradparity._shards.digests import digest
from gradparity._sources import Draw, DrawId

# Their whole numbers are a size, and the other functions' are bounds or counts.
_BY_SIZE = (torch.rand, torch.randn)
_OF_ANY_SIZE = (*_BY_SIZE, torch.randint)
_LIKE = (torch.rand_like, torch.randn_like, torch.randint_like)
_FROM_TENSORS = (torch.bernoulli, torch.multinomial, torch.normal, torch.poisson)
_METHODS = (Tensor.bernoulli, Tensor.multinomial)
_IN_PLACE = tuple(
    getattr(Tensor, f"{name}_")
    for name in ("normal", "uniform", "bernoulli", "random", "exponential", "log_normal")
)
_BY_ROW = frozenset((*_OF_ANY_SIZE, *_LIKE, *_FROM_TENSORS, *_METHODS, *_IN_PLACE))
_WITHOUT_ROWS = ("randperm", "cauchy_", "geometric_")
_NOT_ITS_KIND = ("generator", "device", "size", "out", "pin_memory")


class DrawListener(Protocol):
    device: torch.device

    def follows_values(self) -> bool:
        """Whether it wants `on_function`."""

    def on_function(self, flow: Flow, id_: DrawId | None) -> None:
        """After each of torch's functions. Only one that draws has an `id_`."""

    def on_draw(
        self, make: Callable[[], tuple[Any, DrawId, Draw | None]], has_any_size: bool
    ) -> Any:
        """Returns what the program gets. `make` gives torch's result, and any rows of it."""


class Draws(TorchFunctionMode):
    def __init__(self, listener: DrawListener) -> None:
        super().__init__()
        self._listener = listener

    @compat.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if _draws(func):
            return self._draw(func, args, kwargs)
        result = func(*args, **kwargs)
        self._follow(func, args, kwargs, result, None)
        return result

    @uncompiled
    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any, id_: DrawId | None) -> None:
        if self._listener.follows_values():
            flow = flow_of(func, args, kwargs, result, is_draw=id_ is not None)
            self._listener.on_function(flow, id_)

    @uncompiled
    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        def make() -> tuple[Any, DrawId, Draw | None]:
            generator = kwargs.get("generator")
            states = _states(generator, self._listener.device)
            result = func(*args, **kwargs)
            state = states[-1 if getattr(result, "is_cuda", False) else 0]
            id_ = DrawId(digest(state), generator is None or generator is torch.default_generator)
            self._follow(func, args, kwargs, result, id_)
            return result, id_, _by_row(func, args, kwargs, result, id_)

        if compat.is_transforming():
            return func(*args, **kwargs)
        return self._listener.on_draw(make, func in _OF_ANY_SIZE)


def _draws(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if getattr(func, "__module__", None) == "torch.nn.init":
        return name != "constant_"
    return name in _WITHOUT_ROWS or (name != "__get__" and func in _BY_ROW)


def _states(generator: torch.Generator | None, device: torch.device) -> Sequence[Tensor]:
    if generator is not None:
        return [generator.get_state()]
    if device.type == "cuda":
        return [torch.get_rng_state(), torch.cuda.get_rng_state(device)]
    return [torch.get_rng_state()]


def _by_row(func: Any, args: Any, kwargs: Any, result: Any, id_: DrawId) -> Draw | None:
    """The draw in a form that can be handed over row by row, or `None` if it has no rows."""
    if func not in _BY_ROW or type(result) is not Tensor or not compat.is_ordinary(result):
        return None
    if not result.dim() or not result.numel():
        return None
    arguments = [*args, *(value for key, value in kwargs.items() if key not in _NOT_ITS_KIND)]
    if func in _LIKE or func in _IN_PLACE:
        arguments = arguments[1:]
    given = [argument.detach() for argument in arguments if isinstance(argument, Tensor)]
    if not all(compat.is_ordinary(tensor) and tensor.dim() for tensor in given):
        return None
    numbers = () if func in _BY_SIZE else tuple(a for a in arguments if isinstance(a, int | float))
    # An evaluation often draws at the same line, and on one rank only.
    place = script_line(), torch.is_grad_enabled()
    kind = *place, func.__name__, result.dtype, tuple(result.shape[1:]), numbers
    return Draw(kind, id_, result.detach(), given)
