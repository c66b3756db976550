"""A pre-emption, as an argument of a check."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gradparity._mesh import require_count
from gradparity._options import require_callable


@dataclass(frozen=True)
class Restart:
    """Kills the ranks as they reach update number `after`, counting from 0, and starts new ones.

    `world_size` is that of the new ranks, by default the same. The rest is for `check_parity`:
    another `mesh`, and `save(model, ctx)` and `load(model, ctx)` in place of
    `torch.distributed.checkpoint`.
    """

    after: int
    _: KW_ONLY
    world_size: int | None = None
    mesh: Mapping[str, int] | None = None
    save: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "after", require_count("Restart(after=...)", self.after))
        if self.world_size is not None:
            size = require_count("Restart(world_size=...)", self.world_size)
            object.__setattr__(self, "world_size", size)
        require_callable("Restart(save=...)", self.save, optional=True)
        require_callable("Restart(load=...)", self.load, optional=True)
        if (self.save is None) != (self.load is None):
            raise TypeError(
                "Restart takes save and load together, since one reads what the other wrote."
            )


def as_restart(restart: object, steps: int | None) -> Restart | None:
    if restart is None:
        return None
    if not isinstance(restart, Restart):
        raise TypeError(f"restart must be a gradparity.Restart(after=...); got {restart!r}.")
    if steps is not None and restart.after >= steps:
        raise ValueError(
            f"Restart(after={restart.after}) leaves no update to check after the restart, with "
            f"steps={steps}. Make steps at least {restart.after + 1}."
        )
    return restart
