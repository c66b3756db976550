"""Joins the ranks' shards into full tensors, and keeps apart the replicas that differ."""

import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradparity._mesh import Layout
from gradparity._shards.digests import Content
from gradparity._shards.shard import Shard, Shards, put, size_of, take

# Larger tensors are joined anew at each use, so that the caller never holds a second whole model.
_CACHED_ELEMENTS = 1 << 14
_MAPPED_BYTES = 1 << 20
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Held = tuple[int, Shard]
"""A rank and its shard."""


@dataclass(frozen=True)
class Replica:
    """One version of a whole tensor, and the ranks that hold it or a part of it."""

    tensor: Tensor
    ranks: tuple[int, ...]
    unjoined: Content | None = None
    """The same values, where `tensor` is a copy too large to be kept."""

    @property
    def content(self) -> Content:
        return self.unjoined or Content.of(self.tensor)


@dataclass(frozen=True)
class FullTensor:
    """A tensor as the ranks have it. It has no `replicas` if it has no values, or a `problem`."""

    replicas: tuple[Replica, ...]
    shards: tuple[Held, ...]
    unequal_replicas: tuple[int, ...] = ()
    """Ranks that differ only in their data, and yet hold different values."""
    problem: str = ""

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({rank for rank, _ in self.shards}))


class Gathered(Mapping[str, FullTensor]):
    """The tensors of one stage, under the reference's first name for each.

    Where replicas differ, the first is the one that ranks at position `model_rank` hold. Large
    tensors are joined on `device`, if one is given.
    """

    def __init__(
        self,
        by_rank: Mapping[int, Shards],
        layout: Layout,
        first_names: Mapping[str, str] | None = None,
        model_rank: int = 0,
        device: torch.device | None = None,
    ) -> None:
        self.by_rank = by_rank
        self._device = device
        self._layout = layout
        self._first_names = first_names
        self._model_rank = model_rank
        self._cache: dict[str, FullTensor] = {}
        self._held: dict[str, dict[str, list[Held]]] = {}
        """By first name, and then by the name that the ranks use. Tied weights have several."""
        first = first_names or {}
        given: set[str] = set()
        for shards in by_rank.values():
            given.update(first.get(name, name) for name in shards if not shards[name].is_fallback)
        for rank, shards in by_rank.items():
            for alias, shard in shards.items():
                name = first.get(alias, alias)
                if not (shard.is_fallback and name in given):
                    self._held.setdefault(name, {}).setdefault(alias, []).append((rank, shard))

    def __getitem__(self, name: str) -> FullTensor:
        full = self._cache.get(name) or assemble(
            list(self._held[name].values()), self._layout, self._model_rank, self._device
        )
        if math.prod(full.shards[0][1].shape) <= _CACHED_ELEMENTS:
            self._cache[name] = full
        return full

    def __contains__(self, name: object) -> bool:
        return name in self._held

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def seen_from(self, model_rank: int) -> "Gathered":
        """The same tensors, with the replicas of the ranks at this position first."""
        if model_rank == self._model_rank:
            return self
        return Gathered(self.by_rank, self._layout, self._first_names, model_rank, self._device)

    def shards(self, name: str) -> list[Held]:
        """Every rank's shards of one tensor, which are not joined for this."""
        return [held for group in self._held.get(name, {}).values() for held in group]

    def tensors(self) -> Mapping[str, Tensor]:
        """The first replica of each tensor that has values: what the reference takes over."""
        return FirstReplicas(self, [name for name in self if self._has_data(name)])

    def _has_data(self, name: str) -> bool:
        return any(shard.data is not None for _, shard in self.shards(name))


class FirstReplicas(Mapping[str, Tensor]):
    """The first replica of each of these tensors, joined only when it is read."""

    def __init__(self, gathered: Gathered, names: Sequence[str]) -> None:
        self._gathered = gathered
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._gathered[name].replicas[0].tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def shards(self, name: str) -> list[Shard]:
        """The shards that the first replica was joined from."""
        ranks = self._gathered[name].replicas[0].ranks
        return [shard for rank, shard in self._gathered.shards(name) if rank in ranks]


@dataclass
class _Version:
    """One value that ranks hold for one place of a tensor, and those ranks."""

    shard: Shard
    ranks: list[int]


