"""Assertions on what was recorded, and the sizes that FSDP is expected to have.

The expected sizes come from the plain model and from what the user declares. Reading them from
FSDP's state would hide a policy that failed to apply.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from gradparity._mesh import require_count
from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent

Event = TypeVar("Event")

_KINDS = (
    *("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather"),
    *("monitored_barrier", "recv", "reduce", "reduce_scatter", "scatter", "send"),
)
_PHASES = ("setup", "forward", "backward", "optimizer")
_DIFF_CONTEXT = 3
_MOST_LINES = 20

Units = Collection[str | type[nn.Module]] | str | type[nn.Module]
Float8 = bool | Collection[str]

# Room in a memory budget for scalars, such as the loss, step counts and float8 scales.
_SMALL_TENSOR_BYTES = 64 * 1024


def assert_same_order(
    actual: Iterable[ShardingEvent | CollectiveEvent],
    expected: Iterable[ShardingEvent | CollectiveEvent],
) -> None:
    """Both recordings hold equal events in the same order, whatever their `step`."""
    __tracebackhide__ = True
    kinds = (ShardingEvent, CollectiveEvent)
    got: list[Any] = [dataclasses.replace(e, step=None) for e in _require_events(actual, *kinds)]
    want: list[Any] = [dataclasses.replace(e, step=None) for e in _require_events(expected, *kinds)]
    if got == want:
        return
    first = 0
    while first < min(len(got), len(want)) and got[first] == want[first]:
        first += 1
    start = max(first - _DIFF_CONTEXT, 0)
    old = [_show(event) for event in want[start : start + _MOST_LINES]]
    new = [_show(event) for event in got[start : start + _MOST_LINES]]
    diff = [line for line in difflib.ndiff(old, new) if not line.startswith("?")]
    raise AssertionError(
        f"The recordings first differ at event {first} (- expected, {len(want)} events; "
        f"+ actual, {len(got)} events):\n" + "\n".join(diff[:_MOST_LINES])
    )


def assert_collectives(
    events: Iterable[CollectiveEvent],
    kind: str,
    *,
    phase: str | None = None,
    step: int | None = None,
    count: int | None = None,
    dtype: torch.dtype | None = None,
    ranks: Iterable[int] | None = None,
    op: str | None = None,
    in_bytes: int | Sequence[int] | Mapping[str, int] | None = None,
    out_bytes: int | Sequence[int] | Mapping[str, int] | None = None,
) -> None:
    """Selects the events of a `kind`, `phase` and `step`, and checks the rest on each of them.

    Unless `count` is 0, some must be selected. Bytes are one number for all, a sequence with one
    for each event, or a mapping by module, in which case every module in it must appear.
    """
    __tracebackhide__ = True
    recorded = _require_events(events, CollectiveEvent)
    chosen = _select(recorded, kind, phase, step)
    has_right_count = bool(chosen) if count is None else len(chosen) == count
    if not has_right_count:
        wanted = "some" if count is None else count
        problem = f"Expected {wanted} {_selection(kind, phase, step)}, but found {len(chosen)}"
        raise _failure(problem, chosen or recorded)
    group = None if ranks is None else tuple(ranks)
    for name, value in {"dtype": dtype, "ranks": group, "op": op}.items():
        if value is not None and (wrong := [e for e in chosen if getattr(e, name) != value]):
            raise _failure(f"Expected {name}={value} on every {kind}, but found", wrong)
    for name, sizes in {"in_bytes": in_bytes, "out_bytes": out_bytes}.items():
        if sizes is not None:
            _assert_bytes(chosen, name, sizes)


def assert_launches_before_waits(
    events: Iterable[CollectiveEvent],
    kind: str | None = None,
    *,
    phase: str | None = None,
    step: int | None = None,
) -> None:
    """In each step, all the selected collectives were launched before any was waited for."""
    __tracebackhide__ = True
    recorded = _require_events(events, CollectiveEvent)
    chosen = _select(recorded, kind, phase, step)
    if not chosen:
        raise _failure(f"Found no {_selection(kind, phase, step)} among", recorded)
    if unseen := [event for event in chosen if event.waited_at is None]:
        raise _failure(
            "The order is unknown, since no wait was seen for these. Keep recording until they "
            "are waited for. Waits on futures and in DDP's C++ reducer cannot be seen",
            unseen,
        )
    for launch_step in dict.fromkeys(event.step for event in chosen):
        launches = [event for event in chosen if event.step == launch_step]
        first = min(launches, key=lambda event: event.waited_at or 0)
        if late := [event for event in launches if event.index > (first.waited_at or 0)]:
            raise _failure(f"These were launched after the wait for {_show(first)}", late)


def assert_memory_within(events: Iterable[MemoryEvent], budget: int | Mapping[str, int]) -> None:
    """No peak is above `budget`: bytes for every phase, or a mapping from phases to bytes."""
    __tracebackhide__ = True
    recorded = _require_events(events, MemoryEvent)
    phases = list(dict.fromkeys(event.phase for event in recorded))
    limits = budget if isinstance(budget, Mapping) else dict.fromkeys(phases, budget)
    if not limits:
        raise ValueError("The budget is empty. Give bytes for a phase, as in {'forward': 2**30}.")
    if absent := [phase for phase in limits if phase not in phases]:
        raise AssertionError(f"The budget names {absent}, but only {phases} were recorded.")
    if not any(event.peak_bytes for event in recorded):
        raise AssertionError("No allocation was recorded. Was memory recorded on the right device?")
    lines = []
    for event in recorded:
        if event.phase not in limits:
            continue
        limit = limits[event.phase]
        if not event.peak_bytes <= limit:  # so that a NaN budget fails too
            lines.append(
                f"  {event.phase}{_in_step(event.step)}: {event.peak_bytes:,} bytes at the peak, "
                f"{event.peak_bytes - limit:,} above the budget of {limit:,}"
            )
    if lines:
        raise AssertionError("Memory is over budget:\n" + "\n".join(lines[:_MOST_LINES]))


def _require_events(events: Iterable[Event], *kinds: type) -> list[Event]:
    __tracebackhide__ = True
    listed = list(events)
    if not listed:
        raise AssertionError(
            "The recording is empty, so it proves nothing. Run the code inside the hook's block, "
            "or name the hook in probes=."
        )
    if others := [event for event in listed if not isinstance(event, kinds)]:
        raise TypeError(
            f"Expected one rank's {' or '.join(kind.__name__ for kind in kinds)}s, as in "
            f"report.collectives[0]; got a sequence of {type(others[0]).__name__}."
        )
    return listed


def _select(
    events: list[CollectiveEvent], kind: str | None, phase: str | None, step: int | None
) -> list[CollectiveEvent]:
    # With count=0, a misspelt name or a step that no event can have would pass.
    for name, value, known in (("kind", kind, _KINDS), ("phase", phase, _PHASES)):
        if value is not None and value not in known:
            raise ValueError(f"{name} must be one of {', '.join(known)}; got {value!r}.")
    if step is not None and all(e.step is None and e.phase != "setup" for e in events):
        raise ValueError("Only events from probes= have a step. Record each step apart instead.")
    return [
        event
        for event in events
        if kind in (None, event.kind)
        and phase in (None, event.phase)
        and step in (None, event.step)
    ]


def _assert_bytes(
    events: list[CollectiveEvent], name: str, sizes: int | Sequence[int] | Mapping[str, int]
) -> None:
    __tracebackhide__ = True
    got = [getattr(event, name) for event in events]
    want: list[int | None]
    if isinstance(sizes, Mapping):
        if absent := [module for module in sizes if all(e.module != module for e in events)]:
            raise _failure(f"Expected events of the modules {absent}, but found only", events)
        want = [None if e.module is None else sizes.get(e.module) for e in events]
    elif isinstance(sizes, int):
        want = [sizes] * len(events)
    else:
        want = list(sizes)
    if got != want:
        raise _failure(f"Expected {name} of {want}, but found {got}", events)


def _failure(problem: str, events: Sequence[CollectiveEvent]) -> AssertionError:
    lines = [f"  {_show(event)}, at {event.source}" for event in events[:_MOST_LINES]]
    if len(events) > _MOST_LINES:
        lines.append(f"  and {len(events) - _MOST_LINES} more")
    return AssertionError(f"{problem}:\n" + "\n".join(lines))


def _selection(kind: str | None, phase: str | None, step: int | None) -> str:
    in_phase = f" in {phase}" if phase else ""
    return f"{kind or 'collective'}{in_phase}{_in_step(step)}"


def _in_step(step: int | None) -> str:
    return "" if step is None else f" of step {step}"


def _show(event: ShardingEvent | CollectiveEvent) -> str:
    """One line with every field that `==` compares, so that a diff of such lines hides nothing."""
    text = f"{event.phase}{_in_step(event.step)}: {event.kind}"
    if event.module is not None:
        text += f" {event.module or '(root)'}"
    if isinstance(event, ShardingEvent):
        return f"{text}{' (prefetch)' if event.prefetch else ''} [{', '.join(event.params)}]"
    details = [event.op, event.dtype, None if event.peer is None else f"peer {event.peer}"]
    details += [f"{event.in_bytes} -> {event.out_bytes} bytes", f"ranks {list(event.ranks)}"]
    return f"{text} ({', '.join(str(detail) for detail in details if detail)})"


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
    """The parameters of one FSDP unit. Each method gives unsharded bytes, with their padding."""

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
    paths_of: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        paths_of.setdefault(param, []).append(name)
    if not paths_of:
        raise ValueError("The model has no parameters. Pass the plain model, before it is wrapped.")
    by_unit: dict[str, list[nn.Parameter]] = {name: [] for name in ("", *names)}
    for param, paths in paths_of.items():
        # A tied parameter belongs to the innermost unit that holds all of its uses.
        around = [name for name in names if all(path.startswith(f"{name}.") for path in paths)]
        by_unit[max(around, key=len, default="")].append(param)
    in_float8 = _float8_parameters(model, float8)
    return [_Unit(name, shards, params, in_float8) for name, params in by_unit.items() if params]


def _unit_names(model: nn.Module, units: Units) -> list[str]:
    """The names of the modules that `units` selects, in the model's order and without the root."""
    if isinstance(units, str | type):
        units = [units]
    modules = dict(model.named_modules())
    names: set[str] = set()
    for unit in units:
        if isinstance(unit, str):
            matches = [name for name in modules if _matches(name, unit)]
        elif isinstance(unit, type):
            matches = [name for name, module in modules.items() if isinstance(module, unit)]
        else:
            raise TypeError(f"units takes classes or name patterns; got {type(unit).__name__}.")
        if not matches:
            raise ValueError(f"units has {unit!r}, which matches no module of the model.")
        names.update(matches)
    return [name for name in modules if name and name in names]


def _float8_parameters(model: nn.Module, float8: Float8) -> set[torch.Tensor]:
    if float8 is False:
        return set()
    if float8 is True:
        return {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    patterns = [float8] if isinstance(float8, str) else float8
    params: set[torch.Tensor] = set()
    for pattern in patterns:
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
