"""Joins the ranks' pieces into whole tensors, and keeps apart the copies that differ."""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradparity._judge.bits import same_bits
from gradparity._mesh import Layout
from gradparity._shards.snapshot import Piece, Pieces

# Larger tensors are joined anew at each use, so that the caller never holds a second whole model.
_CACHED_ELEMENTS = 1 << 14
_MAPPED_BYTES = 1 << 20

Held = tuple[int, Piece]


@dataclass(frozen=True)
class Copy:
    """One version of a whole tensor, and the ranks that hold it or a part of it."""

    tensor: Tensor
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Whole:
    """A tensor as the ranks have it. With no `copies`, none has values, or there is a `problem`."""

    copies: tuple[Copy, ...]
    pieces: tuple[Held, ...]
    unequal_replicas: tuple[int, ...] = ()
    """Ranks that differ only in their data, and yet hold different values."""
    problem: str = ""

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({rank for rank, _ in self.pieces}))


class Gathered(Mapping[str, Whole]):
    """The tensors of one stage, under the reference's first name for each."""

    def __init__(
        self,
        by_rank: Mapping[int, Pieces],
        layout: Layout,
        first_names: Mapping[str, str] | None = None,
    ) -> None:
        self.by_rank = by_rank
        self._layout = layout
        self._cache: dict[str, Whole] = {}
        self._held: dict[str, dict[str, list[Held]]] = {}
        first = first_names or {}
        given = {first.get(n, n) for ps in by_rank.values() for n in ps if not ps[n].fallback}
        for rank, pieces in by_rank.items():
            for alias, piece in pieces.items():
                name = first.get(alias, alias)
                if not (piece.fallback and name in given):
                    self._held.setdefault(name, {}).setdefault(alias, []).append((rank, piece))

    def __getitem__(self, name: str) -> Whole:
        whole = self._cache.get(name) or assemble(list(self._held[name].values()), self._layout)
        if math.prod(whole.pieces[0][1].shape) <= _CACHED_ELEMENTS:
            self._cache[name] = whole
        return whole

    def __contains__(self, name: object) -> bool:
        return name in self._held

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def tensors(self) -> Mapping[str, Tensor]:
        """The first copy of each tensor that has values: what the reference takes over."""
        return _FirstCopies(self, [name for name in self if self._has_data(name)])

    def _has_data(self, name: str) -> bool:
        return any(p.data is not None for held in self._held[name].values() for _, p in held)