def assemble(
    groups: Sequence[Sequence[Held]],
    layout: Layout,
    model_rank: int,
    device: torch.device | None = None,
) -> FullTensor:
    """Joins one tensor's shards, once for each replica that differs.

    Each group covers the tensor once or more. Weights tied across stages give several groups.
    """

    def is_foreign(ranks: Iterable[int]) -> bool:
        return model_rank > 0 and all(layout.model_rank(rank) != model_rank for rank in ranks)

    if len(groups) == 1 and (whole := _one_whole_tensor(groups[0])) is not None:
        ranks = tuple(sorted({rank for rank, _ in groups[0]}))
        return FullTensor((Replica(whole, ranks),), tuple(groups[0]))
    groups = [_with_fitting_boxes(group) for group in groups]
    shards = tuple(held for group in groups for held in group)
    if problem := _misfit(shards):
        return FullTensor((), shards, problem=problem)
    example = next((shard.data for _, shard in shards if shard.data is not None), None)
    if example is None:
        return FullTensor((), shards)
    shape = shards[0][1].shape
    replicas: list[Replica] = []
    unequal: set[int] = set()
    tilings = [tiling for group in groups for tiling in _tilings(group, layout)]
    for tiling in sorted(tilings, key=lambda held: is_foreign(rank for rank, _ in held)):
        places = _versions_by_place(tiling)
        for versions in places:
            versions.sort(key=lambda version: is_foreign(version.ranks))
            unequal.update(_unequal(versions, layout))
        for index in range(max(map(len, places), default=1)):
            _add_replica(replicas, _replica(places, index, shape, example, device))
    return FullTensor(tuple(replicas), shards, tuple(sorted(unequal)))


def _replica(
    places: Sequence[Sequence[_Version]],
    index: int,
    shape: tuple[int, ...],
    example: Tensor,
    device: torch.device | None,
) -> Replica:
    """Joins version `index` of each place. A place with fewer versions gives its first."""
    parts = []
    ranks: set[int] = set()
    for versions in places:
        if index < len(versions):
            parts.append(versions[index].shard)
            ranks.update(versions[index].ranks)
        else:
            parts.append(versions[0].shard)
    if math.prod(shape) <= _CACHED_ELEMENTS:
        return Replica(_join(parts, shape, example, None), tuple(sorted(ranks)))
    tensor = _join(parts, shape, example, device)
    unjoined = Content(tensor.dtype, shape, partial(_pieces, parts, shape, example))
    return Replica(tensor, tuple(sorted(ranks)), unjoined)


def _one_whole_tensor(group: Sequence[Held]) -> Tensor | None:
    """The tensor, if all ranks hold the same object. Under DDP, equal tensors arrive as one."""
    data = group[0][1].data
    if data is None or data.is_meta:
        return None
    is_whole = all(
        shard.data is data
        and (shard.shape, shard.box, shard.span, shard.terms) == (data.shape, None, None, 1)
        for _, shard in group
    )
    return data if is_whole and data.numel() else None


def _with_fitting_boxes(group: Sequence[Held]) -> Sequence[Held]:
    """Switches to `Shard.other_box` if the shards' sizes do not fit their `box`."""
    if not any(shard.other_box for _, shard in group) or not _misfit(group):
        return group
    return [(rank, replace(shard, box=shard.other_box or shard.box)) for rank, shard in group]


def _add_replica(replicas: list[Replica], new: Replica) -> None:
    for index, known in enumerate(replicas):
        if same_bits(known.tensor, new.tensor):
            replicas[index] = replace(known, ranks=tuple(sorted({*known.ranks, *new.ranks})))
            return
    replicas.append(new)


def _misfit(shards: Sequence[Held]) -> str:
    """Why these shards cannot be joined, or "" if they can."""
    shape = shards[0][1].shape
    for rank, shard in shards:
        if shard.shape != shape:
            return f"rank {shards[0][0]} has shape {shape}, but rank {rank} has {shard.shape}"
        if shard.data is not None and shard.data.is_meta:
            return f"it is still on the meta device on rank {rank}"
        if shard.data is not None and shard.data.numel() != size_of(shard):
            return (
                f"rank {rank} holds {shard.data.numel()} elements, but by its placement it "
                f"should hold {size_of(shard)}"
            )
    return ""


