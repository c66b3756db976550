"""The launcher alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gradparity._launch import conduct, default_world_size
from gradparity._launch.contract import Emit, Job, Launcher
from gradparity._launch.devices import resolve_device
from gradparity._launch.parcels import as_copy, pack, unpack
from gradparity._mesh import Context, make_layout
from gradparity._options import Options, require_callable

T = TypeVar("T")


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
    if world_size is None and mesh is None:
        world_size = default_world_size()
    layout = make_layout(world_size, mesh, options.data_axes)
    arguments = {"fn": fn, "in_place": default_world_size() is not None}

    def work(launcher: Launcher) -> list[T]:
        __tracebackhide__ = True
        with launcher.start(_call, [None] * layout.world_size) as ranks:
            parcels = ranks.gather()
            ranks.finish()
        return [unpack(parcel, as_copy) for parcel in parcels]

    return conduct(Job(layout, resolve_device(device), options, arguments), work)


def _call(ctx: Context, arguments: Mapping[str, Any], payload: None, emit: Emit) -> None:
    """Emits the result packed, so that equal tensors, which arrive as one, can be parted again."""
    result = arguments["fn"](ctx)
    try:
        parcel = pack(result, same_program=arguments["in_place"])
    except Exception as error:
        raise TypeError(
            f"The result of fn cannot be pickled ({error}). Return tensors and plain values."
        ) from None
    emit(parcel)


def _require_takes_context(fn: Callable[..., object]) -> None:
    __tracebackhide__ = True
    require_callable("fn", fn)
    try:
        inspect.signature(fn).bind(None)
    except TypeError as error:
        raise TypeError(f"fn must take one argument, ctx, as in fn(ctx): {error}.") from None
    except ValueError:
        pass  # Some built-ins have no signature.
