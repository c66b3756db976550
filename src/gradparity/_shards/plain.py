"""A model that lives whole in one process: its tensors by name, and the rest of its state."""

import copy
import random
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._compat import is_instance
from gradparity._randomness import without_arrays
from gradparity._shards import compat
from gradparity._shards.assemble import INTEGERS, FirstReplicas
from gradparity._shards.compat import plain_data
from gradparity._shards.names import Names, join
from gradparity._shards.quantized import write_quantized

# What `nn.Module` keeps for itself, and is not saved around a pass. `_modules` is saved, since a
# forward may swap a submodule, as BigBird's does for a short sequence.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_modules"}

Attributes = list[dict[str, Any]]


class PlainModel:
    """A model that lives whole in this process."""

    def __init__(self, model: nn.Module, names: Names, device: torch.device) -> None:
        self.model = model
        self.names = names
        self.device = device
        self._modules = [(prefix, module) for _, prefix, module in names.walk(model)]
        self.module_names = names.of_modules(model)
        self._unset = {name for name, _, _, buffer in self._buffer_slots() if buffer is None}
        """The buffers that start as `None`."""
        self.params: dict[str, nn.Parameter] = {}
        self.first_names: dict[str, str] = {}
        """For each name of a parameter, the one in `params`. They differ where weights are tied."""
        seen: dict[int, str] = {}
        for prefix, module in self._modules:
            for leaf, param in compat.own_parameters(module).items():
                name = join(prefix, leaf)
                self.first_names[name] = seen.setdefault(id(param), name)
                self.params.setdefault(self.first_names[name], param)

    def modules(self) -> list[nn.Module]:
        """In the order of `attributes()`."""
        return [module for _, module in self._modules]

    def checksums(self) -> dict[str, Tensor]:
        """A cheap sum of each parameter's bits, which shows whether a pass writes to it."""
        sums = {}
        for name, values in self.values().items():
            real = torch.view_as_real(values) if values.is_complex() else values
            bits = real.view(INTEGERS[real.itemsize])
            sums[name] = bits.sum(dtype=bits.dtype)
        return sums

    def values(self) -> dict[str, Tensor]:
        """The parameters' own memory, so writing to it changes any that are not quantized."""
        return {name: plain_data(param) for name, param in self.params.items()}

    def grads(self) -> dict[str, Tensor]:
        return {n: plain_data(p.grad) for n, p in self.params.items() if p.grad is not None}

    def _buffer_slots(self) -> Iterator[tuple[str, nn.Module, str, Tensor | None]]:
        """Yields `(name, module, name in the module, buffer)`, also for a buffer that is `None`."""
        for prefix, module in self._modules:
            for leaf, buffer in compat.buffer_slots(module).items():
                yield join(prefix, leaf), module, leaf, buffer

    def buffers(self) -> dict[str, Tensor]:
        """Copies of the buffers."""
        return {
            name: plain_data(buffer).clone()
            for name, _, _, buffer in self._buffer_slots()
            if buffer is not None
        }

    def buffer_names(self) -> list[str]:
        return [name for name, *_ in self._buffer_slots()]

    def transient_buffers(self) -> set[str]:
        """The buffers that no checkpoint holds."""
        return {
            name
            for name, module, leaf, buffer in self._buffer_slots()
            if buffer is not None and not compat.is_persistent(module, leaf)
        }

    def load_params(
        self, values: Mapping[str, Tensor], names: Container[str] | None = None
    ) -> None:
        for name, param in self.params.items():
            if name not in values or (names is not None and name not in names):
                continue
            if compat.is_quantized(param):
                shards = values.shards(name) if isinstance(values, FirstReplicas) else []
                write_quantized(param, values[name], shards)
            else:
                plain_data(param).copy_(values[name])

    def memory(self) -> dict[str, Tensor]:
        """Unlike `values`, this has the inner tensors of a quantized parameter."""
        return {
            f"{name} {index}": tensor
            for name, param in self.params.items()
            for index, tensor in enumerate(compat.memory_of(param))
        }

    def load_buffers(self, values: Mapping[str, Tensor]) -> None:
        """A buffer that `values` lacks is left alone, unless it started as `None`."""
        for name, module, leaf, buffer in self._buffer_slots():
            value = values.get(name)
            if value is None:
                if name in self._unset:
                    compat.put_buffer(module, leaf, None)
            elif buffer is not None and value.shape == buffer.shape and buffer.is_contiguous():
                plain_data(buffer).copy_(value)
            else:
                dtype = value.dtype if buffer is None else buffer.dtype
                compat.put_buffer(module, leaf, value.to(self.device, dtype, copy=True))

    def attributes(self) -> Attributes:
        """Copies of whatever else a forward may change, such as a count of calls or a cache."""
        return [_copy_attributes(vars(module)) for _, module in self._modules]

    def load_attributes(self, attributes: Attributes) -> None:
        for (_, module), saved in zip(self._modules, attributes, strict=True):
            present = vars(module)
            for name in present.keys() - saved.keys() - _BOOKKEEPING:
                del present[name]
            # Compiled code may guard on a container's identity.
            changed = {k: v for k, v in saved.items() if k != "_modules" or present[k] != v}
            present.update(_copy_attributes(changed))

    @contextmanager
    def keeping_grads(self) -> Iterator[None]:
        """Sets the gradients aside for the length of the block."""
        params = self.params.values()
        grads = [param.grad for param in params]
        for param in params:
            param.grad = None
        try:
            yield
        finally:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Undoes what the block does to buffers, attributes and the modules' own generators."""
        buffers = self.buffers()
        attributes = self.attributes()
        generators = generator_states(self.model, self.names)
        try:
            yield
        finally:
            self.load_buffers(buffers)
            self.load_attributes(attributes)
            load_generator_states(self.model, self.names, generators)


