"""Finds the models of a running program, and names their tensors alike in every process."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from gradparity._mesh import Layout
from gradparity._options import Setup
from gradparity._shards import compat as shards
from gradparity._shards.assemble import INTEGERS, Gathered
from gradparity._shards.names import Names, join
from gradparity._shards.reader import ModelReader, ParamFacts, Slot
from gradparity._shards.shard import Shard, Shards, take
from gradparity._training import compat

_LOOSE = "optimizer"


class ModelKey(NamedTuple):
    """The same for one model in every process, however it is wrapped there."""

    parameters: frozenset[Any]
    occurrence: int
    """Among the models with these parameters, in the order in which they were first used."""


class Naming(NamedTuple):
    """What the ranks put before the names of a model's tensors."""

    label: str
    """Tells it from other models. It is empty for the only one that trains."""
    path: str
    """From the outermost module to the innermost that still holds every parameter."""


@dataclass
class Model:
    root: nn.Module
    names: Names
    reader: ModelReader
    path: str
    key: ModelKey
    kind: str

    def rename(self, name: str, naming: Naming) -> str:
        if name == self.path or not self.path or name.startswith(f"{self.path}."):
            name = join(naming.path, name[len(self.path) :].lstrip("."))
        return join(naming.label, name)


@dataclass
class Models:
    """A model is the outermost module around one that was called, or that an optimizer trains."""

    namings: dict[ModelKey, Naming] = field(default_factory=dict)
    """Only the models that have one are read. The ranks choose them, and the reference is told."""
    found: list[Model] = field(default_factory=list)
    _called: list[nn.Module] = field(default_factory=list)
    _known: WeakSet[nn.Module] = field(default_factory=WeakSet)

    def notice(self, called: nn.Module) -> bool:
        """Whether the module belongs to a model that was not known."""
        if called in self._known:
            return False
        self._known.add(called)
        if not has_parameters(called):
            return False
        self._called.append(called)
        return self._add(_outermost(called, _parents()))

    def look_again(self) -> None:
        """Before training starts, a model may have been run and only then wrapped or sharded."""
        self.found, parents = [], _parents()
        for called in self._called:
            self._add(_outermost(called, parents))

    def add_trained_by(self, optimizer: Any) -> None:
        if not (unknown := self._unknown(optimizer)):
            return
        parents, wanted = _parents(), set(map(id, unknown))
        owners = {
            id(param): module
            for module in _all_modules()
            for param in shards.own_parameters(module).values()
            if id(param) in wanted
        }
        for owner in dict.fromkeys(owners[id(p)] for p in unknown if id(p) in owners):
            self._add(_outermost(owner, parents))
        if loose := self._unknown(optimizer):
            self._add(compat.holder_of({f"param{i}": p for i, p in enumerate(loose)}), _LOOSE)

    def name_new(self, trained: Iterable[Tensor]) -> None:
        """On the ranks."""
        held = set(map(id, trained))
        new = [model for model in self.found if model.key not in self.namings]
        training = [
            model
            for model in new
            if model.kind != _LOOSE and not held.isdisjoint(map(id, model.reader.trained()))
        ]
        for model in new:
            labels = {naming.label for naming in self.namings.values()}
            is_the_model = len(training) == 1 and training[0] is model and "" not in labels
            numbered = (f"{model.kind}{n if n > 1 else ''}" for n in range(1, len(labels) + 2))
            label = "" if is_the_model else next(each for each in numbered if each not in labels)
            self.namings[model.key] = Naming(label, model.path)

    def slots(self) -> dict[str, Slot]:
        return {
            model.rename(name, naming): slot
            for model, naming in self._named()
            for name, slot in model.reader.slots().items()
        }

    def held_by(self, optimizer: Any) -> dict[str, Slot]:
        held = set(map(id, parameters_of(optimizer)))
        return {name: slot for name, slot in self.slots().items() if id(slot.trained) in held}

    def state(self, transient: bool = False) -> dict[str, Shard]:
        """The weights and the buffers. `transient` adds those that no checkpoint holds: caches."""
        state = {name: slot.value() for name, slot in self.slots().items()}
        for model, naming in self._named():
            left_out = set() if transient else _transient_buffers(model)
            buffers = model.reader.buffers().items()
            state |= {model.rename(n, naming): b for n, b in buffers if n not in left_out}
        return state

    def facts(self, optimizer: Any) -> dict[str, ParamFacts]:
        facts = {}
        for model, naming in self._named():
            slots = model.reader.slots()
            for name, fact in model.reader.facts(parameters_of(optimizer)).items():
                first = model.rename(fact.first_name, naming)
                trains = slots[fact.first_name].trained.requires_grad
                facts[model.rename(name, naming)] = replace(
                    fact, first_name=first, requires_grad=trains
                )
        return facts

    def trained_by(self, optimizer: Any) -> set[ModelKey]:
        """The models that have a gradient for this optimizer."""
        held = {id(param) for param in parameters_of(optimizer) if param.grad is not None}
        return {
            model.key
            for model in self.found
            if any(id(slot.trained) in held for slot in model.reader.slots().values())
        }

    def name_of(self, called: nn.Module) -> str:
        for model, naming in self._named():
            if (name := model.names.of_modules(model.root).get(called)) is not None:
                is_around_all = f"{model.path}.".startswith(f"{name}.") or not name
                return naming.label if is_around_all else model.rename(name, naming)
        return type(called).__name__

    def batch_norm_buffers(self) -> set[str]:
        return {
            model.rename(join(model.names.of_modules(model.root)[norm], leaf), naming)
            for model, naming in self._named()
            for norm in compat.local_batch_norms(model.root)
            for leaf in shards.own_buffers(norm)
        }

    def _named(self) -> Iterator[tuple[Model, Naming]]:
        return ((each, self.namings[each.key]) for each in self.found if each.key in self.namings)

    def _unknown(self, optimizer: Any) -> list[Tensor]:
        known = {id(s.trained) for model in self.found for s in model.reader.slots().values()}
        return [param for param in parameters_of(optimizer) if id(param) not in known]

    def _add(self, root: nn.Module, kind: str | None = None) -> bool:
        self._known.update(root.modules())
        names = Names()
        reader = ModelReader(Setup(root), names)
        known = {id(param) for model in self.found for param in model.reader.trained()}
        if known.issuperset(map(id, reader.trained())):
            return False
        path = _common_path(reader.slots())
        aliases = [name for name in reader.facts(()) if not path or name.startswith(f"{path}.")]
        parameters: frozenset[Any] = frozenset(name[len(path) :].lstrip(".") for name in aliases)
        if kind == _LOOSE:  # Their names say nothing, and a flat partition must match no other.
            parameters = frozenset((n, s.value().shape) for n, s in reader.slots().items())
        occurrence = Counter(model.key.parameters for model in self.found)[parameters]
        if kind is None:
            kind = type([m for m, name in names.of_modules(root).items() if not name][-1]).__name__
        key = ModelKey(parameters, occurrence)
        self.found.append(Model(root, names, reader, path, key, kind.removeprefix("FSDP") or kind))
        compat.Dropout.turn_off_in(root)
        return True


