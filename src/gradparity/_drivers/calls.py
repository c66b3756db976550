"""Records what a program gives its models, what they return, and the gradients that come back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._compat import uncompiled
from gradparity._drivers.models import copied
from gradparity._events import Call
from gradparity._launch.pickling import dumps
from gradparity._nested import leaves, map_leaves
from gradparity._reference.calls import Input, name_place, tensors_by_place
from gradparity._shards.compat import is_dtensor, local_part, plain_data
from gradparity._shards.shard import Shard, shard_of

# A larger output that gets no gradient, as a language model's logits beside its loss, is not sent.
_LARGEST_UNUSED_OUTPUT = 1 << 20

OnGradient = Callable[[Call, dict[str, Shard], str, Tensor], Tensor | None]
"""`on_gradient(call, the call's record for it, place, gradient)`, which may return another."""


@dataclass
class Arguments:
    """`(args, kwargs)` of one call, taken apart."""

    structure: Any
    """With an `Input` for each tensor."""
    tensors: dict[str, Tensor]
    """Live, and once for each: attention chooses its path by `query is key`."""

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> Arguments:
        places: dict[int, str] = {}
        tensors = {}

        def taken(place: Any, leaf: Any) -> Any:
            if not _is_dense(leaf) or is_dtensor(leaf):
                return leaf
            name = places.setdefault(id(leaf), name_place(place))
            tensors[name] = leaf
            return Input(name)

        return cls(map_leaves(taken, (args, kwargs)), tensors)

    def pickled(self) -> bytes | None:
        """`None` if they hold what only this process can use, such as a module or a DTensor."""
        for leaf in leaves(self.structure).values():
            if isinstance(leaf, nn.Module) or is_dtensor(leaf):
                return None
        try:
            return dumps(self.structure)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
            return None


def with_tensors(args: Any, kwargs: Any, changed: Mapping[int, Tensor]) -> Any:
    """Replaces the tensors whose ids are in `changed`.

    Only the containers that hold one are copied, since a model may write to the others.
    """

    def argument(value: Any) -> Any:
        if changed.keys().isdisjoint(map(id, leaves(value).values())):
            return value
        return map_leaves(lambda _, leaf: changed.get(id(leaf), leaf), value)

    return tuple(map(argument, args)), {key: argument(value) for key, value in kwargs.items()}


def watched_input(call: Call, place: str, tensor: Tensor, on_gradient: OnGradient) -> Tensor:
    """A view of an input, whose hook gets this call's share of the gradient and no other's."""
    view = tensor.view_as(tensor)
    view.register_hook(partial(_hook, on_gradient, call, call.input_grads, place))
    return view


def watch_outputs(
    call: Call, output: Any, on_gradient: OnGradient, follow: Callable[[str, Tensor], Tensor | None]
) -> Any:
    """Returns what the program gets. `follow(place, values)` may give an output other values."""
    replaced: dict[int, Tensor] = {}
    for place, tensor in tensors_by_place(output).items():
        if id(tensor) in replaced or not _is_dense(tensor):
            continue
        try:
            shard = copied(shard_of(tensor))
        except TypeError:  # a placement or a subclass whose values cannot be put together
            continue
        assert shard.data is not None
        call.outputs[place] = shard
        values = follow(place, shard.data)
        if values is None and not tensor.requires_grad:
            continue
        # A copy gets only the gradient from outside the model, even after `loss /= n`.
        copy = tensor.clone()
        replaced[id(tensor)] = copy
        if values is not None:
            plain_data(copy).copy_(values)
        if copy.requires_grad:
            copy.register_hook(partial(_hook, on_gradient, call, call.output_grads, place))
    if not replaced:
        return output
    return map_leaves(lambda _, leaf: replaced.get(id(leaf), leaf), output)


def add_gradient(grads: dict[str, Shard], place: str, grad: Tensor) -> None:
    shard = copied(shard_of(grad))
    earlier = grads.get(place)
    if earlier is not None and earlier.data is not None and shard.data is not None:
        shard.data.add_(earlier.data)
    grads[place] = shard


def without_unused_outputs(call: Call) -> Call:
    if not call.output_grads:
        return call
    outputs = {
        place: shard
        for place, shard in call.outputs.items()
        if place in call.output_grads
        or (shard.data is not None and shard.data.numel() <= _LARGEST_UNUSED_OUTPUT)
    }
    return replace(call, outputs=outputs)


@uncompiled
def _hook(on_gradient: OnGradient, call: Call, grads: Any, place: str, grad: Tensor | None) -> Any:
    return None if grad is None else on_gradient(call, grads, place, grad)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    local = local_part(value)
    return local.layout == torch.strided and not (local.is_nested or local.is_quantized)
