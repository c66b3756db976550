"""Hands a rank's tensors to the caller without leaving the GPU, by CUDA IPC.

The caller allocates a block, and the rank maps it just long enough to copy into it. So a block
outlives a rank that is killed, and needs no count of references across processes. torch's own
sharing would leave its counters in shared memory after a kill, does not work everywhere with
expandable segments, and would show in the memory that a rank records.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

# In sizes of one round of tensors: up to 4 in transit, 4 more for the ranks' gradients, optimizer
# state and temporaries, and 6 more for the reference's.
_ROUNDS_OF_ROOM = 14
_ALLOW_PEERS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class Blocks:
    """The caller's side, for one program."""

    def __init__(self, device: torch.device, world_size: int) -> None:
        self._device = device
        self._world_size = world_size
        self._room: int | None = None
        self._is_tight = False

    def allocate(self, size: int) -> tuple[Tensor, bytes] | None:
        """A block of bytes and its handle; `None` if the host must carry them."""
        if (driver := _driver()) is None:
            return None
        with suppress(RuntimeError), torch.cuda.device(self._device):
            free = torch.cuda.mem_get_info()[0]  # This also gives the thread its context.
            if self._room is None:
                self._room = free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if size * self._world_size * _ROUNDS_OF_ROOM > self._room:
                self._is_tight = True
                return None
            address = ctypes.c_uint64()
            handle = _Handle()
            if driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
                return None
            memory = _Memory(address, size, self._device)
            if driver.cuIpcGetMemHandle(ctypes.byref(handle), address):
                return None
            return torch.as_tensor(memory, device=self._device), bytes(handle)
        return None  # The GPU is in a state that the reference will report.

    def make_room(self) -> None:
        """Before the ranks go on: where room is short, they need what the reference has cached."""
        if self._is_tight:
            torch.cuda.empty_cache()


class _Memory:
    """Lives as long as any tensor that views it."""

    def __init__(self, address: ctypes.c_uint64, size: int, device: torch.device) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }
        weakref.finalize(self, _free, address, device).atexit = False


def _free(address: ctypes.c_uint64, device: torch.device) -> None:
    if torch.cuda.is_initialized():  # which it is not in a fork
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            _driver().cuMemFree_v2(address)


def fill(handle: bytes, tensors: Sequence[tuple[int, Tensor]]) -> bool:
    """On a rank: copies contiguous tensors to their offsets. False if it cannot reach the block."""
    return _copy(handle, tensors, into_block=True)


def read(handle: bytes, size: int, device: torch.device) -> Tensor:
    """In a program's reference: a copy of a block, which the caller is then free to release."""
    copy = torch.empty(size, dtype=torch.uint8, device=device)
    if not _copy(handle, [(0, copy)], into_block=False):
        raise RuntimeError("The reference cannot reach the ranks' tensors by CUDA IPC.")
    return copy


def _copy(handle: bytes, tensors: Sequence[tuple[int, Tensor]], into_block: bool) -> bool:
    driver = _driver()
    address = ctypes.c_uint64()
    stream = torch.cuda.current_stream()
    # As a copy to the host would, this waits for the current stream and for no other.
    stream.synchronize()
    known = _Handle.from_buffer_copy(handle)
    if driver.cuIpcOpenMemHandle_v2(ctypes.byref(address), known, _ALLOW_PEERS):
        return False
    try:
        for offset, tensor in tensors:
            ends = ctypes.c_uint64(address.value + offset), ctypes.c_uint64(tensor.data_ptr())
            target, source = ends if into_block else reversed(ends)
            size = ctypes.c_size_t(tensor.nbytes)
            if driver.cuMemcpyAsync(target, source, size, ctypes.c_void_p(stream.cuda_stream)):
                return False
        return True
    finally:
        stream.synchronize()
        driver.cuIpcCloseMemHandle(address)


@cache
def _driver() -> Any:
    """NVIDIA's driver, whose functions return 0 for success. `None` on ROCm."""
    try:
        return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None
    except OSError:
        return None
