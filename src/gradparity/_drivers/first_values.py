"""In the reference: which random draws each tensor's first values come from.

The two sides must start from the same values, unless they drew them differently. So a mark on each
storage follows the draws through torch's functions, until the first update.
"""

from __future__ import annotations

from torch import Tensor

from gradparity._drivers.marks import Flow, storage_of
from gradparity._sources import DrawId

_DRAWS = "_gradparity_draws"
_IS_FOLLOWED = "_gradparity_is_followed"


def follow(flow: Flow, id_: DrawId | None) -> None:
    """Marks the outputs of one of torch's functions with its inputs' draws, and with `id_`."""
    draws = frozenset([id_] if id_ else []).union(*map(draws_of, flow.inputs))
    for storage in flow.written:
        vars(storage).update({_DRAWS: draws, _IS_FOLLOWED: False})


def draws_of(tensor: Tensor) -> frozenset[DrawId]:
    return getattr(storage_of(tensor), _DRAWS, frozenset())


def mark_as_followed(tensor: Tensor) -> None:
    """Notes that it has the ranks' values, until the program writes to it again."""
    if (storage := storage_of(tensor)) is not None:
        setattr(storage, _IS_FOLLOWED, True)


def is_followed(tensor: Tensor) -> bool:
    return getattr(storage_of(tensor), _IS_FOLLOWED, False)
