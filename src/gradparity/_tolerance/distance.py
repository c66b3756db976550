"""How far one tensor is from another: in all, along a factor, and in each row and column."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

# A prime, so that the rows of a weight do not fold onto each other.
_SKETCH_WIDTH = 2039
_SKETCH_ROWS_AT_ONCE = {"cpu": 128, "cuda": 2048}
_ELEMENTS_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 23}
# Up to this size, a call into torch costs more than its arithmetic.
_STACKED_ELEMENTS = {"cpu": 1 << 12, "cuda": 1 << 17}
# A narrower row can cancel by chance, and so has no steady noise of its own.
_WIDE_SLICE = 8

K = TypeVar("K")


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
        counts = (self.sizes != 0).sum(-1, keepdim=True)
        return self.sizes.sum(-1, keepdim=True) / counts.clamp(min=1)

    def relative(self) -> Tensor:
        """Each slice's error over its size, or over a typical slice's size if that is larger."""
        scale = self.sizes.clamp(min=self.typical())
        return (self.errors / scale.where(scale > 0, 1.0)).sqrt()


def stacks(
    entries: Iterable[tuple[K, tuple[Tensor, ...]]],
) -> Iterator[tuple[list[K], list[Tensor]]]:
    """Stacks like entries along a new first dim, so that thousands of small ones take few calls.

    The stacks are on the device of an entry's last tensor. A large entry comes at once and alone.
    """
    waiting: dict[object, list[tuple[K, tuple[Tensor, ...]]]] = {}

    def stacked(group: list[tuple[K, tuple[Tensor, ...]]]) -> tuple[list[K], list[Tensor]]:
        device = group[0][1][-1].device
        sides = zip(*(tensors for _, tensors in group), strict=True)
        moved = []
        for side in sides:
            moved.append((torch.stack(side) if len(side) > 1 else side[0][None]).to(device))
        return [key for key, _ in group], moved

    for key, tensors in entries:
        size = tensors[-1].numel()
        device = tensors[-1].device.type
        kind = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
        group = waiting.setdefault(kind, [])
        group.append((key, tensors))
        if size > _STACKED_ELEMENTS[device] or (len(group) + 1) * size > _ELEMENTS_AT_ONCE[device]:
            yield stacked(waiting.pop(kind))
    yield from map(stacked, waiting.values())


def measure(actual: Tensor, expected: Tensor) -> Distance:
    return measure_stack(actual[None], expected[None])[0]


def measure_stack(actual: Tensor, expected: Tensor) -> list[Distance]:
    """`measure` for each entry along the first dim."""
    rows, columns, along = _sums(actual, expected)
    worst = torch.maximum(rows.relative().amax(1), columns.relative().amax(1))
    totals = torch.stack([rows.errors.sum(1), rows.sizes.sum(1), along, worst], 1).tolist()
    wides = _wide(rows, columns)
    distances = []
    for index, (error, size, dot, worst_slice) in enumerate(totals):
        wide = wides[index]
        if math.isfinite(error + size):
            offset = dot / size if size else 0.0
            distances.append(Distance(math.sqrt(error), math.sqrt(size), offset, worst_slice, wide))
        else:
            distances.append(_where_not_finite(actual[index], expected[index], size))
    return distances


def measure_whole(actual: Tensor, expected: Tensor) -> Distance:
    """`measure` without the rows and columns, which take most of its time in a long vector."""
    sums = torch.zeros(3, dtype=torch.float64, device=expected.device)
    for left, right in chunks(actual, expected):
        error = (left - right).reshape(-1)
        values = right.reshape(-1)
        sums += torch.stack([error @ error, values @ values, error @ values])
    squares, size, dot = sums.tolist()
    if not math.isfinite(squares + size):
        return measure(actual, expected)
    return Distance(math.sqrt(squares), math.sqrt(size), dot / size if size else 0.0, 0.0)


def _where_not_finite(actual: Tensor, expected: Tensor, size: float) -> Distance:
    """Measures the rest if both sides have the same NaN or infinity. Else the error is infinite."""
    actual = actual.to(expected.device)
    alike = ~expected.isfinite() & ((actual == expected) | (actual.isnan() & expected.isnan()))
    if alike.any():
        return measure(actual.masked_fill(alike, 0), expected.masked_fill(alike, 0))
    return Distance(math.inf, math.sqrt(size) if math.isfinite(size) else 0.0, 0.0, math.inf)


def slices(actual: Tensor, expected: Tensor) -> tuple[Slices, Slices]:
    """Rows, then columns. The elements of a vector count as its rows."""
    rows, columns, _ = _sums(actual[None], expected[None])
    return Slices(rows.errors[0], rows.sizes[0]), Slices(columns.errors[0], columns.sizes[0])


def norm(tensor: Tensor) -> float:
    if not tensor.numel():
        return 0.0
    return math.sqrt(sum(part.square().sum() for (part,) in chunks(tensor)))


def sketch(actual: Tensor, expected: Tensor) -> Tensor:
    """The `fingerprint` of the error."""
    return sketch_stack(actual[None], expected[None])[0]


def sketch_stack(actual: Tensor, expected: Tensor) -> Tensor:
    return _folded(actual.to(expected.device), expected).cpu().nan_to_num(0.0, 0.0, 0.0)


def fingerprint(tensor: Tensor) -> Tensor:
    """`tensor`, folded with random signs into a short vector, which keeps norms and angles."""
    return fingerprint_on_device(tensor).cpu()


def fingerprint_on_device(tensor: Tensor) -> Tensor:
    """A `fingerprint` that stays on the tensor's device, so that nothing waits for a GPU."""
    return _folded(tensor[None])[0]


