"""The bytes that stand for a bucket of gradients on the wire.

The bucket is cut into one equal chunk for each rank. A chunk travels as a row of uint8: its
float8 values, then one float32 scale for each tensor that has elements in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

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

    def scales(self, rows: Tensor) -> Tensor:
        """A view of the scales of one row or of several, in the order of the segments."""
        return rows[..., self._chunk :].view(torch.float32)

    def _place(self, tensor: int, start: int, end: int) -> None:
        at = start
        while at < end:
            chunk, offset = divmod(at, self._chunk)
            count = min(end - at, self._chunk - offset)
            spans = slice(at - start, at - start + count), slice(offset, offset + count)
            self.segments[chunk].append(Segment(tensor, *spans))
            at += count


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """The uint8 payload and the scale of `values`. Never waits for the device."""
    values = values.float()
    largest = values.abs().amax() if values.numel() else values.new_zeros(())
    scale = (largest / _LARGEST).clamp_min(torch.finfo(torch.float32).tiny)
    # A quotient may round to just above the largest float8, which some versions cast to NaN.
    scaled = (values / scale).clamp_(-_LARGEST, _LARGEST)
    # This float8 has no infinity. A scale that is not finite carries it instead, or the NaN.
    scaled.masked_fill_(~scale.isfinite(), 1.0)
    return scaled.to(FLOAT8).view(torch.uint8), scale


def dequantize(payload: Tensor, scale: Tensor) -> Tensor:
    return payload.view(FLOAT8).float().mul_(scale)
