"""How far one tensor is from another: in all, along a factor, and in its worst row or column."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# A prime, so that the rows of a weight do not fold onto each other.
_SKETCH_WIDTH = 2039


@dataclass(frozen=True)
class Distance:
    error: float
    """The norm of `got - want`; infinite if only one side is finite."""
    size: float
    """The norm of `want`."""
    offset: float
    """The factor in the best fit `got ≈ factor × want`, less one."""
    line: float
    """The worst of `line_errors`."""

    @property
    def residual(self) -> float:
        """The part of the error that the factor leaves."""
        along = abs(self.offset) * self.size
        return math.sqrt(max((self.error - along) * (self.error + along), 0.0))

    def is_factor(self, dominance: float) -> bool:
        """Whether the factor's part of the error is `dominance` times the rest, or more."""
        return abs(self.offset) * self.size > dominance * self.residual


@dataclass(frozen=True)
class Lines:
    """The squared norms of the error and of `want`, for each row or each column."""

    errors: Tensor
    sizes: Tensor

    def relative(self) -> Tensor:
        """Each line's error over its size. A small line is held to a typical line's size."""
        typical = self.sizes.sum() / self.sizes.count_nonzero().clamp(min=1)
        scale = self.sizes.clamp(min=typical)
        return (self.errors / scale.where(scale > 0, 1.0)).sqrt()


def measure(got: Tensor, want: Tensor) -> Distance:
    rows, columns, along = _sums(got, want)
    worst = torch.maximum(rows.relative().max(), columns.relative().max())
    error, size, dot, line = torch.stack(
        [rows.errors.sum(), rows.sizes.sum(), along, worst]
    ).tolist()
    if math.isfinite(error + size):
        return Distance(math.sqrt(error), math.sqrt(size), dot / size if size else 0.0, line)
    alike = ~want.isfinite() & ((got == want) | (got.isnan() & want.isnan()))
    if alike.any():
        return measure(got.masked_fill(alike, 0), want.masked_fill(alike, 0))
    return Distance(math.inf, math.sqrt(size) if math.isfinite(size) else 0.0, 0.0, math.inf)


def lines(got: Tensor, want: Tensor) -> tuple[Lines, Lines]:
    """Rows, then columns. The elements of a vector count as its rows."""
    return _sums(got, want)[:2]


def norm(tensor: Tensor) -> float:
    parts = chunks(tensor) if tensor.numel() else ()
    return math.sqrt(sum(float(part.square().sum()) for (part,) in parts))


def sketch(got: Tensor, want: Tensor) -> Tensor:
    """`got - want`, folded with random signs into a short vector of about the same geometry."""
    generator = torch.Generator().manual_seed(0)
    folded = torch.zeros(_SKETCH_WIDTH, dtype=torch.float64, device=want.device)
    for left, right in chunks(got, want):
        error = (left - right).flatten()
        error = torch.nn.functional.pad(error, (0, -len(error) % _SKETCH_WIDTH))
        error = error.view(-1, _SKETCH_WIDTH)
        signs = torch.randint(2, (len(error),), generator=generator, device="cpu") * 2 - 1
        folded += signs.to(error) @ error
    return folded.cpu().nan_to_num(0.0, 0.0, 0.0)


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
    rows = max((1 << 24 if device.type == "cuda" else 1 << 16) // width, 1)
    for start in range(0, count, rows):
        yield [matrix[start : start + rows].to(device).double() for matrix in matrices]


def _sums(got: Tensor, want: Tensor) -> tuple[Lines, Lines, Tensor]:
    rows, total = [], None
    for left, right in chunks(got, want):
        error = left - right
        products = torch.stack([error * error, right * right, error * right])
        rows.append(products[:2].sum(2))
        total = products.sum(1) if total is None else total + products.sum(1)
    assert total is not None
    by_row = torch.cat(rows, 1)
    return Lines(by_row[0], by_row[1]), Lines(total[0], total[1]), total[2].sum()
