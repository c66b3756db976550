"""Carries a parcel's tensors between processes: small ones inline, large ones in shared memory."""

from __future__ import annotations

import ctypes
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gradparity._launch.folders import is_full
from gradparity._launch.parcels import Parcel

LARGE_TENSOR = 1 << 18
# NCCL and DataLoader workers need shared memory too, and crash without it.
_SPARED_SHARED_MEMORY = 32 << 20


class Crate(NamedTuple):
    """One tensor. With no `data`, another crate of its round or a file has it, under `name`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    name: str | None
    data: Any


class Shipment(NamedTuple):
    """A parcel, ready for the wire. Its crates may be views of live tensors."""

    skeleton: bytes
    crates: list[Crate]
    nbytes: int


def ship(parcel: Parcel, depot: Path | None = None, round_: int = 0) -> Shipment:
    """`depot` is the shared-memory folder of the run, if it has one."""
    crates = [_crate(_on_host(tensor), depot, round_) for tensor in parcel.tensors]
    nbytes = len(parcel.skeleton) + sum(tensor.nbytes for tensor in parcel.tensors)
    return Shipment(parcel.skeleton, crates, nbytes)


def collect(shipments: Sequence[Shipment], depot: Path | None = None) -> list[Parcel]:
    """Opens one round's shipments, once every rank's has arrived, and removes their files."""
    named = [crate for shipment in shipments for crate in shipment.crates if crate.name]
    large = {crate.name: _from_data(crate) for crate in named if crate.data is not None}
    if depot is not None:
        for name, crate in {str(crate.name): crate for crate in named}.items():
            if name not in large:
                large[name] = _from_file(crate, depot / name)
            (depot / name).unlink(missing_ok=True)
    return [
        Parcel(skeleton, [large[c.name] if c.name else _from_data(c) for c in crates])
        for skeleton, crates, _ in shipments
    ]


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


def _crate(tensor: torch.Tensor, depot: Path | None, round_: int) -> Crate:
    dtype, shape = tensor.dtype, tuple(tensor.shape)
    if tensor.nbytes == 0:
        return Crate(dtype, shape, None, b"")
    data = _bytes_of(tensor)
    if tensor.nbytes < LARGE_TENSOR:
        return Crate(dtype, shape, None, pickle.PickleBuffer(data))
    digest = hashlib.sha256(f"{dtype}{shape}".encode())
    digest.update(data)
    name = f"{round_}-{digest.hexdigest()}"
    if depot is not None and _deposit(depot / name, data):
        return Crate(dtype, shape, name, None)
    return Crate(dtype, shape, name, pickle.PickleBuffer(data))


def _deposit(path: Path, data: Any) -> bool:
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


def _from_data(crate: Crate) -> torch.Tensor:
    if not crate.data:
        return torch.empty(crate.shape, dtype=crate.dtype, device="cpu")
    return torch.frombuffer(crate.data, dtype=crate.dtype).view(crate.shape)


def _from_file(crate: Crate, path: Path) -> torch.Tensor:
    # Unlike mmap, this keeps no descriptor open, and a model can have thousands of tensors.
    count = torch.Size(crate.shape).numel()
    flat = torch.from_file(str(path), shared=False, size=count, dtype=crate.dtype, device="cpu")
    return flat.view(crate.shape)
