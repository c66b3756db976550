"""Finds the rows of a batch, and cuts and joins batches by them.

A *column* is a part of a batch that has one item for each row: a tensor or an array along dim 0,
or a list of samples. Whatever else a batch holds goes whole to each of its parts.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gradparity._batches.batches import is_array, is_numpy, name_place, same_value
from gradparity._nested import Place, children, leaves, map_leaves, tensors_in
from gradparity._wording import counted, some

Columns = tuple[Place, ...]

# A list of up to this many like items is read as fields and not as samples: an input and its
# target, two views, or a triplet.
_MOST_FIELDS = 3


class UnclearRows(ValueError):
    """The rows of a batch cannot be found or joined.

    The message names the place in the batch, and is written to follow a colon.
    """


@dataclass(frozen=True)
class BatchRows:
    """A batch, with the places of its columns."""

    batch: Any
    columns: Columns

    def __len__(self) -> int:
        return len(self.leaves()[self.columns[0]])

    def leaves(self) -> dict[Place, Any]:
        return leaves(self.batch, self.columns)

    def replaced(self, values: dict[Place, Any]) -> "BatchRows":
        return BatchRows(map_leaves(values.get, self.batch, self.columns), self.columns)

    def take(self, rows: Sequence[int]) -> "BatchRows":
        found = self.leaves()
        return self.replaced({place: _take(found[place], rows) for place in self.columns})

    def split(self, parts: int) -> list["BatchRows"]:
        """Cuts the rows into `parts`. If they do not divide, the first parts get one more."""
        return [self.take(part.tolist()) for part in _indices(range(len(self))).tensor_split(parts)]


def find_rows(batches: Sequence[Any]) -> list[BatchRows]:
    """Finds the columns of each batch.

    The same columns are used for all batches if they fit, so that a short or odd batch is read
    like the others.
    """
    for batch in batches:
        with suppress(UnclearRows):
            columns = _find_columns(batch)
            places = leaves(batch, columns).keys()
            if all(_fits(leaves(other, columns), places, columns) for other in batches):
                return [BatchRows(other, columns) for other in batches]
    return [BatchRows(batch, _find_columns(batch)) for batch in batches]


def _fits(found: dict[Place, Any], places: Any, columns: Columns) -> bool:
    """Whether the leaves are at `places`, and all of `columns` have one length."""
    if found.keys() != places:
        return False
    lengths = {_length(found[place]) for place in columns}
    return len(lengths) == 1 and None not in lengths


def _length(value: Any) -> int | None:
    if isinstance(value, list | tuple) or (is_array(value) and value.ndim > 0):
        return len(value)
    return None


def _find_columns(batch: Any) -> Columns:
    """Tries each length that occurs as the number of rows, and takes the one that explains most."""
    counts = sorted(set(_lengths(batch)))
    for prefer_fields in (True, False):
        tried = {count: _columns_of(batch, count, prefer_fields, ()) for count in counts}
        readings = {count: tuple(columns) for count, columns in tried.items() if columns}
        if readings:
            return _widest(batch, readings)
    tensors = {p: len(t) for p, t in leaves(batch).items() if isinstance(t, Tensor) and t.dim()}
    if not tensors:
        raise UnclearRows("it holds no tensor, array or list with a row for each sample")
    by_count = {count: place for place, count in reversed(tensors.items())}
    raise UnclearRows(
        some(f"{name_place(place)} has {counted(n, 'row')}" for n, place in by_count.items())
    )


def _lengths(value: Any) -> Iterator[int]:
    if (length := _length(value)) is not None:
        yield length
    for item in (children(value) or {}).values():
        yield from _lengths(item)


def _columns_of(value: Any, count: int, prefer_fields: bool, place: Place) -> list[Place] | None:
    """The columns in `value` if there are `count` rows. `None` if a tensor rules that out."""
    items = children(value)
    if items is None:
        if _length(value) == count:
            return [place]
        return None if isinstance(value, Tensor) and value.dim() else []
    # A container is either one column of samples, or a set of fields with columns inside.
    inner = [_columns_of(item, count, prefer_fields, (*place, key)) for key, item in items.items()]
    as_fields = None
    if None not in inner:
        as_fields = list(chain.from_iterable(filter(None, inner)))
    if _length(value) != count or not _may_be_samples(value, place):
        return as_fields
    if not any(is_array(leaf) and leaf.ndim for leaf in leaves(value).values()):
        return [place]
    if _looks_like_fields(value, place) and (prefer_fields or as_fields):
        return as_fields
    if as_fields and all(inner):
        raise UnclearRows(
            f"{name_place(place)} is a list of {count} items with {count} rows each, so either "
            "may be the samples. Make it a tuple if each item has a row for each sample, or else "
            "use another batch size"
        )
    return [place]


def _may_be_samples(items: Sequence[Any], place: Place) -> bool:
    """Whether each item could be one sample, which needs all to have like arrays."""
    if isinstance(items, tuple):
        # A DataLoader collates strings into a tuple, but not numbers: those are a size or the like.
        is_size = all(isinstance(item, int | float) for item in items)
        if is_size or hasattr(items, "_fields") or not place:
            return False
    kinds = {
        tuple((at, leaf.ndim, type(leaf)) for at, leaf in leaves(item).items() if is_array(leaf))
        for item in items
    }
    return len(kinds) <= 1


def _looks_like_fields(items: Sequence[Any], place: Place) -> bool:
    if isinstance(items, tuple) or len(items) <= _MOST_FIELDS:
        return True
    if place:
        return False
    # A DataLoader returns a TensorDataset's columns as a list, such as ids, mask, types and labels.
    # So a batch that is a long list has fields, unless it holds floats of one shape.
    tensors = tensors_in(items)
    has_one_shape = len({tensor.shape for tensor in tensors}) == 1
    return not (has_one_shape and all(tensor.is_floating_point() for tensor in tensors))


def _widest(batch: Any, readings: dict[int, Columns]) -> Columns:
    """Of the columns for each number of rows, those that cover the leaves of all the others."""

    def covered(columns: Columns) -> set[Place]:
        return {at for at in leaves(batch) if any(at[: len(c)] == c for c in columns)}

    cover = {count: covered(columns) for count, columns in readings.items()}
    widest = [n for n in readings if all(other <= cover[n] for other in cover.values())]
    if len(widest) > 1 and not any(map(is_array, leaves(batch).values())):
        # Lists of lists, such as token ids: the outer one has the rows.
        widest = [min(widest, key=lambda count: len(readings[count]))]
    if len(widest) == 1:
        return readings[widest[0]]
    choices = (f"{n} (those of {name_place(readings[n][0])})" for n in widest or readings)
    raise UnclearRows(
        f"its rows may be {' or '.join(choices)}. Add a tensor with one row for each sample, such "
        "as the labels"
    )


def _indices(rows: Sequence[int]) -> Tensor:
    return torch.tensor(list(rows), dtype=torch.int64, device="cpu")


def _take(column: Any, rows: Sequence[int]) -> Any:
    if is_numpy(column):
        return column[list(rows)]
    if not isinstance(column, Tensor):
        return type(column)(column[row] for row in rows)
    if column.layout == torch.strided:
        taken = column.detach()[_indices(rows)]
    else:
        indices = _indices(rows).to(column.device)
        taken = _as_layout(column.detach().to_sparse_coo().index_select(0, indices), column)
    return taken.requires_grad_(column.requires_grad)


def _as_layout(coo: Tensor, like: Tensor) -> Tensor:
    blocked = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = like.values().shape[1:3] if blocked else None
    return coo.coalesce().to_sparse(layout=like.layout, blocksize=blocks)


def rows_to_join(batches: Sequence[Any]) -> list[BatchRows]:
    """Like `find_rows`, but tensors may differ in length, as packed tokens and their labels do."""
    try:
        return find_rows(batches)
    except UnclearRows:
        found = [leaves(batch) for batch in batches]
        if any(other.keys() != found[0].keys() for other in found):
            raise
        if any(_may_be_samples(items, place) for place, items in _lists(batches[0], ())):
            raise
    arrays = {place: leaf for place, leaf in found[0].items() if _length(leaf) is not None}
    # An array that is equal on all ranks is a table, such as the weights of the classes, unless
    # it has the length of one that differs.
    data_lengths = set()
    for place, array in arrays.items():
        if not all(same_value(array, other[place]) for other in found):
            data_lengths.add(len(array))
    columns = tuple(place for place, array in arrays.items() if len(array) in data_lengths)
    return [BatchRows(batch, columns) for batch in batches]


def _lists(value: Any, place: Place) -> Iterator[tuple[Place, list[Any]]]:
    """The lists in `value` that do not look like fields, with their places."""
    if isinstance(value, list) and not _looks_like_fields(value, place):
        yield place, value
    for key, item in (children(value) or {}).items():
        yield from _lists(item, (*place, key))


def line_up(parts: Sequence[BatchRows]) -> dict[Place, list[Any]]:
    """The parts' leaves, side by side."""
    first, *others = [part.leaves() for part in parts]
    for other in others:
        if odd := [place for place in first | other if place not in first or place not in other]:
            raise UnclearRows(f"not all of them have {name_place(odd[0])}")
    return {place: [found[place] for found in (first, *others)] for place in first}


