"""A DDP communication hook that averages gradients in 8 bits.

A bucket is cut into one equal chunk for each rank. A chunk travels as a row of uint8: its float8
values, then one float32 scale for each tensor that has elements in it.
"""

# No `from __future__ import annotations` here: DDP compares a hook's annotations with classes.

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradparity._compat import uncompiled
from gradparity._options import require_callable
from gradparity._recipes import compat

FLOAT8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FLOAT8).max
_SCALE_BYTES = torch.float32.itemsize


class Segment(NamedTuple):
    """The elements of one tensor that lie in one chunk."""

    tensor: int
    in_tensor: slice
    in_chunk: slice


class Wire:
    """Where each element and each scale of a bucket lies in the rows."""

    def __init__(self, sizes: Sequence[int], world_size: int) -> None:
        # Whole words, so that the scales behind the values can be viewed as float32.
        words = max(1, -(-sum(sizes) // (world_size * _SCALE_BYTES)))
        self._chunk = words * _SCALE_BYTES
        self.segments: list[list[Segment]] = [[] for _ in range(world_size)]
        start = 0
        for tensor, size in enumerate(sizes):
            self._place(tensor, start, start + size)
            start += size
        self._width = self._chunk + _SCALE_BYTES * max(map(len, self.segments))

    def blank_rows(self, count: int, device: torch.device) -> Tensor:
        return torch.zeros(count, self._width, dtype=torch.uint8, device=device)

    def values(self, rows: Tensor) -> Tensor:
        return rows[..., : self._chunk]

    def scales(self, rows: Tensor) -> Tensor:
        """A view of the scales of one row or of several, in the order of the segments."""
        return rows[..., self._chunk :].view(torch.float32)

    def _place(self, tensor: int, start: int, end: int) -> None:
        at = start
        while at < end:
            chunk, offset = divmod(at, self._chunk)
            count = min(end - at, self._chunk - offset)
            in_tensor = slice(at - start, at - start + count)
            in_chunk = slice(offset, offset + count)
            self.segments[chunk].append(Segment(tensor, in_tensor, in_chunk))
            at += count


@dataclass(frozen=True)
class Fp8HookState:
    """The optional state of `fp8_compress_hook`.

    `on_send(param, payload, scale)` sees each of this rank's gradients as it leaves: `payload` is
    flat uint8, and `payload.view(torch.float8_e4m3fn).float() * scale` is what the others read.
    """

    process_group: dist.ProcessGroup | None = None
    on_send: Callable[[Tensor, Tensor, Tensor], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.process_group, dist.ProcessGroup | None):
            raise TypeError(
                "fp8_compress_hook needs None, DDP's process group, or an Fp8HookState that holds "
                f"that group; got {type(self.process_group).__name__}. For a mesh, pass "
                "mesh.get_group(axis)."
            )
        require_callable("Fp8HookState(on_send=...)", self.on_send, optional=True)


@uncompiled
def fp8_compress_hook(
    state: Fp8HookState | dist.ProcessGroup | None,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    """Averages gradients as float8 with a scale for each tensor, in a quarter of fp32's bytes.

    Register it with `ddp.register_comm_hook(None, fp8_compress_hook)`. If DDP has a process group
    of its own, pass that as the state. All ranks end with the same bits. A gradient that holds
    NaN or infinity on any rank is NaN or infinite as a whole on all of them.
    """
    state = state if isinstance(state, Fp8HookState) else Fp8HookState(state)
    if isinstance(bucket, tuple):
        return _average_one(state, *bucket)
    buffer = bucket.buffer()
    params = bucket.parameters()
    _require_dense_and_real(buffer, *params)
    with _beside_backward(buffer.device):
        _average(state, params, buffer)
        return _finished(buffer)


def _average_one(state: Fp8HookState, grad: Tensor, param: Tensor) -> torch.futures.Future[Tensor]:
    """DDP's Python reducer passes one gradient in place of a bucket, and awaits no future."""
    _require_dense_and_real(grad)
    flat = grad.detach().flatten()
    _average(state, [param], flat)
    return _finished(grad.copy_(flat.view(grad.shape)))


def _average(state: Fp8HookState, params: Sequence[Tensor], flat: Tensor) -> None:
    """Replaces `flat` by its mean over the ranks.

    Each rank averages one chunk in fp32, so a value is rounded twice at any world size.
    Both collectives start from this thread: from a future's callback, those of two buckets could
    start in another order on each rank.
    """
    group = state.process_group
    sizes = [param.numel() for param in params]
    wire = Wire(sizes, dist.get_world_size(group))
    payload, scales = quantize(flat, sizes)
    if state.on_send is not None:
        for sent in zip(params, payload.split(sizes), scales, strict=True):
            state.on_send(*sent)
    rows = _pack(wire, payload, scales)
    received = torch.empty_like(rows)
    dist.all_to_all_single(received, rows, group=group, async_op=True).wait()
    mean = _mean_of_chunk(wire, received, dist.get_rank(group))
    compat.all_gather_into(rows.view(-1), mean, group)
    # A rank reads even its own chunk from the rows, which is why all ranks end with the same bits.
    _unpack(wire, rows, flat.split(sizes))


def _pack(wire: Wire, payload: Tensor, scales: Tensor) -> Tensor:
    rows = wire.blank_rows(len(wire.segments), payload.device)
    chunks = payload.split(wire.values(rows).size(1))
    by_tensor = scales.unbind()
    for row, segments, chunk in zip(rows, wire.segments, chunks, strict=False):
        if segments:
            row[: len(chunk)] = chunk
            wire.scales(row)[: len(segments)] = torch.stack([by_tensor[s.tensor] for s in segments])
    return rows


def _mean_of_chunk(wire: Wire, received: Tensor, rank: int) -> Tensor:
    row = wire.blank_rows(1, received.device)[0]
    sizes = [segment.in_chunk.stop - segment.in_chunk.start for segment in wire.segments[rank]]
    if not sizes:
        return row
    shares = wire.scales(received) / len(received)  # before the sum, which could overflow
    values = received[:, : sum(sizes)].view(FLOAT8).float()
    for part, share in zip(values.split(sizes, 1), shares.split(1, 1), strict=False):
        part.mul_(share)
    payload, scales = quantize(values.sum(0), sizes)
    row[: sum(sizes)] = payload
    wire.scales(row)[: len(sizes)] = scales
    return row


def _unpack(wire: Wire, rows: Tensor, grads: Sequence[Tensor]) -> None:
    values = wire.values(rows).view(FLOAT8).float()
    for row, scales, segments in zip(values, wire.scales(rows), wire.segments, strict=True):
        for segment, scale in zip(segments, scales, strict=False):
            torch.mul(row[segment.in_chunk], scale, out=grads[segment.tensor][segment.in_tensor])


def _require_dense_and_real(*tensors: Tensor) -> None:
    if any(tensor.is_sparse or tensor.is_complex() for tensor in tensors):
        raise TypeError(
            "fp8_compress_hook takes dense, real gradients only. Build embeddings with "
            "sparse=False, and keep complex parameters as torch.view_as_real gives them."
        )


@contextmanager
def _beside_backward(device: torch.device) -> Iterator[None]:
    """On CUDA, works on a stream of its own, so that backward does not wait for the network."""
    if device.type != "cuda":
        yield
        return
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all buckets, since the allocator reuses memory only within a stream.
    return torch.cuda.Stream(device)


def _finished(result: Tensor) -> torch.futures.Future[Tensor]:
    """On CUDA, whoever waits for this future waits for the current stream."""
    devices: list[int | str | torch.device] = [result.device] if result.is_cuda else []
    future: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)
    future.set_result(result)
    return future


def quantize(flat: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The uint8 payload of tensors that lie end to end, and a scale for each.

    It never waits for the device, and launches only two kernels for each tensor.
    """
    scaled = flat.to(torch.float32, copy=True)
    parts = scaled.split(list(sizes))
    # An empty tensor has no maximum. Its sum is a zero on the right device.
    largest = [torch.linalg.vector_norm(p, math.inf) if len(p) else p.sum() for p in parts]
    scales = (torch.stack(largest) / _LARGEST).clamp_min(torch.finfo(torch.float32).tiny)
    # This float8 has no infinity. A tensor that is not finite is sent as all ones, with a scale
    # that is not finite: dividing by NaN here makes every value NaN, which becomes 1 below.
    for part, divisor in zip(parts, scales.nan_to_num(math.nan, math.nan), strict=True):
        part.div_(divisor)
    # A quotient may round to just above the largest float8, which some versions cast to NaN.
    scaled.nan_to_num_(1.0).clamp_(-_LARGEST, _LARGEST)
    return scaled.to(FLOAT8).view(torch.uint8), scales
