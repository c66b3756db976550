"""Reads a rank's own shards of a wrapped model's tensors, under the reference's names."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._options import Setup, Split
from gradparity._shards import compat
from gradparity._shards.names import Names, join, matching
from gradparity._shards.shard import HandCut, Shard, Shards, place, shard_of


@dataclass(frozen=True)
class ParamFacts:
    """`first_name` is the first of the names under which this rank holds the same parameter."""

    first_name: str
    requires_grad: bool
    in_optimizer: bool


@dataclass(frozen=True)
class Slot:
    """One name of a parameter. Tied names share an `identity`; the optimizer holds `trained`."""

    identity: Hashable
    trained: Tensor
    flat: compat.FlatEntry | None = None
    by_layout: Callable[[Shard], Shard] = lambda shard: shard
    """Applies what `Setup(layouts=...)` says of it."""

    def value(self) -> Shard:
        if self.flat is None:
            shard = shard_of(self.trained)
            if compat.is_quantized(self.trained):
                shard = replace(shard, memory=tuple(compat.memory_of(self.trained)))
            return self.by_layout(shard)
        return self.by_layout(_of_flat(self.flat.value, self.flat))

    def grad(self) -> Shard:
        if self.flat is None:
            return self.by_layout(shard_of(self.trained.grad, like=self.trained))
        return self.by_layout(_of_flat(self.flat.grad, self.flat))

    def full_shape(self) -> tuple[int, ...]:
        return self.by_layout(shard_of(None, like=self.trained)).shape

    def alongside(self, tensor: Tensor) -> Shard | None:
        """Places a tensor that has one element for each of `trained`, such as a moment of Adam."""
        if tensor.shape != self.trained.shape or not compat.is_plain(tensor):
            return None
        if self.flat is None:
            return self.by_layout(shard_of(tensor, like=self.trained))
        data = compat.plain_data(tensor)
        if data.numel() != self.flat.value.numel():
            data = data[self.flat.local]
        elif self.flat.order and data.dim() > 1:
            data = data.permute(self.flat.order)
        return self.by_layout(_of_flat(data.flatten(), self.flat))


def _of_flat(data: Tensor | None, entry: compat.FlatEntry) -> Shard:
    return place(Shard(data, entry.shape, span=entry.span, order=entry.order), entry.spec)


class ModelReader:
    """Reads one rank's shards. It issues no collective and changes nothing in the model."""

    def __init__(self, setup: Setup, names: Names, mesh: Any = None) -> None:
        self._setup = setup
        self._names = names
        self._layouts = _read_layouts(setup.layouts, names, mesh)
        slots = dict(self._live_slots())
        # Any one name of a tied weight speaks for all of them.
        by_identity = {slots[n].identity: cut for n, cut in self._layouts.items() if n in slots}
        for name, slot in slots.items():
            if slot.identity in by_identity:
                self._layouts.setdefault(name, by_identity[slot.identity])
        self._at_setup = dict(self._live_slots())

    def facts(self, optimized: Iterable[Tensor]) -> dict[str, ParamFacts]:
        held = {id(param) for param in optimized}
        first: dict[Hashable, str] = {}
        return {
            name: ParamFacts(
                first_name=first.setdefault(slot.identity, name),
                requires_grad=slot.trained.requires_grad,
                in_optimizer=id(slot.trained) in held,
            )
            for name, slot in self._at_setup.items()
        }

    def params(self) -> Shards:
        if self._setup.read_params is None:
            return {name: slot.value() for name, slot in self.slots().items()}
        given = self._ask(self._setup.read_params, "read_params")
        if given is None:
            raise TypeError("Setup(read_params=...) returned None; return the named tensors.")
        return self._completed(given, Slot.value)

    def grads(self) -> Shards | None:
        """`None` if the set-up's own reader says that they cannot be seen."""
        if self._setup.read_grads is None:
            return {name: slot.grad() for name, slot in self.slots().items()}
        given = self._ask(self._setup.read_grads, "read_grads")
        return None if given is None else self._completed(given, Slot.grad)

    def _completed(self, given: Shards, read: Callable[[Slot], Shard]) -> Shards:
        """Adds what the user's reader left out. What it gave is not read: that might fail."""
        known = {slot.identity for name, slot in self._at_setup.items() if name in given}
        found = {}
        for name, slot in self.slots().items():
            if name not in given and slot.identity not in known:
                # A reader that gathers on one rank gives nothing on the others.
                with nullcontext() if given else suppress(compat.Unreadable):
                    found[name] = replace(read(slot), is_fallback=True)
        return {**found, **given}

    def buffers(self) -> Shards:
        return {name: self._placed(name, buffer) for name, buffer in self._buffers()}

    def broadcast_buffers(self) -> dict[str, int]:
        """The buffers that DDP overwrites before a forward, and the rank that each comes from."""
        sources = compat.broadcast_buffers(self._setup.model)
        return {name: sources[id(b)] for name, b in self._buffers() if id(b) in sources}

    def wrappers(self) -> set[str]:
        return set(filter(None, map(compat.wrapper_of, self._setup.model.modules())))

    def units(self) -> dict[str, torch.dtype | None]:
        """FSDP's units by name, each with the dtype that it casts its inputs to."""
        units: dict[str, torch.dtype | None] = {}
        for module, name in self._names.of_modules(self._setup.model).items():
            if compat.is_fsdp_unit(module):
                units[name] = compat.input_dtype(module, is_root=not units)
        return units

    def _placed(self, name: str, tensor: Tensor) -> Shard:
        shard = shard_of(tensor)
        is_whole = shard.shape == self._names.shapes.get(name)  # as a reader may have gathered it
        return self._layouts[name].place(shard) if name in self._layouts and not is_whole else shard

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for _, prefix, module in self._names.walk(self._setup.model):
            for name, buffer in compat.own_buffers(module).items():
                yield self._names.of_tensor(join(prefix, name)), buffer

    def trained(self) -> list[Tensor]:
        return [slot.trained for slot in self._at_setup.values()]

    def slots(self) -> dict[str, Slot]:
        """Each parameter once, under its first name."""
        # DDP over tensor parallel unregisters its parameters, and FSDP2 may leave unsharded
        # stand-ins registered: in both cases the ones from set-up are those that train.
        slots = dict(self._at_setup)
        for name, slot in self._live_slots():
            was_sharded = name in slots and compat.is_dtensor(slots[name].trained)
            if not was_sharded or slot.trained.grad is not None:
                slots[name] = slot
        first: dict[Hashable, tuple[str, Slot]] = {}
        for name, slot in slots.items():
            first.setdefault(slot.identity, (name, slot))
        return dict(first.values())

    def _live_slots(self) -> Iterator[tuple[str, Slot]]:
        """Each name of each parameter that is in the model right now."""
        managed: dict[nn.Module, dict[str, Slot]] = {}
        for _, prefix, module in self._names.walk(self._setup.model):
            for index, entry in enumerate(compat.flat_entries(module)):
                for owner, leaf in entry.places:
                    slot = Slot((id(module), index), entry.trained, entry)
                    managed.setdefault(owner, {})[leaf] = slot
            params = compat.own_parameters(module)
            params.pop(compat.FLAT_PARAM, None)
            slots = {leaf: Slot(id(param), param) for leaf, param in params.items()}
            for leaf, slot in (slots | managed.get(module, {})).items():
                name = self._names.of_tensor(join(prefix, leaf))
                if name in self._layouts:
                    slot = replace(slot, by_layout=self._layouts[name].place)
                yield name, slot

    def _ask(self, read: Callable[[Any], Any], field: str) -> dict[str, Shard] | None:
        """Calls the user's reader from this field of `Setup`, and places what it gives."""
        given = read(self._setup.model)
        if given is None:
            return None
        pairs = given.items() if isinstance(given, Mapping) else given
        shards = {}
        for path, tensor in pairs:
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"Setup({field}=...) must map names to tensors, but {path!r} is a "
                    f"{type(tensor).__name__}. Convert it to its real values."
                )
            name = self._names.of_path(path)
            shards[name] = self._placed(name, tensor)
        return shards


def _read_layouts(layouts: Mapping[str, Split], names: Names, mesh: Any) -> dict[str, HandCut]:
    found = {}
    for pattern, split in layouts.items():
        if isinstance(split.axis, str) and split.axis not in mesh.mesh_dim_names:
            raise ValueError(f"{split} names no axis of the mesh, which has {mesh.mesh_dim_names}.")
        group = mesh.get_group(split.axis) if isinstance(split.axis, str) else split.axis
        for name in matching("Setup(layouts=...)", pattern, names.shapes):
            shape = names.shapes[name]
            fused = split.fused
            length = shape[split.dim] if -len(shape) <= split.dim < len(shape) else 0
            parts = (length // fused,) * fused if isinstance(fused, int) else tuple(fused)
            if not length or sum(parts) != length:
                raise ValueError(f"{split} does not fit {name}, whose shape is {shape}.")
            dim = split.dim % len(shape)
            found[name] = HandCut(name, shape, dim, parts, group.size(), group.rank())
    return found
