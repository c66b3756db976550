"""In the reference: which random draws each tensor's first values come from.

The two sides must start from the same values, unless they drew them differently. So a mark on each
storage follows the draws through torch's functions, until the first update.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradparity._drivers import compat
from gradparity._nested import tensors_in
from gradparity._shards.compat import local_part
from gradparity._sources import DrawId

_DRAWS = "_gradparity_draws"
_IS_FOLLOWED = "_gradparity_is_followed"
_OVERWRITING = ("copy_", "fill_", "zero_", "constant_")


def follow(func: Any, args: Any, kwargs: Any, result: Any, id_: DrawId | None) -> None:
    """Marks the outputs of one of torch's functions with its inputs' draws, and with `id_`."""
    name = getattr(func, "__name__", "")
    outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
    if not outputs or name == "__get__" or compat.is_transforming():
        return
    inputs = tensors_in((args, kwargs))
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    is_in_place &= name not in ("requires_grad_", "detach_", "share_memory_")
    if name.endswith("_like") or name.startswith("new_"):
        inputs = []
    elif (name in _OVERWRITING or (id_ and is_in_place)) and _is_all_of_its_storage(outputs[0]):
        inputs = [tensor for tensor in inputs if tensor is not outputs[0]]
    draws = frozenset([id_] if id_ else []).union(*map(draws_of, inputs))
    read = {id(storage) for storage in map(_storage, inputs)}
    for storage in map(_storage, outputs):
        if storage is not None and (is_in_place or id(storage) not in read):
            vars(storage).update({_DRAWS: draws, _IS_FOLLOWED: False})


def draws_of(tensor: Tensor) -> frozenset[DrawId]:
    return getattr(_storage(tensor), _DRAWS, frozenset())


def mark_as_followed(tensor: Tensor) -> None:
    """Notes that it has the ranks' values, until the program writes to it again."""
    if (storage := _storage(tensor)) is not None:
        setattr(storage, _IS_FOLLOWED, True)


def is_followed(tensor: Tensor) -> bool:
    return getattr(_storage(tensor), _IS_FOLLOWED, False)


def _storage(tensor: Tensor) -> Any:
    local = local_part(tensor)
    return local.untyped_storage() if compat.is_ordinary(local) else None


def _is_all_of_its_storage(tensor: Tensor) -> bool:
    storage = _storage(tensor)
    return storage is not None and local_part(tensor).nbytes == storage.nbytes()