def join_rows(parts: Sequence[BatchRows], *, as_graphs: bool = False) -> Any:
    """One batch of all rows. With `as_graphs`, square sparse matrices go along the diagonal."""
    joined = {}
    for place, values in line_up(parts).items():
        if place in parts[0].columns:
            if as_graphs and all(map(is_adjacency, values)):
                values = _widened(values)
            joined[place] = _join(values, place)
        elif not all(same_value(values[0], value) for value in values):
            joined[place] = _join_letters(values, parts, place)
    return parts[0].replaced(joined).batch


def is_adjacency(value: Any) -> bool:
    is_sparse = isinstance(value, Tensor) and value.layout != torch.strided
    return is_sparse and value.dim() == 2 and value.shape[0] == value.shape[1]


def _widened(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Shifts each matrix to its own columns, so that they form a block diagonal once stacked."""
    total = sum(map(len, matrices))
    offset = 0
    widened = []
    for matrix in matrices:
        coo = matrix.detach().to_sparse_coo().coalesce()
        indices = coo.indices() + _indices([0, offset])[:, None].to(coo.device)
        wide = torch.sparse_coo_tensor(
            indices, coo.values(), (len(matrix), total), device=coo.device, check_invariants=True
        )
        widened.append(_as_layout(wide, matrix))
        offset += len(matrix)
    return widened


def _join(columns: Sequence[Any], place: Place) -> Any:
    first = columns[0]
    if all(isinstance(column, list | tuple) for column in columns):
        return type(first)(chain.from_iterable(columns))
    kinds = [(type(c), getattr(c, "layout", None), getattr(c, "ndim", None)) for c in columns]
    if len(set(kinds)) > 1 or any(column.shape[1:] != first.shape[1:] for column in columns):
        shapes = (str(tuple(c.shape)) if is_array(c) else type(c).__name__ for c in columns)
        raise UnclearRows(f"{name_place(place)} is {some(shapes)} on the ranks in turn")
    if is_numpy(first):
        return sys.modules["numpy"].concatenate(columns)
    if first.layout == torch.strided:
        joined = torch.cat([column.detach() for column in columns])
    else:
        joined = _as_layout(torch.cat([c.detach().to_sparse_coo() for c in columns]), first)
    return joined.requires_grad_(first.requires_grad)


def _join_letters(values: Sequence[Any], parts: Sequence[BatchRows], place: Place) -> str:
    """Joins strings that have one letter for each row. Raises for any other values."""
    pairs = zip(values, parts, strict=True)
    if all(
        isinstance(text, str) and part.columns and len(text) == len(part) for text, part in pairs
    ):
        return "".join(values)
    raise UnclearRows(
        f"{name_place(place)} differs between the ranks, but has no item for each row. Give it "
        "one, or work it out in loss_fn"
    )
