"""Where each rank stands in the mesh, and what user code is told about it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

DEFAULT_WORLD_SIZE = 2
_DATA_AXES = ("dp", "ddp", "fsdp", "replicate", "shard", "ep")
_MODEL_AXES = ("tp", "pp", "cp")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Context:
    """What a wrapper, a hook or a `run_on_ranks` function is told about its rank.

    `step`, `optimizer` and `scheduler` are set in hooks only. On the reference's side `mesh` is
    `None`, as it is for a program, which makes its own. A program, and a `Restart`'s `save` and
    `load`, get `folder`: a `Path` that the ranks share, and that is kept across a restart.
    """

    rank: int
    world_size: int
    dp_rank: int
    dp_size: int
    device: torch.device
    mesh: DeviceMesh | None
    step: int | None = None
    optimizer: Any = None
    scheduler: Any = None
    folder: Any = None
    restarted: bool = False


@dataclass(frozen=True)
class Layout:
    """The mesh as plain numbers. Ranks fill it in row-major order, as in `init_device_mesh`."""

    axes: Mapping[str, int]
    data_axes: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return math.prod(self.axes.values())

    @property
    def dp_size(self) -> int:
        return math.prod(self.axes[axis] for axis in self.data_axes)

    def dp_rank(self, rank: int) -> int:
        """Which part of the batch `rank` gets."""
        return self._position(rank, self.data_axes)

    def model_rank(self, rank: int) -> int:
        """The position along the other axes. Ranks that share it differ only in their data."""
        return self._position(rank, [axis for axis in self.axes if axis not in self.data_axes])

    def along(self, axis: str, rank: int) -> int:
        return self._position(rank, [axis])

    def _position(self, rank: int, along: Sequence[str]) -> int:
        position = 0
        stride = self.world_size
        for axis, size in self.axes.items():
            stride //= size
            if axis in along:
                position = position * size + rank // stride % size
        return position


def make_layout(
    world_size: int | None, mesh: Mapping[str, int] | None, data_axes: Sequence[str] | None
) -> Layout:
    """Checks the user's `world_size`, `mesh` and `Options.data_axes` against each other."""
    if world_size is not None:
        world_size = require_count("world_size", world_size)
    if mesh is None:
        mesh = {"dp": world_size or DEFAULT_WORLD_SIZE}
    if not isinstance(mesh, Mapping) or not mesh or not all(isinstance(a, str) for a in mesh):
        raise TypeError(f"mesh must map axis names to sizes, as in {{'dp': 2}}; got {mesh!r}.")
    mesh = {axis: require_count(f"mesh[{axis!r}]", size) for axis, size in mesh.items()}
    layout = Layout(dict(mesh), _find_data_axes(mesh, data_axes))
    if world_size not in (None, layout.world_size):
        raise ValueError(
            f"world_size={world_size} contradicts mesh={dict(mesh)}, which has "
            f"{layout.world_size} ranks. Pass only mesh."
        )
    return layout


def require_count(argument: str, value: object) -> int:
    """As a plain `int`, which a NumPy integer is not."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{argument} must be a whole number, 1 or more; got {value!r}.")
    if int(value) < 1:
        raise ValueError(f"{argument} must be at least 1; got {argument}={value}.")
    return int(value)


def _find_data_axes(mesh: Mapping[str, int], declared: Sequence[str] | None) -> tuple[str, ...]:
    if declared is not None:
        if absent := [axis for axis in declared if axis not in mesh]:
            raise ValueError(f"data_axes names {absent}, but the mesh has only {list(mesh)}.")
        return tuple(axis for axis in mesh if axis in declared)
    known = tuple(axis for axis in mesh if axis in _DATA_AXES or axis.startswith("dp_"))
    if unknown := [axis for axis in mesh if axis not in known + _MODEL_AXES]:
        raise ValueError(
            f"Unknown mesh axis {unknown[0]!r}: it is not clear whether it splits the data. "
            f"{', '.join(_DATA_AXES)} and dp_* do; {', '.join(_MODEL_AXES)} do not. Use one of "
            "these, or list all the axes that split the data in Options(data_axes=...)."
        )
    return known


def positional_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # built-ins have no signature
        return []
    return [parameter for parameter in parameters if parameter.kind in _POSITIONAL]


def call_with_context(function: Callable[..., Any], model: torch.nn.Module, ctx: Context) -> Any:
    required = [p for p in positional_parameters(function) if p.default is p.empty]
    return function(model, ctx) if len(required) == 2 else function(model)
