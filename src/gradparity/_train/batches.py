"""Splits, joins and moves batches: tensors in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
        for key, value in batch.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if is_record(batch):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_tensors(function, getattr(batch, field.name))
            object.__setattr__(record, field.name, value)  # it may be frozen
        return record
    return batch


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_record(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def fresh_copy(batch: Any, device: torch.device) -> Any:
    """A copy on `device`, which the model may change in place without harm to the next pass."""
    return map_tensors(
        lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad), batch
    )


def split_rows(batch: Any, parts: int) -> list[Any]:
    """Equal parts along dim 0. Every part gets the scalars."""

    def part(index: int) -> Any:
        return map_tensors(lambda t: t.unflatten(0, (parts, -1))[index] if t.dim() else t, batch)

    return [part(index) for index in range(parts)]


def join_rows(batches: Sequence[Any]) -> Any | None:
    """The batches joined along dim 0, or `None` if they do not line up."""
    columns = [tensors_in(batch) for batch in batches]
    if not columns[0] or any(len(column) != len(columns[0]) for column in columns):
        return None
    joined = []
    for first, *rest in zip(*columns, strict=True):
        if any(t.dim() != first.dim() or t.shape[1:] != first.shape[1:] for t in rest):
            return None
        if not first.dim() and any(t != first for t in rest):
            return None
        joined.append(torch.cat([first, *rest]) if first.dim() else first)
    remaining = iter(joined)
    return map_tensors(lambda _: next(remaining), batches[0])
