"""Finds the models of a running program, and names their tensors alike in every process."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from gradparity._compat import is_compiler_running
from gradparity._diagnosis.trace import is_within
from gradparity._drivers import compat
from gradparity._drivers.copies import Copies, Copy
from gradparity._events import ModelKey, Naming
from gradparity._options import Setup
from gradparity._reference.recipe import parameters_of
from gradparity._shards import compat as shards
from gradparity._shards.assemble import INTEGERS, same_bits
from gradparity._shards.names import Names, join
from gradparity._shards.reader import ModelReader, ParamFacts, Slot
from gradparity._shards.shard import Shard, Shards, shard_of

_LOOSE = "optimizer"


class _Collection(nn.Module):
    """Holds a program's models, so that they can be walked as one."""


@dataclass(eq=False)
class _Model:
    root: nn.Module
    reader: ModelReader
    path: str
    key: ModelKey
    kind: str
    is_named: bool = False
    is_idle: bool = False
    entry: str | None = None
    """The first of the modules around all its parameters that was called."""


@dataclass
class Models:
    """A model is the outermost module around one that was called, is trained, or is merely kept."""

    namings: dict[ModelKey, Naming] = field(default_factory=dict)
    """Only the models that have one are read. The ranks choose them, and the reference is told."""
    names: Names = field(default_factory=Names)
    collection: nn.Module = field(default_factory=_Collection)
    copies: Copies = field(default_factory=Copies)
    _found: list[_Model] = field(default_factory=list)
    _known: WeakSet[nn.Module] = field(default_factory=WeakSet)
    _made: WeakKeyDictionary[nn.Module, None] = field(default_factory=WeakKeyDictionary)
    """In the order in which they were made, which is the same in every process."""

    def keys(self) -> set[ModelKey]:
        return {model.key for model in self._found}

    def notice(self, called: nn.Module) -> None:
        if called not in self._known:
            self._known.add(called)
            if has_parameters(called):
                self._add(_model_around(called, _parents()))

    def add_trained_by(self, optimizer: Any) -> None:
        wanted = set(map(id, self._unknown(optimizer)))
        if not wanted:
            return
        parents = _parents()
        for module in _all_modules():
            if not wanted.isdisjoint(map(id, shards.own_parameters(module).values())):
                self._add(_outermost(module, parents))
                wanted = set(map(id, self._unknown(optimizer)))
        if loose := self._unknown(optimizer):
            self._add(compat.holder_of({f"param{i}": p for i, p in enumerate(loose)}), _LOOSE)

    def note_made(self, module: nn.Module) -> None:
        if module not in self._known and type(module) is not Copy and not is_compiler_running():
            self._made.setdefault(module)

    def add_idle(self) -> None:
        """Adds the models that the program keeps but has not called or trained, like an average."""
        if not any(self._has_weights(made) for made in self._made if made not in self._known):
            return
        parents = _parents()
        known = len(self._found)
        for module in list(self._made):
            root = _outermost(module, parents)
            if module in self._known or root in self._known or not self._has_weights(root):
                continue
            if all(compat.is_ordinary(shards.local_part(param)) for param in root.parameters()):
                self._add(root)
        self._made.clear()
        for model in self._found[known:]:
            model.is_idle = True

    def add_copies(self, step: int) -> None:
        """Adds the lists and dicts in which the program keeps copies of a model's weights."""
        self.copies.catch_up(retires=True)
        roots = [model.root for model in self._found]
        taken = (tensor for root in roots for tensor in (*root.parameters(), *root.buffers()))
        for copy in self.copies.find(self._covers_a_model, taken, step):
            number = copy.origin.line.rpartition(":")[2].partition(" ")[0]
            self._add(copy, f"copy_from_line_{number}")
            self._found[-1].is_idle = True

    def _has_weights(self, module: nn.Module) -> bool:
        """Whether it has parameters, or buffers in the shapes of a trained model's.

        An average may keep its weights as buffers. Other buffers, as a metric's, rightly differ.
        """
        return has_parameters(module) or self._covers_a_model(list(module.buffers()))

    def _covers_a_model(self, tensors: Collection[Tensor]) -> bool:
        shapes = Counter(tuple(tensor.shape) for tensor in tensors)
        for model in self._found:
            trained = [slot for slot in model.reader.slots().values() if slot.trained.requires_grad]
            if trained and Counter(tuple(slot.full_shape()) for slot in trained) <= shapes:
                return True
        return False

    def idle_names(self, optimizers: Iterable[Any]) -> set[str]:
        """The weights that nothing trains, and the buffers of the models that are merely kept."""
        held: set[int] = set()
        for optimizer in optimizers:
            held.update(id(param) for param in parameters_of(optimizer) if param.requires_grad)
        weights = {name for name, slot in self.slots().items() if id(slot.trained) not in held}
        idle = [model for model in self._named() if model.is_idle]
        return weights | {name for model in idle for name in self.buffers(model.root)}

    def choose_namings(self, trained: Iterable[Tensor]) -> None:
        """On the ranks: labels each new model by its class. A sole trained model gets no label."""
        held = set(map(id, trained))
        new = [model for model in self._found if model.key not in self.namings]
        training = [
            model
            for model in new
            if model.kind != _LOOSE and not held.isdisjoint(map(id, model.reader.trained()))
        ]
        for model in new:
            labels = {naming.label for naming in self.namings.values()}
            label = model.kind
            number = 1
            while label in labels:
                number += 1
                label = f"{model.kind}{number}"
            if len(training) == 1 and training[0] is model and "" not in labels:
                label = ""
            self.namings[model.key] = Naming(label, model.path)

    def apply_namings(self) -> bool:
        """Names the models that have a naming by now. Returns whether there was any."""
        named = len(self._named())
        for model in self._found:
            if model.is_named or model.key not in self.namings:
                continue
            naming = self.namings[model.key]
            core = next(part for _, name, part in Names().walk(model.root) if name == model.path)
            self.names.pin(model.root, naming.label)
            self.names.pin(core, join(naming.label, naming.path))
            model.reader = ModelReader(Setup(model.root), self.names)
            model.is_named = True
            self.collection = _Collection()
            for index, member in enumerate(self._named()):
                self.collection.add_module(str(index), member.root)
        return len(self._named()) > named

    def slots(self) -> dict[str, Slot]:
        return {name: slot for m in self._named() for name, slot in m.reader.slots().items()}

    def held_by(self, optimizer: Any) -> dict[str, Slot]:
        held = set(map(id, parameters_of(optimizer)))
        return {name: slot for name, slot in self.slots().items() if id(slot.trained) in held}

    def weights(self) -> dict[str, Shard]:
        return {name: slot.value() for name, slot in self.slots().items()}

    def buffers(self, within: nn.Module | None = None) -> dict[str, Shard]:
        """Without those that no checkpoint holds: they are caches, sized by a process's batch."""
        roots = [m.root for m in self._named() if within is None or m is self._around(within)]
        return {name: shard_of(buffer) for name, buffer in self._buffers(roots, persistent=True)}

    def constants(self) -> dict[str, Tensor]:
        """The other buffers, which are compared once, before a call can have filled them."""
        found = self._buffers([m.root for m in self._named() if not m.is_idle], persistent=False)
        return {name: buffer for name, buffer in found if compat.is_ordinary(buffer)}

    def _buffers(self, roots: list[nn.Module], persistent: bool) -> Iterator[tuple[str, Tensor]]:
        for root in roots:
            for _, prefix, module in self.names.walk(root):
                for leaf, buffer in shards.own_buffers(module).items():
                    if shards.is_persistent(module, leaf) == persistent:
                        yield join(prefix, leaf), buffer

    def facts(self, optimizer: Any) -> dict[str, ParamFacts]:
        held = parameters_of(optimizer)
        return {name: fact for m in self._named() for name, fact in m.reader.facts(held).items()}

    def wrappers(self) -> frozenset[str]:
        return frozenset().union(*(model.reader.wrappers() for model in self._named()))

    def units(self) -> dict[str, torch.dtype | None]:
        return {name: dtype for m in self._named() for name, dtype in m.reader.units().items()}

    def trained_by(self, optimizer: Any) -> frozenset[ModelKey]:
        """The models that have a gradient for this optimizer."""
        held = {id(param) for param in parameters_of(optimizer) if param.grad is not None}
        return frozenset(
            model.key
            for model in self._found
            if any(id(slot.trained) in held for slot in model.reader.slots().values())
        )

    def name_of(self, called: nn.Module) -> str | None:
        """The name of a called module, which is the model's label if it is the model's entry.

        One side may call a model through a wrapper of its own, and the other directly.
        """
        if (model := self._around(called)) is None:
            return None
        naming = self.namings[model.key]
        name = self.names.of_modules(model.root)[called]
        if model.entry is None and is_within(join(naming.label, naming.path), name):
            model.entry = name
        return naming.label if name == model.entry else name

    def _around(self, module: nn.Module) -> _Model | None:
        return next((m for m in self._named() if module in m.root.modules()), None)

    def _named(self) -> list[_Model]:
        return [model for model in self._found if model.is_named]

    def _unknown(self, optimizer: Any) -> list[Tensor]:
        known = {id(s.trained) for model in self._found for s in model.reader.slots().values()}
        return [param for param in parameters_of(optimizer) if id(param) not in known]

    def _add(self, root: nn.Module, kind: str | None = None) -> None:
        self._known.update(root.modules())
        names = Names()
        reader = ModelReader(Setup(root), names)
        path = _common_path(reader.slots())
        aliases = [name for name in reader.facts(()) if is_within(name, path)]
        parameters: frozenset[Any] = frozenset(name[len(path) :].lstrip(".") for name in aliases)
        if kind == _LOOSE:  # Their names say nothing, and a flat partition must match no other.
            parameters = frozenset((n, s.value().shape) for n, s in reader.slots().items())
        elif isinstance(root, Copy):
            parameters = frozenset((kind, root.origin.step, name) for name in reader.buffers())
        elif not parameters:
            parameters = frozenset(reader.buffers())
        if kind is None:
            innermost = [m for m, name in names.of_modules(root).items() if not name][-1]
            kind = type(innermost).__name__.removeprefix("FSDP") or "FSDP"
        alike = [model for model in self._found if model.key.parameters == parameters]
        for model in alike:
            if model.root in root.modules():  # It was run first, and wrapped or sharded since.
                self._found[self._found.index(model)] = _Model(root, reader, path, model.key, kind)
                return
        known = {id(param) for model in self._found for param in model.reader.trained()}
        if not reader.slots() or not known.issuperset(map(id, reader.trained())):
            self._found.append(_Model(root, reader, path, ModelKey(parameters, len(alike)), kind))


