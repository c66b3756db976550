"""Runs the reference in another precision, or with its inputs shaken."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._judge.noise import Shake
from gradparity._judge.verdict import eps
from gradparity._parity.batches import map_tensors
from gradparity._parity.compat import tf32
from gradparity._shards.plain import PlainModel


@dataclass(frozen=True)
class Arithmetic:
    """How a pass rounds. `None` leaves that part as the model has it."""

    param_dtype: torch.dtype | None = None
    keep: Collection[str] = ()
    """Parameters that `param_dtype` spares."""
    reduce_dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    tf32: bool | None = None

    @contextmanager
    def applied(self, plain: PlainModel) -> Iterator[None]:
        with ExitStack() as stack:
            if self.tf32 is not None:
                stack.enter_context(tf32(self.tf32))
            if self.param_dtype is not None:
                stack.enter_context(cast_params(plain, self.param_dtype, self.keep))
                cast = self._cast_inputs
                stack.enter_context(plain.model.register_forward_pre_hook(cast, with_kwargs=True))
            yield

    def _cast_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(
            lambda t: t.to(self.param_dtype) if t.is_floating_point() else t, (args, kwargs)
        )


@contextmanager
def cast_params(
    plain: PlainModel, dtype: torch.dtype, keep: Collection[str] = ()
) -> Iterator[None]:
    """Swaps in working copies. Unlike a functional call, this holds for recomputation too."""
    params = [p for name, p in plain.params.items() if name not in keep and p.is_floating_point()]
    masters = [(param.data, param.grad) for param in params]
    try:
        for param in params:
            param.grad, param.data = None, param.data.to(dtype)
        yield
    finally:
        for param, (data, grad) in zip(params, masters, strict=True):
            param.grad = None
            param.data = data
            param.grad = grad


class Mean:
    """The mean of the ranks' gradients, summed as a collective in `dtype` would sum them."""

    def __init__(self, count: int, dtype: torch.dtype | None) -> None:
        self._count, self._dtype = count, dtype
        self._is_float8 = dtype is not None and dtype.itemsize == 1
        self._totals: dict[str, Tensor] = {}

    def add(self, grads: dict[str, Tensor]) -> None:
        """Empties `grads`, and may keep and change its tensors."""
        while grads:
            name, grad = grads.popitem()
            share = self._on_wire(grad)
            if name in self._totals:
                self._totals[name] += share
            else:
                self._totals[name] = share

    def result(self, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            n: self._finish(self._totals[n]).to(t.dtype)
            for n, t in like.items()
            if n in self._totals
        }

    def _on_wire(self, grad: Tensor) -> Tensor:
        if self._dtype is None or grad.is_complex():
            return grad.to(torch.promote_types(grad.dtype, torch.float32))
        if self._is_float8:
            return _through_float8(grad, self._dtype)
        return grad.to(self._dtype).div_(self._count)  # first, or float16 could overflow

    def _finish(self, total: Tensor) -> Tensor:
        if self._dtype is None or total.is_complex():
            return total.div_(self._count)
        return _through_float8(total / self._count, self._dtype) if self._is_float8 else total


def _through_float8(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.numel() or not tensor.any():
        return tensor.float()
    largest = torch.finfo(dtype).max
    step = tensor.abs().max().float() / largest
    return (tensor.float() / step).clamp(-largest, largest).to(dtype).float() * step


def rounding_unit(*dtypes: torch.dtype | None) -> float:
    """How far to shake a value that is kept in the coarsest of `dtypes`, relative to its size."""
    coarsest = max(map(eps, dtypes), default=0.0)
    # Rounding moves a value by up to half an epsilon. In fp32 a whole one is taken, which also
    # stands for the many roundings that a sum in another order changes.
    return coarsest / 2 if coarsest > eps(torch.float32) else coarsest


def shake_in_place(tensors: Mapping[str, Tensor], shake: Shake, unit: float = 0.0) -> None:
    """Moves each element by up to `shake.strength` times `unit`, or its dtype's own unit."""
    generators: dict[torch.device, torch.Generator] = {}
    for tensor in tensors.values():
        if tensor.is_floating_point() or tensor.is_complex():
            if tensor.device not in generators:
                generators[tensor.device] = torch.Generator(tensor.device).manual_seed(shake.seed)
            reach = shake.strength * max(unit, rounding_unit(tensor.dtype))
            nudge = torch.empty(tensor.shape, dtype=torch.float32, device=tensor.device)
            nudge.uniform_(-1, 1, generator=generators[tensor.device])
            tensor.copy_(tensor + tensor * nudge.mul_(reach))


@contextmanager
def restoring(values: Mapping[str, Tensor]) -> Iterator[None]:
    """Undoes whatever the block writes to these tensors."""
    saved = {name: value.clone() for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in values.items():
            value.copy_(saved[name])
