"""Carries values between processes, with their tensors as handles.

A `Message` is a pickle and one `TensorHandle` for each tensor in it. Small tensors are inline, and
large ones lie in shared memory, where the ranks' equal tensors are one file, or in a block on the
receiver's GPU.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from gradparity._launch import cuda_ipc
from gradparity._launch.pickling import CodePickler, CodeUnpickler
from gradparity._launch.processes import decode, encode, is_full
from gradparity._shards.digests import bytes_of

LARGE_TENSOR = 1 << 18
# NCCL and DataLoader workers need shared memory too, and crash without it.
_SPARED_SHARED_MEMORY = 32 << 20

_SAMPLED_BYTES = 1024
_ALIGNMENT = 512

AskForBlock = Callable[[int], bytes | None]
"""Asks the receiver for a block of this size on its GPU, and returns the block's handle."""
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
    """Names its file in shared memory, if it has one."""
    data: Any
    """The bytes, if they are inline."""
    offset: int | None = None
    """Where they are in the message's block, if they stayed on the GPU."""


class Message(NamedTuple):
    """A value, ready for a channel. Its inline handles may be views of live tensors."""

    skeleton: bytes
    handles: list[TensorHandle]
    nbytes: int


def to_message(
    packed: Packed,
    shared: Path | None = None,
    round_: int | None = None,
    reserve: AskForBlock | None = None,
) -> Message:
    """`shared` is the run's folder in shared memory, if it has one.

    Equal tensors that peers send in the same `round_` are one file.
    """
    tensors = [_whole(tensor) for tensor in packed.tensors]
    offsets = _put_in_block(tensors, reserve) if reserve else {}
    on_host = _on_host([tensor for index, tensor in enumerate(tensors) if index not in offsets])
    handles = [
        TensorHandle(tensor.dtype, tuple(tensor.shape), None, None, offsets[index])
        if index in offsets
        else _handle(next(on_host), shared, round_)
        for index, tensor in enumerate(tensors)
    ]
    nbytes = len(packed.skeleton) + sum(tensor.nbytes for tensor in packed.tensors)
    return Message(packed.skeleton, handles, nbytes)


def open_messages(
    messages: Sequence[Message],
    shared: Path | None = None,
    blocks: Sequence[torch.Tensor | None] = (),
) -> list[Packed]:
    """Opens one round's messages, once every rank's has arrived, and removes their files."""
    mapped = {}
    for key, handle in {h.key: h for m in messages for h in m.handles if h.key}.items():
        assert shared is not None
        mapped[key] = _from_file(handle.dtype, handle.shape, shared / key)
        (shared / key).unlink()
    opened: list[Packed] = []
    for message, block in zip_longest(messages, blocks):
        tensors = _from_block(message, block, opened)
        for index, handle in enumerate(message.handles):
            if handle.key:
                tensors[index] = mapped[handle.key]
            elif index not in tensors:
                tensors[index] = _from_data(handle, index, zip(messages, opened, strict=False))
        opened.append(Packed(message.skeleton, [tensors[i] for i in range(len(tensors))]))
    return opened


class Round(NamedTuple):
    """One message of each rank, which the caller passes on unopened to a program's reference."""

    messages: Sequence[Message]
    shared: Path | None
    blocks: Sequence[tuple[bytes, int] | None]
    """The handle and the size of each message's block."""

    def open(self, device: torch.device) -> list[Any]:
        blocks = [None if block is None else cuda_ipc.read(*block, device) for block in self.blocks]
        return [unpack(packed) for packed in open_messages(self.messages, self.shared, blocks)]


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
    if strides == tensor.stride():
        return tensor.clone().requires_grad_(requires_grad)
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
        is_code = isinstance(value, type | FunctionType)
        # Events are made of our own records, which every process has. That saves asking about each.
        is_ours = str((value if is_code else type(value)).__module__).startswith("gradparity.")
        if is_ours and not is_code:
            return NotImplemented
        if is_code and (is_ours or self._same_program) and _has_name(value):
            return NotImplemented
        return super().reducer_override(value)


class _Unpacker(CodeUnpickler):
    def __init__(self, packed: Packed, restore: Restore) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self._tensors = packed.tensors
        self._restore = restore

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("gradparity."):
            return super().find_class(module, name)
        if (found := _find_ours(module, name)) is not _tensor_at:
            return found
        # The memo keeps this function: a reference to self would make a cycle that holds tensors.
        tensors = self._tensors
        restore = self._restore
        return lambda index, *traits: restore(tensors[index], *traits)


@cache
def _find_ours(module: str, name: str) -> Any:
    return attrgetter(name)(import_module(module))


def _has_name(value: type | FunctionType) -> bool:
    found: object = sys.modules.get(value.__module__)
    return (
        reduce(lambda at, name: getattr(at, name, None), value.__qualname__.split("."), found)
        is value
    )


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if (
        tensor.storage_offset() + _span(tensor)
    ) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} cannot be sent, since its storage has been "
            "freed, as FSDP does when it reshards. Clone it while it is unsharded."
        )
    return tensor


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _put_in_block(tensors: Sequence[torch.Tensor], reserve: AskForBlock) -> dict[int, int]:
    """The offset of each tensor that it took, by index."""
    offsets = {}
    size = 0
    for index, tensor in enumerate(tensors):
        is_as_stored = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if tensor.is_cuda and tensor.nbytes >= LARGE_TENSOR and is_as_stored:
            offsets[index] = size
            size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    handle = reserve(size) if size else None
    if handle and cuda_ipc.fill(handle, [(at, tensors[index]) for index, at in offsets.items()]):
        return offsets
    if size:  # Room on the GPU is short, and what this rank has cached is no use while it waits.
        torch.cuda.empty_cache()
    return {}


