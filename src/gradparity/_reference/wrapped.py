"""A program's models on one process, inside whatever wrappers it gave them, as one plain model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._mesh import Layout
from gradparity._reference import compat
from gradparity._shards import compat as shards
from gradparity._shards.assemble import Gathered
from gradparity._shards.names import Names
from gradparity._shards.plain import Attributes, PlainModel
from gradparity._shards.reader import ParamFacts, Slot
from gradparity._shards.shard import Shard, Shards

ModuleAttributes = dict[nn.Module, dict[str, Any]]
_SIMPLE = (bool, int, float, str, type(None))
_ALONE = Layout({"dp": 1}, ("dp",))


def whole(state: Shards) -> dict[str, Tensor]:
    """The tensors of a process that holds all of each, as one rank does even under FSDP."""
    return dict(Gathered({0: state}, _ALONE).tensors())


def whole_view(shard: Shard) -> Tensor | None:
    """The whole tensor, sharing the shard's memory. FSDP1 keeps it flat, in the order of memory."""
    if shard.data is None or shard.span is None:
        return shard.data
    order = shard.order or tuple(range(len(shard.shape)))
    stored = shard.data.view([shard.shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])


def read_attributes(modules: Iterable[nn.Module]) -> ModuleAttributes:
    """Copies modes, counts and caches. A wrapper's state is left out: it must not be put back."""
    found: ModuleAttributes = {}
    for module in modules:
        found[module] = {"training": module.training}
        is_wrapper = type(module).__module__.startswith(("torch.distributed", "torch.nn.parallel"))
        if is_wrapper and not shards.is_fsdp2_module(module):
            continue
        for name, value in vars(module).items():
            if type(value) in _SIMPLE:
                found[module][name] = value
            elif type(value) is Tensor and not value.requires_grad and not shards.is_view(value):
                found[module][name] = value.clone()
        for name, buffer in shards.buffer_slots(module).items():
            if not shards.is_persistent(module, name):
                found[module][name] = buffer if buffer is None else buffer.clone()
    return found


def write_attributes(attributes: ModuleAttributes) -> None:
    for module, saved in attributes.items():
        buffers = shards.buffer_slots(module)
        for name, value in saved.items():
            present = buffers[name] if name in buffers else vars(module).get(name)
            if isinstance(value, Tensor):
                # In place where it can be: compiled code and a waiting graph may hold the tensor.
                if type(present) is Tensor and _has_form_of(present, value):
                    present.data.copy_(value)
                    continue
                value = value.clone()
            if name in buffers:
                shards.put_buffer(module, name, value)
            else:
                vars(module)[name] = value


def _has_form_of(tensor: Tensor, other: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (other.shape, other.dtype, other.device):
        return False
    return tensor.is_contiguous() and not tensor.is_inference()


class WrappedModel(PlainModel):
    """A weight that a wrapper manages appears as a plain parameter that shares its memory."""

    def __init__(
        self,
        model: nn.Module,
        names: Names,
        device: torch.device,
        read_slots: Any,
        facts: Mapping[str, ParamFacts],
        buffers: Collection[str],
        earlier: WrappedModel | None,
    ) -> None:
        """`buffers` are those that the ranks have too. `earlier` is that of the update before."""
        super().__init__(model, names, device)
        self._read_slots = read_slots
        self._shared_buffers = set(buffers) - self.transient_buffers()
        self.judged: Collection[str] = ()
        """The parameters whose gradients a replay gives."""
        slots: Mapping[str, Slot] = read_slots()
        known = earlier.params if earlier is not None else {}
        self.params = {name: _as_plain(slot, known.get(name)) for name, slot in slots.items()}
        self.first_names = {name: fact.first_name for name, fact in facts.items()}
        self.can_be_cast = all(self.params[name] is slot.trained for name, slot in slots.items())
        self.has_fsdp = any(map(shards.is_fsdp_unit, self.modules()))

    def drop_gathered_weights(self) -> None:
        if self.has_fsdp:
            compat.drop_gathered_weights(self.model)

    def take_grads(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the judged gradients, and leaves the models without any."""
        for name, slot in self._read_slots().items():
            if slot.flat is None:
                grad = slot.trained.grad
                slot.trained.grad = None
            elif (view := whole_view(slot.grad())) is not None:
                grad = view.clone()
                view.zero_()
            else:
                grad = None
            if grad is not None and name in self.judged:
                yield name, grad

    def buffers(self) -> dict[str, Tensor]:
        return {name: t for name, t in super().buffers().items() if name in self._shared_buffers}

    def load_buffers(self, values: Mapping[str, Tensor]) -> None:
        if not values:
            return
        # Between two calls of one backward, as DDP does.
        with compat.keeping_versions(self.model.buffers()):
            self._unset = set()
            super().load_buffers(values)

    def attributes(self) -> Attributes:
        found = read_attributes(self.modules())
        return [found[module] for module in self.modules()]

    def load_attributes(self, attributes: Attributes) -> None:
        write_attributes(dict(zip(self.modules(), attributes, strict=True)))


def _as_plain(slot: Slot, earlier: nn.Parameter | None) -> nn.Parameter:
    param: Any = slot.trained
    if slot.flat is None and not shards.is_dtensor(param):
        return param  # type: ignore[no-any-return]
    if shards.is_quantized(param):
        return nn.Parameter(shards.local_part(param.detach()), param.requires_grad)
    data = whole_view(slot.value())
    assert data is not None
    # The state of a replica that has drifted is kept by the parameter.
    with suppress(RuntimeError):
        if earlier is not None and earlier.is_set_to(data):
            earlier.requires_grad = param.requires_grad
            return earlier
    return nn.Parameter(data.data, param.requires_grad)