def has_parameters(module: nn.Module) -> bool:
    return any(shards.own_parameters(each) for each in module.modules())


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _all_modules() -> list[nn.Module]:
    # By type, since isinstance() would wake lazy proxies. A half-made module has no parts.
    found = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [module for module in found if "_modules" in vars(module)]


def _parents() -> dict[int, list[nn.Module]]:
    """A module does not know its parent, and a framework may call any part of the user's model."""
    gc.collect()
    parents: dict[int, list[nn.Module]] = {}
    for module in _all_modules():
        for _, child in shards.children(module):
            parents.setdefault(id(child), []).append(module)
    return parents


def _outermost(module: nn.Module, parents: Mapping[int, list[nn.Module]]) -> nn.Module:
    around = [module]
    for inner in around:
        around += [outer for outer in parents.get(id(inner), ()) if outer not in around]
    return max(around, key=lambda outer: len(list(outer.modules())))


def _common_path(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _transient_buffers(model: Model) -> set[str]:
    return {
        join(prefix, leaf)
        for _, prefix, module in model.names.walk(model.root)
        for leaf in shards.own_buffers(module)
        if not shards.is_persistent(module, leaf)
    }


def load(state: Shards, values: Mapping[str, Tensor]) -> None:
    """Writes whole tensors into a process's shards, unseen by autograd. Misfits are left out."""
    for name, shard in state.items():
        if name in values and shard.data is not None and values[name].shape == shard.shape:
            part = take(values[name], shard)
            shard.data.data.copy_(part.view(shard.data.shape))


def whole(state: Shards) -> dict[str, Tensor]:
    """The tensors of a process that holds all of each, as one rank does even under FSDP."""
    return dict(Gathered({0: state}, Layout({"dp": 1}, ("dp",))).tensors())


def copied(state: Shards) -> dict[str, Shard]:
    return {
        name: shard if shard.data is None else replace(shard, data=shard.data.to("cpu", copy=True))
        for name, shard in state.items()
    }


@dataclass
class Changes:
    """Tells which tensors have changed, so that the others need not be sent again.

    It goes by their bits. A version counter misses what is written through `.data`.
    """

    _checksums: dict[str, object] = field(default_factory=dict)

    def among(self, state: Shards) -> dict[str, Shard]:
        """Those that are new, or differ from the last call."""
        checksums = {name: _checksum(shard) for name, shard in state.items()}
        changed = [name for name in state if self._checksums.get(name) != checksums[name]]
        self._checksums.update(checksums)
        return {name: state[name] for name in changed}

    def has_seen(self, name: str) -> bool:
        return name in self._checksums


# Sums of columns, unlike one sum, change when values trade places.
_COLUMNS = 251


def _checksum(shard: Shard) -> object:
    data = shard.data
    if data is None or data.is_meta or not data.numel():
        return shard.shape
    flat = (torch.view_as_real(data) if data.is_complex() else data).reshape(-1)
    bits = flat.view(INTEGERS[flat.itemsize])
    end = len(bits) - len(bits) % _COLUMNS
    # In their own width, where sums wrap around: a wider one would copy the tensor.
    sums = bits[:end].view(-1, _COLUMNS).sum(0, dtype=bits.dtype)
    return shard.shape, data.dtype, hash(repr(torch.cat([sums, bits[end:]]).tolist()))
