"""The digests that a report keeps of the ranks' tensors, taken while the check goes on."""

import ctypes
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A smaller tensor is hashed in less time than it takes to hand it to a thread.
_WORTH_A_THREAD = 1 << 18
_STAGED_BYTES = 1 << 23
_MOST_THREADS = 16


class Content(NamedTuple):
    """A tensor's values, without the copy that joining its shards makes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Sequence[Tensor]]
    """Gives tensors that, laid end to end, have its elements in order."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Content":
        return cls(tensor.dtype, tuple(tensor.shape), lambda: [tensor])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def digest(*tensors: Tensor) -> str:
    """128 bits of the SHA-256 of the tensors' dtypes, shapes and bytes."""
    return _digest([Content.of(tensor.cpu()) for tensor in tensors])


def row_digests(tensor: Tensor) -> list[bytes]:
    """A digest of each entry along the first dimension."""
    data = memoryview(bytes_of(tensor.cpu().contiguous())).cast("B")
    size = len(data) // len(tensor)
    return [hashlib.sha256(data[at : at + size]).digest() for at in range(0, len(data), size)]


def start_digests(tensors: Sequence[Sequence[Content]]) -> list[str | Future[str]]:
    """For each entry, the `digest` of its replicas, or "" if it has none.

    Large ones are left to threads, which end when they are done. Until then their tensors must
    not change, and none may still be in the making on the GPU.
    """
    sizes = [sum(content.nbytes for content in replicas) for replicas in tensors]
    large = [index for index, size in enumerate(sizes) if size >= _WORTH_A_THREAD]
    started = {}
    if large:
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        # One tensor cannot be shared out among threads, so the largest must not come last.
        for index in sorted(large, key=lambda index: -sizes[index]):
            started[index] = pool.submit(_digest, tensors[index])
        pool.shutdown(wait=False)
    digests: list[str | Future[str]] = []
    for index, replicas in enumerate(tensors):
        if index in started:
            digests.append(started[index])
        else:
            digests.append(_digest(replicas) if replicas else "")
    return digests


def _digest(contents: Iterable[Content]) -> str:
    hashed = hashlib.sha256()
    for content in contents:
        hashed.update(f"{content.dtype}{content.shape}".encode())
        for piece in content.pieces():
            if not piece.nbytes:
                continue
            for part in _on_host(piece.contiguous()):
                hashed.update(bytes_of(part))
    return hashed.hexdigest()[:32]


def _on_host(tensor: Tensor) -> Iterator[Tensor]:
    """Copies a tensor to the CPU in parts. Each part is overwritten by the next."""
    if tensor.is_cpu or tensor.nbytes < _WORTH_A_THREAD:
        yield tensor.cpu()
        return
    stage = torch.empty(_STAGED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    # On the check's own stream, each copy would wait for the reference's kernels.
    stream = torch.cuda.Stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        for part in tensor.view(-1).view(torch.uint8).split(_STAGED_BYTES):
            yield stage[: len(part)].copy_(part)


def bytes_of(tensor: Tensor) -> Any:
    """A view of a contiguous CPU tensor's memory, for any dtype and without NumPy."""
    view = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    view.owner = tensor  # type: ignore[attr-defined]
    return view
