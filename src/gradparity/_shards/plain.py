"""The reference's tensors by name, and the plain attributes that its modules carry."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._shards import compat
from gradparity._shards.compat import plain_data
from gradparity._shards.names import Names, join

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

Attributes = list[dict[str, Any]]


class PlainModel:
    """A model that lives whole in this process."""

    def __init__(self, model: nn.Module, names: Names, device: torch.device) -> None:
        self.model, self.names, self.device = model, names, device
        self._modules = [(prefix, module) for _, prefix, module in names.walk(model)]
        self._unset = {
            join(prefix, leaf)
            for prefix, module in self._modules
            for leaf, buffer in compat.buffer_slots(module).items()
            if buffer is None
        }
        self.params: dict[str, nn.Parameter] = {}
        self.first_names: dict[str, str] = {}
        """For each name of a parameter, the one in `params`. They differ where weights are tied."""
        seen: dict[int, str] = {}
        for prefix, module in self._modules:
            for leaf, param in compat.own_parameters(module).items():
                name = join(prefix, leaf)
                self.first_names[name] = seen.setdefault(id(param), name)
                self.params.setdefault(self.first_names[name], param)

    def values(self) -> dict[str, Tensor]:
        """The parameters' own memory: writing to it changes the model."""
        return {name: plain_data(param) for name, param in self.params.items()}

    def grads(self) -> dict[str, Tensor]:
        return {n: plain_data(p.grad) for n, p in self.params.items() if p.grad is not None}

    def buffers(self) -> dict[str, Tensor]:
        """Copies of the buffers."""
        return {
            join(prefix, leaf): plain_data(buffer).clone()
            for prefix, module in self._modules
            for leaf, buffer in compat.own_buffers(module).items()
        }

    def buffer_names(self) -> list[str]:
        return [
            join(prefix, leaf)
            for prefix, module in self._modules
            for leaf in compat.buffer_slots(module)
        ]

    def transient_buffers(self) -> set[str]:
        """The buffers that no checkpoint holds."""
        return {
            join(prefix, leaf)
            for prefix, module in self._modules
            for leaf in compat.own_buffers(module)
            if not compat.is_persistent(module, leaf)
        }

    def load_params(self, values: Mapping[str, Tensor]) -> None:
        for name, own in self.values().items():
            if name in values:
                own.copy_(values[name])

    def load_buffers(self, values: Mapping[str, Tensor]) -> None:
        """A buffer that `values` lacks is left alone, unless it started as `None`."""
        for prefix, module in self._modules:
            for leaf, own in compat.buffer_slots(module).items():
                value = values.get(name := join(prefix, leaf))
                if value is None:
                    if name in self._unset:
                        compat.put_buffer(module, leaf, None)
                elif own is not None and value.shape == own.shape and own.is_contiguous():
                    plain_data(own).copy_(value)
                else:
                    dtype = value.dtype if own is None else own.dtype
                    compat.put_buffer(module, leaf, value.to(self.device, dtype, copy=True))

    def attributes(self) -> Attributes:
        """Whatever else a forward may change, such as a count of calls or a cache."""
        return [_own_attributes(vars(module)) for _, module in self._modules]

    def load_attributes(self, attributes: Attributes) -> None:
        for (_, module), saved in zip(self._modules, attributes, strict=True):
            own = vars(module)
            for name in own.keys() - saved.keys() - _BOOKKEEPING:
                del own[name]
            own.update(_own_attributes(saved))

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Undoes what the block does to buffers and attributes."""
        buffers, attributes = self.buffers(), self.attributes()
        try:
            yield
        finally:
            self.load_buffers(buffers)
            self.load_attributes(attributes)


def with_changes(attributes: Attributes, before: Attributes, after: Attributes) -> Attributes:
    """`attributes`, with all that changed between `before` and `after`."""
    return [
        own | {k: v for k, v in new.items() if k not in old or not _is_unchanged(old[k], v)}
        for own, old, new in zip(attributes, before, after, strict=True)
    ]


def _is_unchanged(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, torch.Generator):
        return torch.equal(old.get_state(), new.get_state())
    if isinstance(old, Tensor):
        return old.device == new.device and torch.equal(old, new)
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_is_unchanged(old[k], new[k]) for k in old)
    if isinstance(old, list | deque):
        return len(old) == len(new) and all(map(_is_unchanged, old, new))
    return isinstance(old, set) and old == new


def _own_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _detached(v) for name, v in attributes.items() if name not in _BOOKKEEPING}


def _detached(value: Any) -> Any:
    """A copy of what a forward can change in place. Modules and parameters stay themselves."""
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) or value.requires_grad else value.clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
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
