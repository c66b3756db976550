"""Tensors as bits: equality and digests."""

import ctypes
import hashlib

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(left: Tensor, right: Tensor) -> bool:
    """Equal dtype, shape and values, where NaN equals NaN and -0 equals 0."""
    if left is right:
        return True
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    if left.is_complex():
        return same_bits(torch.view_as_real(left), torch.view_as_real(right))
    integers = _INTEGERS[left.dtype.itemsize]
    if torch.equal(left.view(integers), right.view(integers)):
        return True
    if left.dtype.itemsize == 1 or not left.is_floating_point():
        return False
    return bool(((left == right) | (left.isnan() & right.isnan())).all())


def digest(*tensors: Tensor) -> str:
    """128 bits of the SHA-256 of the tensors' dtypes, shapes and bytes."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        data = tensor.cpu().contiguous()
        hashed.update(f"{data.dtype}{tuple(data.shape)}".encode())
        if data.nbytes:
            hashed.update((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return hashed.hexdigest()[:32]