def fingerprints(tensors: Iterable[tuple[K, Tensor]]) -> dict[K, Tensor]:
    entries = ((key, (tensor,)) for key, tensor in tensors)
    folded = [(keys, _folded(stack)) for keys, (stack,) in stacks(entries)]
    found: dict[K, Tensor] = {}
    for keys, rows in folded:  # Only now does this wait for a GPU.
        found.update(zip(keys, rows.cpu(), strict=True))
    return found


def _folded(stack: Tensor, less: Tensor | None = None) -> Tensor:
    """The fingerprints of `stack - less`, in blocks, which take little memory."""
    shape = stack.shape[0], math.prod(stack.shape[1:])
    if less is None and shape[1] <= _SKETCH_WIDTH and stack.is_floating_point():  # in fewer calls
        return stack.reshape(shape).to(torch.float64, copy=True)
    work = torch.promote_types((stack if less is None else less).dtype, torch.float32)
    stack = stack.reshape(shape)
    less = None if less is None else less.reshape(shape)
    reals = 2 if work.is_complex else 1  # for each element
    count = stack.shape[1] * reals
    device = stack.device

    def values(start: int, stop: int) -> Tensor:
        part = slice(start // reals, stop // reals)
        block = stack[:, part].to(work)
        if less is not None:
            block = block - less[:, part]
        return torch.view_as_real(block).flatten(1) if work.is_complex else block

    if count <= _SKETCH_WIDTH:
        return values(0, count).to(torch.float64, copy=True)
    rows = -(-count // _SKETCH_WIDTH)
    at_once = _SKETCH_ROWS_AT_ONCE[device.type]
    signs = _signs(1 << rows.bit_length())[:rows].to(device, non_blocking=True)
    folded = torch.zeros(len(stack), _SKETCH_WIDTH, dtype=torch.float64, device=device)
    for row in range(0, rows, at_once):
        block = values(row * _SKETCH_WIDTH, (row + at_once) * _SKETCH_WIDTH)
        if missing := -block.shape[1] % _SKETCH_WIDTH:
            block = torch.nn.functional.pad(block, (0, missing))
        # Not a matmul, which TF32 rounds.
        folded += (block.unflatten(1, (-1, _SKETCH_WIDTH)) * signs[row : row + at_once]).sum(1)
    return folded


@cache
def _signs(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2, (count, 1), generator=generator, device="cpu") * 2 - 1).float()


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
    """For each entry of two stacks: its rows, its columns, and the error's dot with `expected`."""
    lefts, rights = (torch.view_as_real(t) if t.is_complex() else t for t in (actual, expected))
    count = len(rights)
    height = expected.shape[1] if expected.dim() > 1 else 1
    lefts = lefts.reshape(count, height, -1)
    rights = rights.reshape(count, height, -1)
    width = rights.shape[2]
    device = rights.device
    at_once = max(_ELEMENTS_AT_ONCE[device.type] // (count * width), 1)
    by_row = []
    along = []
    by_column = torch.zeros(2, count, width, dtype=torch.float64, device=device)
    for left, right in zip(lefts.split(at_once, 1), rights.split(at_once, 1), strict=True):
        both = torch.empty(2, *right.shape, dtype=torch.float64, device=device)
        both[1].copy_(right)
        if left.dtype == right.dtype == torch.int64:  # float64 would lose their last digits
            both[0].copy_(left.to(device) - right)
        else:
            both[0].copy_(left.to(device)).sub_(both[1])
        along.append((both[0] * both[1]).sum((1, 2)))
        by_row.append(both.square_().sum(3))
        by_column += both.sum(2)
    dots = torch.stack(along, 1).expand(2, -1, -1)
    sums = torch.cat([*by_row, by_column, dots], 2)
    # If they are few, they move to the CPU, where each further call is cheaper.
    errors, sizes = sums.cpu() if sums.numel() <= _ELEMENTS_AT_ONCE["cpu"] else sums
    columns = slice(height, height + width)
    return (
        Slices(errors[:, :height], sizes[:, :height]),
        Slices(errors[:, columns], sizes[:, columns]),
        errors[:, columns.stop :].sum(1),
    )


def _wide(rows: Slices, columns: Slices) -> list[Slices | None]:
    """For each entry, the rows and columns that are long enough to have a noise of their own."""
    height = rows.sizes.shape[1]
    width = columns.sizes.shape[1]
    wide = []
    # A single row or column is the whole tensor, which has its own test.
    if width >= _WIDE_SLICE and height > 1:
        wide.append(rows)
    if height >= _WIDE_SLICE and width > 1:
        wide.append(columns)
    if not wide:
        return [None] * len(rows.sizes)
    errors = torch.cat([s.errors for s in wide], 1)
    sizes = torch.cat([s.sizes for s in wide], 1)
    return [Slices(*pair) for pair in zip(errors.cpu(), sizes.cpu(), strict=True)]


def gap(
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    usable: Container[str] | None = None,
) -> float:
    """The relative error of many tensors together. One that is absent or not `usable` is zero."""
    errors = []
    sizes = []

    def pairs() -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
        names = [*expected, *actual] if usable is None else expected
        for name in dict.fromkeys(names):
            left = actual.get(name) if usable is None or name in usable else None
            right = expected.get(name)
            if left is None or right is None or left.shape != right.shape or not right.numel():
                sizes.append(0.0 if right is None else norm(right))
                errors.append(sizes[-1] if left is None else norm(left))
            else:
                yield name, (left, right)

    for names, (lefts, rights) in stacks(pairs()):
        if len(names) == 1:
            distances = [measure_whole(lefts[0], rights[0])]
        else:
            distances = measure_stack(lefts, rights)
        errors += [distance.error for distance in distances]
        sizes += [distance.size for distance in distances]
    error = math.hypot(*errors)
    size = math.hypot(*sizes)
    if not error:
        return 0.0
    return error / size if size and math.isfinite(error + size) else math.inf


def common_factor(actual: Mapping[K, Tensor], base: Mapping[K, Tensor]) -> tuple[float, float]:
    """The best `actual ≈ factor × base` over all tensors, and the share of `actual` left over."""
    keys = list(actual.keys() | base.keys())
    left = folded_together(actual, base, keys)
    right = folded_together(base, actual, keys)
    if not right.any():
        return 1.0, float(left.any())
    factor = float(left @ right / (right @ right))
    return factor, float((left - factor * right).norm() / (left.norm() or 1.0))


def folded_together(
    tensors: Mapping[K, Tensor], like: Mapping[K, Tensor], keys: Sequence[K]
) -> Tensor:
    """The fingerprints of `keys` as one vector. A tensor that only `like` has counts as zero."""
    present = fingerprints(
        (key, tensors[key] if key in tensors else torch.zeros_like(like[key])) for key in keys
    )
    empty = torch.zeros(0, dtype=torch.float64, device="cpu")  # `cat` refuses an empty list
    return torch.cat([empty, *(present[key] for key in keys)])


def is_finite(tensor: Tensor) -> bool:
    # A finite sum proves finite elements, and is far cheaper than asking each of them.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def not_finite(tensors: Mapping[K, Tensor]) -> list[K]:
    """The keys of the tensors that hold a NaN or an infinity."""
    sums = {key: tensor.sum() for key, tensor in tensors.items()}
    in_doubt: set[K] = set()
    for keys, (totals,) in stacks((key, (total,)) for key, total in sums.items()):
        if not totals.isfinite().all():
            in_doubt.update(keys)
    return [key for key in tensors if key in in_doubt and not is_finite(tensors[key])]
