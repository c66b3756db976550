"""What the hooks need in order to stand inside torch without being noticed."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


class TorchChanged(RuntimeError):
    """A private part of torch is not as we know it. Within a check this costs a note."""


def moved(what: str) -> TorchChanged:
    return TorchChanged(
        f"gradparity cannot record on torch {torch.__version__}: {what} is not where it was in "
        "torch 2.11 to 2.16. Upgrade gradparity, or use one of those versions."
    )


def require(owner: object, path: str) -> Any:
    """`getattr` along a dotted path, with an error that explains a missing name."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise moved(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}") from None


@contextmanager
def patched(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces an attribute with `wrap(attribute)` for the length of the block."""
    original = require(owner, name)
    stored = inspect.getattr_static(owner, name)
    # dynamo guards on a plain function, but not on what is bound the way pybind11's methods are.
    is_bound_by_pybind = type(stored).__name__ == "instancemethod"
    setattr(owner, name, type(stored)(wrap(original)) if is_bound_by_pybind else wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, stored)


def uncompiled(function: Function, *, callees: bool = True) -> Function:
    """Like `torch.compiler.disable`, which would import dynamo and so cost a rank seconds."""
    try:
        frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(
            action.SKIP, action.SKIP if callees else action.DEFAULT
        )
        frames.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):  # this runs on import, which a new torch must not break
        disabled: Function = torch.compiler.disable(function, recursive=callees)
        return disabled
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def in_autograd_task() -> bool:
    return bool(require(torch._C, "_current_graph_task_id")() != -1)


def is_compiler_running() -> bool:
    """Whether this thread is inside the compiler, which runs backward passes to trace them."""
    guards = require(torch, "_guards")
    return bool(guards.CompileContext.try_get() or guards.TracingContext.try_get())


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class whose import is costly: if it was not imported, none exists."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
