"""Starts ranks, carries their messages and watches them."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["conduct", "default_world_size"]

if TYPE_CHECKING:
    from gradparity._launch.conductor import conduct, default_world_size
else:
    # Loaded on first use, so that the template can be started before torch is imported.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(import_module("gradparity._launch.conductor"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
