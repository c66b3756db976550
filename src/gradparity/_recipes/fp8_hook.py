"""A DDP communication hook that averages gradients in 8 bits."""

# No `from __future__ import annotations` here: DDP compares a hook's annotations with classes.

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from gradparity._compat import uncompiled
from gradparity._options import require_callable
from gradparity._recipes import compat
from gradparity._recipes.fp8_wire import Wire, dequantize, quantize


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
    buffer, params = bucket.buffer(), bucket.parameters()
    _require_dense_and_real(buffer, *params)
    grads = buffer.split([param.numel() for param in params])
    with _beside_backward(buffer.device):
        _average(state, params, grads)
        return _finished(buffer)


def _average_one(state: Fp8HookState, grad: Tensor, param: Tensor) -> torch.futures.Future[Tensor]:
    """DDP's Python reducer passes one gradient in place of a bucket, and awaits no future."""
    _require_dense_and_real(grad)
    flat = grad.flatten()
    _average(state, [param], [flat])
    return _finished(grad.copy_(flat.view(grad.shape)))


def _average(state: Fp8HookState, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Each rank averages one chunk in fp32, so a value is rounded twice at any world size.

    Both collectives start from this thread: from a future's callback, those of two buckets could
    start in another order on each rank.
    """
    group = state.process_group
    wire = Wire([grad.numel() for grad in grads], dist.get_world_size(group))
    quantized = [quantize(grad) for grad in grads]
    if state.on_send is not None:
        for param, (payload, scale) in zip(params, quantized, strict=True):
            state.on_send(param, payload, scale)
    rows = _pack(wire, quantized, grads[0].device)
    received = torch.empty_like(rows)
    dist.all_to_all_single(received, rows, group=group, async_op=True).wait()
    mean = _mean_of_chunk(wire, received, dist.get_rank(group))
    compat.all_gather_into(rows.view(-1), mean, group)
    # A rank reads even its own chunk from the rows, which is why all ranks end with the same bits.
    _unpack(wire, rows, grads)


def _pack(wire: Wire, quantized: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
    rows = wire.blank_rows(len(wire.segments), device)
    for row, segments in zip(rows, wire.segments, strict=True):
        for slot, segment in enumerate(segments):
            payload, scale = quantized[segment.tensor]
            row[segment.in_chunk] = payload[segment.in_tensor]
            wire.scales(row)[slot] = scale
    return rows


def _mean_of_chunk(wire: Wire, received: Tensor, rank: int) -> Tensor:
    row = wire.blank_rows(1, received.device)[0]
    shares = wire.scales(received) / len(received)  # before the sum, which could overflow
    for slot, segment in enumerate(wire.segments[rank]):
        mean = dequantize(received[:, segment.in_chunk], shares[:, slot, None]).sum(0)
        row[segment.in_chunk], wire.scales(row)[slot] = quantize(mean)
    return row


def _unpack(wire: Wire, rows: Tensor, grads: Sequence[Tensor]) -> None:
    for row, segments in zip(rows, wire.segments, strict=True):
        for slot, segment in enumerate(segments):
            mean = dequantize(row[segment.in_chunk], wire.scales(row)[slot])
            grads[segment.tensor][segment.in_tensor] = mean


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
