"""Trains a model that the caller may hold too, and gives it back as it was."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gradparity._shards import compat
from gradparity._shards.assemble import same_bits
from gradparity._shards.names import Names
from gradparity._shards.plain import generator_states, load_generator_states


@contextmanager
def borrowing(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Lets the block move, wrap and train `model` on `device`, and puts it back afterwards.

    A builder may hand out modules or tensors that the caller holds too, such as a backbone that
    was loaded once, and nothing tells those from fresh ones.
    """
    modules = [(m, type(m), _with_own_containers(vars(m))) for m in model.modules()]
    generators = generator_states(model, Names())
    tensors = []
    for tensor in (*model.parameters(), *model.buffers()):
        if compat.is_plain(tensor) and not tensor.is_meta:
            # What moves to the device leaves its old memory as it is. A GPU has no room to spare.
            stays = device in (None, tensor.device)
            values = tensor.detach().to("cpu", copy=True) if stays else None
            traits = tensor.grad, tensor.requires_grad, dict(vars(tensor))
            tensors.append((tensor, tensor.data, values, traits))
            tensor.grad = None
    try:
        yield
    finally:
        for module, kind, attributes in modules:
            if type(module) is not kind:  # as after fully_shard
                module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
        load_generator_states(model, Names(), generators)
        for tensor, data, values, (grad, requires_grad, attributes) in tensors:
            tensor.grad, tensor.data = None, data
            if values is not None:
                values = values.to(data.device)
                if data.is_sparse or not same_bits(data, values):
                    data.copy_(values)
            tensor.requires_grad_(requires_grad).grad = grad
            vars(tensor).clear()
            vars(tensor).update(attributes)


def _with_own_containers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    kinds = (list, dict, set, deque)
    return {name: copy.copy(v) if isinstance(v, kinds) else v for name, v in attributes.items()}