def _on_host(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Contiguous CPU tensors with the same values: the very ones, where they are that already."""
    # Each wait for a GPU is slow while other processes use it, so small tensors share one.
    small = {
        index: tensor.to("cpu", non_blocking=True)
        for index, tensor in enumerate(tensors)
        if tensor.is_cuda and tensor.nbytes < LARGE_TENSOR and tensor.is_contiguous()
    }
    for device in {tensors[index].device for index in small}:
        torch.cuda.current_stream(device).synchronize()
    for index, tensor in enumerate(tensors):
        tensor = small.get(index, tensor)
        if not tensor.is_cpu and not tensor.is_contiguous():
            # cpu() would first make a contiguous copy on the device, and so raise its peak memory.
            stored = tensor.as_strided((_span(tensor),), (1,)).cpu()
            tensor = stored.as_strided(tensor.shape, tensor.stride())
        yield tensor.cpu().resolve_conj().resolve_neg().contiguous()


def _handle(tensor: torch.Tensor, shared: Path | None, round_: int | None) -> TensorHandle:
    dtype = tensor.dtype
    shape = tuple(tensor.shape)
    if tensor.nbytes == 0:
        return TensorHandle(dtype, shape, None, b"")
    if shared is not None and tensor.nbytes >= LARGE_TENSOR:
        keys = (
            [uuid.uuid4().hex]
            if round_ is None
            else [_likely_key(tensor, round_), uuid.uuid4().hex]
        )
        for key in keys:
            if _is_shared(tensor, shared / key):
                return TensorHandle(dtype, shape, key, None)
    return TensorHandle(dtype, shape, None, pickle.PickleBuffer(bytes_of(tensor)))


def _likely_key(tensor: torch.Tensor, round_: int) -> str:
    """The same for equal tensors, and rarely for others. It reads only a sample."""
    data = tensor.view(-1).view(torch.uint8)
    sample = data[:: len(data) // _SAMPLED_BYTES | 1].contiguous()
    hashed = hashlib.sha256(f"{round_}{tensor.dtype}{tensor.shape}".encode())
    hashed.update(bytes_of(sample))
    return hashed.hexdigest()


def _is_shared(tensor: torch.Tensor, path: Path) -> bool:
    """Whether the file has the tensor's bytes, which the first rank to come writes into it."""
    with suppress(OSError), path.open("ab", buffering=0) as file:
        os.lockf(file.fileno(), os.F_LOCK, 0)
        if size := os.fstat(file.fileno()).st_size:
            is_whole = size == tensor.nbytes
            return is_whole and _has_same_bytes(
                tensor, _from_file(tensor.dtype, tensor.shape, path)
            )
        rest = memoryview(bytes_of(tensor))
        if not is_full(path.parent, rest.nbytes + _SPARED_SHARED_MEMORY):
            with suppress(OSError):
                while rest:
                    rest = rest[file.write(rest) :]
                return True
            file.truncate(0)
    return False


def _from_block(
    message: Message, block: torch.Tensor | None, earlier: Sequence[Packed]
) -> dict[int, torch.Tensor]:
    """By index. Where a peer's block has the same, its tensors serve, and this block is freed."""
    tensors = {}
    for index, (dtype, shape, _, _, offset) in enumerate(message.handles):
        if offset is not None:
            assert block is not None
            size = torch.Size(shape).numel() * dtype.itemsize
            tensors[index] = block[offset : offset + size].view(dtype).view(shape)
    for peer in earlier:
        if len(peer.tensors) == len(message.handles) and all(
            _has_same_bytes(peer.tensors[index], tensor) for index, tensor in tensors.items()
        ):
            return {index: peer.tensors[index] for index in tensors}
    return tensors


def _has_same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    if (left.dtype, left.shape, left.device) != (right.dtype, right.shape, right.device):
        return False
    is_aligned = not (left.nbytes % 8 or left.storage_offset() * left.itemsize % 8)
    words = torch.int64 if is_aligned else torch.uint8
    return torch.equal(left.view(-1).view(words), right.view(-1).view(words))


def _from_data(
    handle: TensorHandle, index: int, earlier: Iterable[tuple[Message, Packed]]
) -> torch.Tensor:
    """One that a peer has sent too is not kept twice, and later needs no comparing."""
    if not handle.data:
        return torch.empty(handle.shape, dtype=handle.dtype, device="cpu")
    for message, opened in earlier:
        if handle in message.handles[index : index + 1]:
            return opened.tensors[index]
    return torch.frombuffer(handle.data, dtype=handle.dtype).view(handle.shape)


def _from_file(dtype: torch.dtype, shape: tuple[int, ...], path: Path) -> torch.Tensor:
    # Unlike mmap, this keeps no descriptor open, and a model can have thousands of tensors.
    count = torch.Size(shape).numel()
    return torch.from_file(str(path), shared=False, size=count, dtype=dtype, device="cpu").view(
        shape
    )
