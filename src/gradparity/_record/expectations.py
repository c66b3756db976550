"""Works out what FSDP should gather and hold, from the plain model and what the user declares.

Nothing is read from FSDP's own state, or a policy that failed to apply would go unnoticed.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from gradparity._mesh import require_count

Units = Collection[str | type[nn.Module]] | str | type[nn.Module]
Float8 = bool | Collection[str]

# Scalars such as the loss, step counts and float8 scales.
_SMALL_TENSOR_BYTES = 64 * 1024


def expected_all_gather_bytes(
    model: nn.Module,
    shards: int,
    units: Units = (),
    *,
    param_dtype: torch.dtype | None = None,
    float8: Float8 = False,
    flat: bool = False,
) -> dict[str, int]:
    """The `out_bytes` of each unit's all-gather, by the unit's name.

    `model` is the plain model; the meta device will do. `units` are the classes or name patterns
    of the modules that are sharded apart from the root. `float8` is `True` for the weights of all
    linear layers, or name patterns of parameters. FSDP2 pads dim 0 of each parameter to a
    multiple of `shards`; with `flat`, as in FSDP1, a unit's parameters are padded together.
    """
    found = _find_units(model, shards, units, float8)
    if not flat:
        return {unit.name: unit.gathered(param_dtype) for unit in found}
    if float8:
        raise ValueError("FSDP1 has no float8 all-gather. Pass either flat or float8.")
    return {unit.name: unit.gathered_flat(param_dtype) for unit in found}


def expected_fsdp_memory(
    model: nn.Module,
    shards: int,
    units: Units = (),
    *,
    activation_bytes: int,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    float8: Float8 = False,
    optimizer_states: int = 2,
    built_on_device: bool = True,
) -> dict[str, int]:
    """A budget for `assert_memory_within`: each phase's peak under `fully_shard`'s defaults.

    The arguments are those of `expected_all_gather_bytes`. `activation_bytes` covers a rank's
    batch, activations and the temporaries of its kernels. `optimizer_states` counts the tensors
    kept for each parameter: 2 for Adam. `built_on_device=False` is for a model that is built on
    the CPU, and that `fully_shard` moves to the GPU unit by unit.
    """
    found = _find_units(model, shards, units, float8)
    whole = sum(unit.stored() for unit in found)
    largest = max(unit.stored() for unit in found)
    grads = sum(unit.grads(None) for unit in found) // shards
    buffers = sum(buffer.nbytes for buffer in model.buffers()) + _SMALL_TENSOR_BYTES
    resting = whole // shards + buffers + optimizer_states * grads
    forward, backward = _in_flight(found, param_dtype, reduce_dtype)
    unsharded = whole if built_on_device else whole // shards + largest
    return {
        "setup": unsharded + largest // shards + buffers,
        "forward": resting + activation_bytes + forward + largest // shards,
        "backward": resting + activation_bytes + grads + backward,
        # The gradients and up to two temporaries as large, beside FSDP's last buffers.
        "optimizer": resting + activation_bytes + 3 * grads,
    }


@dataclass(frozen=True)
class _Unit:
    name: str
    shards: int
    params: list[nn.Parameter]
    float8: set[torch.Tensor]

    def stored(self) -> int:
        return sum(self._bytes(param, None) for param in self.params)

    def grads(self, dtype: torch.dtype | None) -> int:
        return sum(self._bytes(param, dtype) for param in self.params if param.requires_grad)

    def gathered(self, dtype: torch.dtype | None) -> int:
        return sum(
            self._bytes(param, torch.uint8 if param in self.float8 else dtype)
            for param in self.params
        )

    def gathered_flat(self, dtype: torch.dtype | None) -> int:
        count = self._pad(sum(param.numel() for param in self.params))
        return count * (dtype or self.params[0].dtype).itemsize

    def _bytes(self, param: nn.Parameter, dtype: torch.dtype | None) -> int:
        rows, *row = param.shape or (1,)
        cast = dtype if dtype and param.is_floating_point() else param.dtype
        return self._pad(rows) * math.prod(row) * cast.itemsize

    def _pad(self, count: int) -> int:
        return count + -count % self.shards


def _in_flight(
    units: list[_Unit], param_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None
) -> tuple[int, int]:
    """The most unsharded bytes in forward and in backward. The root stays gathered throughout."""
    roots = [unit for unit in units if not unit.name]
    blocks = [unit for unit in units if unit.name]
    root = sum(unit.gathered(param_dtype) for unit in roots)
    block = max((unit.gathered(param_dtype) for unit in blocks), default=0)
    root_grads = sum(unit.grads(param_dtype) for unit in roots)
    block_grads = max((unit.grads(param_dtype) for unit in blocks), default=0)
    reduced = max(unit.grads(reduce_dtype) for unit in units)
    # An all-gather's output, its copy, and the previous output, which is kept for overlap.
    forward = root + 2 * block + max(root, block)
    # One unit in use and one prefetched, its gradients, and the inputs of two reduce-scatters.
    backward = root + root_grads + 2 * block + block_grads + 2 * reduced
    return forward, backward


def _find_units(model: nn.Module, shards: int, units: Units, float8: Float8) -> list[_Unit]:
    require_count("shards", shards)
    names = _unit_names(model, units)
    holders: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        holders.setdefault(param, []).append(name)
    if not holders:
        raise ValueError("The model has no parameters. Pass the plain model, before it is wrapped.")
    owned: dict[str, list[nn.Parameter]] = {name: [] for name in ("", *names)}
    for param, paths in holders.items():
        # A tied parameter belongs to the innermost unit that holds all of its uses.
        around = [name for name in names if all(path.startswith(f"{name}.") for path in paths)]
        owned[max(around, key=len, default="")].append(param)
    narrow = _float8_parameters(model, float8)
    return [_Unit(name, shards, params, narrow) for name, params in owned.items() if params]


def _unit_names(model: nn.Module, units: Units) -> list[str]:
    names: set[str] = set()
    for unit in [units] if isinstance(units, str | type) else units:
        if not isinstance(unit, str | type):
            raise TypeError(f"units takes classes or name patterns; got {type(unit).__name__}.")
        matches = [
            name
            for name, module in model.named_modules()
            if (_matches(name, unit) if isinstance(unit, str) else isinstance(module, unit))
        ]
        if not matches:
            raise ValueError(f"units has {unit!r}, which matches no module of the model.")
        names.update(matches)
    return [name for name, _ in model.named_modules() if name and name in names]


def _float8_parameters(model: nn.Module, float8: Float8) -> set[torch.Tensor]:
    if isinstance(float8, bool):
        return {m.weight for m in model.modules() if float8 and isinstance(m, nn.Linear)}
    params: set[torch.Tensor] = set()
    for pattern in [float8] if isinstance(float8, str) else float8:
        matches = [param for name, param in model.named_parameters() if _matches(name, pattern)]
        if not matches:
            raise ValueError(f"float8 has {pattern!r}, which matches no parameter of the model.")
        params.update(matches)
    return params


def _matches(name: str, pattern: str) -> bool:
    """`*` stays within one segment, so that `layers.*` means the layers and not their parts."""
    parts = name.split(".")
    patterns = pattern.split(".")
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))
