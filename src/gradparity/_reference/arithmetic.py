"""Runs the reference in another precision, or with its inputs perturbed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._nested import map_tensors, tensors_in
from gradparity._reference.compat import ShiftedLogSoftmax, tf32
from gradparity._shards.compat import cloned, in_dtype, memory_of, set_data
from gradparity._shards.plain import PlainModel
from gradparity._tolerance.compare import eps
from gradparity._tolerance.noise import Perturbation


@dataclass(frozen=True)
class Arithmetic:
    """How a pass rounds. `None` leaves that part as the model has it."""

    param_dtype: torch.dtype | None = None
    keep: frozenset[str] = frozenset()
    """Parameters that `param_dtype` spares."""
    reduce_dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    tf32: bool | None = None
    units: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    """The ranks' FSDP units, each with the dtype that it casts its inputs to."""
    shifts_log_softmax: bool = False
    perturbation: Perturbation | None = None
    """Of the weights, by `unit` or their dtype's own."""
    unit: float = 0.0

    @contextmanager
    def applied(self, plain: PlainModel) -> Iterator[None]:
        with ExitStack() as stack:
            if self.tf32 is not None:
                stack.enter_context(tf32(self.tf32))
            cast = _castable(plain, self.keep) if self.param_dtype is not None else {}
            move = mover(self.perturbation, self.unit) if self.perturbation else None
            if move is not None:
                # One that is cast is moved on the way to its working copy, which saves a copy.
                in_place = {}
                for name, param in plain.params.items():
                    if name not in cast:
                        for index, part in enumerate(_movable(param)):
                            in_place[f"{name} {index}"] = part
                stack.enter_context(restoring(in_place))
                for values in in_place.values():
                    move(values)
            if self.param_dtype is not None:
                stack.enter_context(cast_params(plain, self.param_dtype, self.keep, move))
            for module, name in plain.module_names.items():
                if hook := self._entry_hook(name, module is plain.model):
                    register = module.register_forward_pre_hook
                    stack.enter_context(register(hook, with_kwargs=True, prepend=True))
            yield

    @contextmanager
    def forward(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            if self.autocast is not None:
                stack.enter_context(torch.autocast(device.type, self.autocast))
            if self.shifts_log_softmax:
                stack.enter_context(ShiftedLogSoftmax())
            yield

    def for_summing(self, grad: Tensor) -> Tensor:
        """Widens a working copy's gradient to fp32, unless it is reduced in half precision."""
        is_wide = self.reduce_dtype is None or self.reduce_dtype.itemsize != 2
        if self.param_dtype is not None and is_wide:
            return grad.to(torch.promote_types(grad.dtype, torch.float32))
        return grad

    def _entry_hook(self, name: str, is_root: bool) -> Callable[..., Any] | None:
        if is_root and self.param_dtype is not None:
            keeps_inputs = name in self.units and self.units[name] is None
            return None if keeps_inputs else partial(_enter_unit, self.param_dtype)
        if name not in self.units or is_root:
            return None
        dtype = self.param_dtype if self.units[name] == self.param_dtype else None
        return partial(_enter_unit, dtype)


def _enter_unit(dtype: torch.dtype | None, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Does to a unit's inputs what FSDP does, as far as that changes the rounding."""

    def is_cast(tensor: Tensor) -> bool:
        return dtype is not None and tensor.is_floating_point() and tensor.dtype != dtype

    def entered(tensor: Tensor) -> Tensor:
        if is_cast(tensor):
            return tensor.to(dtype)
        # The gradients from inside a unit are summed before those from outside join them.
        return tensor.view_as(tensor) if tensor.requires_grad and not tensor.is_sparse else tensor

    def argument(value: Any) -> Any:
        # FSDP copies containers, and so loses what a layer writes to one. We must not.
        is_safe = isinstance(value, Tensor | tuple) or any(map(is_cast, tensors_in(value)))
        return map_tensors(entered, value) if is_safe else value

    return tuple(map(argument, args)), {key: argument(value) for key, value in kwargs.items()}


@contextmanager
def cast_params(
    plain: PlainModel,
    dtype: torch.dtype,
    keep: Collection[str] = (),
    move: Callable[[Tensor], None] | None = None,
) -> Iterator[None]:
    """Swaps in working copies. Unlike a functional call, this holds for recomputation too."""
    params = list(_castable(plain, keep).values())
    masters = [(param.data, param.grad, grad_dtype(param)) for param in params]
    try:
        for param in params:
            data = param.data
            if move is not None:
                data = cloned(data)
                for part in _movable(data):
                    move(part)
            data = in_dtype(data, dtype)
            _swap(param, data, None if grad_dtype(param) is None else data.dtype)
        yield
    finally:
        for param, (data, grad, kind) in zip(params, masters, strict=True):
            _swap(param, data, kind)
            param.grad = grad


def _castable(plain: PlainModel, keep: Collection[str]) -> dict[str, nn.Parameter]:
    return {
        name: param
        for name, param in plain.params.items()
        if name not in keep and param.is_floating_point()
    }


def _movable(param: Tensor) -> list[Tensor]:
    """The memory that a perturbation moves. Of a quantized weight, the scales and not the codes."""
    return [part for part in memory_of(param) if part.itemsize > 1]


def grad_dtype(param: Any) -> torch.dtype | None:
    """The dtype that the parameter's gradient must have, or `None` if it may have any."""
    kind: torch.dtype | None = param.grad_dtype
    return kind


def _swap(param: Any, data: Tensor, kind: torch.dtype | None) -> None:
    param.grad = None
    set_data(param, data)
    if grad_dtype(param) != kind:
        param.grad_dtype = kind


class Mean:
    """The mean of the ranks' gradients, summed as a collective in `dtype` would sum them."""

    def __init__(self, count: int, dtype: torch.dtype | None) -> None:
        self._count = count
        self._dtype = dtype
        self._dtypes: dict[str, torch.dtype] = {}
        self._is_float8 = dtype is not None and dtype.itemsize == 1
        self._totals: dict[str, Tensor] = {}

    def add(self, name: str, grad: Tensor) -> None:
        """May keep and change `grad`."""
        share = self._on_wire(grad)
        self._dtypes[name] = grad.dtype
        if name in self._totals:
            self._totals[name] += share
        else:
            self._totals[name] = share

    def result(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: self._finish(self._totals[name]).to(grad_dtype(param) or self._dtypes[name])
            for name, param in params.items()
            if name in self._totals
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
    """How far to perturb a value that is kept in the coarsest of `dtypes`, relative to its size."""
    coarsest = max(map(eps, dtypes), default=0.0)
    # Rounding moves a value by up to half an epsilon. In fp32 a whole one is taken, which also
    # stands for the many roundings that a sum in another order changes.
    return coarsest / 2 if coarsest > eps(torch.float32) else coarsest


def perturb(tensors: Iterable[Tensor], perturbation: Perturbation, unit: float = 0.0) -> None:
    """Moves each element in place, by up to the strength times `unit` or its dtype's own unit."""
    move = mover(perturbation, unit)
    for tensor in tensors:
        move(tensor)


def mover(perturbation: Perturbation, unit: float) -> Callable[[Tensor], None]:
    """`perturb`, for tensors that come one by one."""
    generators: dict[torch.device, torch.Generator] = {}

    def move(tensor: Tensor) -> None:
        if tensor.is_floating_point() or tensor.is_complex():
            device = tensor.device
            if device not in generators:
                generators[device] = torch.Generator(device).manual_seed(perturbation.seed)
            reach = perturbation.strength * max(unit, rounding_unit(tensor.dtype))
            change = torch.empty(tensor.shape, dtype=torch.float32, device=device)
            change.uniform_(-1, 1, generator=generators[device])
            tensor.addcmul_(tensor, change, value=reach)

    return move


@contextmanager
def restoring(values: Mapping[str, Tensor]) -> Iterator[None]:
    """Undoes whatever the block writes to these tensors."""
    saved = {name: value.clone() for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in values.items():
            value.copy_(saved[name])