def has_parameters(module: nn.Module) -> bool:
    return any(shards.own_parameters(part) for part in module.modules())


def _all_modules() -> list[nn.Module]:
    # By type, since isinstance() would wake lazy proxies. A half-made module has no parts.
    found = (value for value in gc.get_objects() if issubclass(type(value), nn.Module))
    return [
        module for module in found if "_modules" in vars(module) and type(module) is not _Collection
    ]


def _parents() -> dict[int, list[nn.Module]]:
    """The parents of each module, by its id.

    A module does not know its parent, and a framework may call any part of the user's model.
    """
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


def _model_around(called: nn.Module, parents: Mapping[int, list[nn.Module]]) -> nn.Module:
    """The model that a called module belongs to.

    A slice such as `model[:2]` has no parent, and yet all its parts belong to one model.
    """
    outermost = _outermost(called, parents)
    parts = [child for _, child in shards.children(called) if has_parameters(child)]
    if outermost is not called or not parts or shards.own_parameters(called):
        return outermost
    other = _outermost(parts[0], parents)
    return other if set(other.modules()).issuperset(parts) else outermost


def _common_path(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def copied(shard: Shard) -> Shard:
    if shard.data is None:
        return shard
    memory = tuple(part.clone() for part in shard.memory)
    return replace(shard, data=shard.data.clone(), memory=memory)


@dataclass
class Changes:
    """Tells which tensors have changed, so that the others need not be sent again.

    It goes by their bits. A version counter misses what is written through `.data`.
    """

    latest: dict[str, Shard] = field(default_factory=dict)

    def take(self, state: Shards) -> dict[str, Shard]:
        """Copies of those that are new, or have changed since they were last taken."""
        changed = {name: copied(state[name]) for name in self.find(state)}
        self.latest.update(changed)
        return changed

    def take_new(self, state: Shards) -> dict[str, Shard]:
        """Copies of those that have never been taken."""
        return self.take({name: state[name] for name in state if name not in self.latest})

    def find(self, state: Shards) -> list[str]:
        flags = {name: _differs(shard, self.latest.get(name)) for name, shard in state.items()}
        # All in one transfer: each wait for a GPU is slow while other processes use it.
        on_gpu = [name for name, flag in flags.items() if isinstance(flag, Tensor) and flag.is_cuda]
        if on_gpu:
            read = torch.stack([torch.as_tensor(flags[name]) for name in on_gpu]).tolist()
            flags.update(zip(on_gpu, read, strict=True))
        return [name for name, flag in flags.items() if flag]


def _differs(shard: Shard, before: Shard | None) -> Tensor | bool:
    if before is None:
        return True
    new = shard.data
    old = before.data
    if new is None or old is None or new.is_meta or old.is_meta:
        return new is not old
    if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        return True
    if new.is_cpu or new.is_complex():
        return not same_bits(new, old)
    integers = INTEGERS[new.itemsize]
    return (new.view(integers) != old.view(integers)).any()
