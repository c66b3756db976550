"""Trains a model that the caller may hold too, and gives it back as it was."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._shards import compat
from gradparity._shards.assemble import same_bits
from gradparity._shards.names import Names
from gradparity._shards.plain import generator_states, load_generator_states

_STAYS_ON_GPU = 1 << 16


@contextmanager
def borrowing(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Lets the block move, wrap and train `model` on `device`, and puts it back afterwards.

    A builder may hand out modules or tensors that the caller holds too, such as a backbone that
    was loaded once, and nothing tells those from fresh ones.
    """
    modules = [(m, type(m), _with_copied_containers(vars(m))) for m in model.modules()]
    generators = generator_states(model, Names())
    tensors: list[tuple[Tensor, Tensor, Any]] = []
    saved: dict[int, Tensor] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if compat.is_plain(tensor) and not tensor.is_meta:
            # What moves to the device leaves its old memory as it is.
            if device in (None, tensor.device):
                saved[len(tensors)] = tensor.detach().clone()
            traits = tensor.grad, tensor.requires_grad, dict(vars(tensor))
            tensors.append((tensor, tensor.data, traits))
            tensor.grad = None
    wait_for_move = _move_to_host(saved)
    try:
        yield
    finally:
        wait_for_move()
        for module, kind, attributes in modules:
            if type(module) is not kind:  # as after fully_shard
                module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
        load_generator_states(model, Names(), generators)
        for index, (tensor, data, (grad, requires_grad, attributes)) in enumerate(tensors):
            tensor.grad = None
            tensor.data = data
            if index in saved:
                values = saved.pop(index).to(data.device)
                if data.is_sparse or not same_bits(data, values):
                    data.copy_(values)
            tensor.requires_grad_(requires_grad)
            tensor.grad = grad
            vars(tensor).clear()
            vars(tensor).update(attributes)


def _move_to_host(saved: dict[int, Tensor]) -> Callable[[], None]:
    """Frees the GPU of these copies while the ranks start. Returns a way to wait for that."""
    large = [i for i, values in saved.items() if values.is_cuda and values.numel() > _STAYS_ON_GPU]
    if not large:
        return lambda: None
    torch.cuda.synchronize(saved[large[0]].device)

    def move() -> None:
        with torch.cuda.stream(torch.cuda.Stream(saved[large[0]].device)):
            for index in large:
                saved[index] = saved[index].cpu()

    thread = threading.Thread(target=move, daemon=True)
    thread.start()
    return thread.join


def _with_copied_containers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    kinds = (list, dict, set, deque)
    return {name: copy.copy(v) if isinstance(v, kinds) else v for name, v in attributes.items()}