def _tilings(group: Sequence[Held], layout: Layout) -> list[Sequence[Held]]:
    """Splits a group whose shards overlap, by stage or else by rank.

    Stages that shard one tensor in different ways must not overwrite each other's shards.
    """
    sizes = {(shard.box, shard.span): size_of(shard) for _, shard in group}
    if sum(sizes.values()) <= math.prod(group[0][1].shape):
        return [group]
    stages = sorted({layout.model_rank(rank) for rank, _ in group})
    if len(stages) == 1:
        return [[held] for held in group]
    return [[held for held in group if layout.model_rank(held[0]) == stage] for stage in stages]


def _versions_by_place(group: Sequence[Held]) -> list[list[_Version]]:
    places: dict[Any, list[_Version]] = {}
    for rank, shard in group:
        if not size_of(shard):
            continue
        versions = places.setdefault((shard.box, shard.span, shard.term), [])
        for version in versions:
            if _same_values(version.shard.data, shard.data):
                version.ranks.append(rank)
                break
        else:
            versions.append(_Version(shard, [rank]))
    return list(places.values())


def _same_values(left: Tensor | None, right: Tensor | None) -> bool:
    """An absent gradient counts as zero."""
    if left is None or right is None:
        return all(side is None or not side.any() for side in (left, right))
    return same_bits(left, right)


def _unequal(versions: Sequence[_Version], layout: Layout) -> list[int]:
    """The ranks that hold another version than some rank at their own model position."""
    if len(versions) == 1:
        return []
    positions = [{layout.model_rank(rank) for rank in version.ranks} for version in versions]
    unequal = []
    for version in versions:
        for rank in version.ranks:
            if sum(layout.model_rank(rank) in held for held in positions) > 1:
                unequal.append(rank)
    return unequal


def _join(
    shards: Sequence[Shard], shape: tuple[int, ...], example: Tensor, device: torch.device | None
) -> Tensor:
    if len(shards) == 1 and shards[0].terms == 1 and size_of(shards[0]) == math.prod(shape):
        data = shards[0].data
        return example.new_zeros(shape) if data is None else data.reshape(shape)
    full = _zeros(shape, example.dtype, device or example.device)
    if pieces := _in_order(shards, shape, example.dtype):
        places = full.view(-1).split([piece.numel() for piece in pieces])
        for place, piece in zip(places, pieces, strict=True):
            place.view(piece.shape).copy_(piece)
        return full
    is_sum = any(shard.terms > 1 for shard in shards)
    for shard in shards:
        if shard.data is not None:
            data = shard.data.to(full.device, full.dtype).flatten()
            put(full, shard, take(full, shard) + data * shard.weight if is_sum else data)
    return full


def _pieces(shards: Sequence[Shard], shape: tuple[int, ...], example: Tensor) -> list[Tensor]:
    return _in_order(shards, shape, example.dtype) or [_join(shards, shape, example, None)]


def _in_order(shards: Sequence[Shard], shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    """The shards' values, if laid end to end they are the tensor, as FSDP's are. Else `[]`."""
    by_start: dict[int, Tensor] = {}
    for shard in shards:
        if shard.data is None or shard.data.dtype != dtype or shard.terms > 1 or shard.order:
            return []
        if shard.box is None:
            by_start[shard.span[0] if shard.span else 0] = shard.data
        elif (  # one run of whole rows
            not shard.span
            and len(shard.box[0]) == 1
            and shard.box[1:] == tuple(((0, n),) for n in shape[1:])
        ):
            by_start[shard.box[0][0][0] * math.prod(shape[1:])] = shard.data
    pieces = []
    end = 0
    while end in by_start:
        pieces.append(by_start.pop(end))
        end += pieces[-1].numel()
    return pieces if len(pieces) == len(shards) and end == math.prod(shape) else []


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Maps large ones outside the heap, which would keep the memory long after it is freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED_BYTES or device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size), dtype=dtype).view(shape)


def same_bits(left: Tensor, right: Tensor) -> bool:
    """Equal dtype, shape and values, where NaN equals NaN and -0 equals 0."""
    if left is right:
        return True
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    if left.device != right.device:
        device = right.device if left.is_cpu else left.device
        left = left.to(device)
        right = right.to(device)
    if left.is_complex():
        return same_bits(torch.view_as_real(left), torch.view_as_real(right))
    integers = INTEGERS[left.dtype.itemsize]
    if torch.equal(left.view(integers), right.view(integers)):
        return True
    if left.dtype.itemsize == 1 or not left.is_floating_point():
        return False
    return bool(((left == right) | (left.isnan() & right.isnan())).all())
