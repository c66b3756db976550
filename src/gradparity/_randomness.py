"""The random state of torch, Python and numpy, as one value."""

import hashlib
import random
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomState:
    cpu: Tensor
    cuda: Tensor | None
    python: Any
    numpy: Any


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed for one purpose, so that weights, data and masks are not drawn from one stream."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:7], "big")


def seed_all(seed: int, device: torch.device) -> None:
    # Not `torch.manual_seed`, which would also queue a seed for GPUs that are not in use.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    if numpy := _numpy_random():
        numpy.seed(seed % 2**32)


def random_state(device: torch.device) -> RandomState:
    numpy = _numpy_random()
    return RandomState(
        cpu=torch.get_rng_state(),
        cuda=torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        python=random.getstate(),
        numpy=without_arrays(numpy.get_state(legacy=False)) if numpy else None,
    )


def set_random_state(state: RandomState, device: torch.device) -> None:
    # torch reads a generator's state from the start of the storage, which a view need not be.
    torch.set_rng_state(state.cpu.clone())
    if state.cuda is not None:
        torch.cuda.set_rng_state(state.cuda.clone(), device)
    random.setstate(state.python)
    if state.numpy is not None and (numpy := _numpy_random()):
        numpy.set_state(state.numpy)


def drew_numbers(before: RandomState, after: RandomState) -> bool:
    tensors = [(before.cpu, after.cpu), (before.cuda, after.cuda)]
    if any(a is not None and b is not None and not torch.equal(a, b) for a, b in tensors):
        return True
    if before.numpy and after.numpy and before.numpy != after.numpy:
        return True
    return bool(before.python != after.python)


def without_arrays(state: Any) -> Any:
    """A state of numpy's with lists, which `==` compares and which numpy sets far faster."""
    if isinstance(state, dict):
        return {key: without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _numpy_random() -> Any:
    # numpy loads this submodule on first use, which may be in the middle of a user's forward.
    return import_module("numpy.random") if "numpy" in sys.modules else None
