"""How far one tensor is from another: in all, along a factor, and in each row and column."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# A prime, so that the rows of a weight do not fold onto each other.
_SKETCH_WIDTH = 2039
_SKETCH_ROWS_AT_ONCE = 512
_ELEMENTS_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 24}
# A narrower row can cancel by chance, and so has no steady noise of its own.
_WIDE_SLICE = 8


@dataclass(frozen=True)
class Distance:
    error: float
    """The norm of `actual - expected`; infinite if only one side is finite."""
    size: float
    """The norm of `expected`."""
    offset: float
    """The factor in the best fit `actual ≈ factor × expected`, less one."""
    worst_slice: float
    """The highest of `Slices.relative`, over rows and columns."""
    wide: "Slices | None" = None
    """The rows and columns that have enough elements to be held to their own noise."""

    @property
    def residual(self) -> float:
        """The part of the error that the factor leaves."""
        along = abs(self.offset) * self.size
        return math.sqrt(max((self.error - along) * (self.error + along), 0.0))

    def is_factor(self, dominance: float) -> bool:
        """Whether the factor's part of the error is `dominance` times the rest, or more."""
        return abs(self.offset) * self.size > dominance * self.residual


@dataclass(frozen=True)
class Slices:
    """The squared norms of the error and of `expected`, for each row or each column."""

    errors: Tensor
    sizes: Tensor

    def typical(self) -> Tensor:
        return self.sizes.sum() / self.sizes.count_nonzero().clamp(min=1)

    def relative(self) -> Tensor:
        """Each slice's error over its size, or over a typical slice's size if that is larger."""
        scale = self.sizes.clamp(min=self.typical())
        return (self.errors / scale.where(scale > 0, 1.0)).sqrt()


def measure(actual: Tensor, expected: Tensor) -> Distance:
    rows, columns, along = _sums(actual, expected)
    worst = torch.maximum(rows.relative().max(), columns.relative().max())
    error, size, dot, worst_slice = torch.stack(
        [rows.errors.sum(), rows.sizes.sum(), along, worst]
    ).tolist()
    if math.isfinite(error + size):
        offset = dot / size if size else 0.0
        return Distance(
            math.sqrt(error), math.sqrt(size), offset, worst_slice, _wide(rows, columns)
        )
    alike = ~expected.isfinite() & ((actual == expected) | (actual.isnan() & expected.isnan()))
    if alike.any():
        return measure(actual.masked_fill(alike, 0), expected.masked_fill(alike, 0))
    return Distance(math.inf, math.sqrt(size) if math.isfinite(size) else 0.0, 0.0, math.inf)


def slices(actual: Tensor, expected: Tensor) -> tuple[Slices, Slices]:
    """Rows, then columns. The elements of a vector count as its rows."""
    return _sums(actual, expected)[:2]


def norm(tensor: Tensor) -> float:
    parts = chunks(tensor) if tensor.numel() else ()
    return math.sqrt(sum(float(part.square().sum()) for (part,) in parts))


def sketch(actual: Tensor, expected: Tensor) -> Tensor:
    """The `fingerprint` of the error."""
    work = torch.promote_types(expected.dtype, torch.float32)
    error = actual.to(expected.device, work) - expected
    return fingerprint(error).nan_to_num(0.0, 0.0, 0.0)


def fingerprint(tensor: Tensor) -> Tensor:
    """`tensor`, folded with random signs into a short vector, which keeps norms and angles."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    if len(flat) <= _SKETCH_WIDTH:
        return flat.to("cpu", torch.float64, copy=True)
    generator = torch.Generator().manual_seed(0)
    work = torch.promote_types(flat.dtype, torch.float32)
    folded = torch.zeros(_SKETCH_WIDTH, dtype=torch.float64, device=flat.device)
    for block in flat.split(_SKETCH_WIDTH * _SKETCH_ROWS_AT_ONCE):
        if missing := -len(block) % _SKETCH_WIDTH:
            block = torch.nn.functional.pad(block, (0, missing))
        rows = block.view(-1, _SKETCH_WIDTH)
        signs = torch.randint(2, (len(rows), 1), generator=generator, device="cpu") * 2 - 1
        folded += (rows * signs.to(flat.device, work)).sum(0)  # not a matmul, which TF32 rounds
    return folded.cpu()


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.reshape(len(tensor) if tensor.dim() else 1, -1)


def chunks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Blocks of rows, on the last tensor's device.

    In float64 the squares of tiny gradients do not vanish; in blocks, that takes little memory.
    """
    device = tensors[-1].device
    matrices = [as_matrix(tensor) for tensor in tensors]
    count, width = matrices[0].shape
    rows = max(_ELEMENTS_AT_ONCE[device.type] // width, 1)
    for start in range(0, count, rows):
        yield [matrix[start : start + rows].to(device).double() for matrix in matrices]


def _sums(actual: Tensor, expected: Tensor) -> tuple[Slices, Slices, Tensor]:
    rows, total = [], None
    for left, right in chunks(actual, expected):
        error = left - right
        products = torch.stack([error * error, right * right, error * right])
        rows.append(products[:2].sum(2))
        total = products.sum(1) if total is None else total + products.sum(1)
    assert total is not None
    by_row = torch.cat(rows, 1)
    return Slices(by_row[0], by_row[1]), Slices(total[0], total[1]), total[2].sum()


def _wide(rows: Slices, columns: Slices) -> Slices | None:
    pairs = ((rows, columns), (columns, rows))
    # A vector is one column, which the norm of the whole covers.
    wide = [own for own, other in pairs if len(other.sizes) >= _WIDE_SLICE and len(own.sizes) > 1]
    if not wide:
        return None
    errors, sizes = torch.cat([s.errors for s in wide]), torch.cat([s.sizes for s in wide])
    return Slices(errors.cpu(), sizes.cpu())


def gap(
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    usable: Container[str] | None = None,
) -> float:
    """The relative error of many tensors together. One that is absent or not `usable` is zero."""
    errors, sizes = [], []
    for name in dict.fromkeys([*expected, *(actual if usable is None else ())]):
        left = actual.get(name) if usable is None or name in usable else None
        right = expected.get(name)
        if left is None or right is None or left.shape != right.shape or not right.numel():
            sizes.append(0.0 if right is None else norm(right))
            errors.append(sizes[-1] if left is None else norm(left))
        else:
            distance = measure(left, right)
            errors.append(distance.error)
            sizes.append(distance.size)
    error, size = math.hypot(*errors), math.hypot(*sizes)
    if not error:
        return 0.0
    return error / size if size and math.isfinite(error + size) else math.inf


def is_finite(tensor: Tensor) -> bool:
    # A finite sum proves finite elements, and is far cheaper than asking each of them.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
