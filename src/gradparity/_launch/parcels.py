"""Splits any value into a pickle and its tensors, so that the tensors can travel as raw bytes."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from types import FunctionType
from typing import Any

import torch
from torch import nn

from gradparity._launch.pickling import CodePickler

Restore = Callable[[torch.Tensor, tuple[int, ...], bool], torch.Tensor]
"""`restore(tensor, strides, requires_grad)`: what stands in the unpacked value for a tensor."""


@dataclass(frozen=True)
class Parcel:
    skeleton: bytes
    tensors: list[torch.Tensor]


def pack(value: object, *, same_program: bool = False) -> Parcel:
    """The parcel holds `value`'s live tensors.

    `same_program` says that the receiver runs the sender's script, and so has its classes.
    """
    file = io.BytesIO()
    packer = _Packer(file, same_program)
    packer.dump(value)
    return Parcel(file.getvalue(), packer.tensors)


def unpack(parcel: Parcel, restore: Restore = lambda tensor, *_: tensor) -> Any:
    return _Unpacker(parcel, restore).load()


def as_copy(tensor: torch.Tensor, strides: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    return tensor.clone()


def as_original(
    tensor: torch.Tensor, strides: tuple[int, ...], requires_grad: bool
) -> torch.Tensor:
    """A copy with the original's memory format, which decides the kernels that a batch meets."""
    original = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
    return torch.empty_like(original, device="cpu").copy_(tensor).requires_grad_(requires_grad)


def _tensor_at(index: int, strides: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    raise pickle.UnpicklingError("A parcel's skeleton can only be read by unpack().")


class _Packer(CodePickler):
    def __init__(self, file: io.BytesIO, same_program: bool) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._same_program = same_program

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, nn.Parameter) and not value.is_meta:
            if value.layout == torch.strided and not (value.is_quantized or value.is_nested):
                self.tensors.append(value)
                return _tensor_at, (len(self.tensors) - 1, value.stride(), value.requires_grad)
            return value.detach().cpu().__reduce_ex__(5)
        if self._same_program and isinstance(value, type | FunctionType) and _has_name(value):
            return NotImplemented
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel, restore: Restore) -> None:
        super().__init__(io.BytesIO(parcel.skeleton))
        self._tensors = parcel.tensors
        self._restore = restore

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _tensor_at.__name__):
            return super().find_class(module, name)
        # The memo keeps this function: a reference to self would make a cycle that holds tensors.
        tensors, restore = self._tensors, self._restore
        return lambda index, *traits: restore(tensors[index], *traits)


def _has_name(value: type | FunctionType) -> bool:
    found: object = sys.modules.get(value.__module__)
    return (
        reduce(lambda at, name: getattr(at, name, None), value.__qualname__.split("."), found)
        is value
    )