class _FirstCopies(Mapping[str, Tensor]):
    def __init__(self, gathered: Gathered, names: Sequence[str]) -> None:
        self._gathered, self._names = gathered, dict.fromkeys(names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._gathered[name].copies[0].tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass
class _Version:
    piece: Piece
    ranks: list[int]


def assemble(groups: Sequence[Sequence[Held]], layout: Layout) -> Whole:
    """Each group tiles the tensor once or more. Weights tied across stages give several groups."""
    pieces = tuple(held for group in groups for held in group)
    if problem := _misfit(pieces):
        return Whole((), pieces, problem=problem)
    example = next((piece.data for _, piece in pieces if piece.data is not None), None)
    if example is None:
        return Whole((), pieces)
    copies: list[Copy] = []
    unequal: set[int] = set()
    for tiling in (tiling for group in groups for tiling in _tilings(group, layout)):
        places = _versions_by_place(tiling)
        unequal.update(rank for versions in places for rank in _unequal(versions, layout))
        for index in range(max(map(len, places), default=1)):
            chosen = [versions[index if index < len(versions) else 0] for versions in places]
            ranks = {r for versions in places for v in versions[index:][:1] for r in v.ranks}
            tensor = _join([version.piece for version in chosen], pieces[0][1].shape, example)
            _add_copy(copies, Copy(tensor, tuple(sorted(ranks))))
    return Whole(tuple(copies), pieces, tuple(sorted(unequal)))


def _add_copy(copies: list[Copy], new: Copy) -> None:
    for index, known in enumerate(copies):
        if same_bits(known.tensor, new.tensor):
            copies[index] = Copy(known.tensor, tuple(sorted({*known.ranks, *new.ranks})))
            return
    copies.append(new)


def _misfit(pieces: Sequence[Held]) -> str:
    shape = pieces[0][1].shape
    for rank, piece in pieces:
        if piece.shape != shape:
            return f"rank {pieces[0][0]} has shape {shape}, but rank {rank} has {piece.shape}"
        if piece.data is not None and piece.data.is_meta:
            return f"it is still on the meta device on rank {rank}"
        if piece.data is not None and piece.data.numel() != size_of(piece):
            return (
                f"rank {rank} holds {piece.data.numel()} elements, but by its placement it "
                f"should hold {size_of(piece)}"
            )
    return ""


def _tilings(group: Sequence[Held], layout: Layout) -> list[Sequence[Held]]:
    """Stages that shard one tensor in different ways must not overwrite each other's pieces."""
    sizes = {(p.box, p.span): size_of(p) for _, p in group}
    if sum(sizes.values()) <= math.prod(group[0][1].shape):
        return [group]
    stages = sorted({layout.model_rank(rank) for rank, _ in group})
    if len(stages) == 1:
        return [[held] for held in group]
    return [[held for held in group if layout.model_rank(held[0]) == stage] for stage in stages]


def _versions_by_place(group: Sequence[Held]) -> list[list[_Version]]:
    places: dict[Any, list[_Version]] = {}
    for rank, piece in group:
        if size_of(piece):
            versions = places.setdefault((piece.box, piece.span, piece.term), [])
            same = next((v for v in versions if _same_values(v.piece.data, piece.data)), None)
            if same is None:
                versions.append(same := _Version(piece, []))
            same.ranks.append(rank)
    return list(places.values())


def _same_values(left: Tensor | None, right: Tensor | None) -> bool:
    if left is None or right is None:
        return all(side is None or not side.any() for side in (left, right))
    return same_bits(left, right)


def _unequal(versions: Sequence[_Version], layout: Layout) -> list[int]:
    if len(versions) == 1:
        return []
    lines = [{layout.model_rank(rank) for rank in version.ranks} for version in versions]
    return [
        rank
        for version in versions
        for rank in version.ranks
        if sum(layout.model_rank(rank) in line for line in lines) > 1
    ]


def _join(pieces: Sequence[Piece], shape: tuple[int, ...], example: Tensor) -> Tensor:
    if len(pieces) == 1 and pieces[0].terms == 1 and size_of(pieces[0]) == math.prod(shape):
        data = pieces[0].data
        return example.new_zeros(shape) if data is None else data.reshape(shape)
    whole = _zeros(shape, example)
    is_sum = any(piece.terms > 1 for piece in pieces)
    for piece in pieces:
        if piece.data is not None:
            data = piece.data.to(whole.dtype).flatten()
            put(whole, piece, take(whole, piece) + data * piece.weight if is_sum else data)
    return whole


def _zeros(shape: tuple[int, ...], example: Tensor) -> Tensor:
    """Large ones bypass the heap, which would keep the room of each long after it is freed."""
    size = math.prod(shape) * example.itemsize
    if size < _MAPPED_BYTES or not example.is_cpu:
        return example.new_zeros(shape)
    return torch.frombuffer(mmap.mmap(-1, size), dtype=example.dtype).view(shape)


def size_of(piece: Piece) -> int:
    if piece.span is not None:
        return piece.span[1] - piece.span[0]
    if piece.box is None:
        return math.prod(piece.shape)
    return math.prod(sum(stop - start for start, stop in runs) for runs in piece.box)


def take(whole: Tensor, piece: Piece) -> Tensor:
    """The elements of `whole` that `piece` covers, flattened."""
    flat = whole[_index(piece)].flatten()
    return flat if piece.span is None else flat[slice(*piece.span)]


def put(whole: Tensor, piece: Piece, values: Tensor) -> None:
    if piece.box is None:
        whole.view(-1)[slice(*piece.span or (None,))] = values
        return
    box = whole[_index(piece)]
    if piece.span is not None:
        values = box.flatten().slice_scatter(values, 0, *piece.span)
    whole[_index(piece)] = values.view(box.shape)


def _index(piece: Piece) -> Any:
    if piece.box is None:
        return ...
    if all(len(runs) <= 1 for runs in piece.box):
        return tuple(slice(*runs[0]) if runs else slice(0) for runs in piece.box)
    lists = [[i for run in runs for i in range(*run)] for runs in piece.box]
    return torch.meshgrid([torch.tensor(i, dtype=torch.long) for i in lists], indexing="ij")
