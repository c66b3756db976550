"""A 64-bit checksum of many tensors, on their own device and in little memory.

Each tensor is read as a table of integers, whose rows and columns are summed. A change of any one
element always changes the checksum, and several cancel only if they do so along both.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from gradparity._shards.assemble import INTEGERS

# Odd. Otherwise negating every element would flip an even number of sign bits in each row, which
# cancel in its sum.
_WIDTH = 2047
_WORDS_AT_ONCE = 1 << 18
# Odd, so that multiplying by them loses no bit.
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F)


def checksum(tensors: Iterable[Tensor]) -> int:
    totals = []
    position = 0
    for words in _in_batches(chain.from_iterable(map(_sums, tensors))):
        places = torch.arange(position, position + len(words), device=words.device)
        position += len(words)
        mixed = places.mul_(_MIXERS[0]).add_(words)
        for mixer in _MIXERS:  # A product carries no bit downwards, so a shift comes before each.
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).mul_(mixer)
        totals.append(mixed.sum())
    # Only now does this wait for a GPU.
    return sum(int(total) for total in totals) % 2**64


def _sums(tensor: Tensor) -> Iterator[Tensor]:
    """The sums of a tensor's rows and columns, and then the words that fill no whole row."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_contiguous():  # In the order of memory, channels_last needs no copy.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    words = tensor.reshape(-1).view(INTEGERS[tensor.itemsize])
    rows = len(words) // _WIDTH
    if rows > 1:
        table = words[: rows * _WIDTH].view(rows, _WIDTH)
        # In their own type, in which they wrap around. A wider one would take a copy.
        yield table.sum(1, dtype=words.dtype)
        yield table.sum(0, dtype=words.dtype)
        words = words[rows * _WIDTH :]
    yield words


def _in_batches(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Joins the parts of one device and type, so that few kernels are launched."""
    waiting: dict[object, list[Tensor]] = {}
    count = 0
    for part in parts:
        waiting.setdefault((part.device.type, part.dtype), []).append(part)
        count += len(part)
        if count >= _WORDS_AT_ONCE:
            yield from map(torch.cat, waiting.values())
            waiting = {}
            count = 0
    yield from map(torch.cat, waiting.values())
