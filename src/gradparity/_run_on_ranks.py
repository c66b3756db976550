"""The launcher alone."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gradparity._launch.contract import Emit, Job, Launcher
from gradparity._launch.devices import default_world_size, resolve_device
from gradparity._launch.launcher import launch
from gradparity._launch.local_ranks import NOT_SENT
from gradparity._launch.transport import as_copy, pack, unpack
from gradparity._mesh import Context, make_layout
from gradparity._options import Options, require_callable

T = TypeVar("T")

_OPTIONS_USED = ("timeout", "backend", "env", "fresh_interpreters", "reuse_ranks", "data_axes")


def run_on_ranks(
    fn: Callable[[Context], T],
    *,
    world_size: int | None = None,
    mesh: Mapping[str, int] | None = None,
    device: str = "auto",
    options: Options | None = None,
) -> list[T]:
    """Runs `fn(ctx)` on each rank of a process group, and returns the results by rank.

    The other arguments are those of `check_parity`. Tensors in the results come back detached and
    on the CPU. Raises `WorkerError` if a rank raises, dies or hangs.
    """
    __tracebackhide__ = True
    _require_takes_context(fn)
    if not isinstance(options, Options | None):
        raise TypeError(f"options must be a gradparity.Options; got {type(options).__name__}.")
    options = options or Options()
    _warn_of_ignored(options)
    if world_size is None and mesh is None:
        world_size = default_world_size()
    layout = make_layout(world_size, mesh, options.data_axes)
    arguments = {"fn": fn, "in_place": default_world_size() is not None}

    def work(launcher: Launcher) -> list[T]:
        __tracebackhide__ = True
        with launcher.start(_call, [None] * layout.world_size) as ranks:
            results = ranks.gather()
            ranks.finish()
        for note in filter(lambda note: note.startswith(NOT_SENT), launcher.notes):
            warnings.warn(note, stacklevel=4)
        return [unpack(packed, as_copy) for packed in results]

    # Only by the option: after an error on kept ranks, `fn` is run again.
    job = Job(
        layout, resolve_device(device), options, arguments, reuses_ranks=bool(options.reuse_ranks)
    )
    return launch(job, work)


def _call(ctx: Context, arguments: Mapping[str, Any], payload: None, emit: Emit) -> None:
    """Emits the result packed, so that equal tensors, which arrive as one, can be parted again."""
    result = arguments["fn"](ctx)
    try:
        packed = pack(result, same_program=arguments["in_place"])
    except Exception as error:
        raise TypeError(
            f"The result of fn cannot be pickled ({error}). Return tensors and plain values."
        ) from None
    emit(packed)


def _warn_of_ignored(options: Options) -> None:
    defaults = Options()
    ignored = [
        field.name
        for field in dataclasses.fields(options)
        if field.name not in _OPTIONS_USED
        and getattr(options, field.name) != getattr(defaults, field.name)
    ]
    if ignored:
        warnings.warn(
            f"run_on_ranks ignores {', '.join(ignored)} in Options, which only a check uses. It "
            f"takes {', '.join(_OPTIONS_USED)}. To seed the ranks, call torch.manual_seed in fn.",
            stacklevel=3,
        )


def _require_takes_context(fn: Callable[..., object]) -> None:
    __tracebackhide__ = True
    require_callable("fn", fn)
    try:
        inspect.signature(fn).bind(None)
    except TypeError as error:
        raise TypeError(f"fn must take one argument, ctx, as in fn(ctx): {error}.") from None
    except ValueError:
        pass  # Some built-ins have no signature.
