"""Which other ranks hold each of this rank's weights, going by the job's own process groups."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gradparity._options import Setup, Split
from gradparity._shards import compat
from gradparity._shards.names import Names, join, matching
from gradparity._shards.reader import ModelReader, Slot


@dataclass(frozen=True)
class Place:
    """Ranks are replicas if their groups connect them, and their positions are equal."""

    leaders: tuple[int, ...] | None
    """The first rank of each group that connects it with others. `None` stands for all ranks."""
    position: tuple[int, ...]
    """Along each axis that cuts it, or that holds other stages."""


@dataclass(frozen=True)
class Weight:
    name: str
    slot: Slot
    place: Place

    def memory(self) -> list[Tensor]:
        if self.slot.flat is not None:
            return [self.slot.flat.value]
        return compat.memory_of(self.slot.trained)


@dataclass(frozen=True)
class Holdings:
    weights: Sequence[Weight]
    left_out: Sequence[str]
    """The weights that DDP was told to ignore, and that no layout places."""
    patterns: frozenset[str]
    """The patterns in `layouts` that match a weight of this rank."""


def read_holdings(stages: Sequence[nn.Module], layouts: Mapping[str, Split]) -> Holdings:
    weights = []
    left_out = []
    patterns = set()
    for index, stage in enumerate(stages):
        wrappers = compat.data_parallel_groups(stage)
        slots = dict(_slots(stage, wrappers))
        splits: dict[str, Any] = {}
        for pattern, split in layouts.items():
            with suppress(ValueError):  # It may match on another rank, which has another stage.
                splits |= dict.fromkeys(matching("layouts", pattern, slots), split.axis)
                patterns.add(pattern)
        axes = _model_axes(slots, wrappers, splits)
        for name, slot in slots.items():
            wrapper = wrappers.get(id(slot.trained))
            is_placed = name in splits or _spec(slot) is not None
            # Stages of one rank may have the same names.
            full = join(f"stage{index}", name) if len(stages) > 1 else name
            if wrapper is not None and wrapper.is_ignored and not is_placed:
                left_out.append(full)
            else:
                weights.append(Weight(full, slot, _place(slot, wrapper, splits.get(name), axes)))
    return Holdings(weights, left_out, frozenset(patterns))


def _slots(stage: nn.Module, wrappers: Mapping[int, compat.Wrapper]) -> Iterator[tuple[str, Slot]]:
    seen = set()
    for name, slot in ModelReader(Setup(stage), Names()).slots().items():
        # After a forward, FSDP2 may have left the gathered weight in the place of the shard.
        wrapper = wrappers.get(id(slot.trained))
        if wrapper is not None and slot.flat is None:
            slot = replace(slot, trained=wrapper.param)
        seen.add(id(slot.trained))
        yield name, slot
    # DDP over tensor parallel takes its parameters off their modules.
    for number, wrapper in enumerate(wrappers.values()):
        if id(wrapper.param) not in seen and compat.sharding_spec(wrapper.param) is not None:
            seen.add(id(wrapper.param))
            yield f"parameter {number}", Slot(id(wrapper.param), wrapper.param)


def _spec(slot: Slot) -> Any:
    return compat.sharding_spec(slot.trained) if slot.flat is None else slot.flat.spec


def _model_axes(
    slots: Mapping[str, Slot], wrappers: Mapping[int, compat.Wrapper], splits: Mapping[str, Any]
) -> set[tuple[int, ...]]:
    """The groups of tensor and expert parallel. A weight that they do not cut is on all of them."""
    axes = {_ranks(group) for group in splits.values()}
    seen = set()
    for slot in slots.values():
        wrapper = wrappers.get(id(slot.trained))
        groups = () if wrapper is None else wrapper.groups
        spec = _spec(slot)
        if spec is None:
            continue
        key = (id(spec.mesh), *map(id, groups))
        if key not in seen:
            seen.add(key)
            axes |= set(map(_ranks, spec.mesh.get_all_groups())) - set(map(_ranks, groups))
    return axes


def _place(
    slot: Slot, wrapper: compat.Wrapper | None, split: Any, axes: set[tuple[int, ...]]
) -> Place:
    position = [] if split is None else [split.rank()]
    if (spec := _spec(slot)) is not None:
        cuts = zip(spec.placements, spec.mesh.get_coordinate() or (), strict=False)
        position += [along for placement, along in cuts if not placement.is_replicate()]
    if wrapper is None:
        # Its gradient is reduced by hand if at all, so nothing says which ranks are data ranks.
        return Place(None, (*position, *_stage_of(slot)))
    if wrapper.flat_cut is not None:
        position.append(wrapper.flat_cut.rank())
    leaders = {ranks[0] for ranks in axes}
    leaders |= {dist.get_global_rank(group, 0) for group in wrapper.groups}
    return Place(tuple(sorted(leaders)), tuple(position))


def _stage_of(slot: Slot) -> list[int]:
    spec = _spec(slot)
    root = None if spec is None else compat.root_mesh(spec.mesh)
    if root is None or "pp" not in (root.mesh_dim_names or ()):
        return []
    return [root.get_local_rank("pp")]


def _ranks(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))
