"""Tells whether a distributed PyTorch set-up trains exactly like the plain model."""

import gc as _gc
import typing as _typing
from importlib import import_module as _import_module

__version__ = "0.3.0"

if _typing.TYPE_CHECKING:
    from gradparity._public import *  # noqa: F403
else:
    # Names load on first use: pytest imports this package for its plugin in every project that
    # has it installed, and must not pay for torch there.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            public = _load_public()
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'gradparity' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*_load_public().__all__, "__version__"]

    def _load_public() -> object:
        _import_module("torch")
        # A full collection would walk all of torch, and add a tenth of a second to the first check.
        was_enabled = _gc.isenabled()
        _gc.disable()
        try:
            return _import_module("gradparity._public")
        finally:
            if was_enabled:
                _gc.enable()