def with_changes(attributes: Attributes, before: Attributes, after: Attributes) -> Attributes:
    """`attributes`, with all that changed between `before` and `after`."""
    merged = []
    for base, old, new in zip(attributes, before, after, strict=True):
        changed = {k: v for k, v in new.items() if k not in old or not _is_unchanged(old[k], v)}
        merged.append(base | changed)
    return merged


def _is_unchanged(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, Tensor):
        return old.device == new.device and torch.equal(old, new)
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_is_unchanged(old[k], new[k]) for k in old)
    if isinstance(old, list | deque):
        return len(old) == len(new) and all(map(_is_unchanged, old, new))
    return isinstance(old, set) and old == new


def _copy_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _detached(v) for name, v in attributes.items() if name not in _BOOKKEEPING}


def _detached(value: Any) -> Any:
    """A copy of what a forward can change in place. Modules and parameters stay themselves."""
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) or value.requires_grad else value.clone()
    if type(value) is list:
        return [_detached(item) for item in value]
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def materialize(model: nn.Module, device: torch.device) -> None:
    """Gives memory to the tensors on the meta device. Unlike `to_empty`, it keeps weights tied."""
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_meta:
            real = torch.zeros_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)


def generator_states(model: nn.Module, names: Names) -> dict[str, Any]:
    """The states of the random generators that modules keep as attributes, by name."""
    return {name: read() for name, read, _ in _generators(model, names)}


def load_generator_states(model: nn.Module, names: Names, states: Mapping[str, Any]) -> None:
    if not states:
        return
    for name, _, write in _generators(model, names):
        if name in states:
            write(states[name])


def _generators(
    model: nn.Module, names: Names
) -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    for module, prefix in names.of_modules(model).items():
        for leaf in vars(module).keys() - _BOOKKEEPING:
            if accessors := _state_accessors(vars(module)[leaf]):
                yield join(prefix, leaf), *accessors


def _state_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """Functions that read and write the state of `value`, if it is a random generator."""
    # Most attributes are built-in values, and this runs around every pass.
    if type(value).__module__ == "builtins":
        return None
    if isinstance(value, torch.Generator):
        # torch reads a state from the start of its storage, which a view need not be.
        return value.get_state, lambda state: value.set_state(state.clone())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if is_instance(value, "numpy.random", "RandomState"):
        return lambda: without_arrays(value.get_state(legacy=False)), value.set_state
    if is_instance(value, "numpy.random", "Generator"):
        bits = value.bit_generator
        return lambda: without_arrays(bits.state), lambda state: setattr(bits, "state", state)
    return None
