"""Carries values between processes, with their tensors as handles.

A `Message` is a pickle and one `TensorHandle` for each tensor in it. Small tensors are inline, and
large ones lie in shared memory, where the ranks' equal tensors are one file.
"""

from __future__ import annotations

import ctypes
import hashlib
import io
import pickle
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from gradparity._launch.pickling import CodePickler, CodeUnpickler
from gradparity._launch.processes import decode, encode, is_full

LARGE_TENSOR = 1 << 18
# NCCL and DataLoader workers need shared memory too, and crash without it.
_SPARED_SHARED_MEMORY = 32 << 20

Restore = Callable[[torch.Tensor, tuple[int, ...], bool], torch.Tensor]
"""`restore(tensor, strides, requires_grad)`: what stands in the unpacked value for a tensor."""


@dataclass(frozen=True)
class Packed:
    """A pickle, and the live tensors that it refers to by position."""

    skeleton: bytes
    tensors: list[torch.Tensor]


class TensorHandle(NamedTuple):
    """Says where the bytes of one contiguous tensor are."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    key: str | None
    """Of a large tensor: names its file in shared memory, and is the same for equal ones."""
    data: Any
    """The bytes, if they are inline. Otherwise the file has them, or a handle with the same key."""


class Message(NamedTuple):
    """A value, ready for a channel. Its inline handles may be views of live tensors."""

    skeleton: bytes
    handles: list[TensorHandle]
    nbytes: int


def to_message(
    packed: Packed, shared: Path | None = None, round_: int = 0, has_peers: bool = True
) -> Message:
    """`shared` is the run's folder in shared memory, if it has one.

    Without peers that may send equal tensors in the same round, the content is not hashed.
    """
    keys = (None if has_peers else uuid.uuid4().hex for _ in packed.tensors)
    handles = [
        _handle(_on_host(tensor), shared, round_, key)
        for tensor, key in zip(packed.tensors, keys, strict=True)
    ]
    nbytes = len(packed.skeleton) + sum(tensor.nbytes for tensor in packed.tensors)
    return Message(packed.skeleton, handles, nbytes)


def open_messages(messages: Sequence[Message], shared: Path | None = None) -> list[Packed]:
    """Opens one round's messages, once every rank's has arrived, and removes their files."""
    keyed = [handle for message in messages for handle in message.handles if handle.key]
    large = {handle.key: _from_data(handle) for handle in keyed if handle.data is not None}
    if shared is not None:
        for key, handle in {str(handle.key): handle for handle in keyed}.items():
            if key not in large:
                large[key] = _from_file(handle, shared / key)
            (shared / key).unlink(missing_ok=True)
    return [
        Packed(skeleton, [large[h.key] if h.key else _from_data(h) for h in handles])
        for skeleton, handles, _ in messages
    ]


def seal(value: object, *, same_program: bool = False) -> Message:
    """A message with all its tensors inline."""
    return to_message(pack(value, same_program=same_program))


def unseal(message: Message, restore: Restore = lambda tensor, *_: tensor) -> Any:
    return unpack(open_messages([message])[0], restore)


def to_bytes(value: object) -> bytes:
    return b"".join(encode(value))


def from_bytes(data: bytes) -> Any:
    file = io.BytesIO(data)
    return decode(lambda size: bytearray(file.read(size)))


def pack(value: object, *, same_program: bool = False) -> Packed:
    """The result holds `value`'s live tensors.

    `same_program` says that the receiver runs the sender's script, and so has its classes.
    """
    file = io.BytesIO()
    packer = _Packer(file, same_program)
    packer.dump(value)
    return Packed(file.getvalue(), packer.tensors)


def code_in(value: object) -> list[object]:
    """The classes, functions and modules that its pickle names."""
    packer = _Packer(io.BytesIO(), same_program=False)
    packer.dump(value)
    return packer.code


def unpack(packed: Packed, restore: Restore = lambda tensor, *_: tensor) -> Any:
    return _Unpacker(packed, restore).load()


def as_copy(tensor: torch.Tensor, strides: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    return tensor.clone()


def as_original(
    tensor: torch.Tensor, strides: tuple[int, ...], requires_grad: bool
) -> torch.Tensor:
    """A copy with the original's memory format, which decides the kernels that a batch meets."""
    original = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
    return torch.empty_like(original, device="cpu").copy_(tensor).requires_grad_(requires_grad)


def _tensor_at(index: int, strides: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    raise pickle.UnpicklingError("A skeleton can only be read by unpack().")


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


class _Unpacker(CodeUnpickler):
    def __init__(self, packed: Packed, restore: Restore) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self._tensors = packed.tensors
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


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous CPU tensor with the same values: `tensor` itself where it is one."""
    tensor = tensor.detach()
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} cannot be sent, since its storage has been "
            "freed, as FSDP does when it reshards. Clone it while it is unsharded."
        )
    if not tensor.is_cpu and not tensor.is_contiguous():
        # cpu() would first make a contiguous copy on the device, and so raise its peak memory.
        tensor = tensor.as_strided((span,), (1,)).cpu().as_strided(tensor.shape, tensor.stride())
    return tensor.cpu().resolve_conj().resolve_neg().contiguous()


def _bytes_of(tensor: torch.Tensor) -> Any:
    """A view of a contiguous CPU tensor's memory, for any dtype and without NumPy."""
    view = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    view.owner = tensor  # type: ignore[attr-defined]
    return view


def _handle(
    tensor: torch.Tensor, shared: Path | None, round_: int, key: str | None
) -> TensorHandle:
    dtype, shape = tensor.dtype, tuple(tensor.shape)
    if tensor.nbytes == 0:
        return TensorHandle(dtype, shape, None, b"")
    data = _bytes_of(tensor)
    if tensor.nbytes < LARGE_TENSOR:
        return TensorHandle(dtype, shape, None, pickle.PickleBuffer(data))
    if key is None:
        digest = hashlib.sha256(f"{dtype}{shape}".encode())
        digest.update(data)
        key = f"{round_}-{digest.hexdigest()}"
    if shared is not None and _write_shared(shared / key, data):
        return TensorHandle(dtype, shape, key, None)
    return TensorHandle(dtype, shape, key, pickle.PickleBuffer(data))


def _write_shared(path: Path, data: Any) -> bool:
    """Whether the caller will get `data` without this rank sending it.

    Whoever creates the file answers for its content: if that does not fit, the file stays empty
    and its creator sends the content inline.
    """
    try:
        with path.open("xb", buffering=0) as file:
            rest = memoryview(data)
            if is_full(path.parent, rest.nbytes + _SPARED_SHARED_MEMORY):
                return False
            while rest:
                rest = rest[file.write(rest) :]
    except FileExistsError:
        return True
    except OSError:
        return False
    return True


def _from_data(handle: TensorHandle) -> torch.Tensor:
    if not handle.data:
        return torch.empty(handle.shape, dtype=handle.dtype, device="cpu")
    return torch.frombuffer(handle.data, dtype=handle.dtype).view(handle.shape)


def _from_file(handle: TensorHandle, path: Path) -> torch.Tensor:
    # Unlike mmap, this keeps no descriptor open, and a model can have thousands of tensors.
    count = torch.Size(handle.shape).numel()
    flat = torch.from_file(str(path), shared=False, size=count, dtype=handle.dtype, device="cpu")
    return flat.view(handle.shape)
