"""Compares the optimizers themselves: their settings for each parameter, and their state.

That shows a fault at any learning rate, and says what it is. The state is as large as the model
twice over, so a rank sends a fingerprint of each of its shards and not the shard.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from gradparity._shards.compat import is_plain, is_quantized, local_part, plain_data
from gradparity._shards.reader import Slot
from gradparity._shards.shard import Shard, size_of, take
from gradparity._tolerance.compare import MARGIN, eps
from gradparity._tolerance.distance import fingerprint_on_device, fingerprints
from gradparity._tolerance.noise import Perturbation
from gradparity._tolerance.updates import ROUNDS, slack_for

# These choose among implementations of one formula.
_SWITCHES = frozenset({"foreach", "fused", "capturable", "differentiable"})
# A learning rate may be held in an fp32 tensor on one side.
_SETTING_TOLERANCE = 1e-6

States = Mapping[str, Mapping[str, Any]]
"""The reference's optimizer state, by the parameter's name."""


@dataclass(frozen=True)
class OptimizerSettings:
    """How an optimizer was set for one parameter as it stepped."""

    classes: tuple[str, ...]
    """The optimizer's class and those that it derives from."""
    values: Mapping[str, Any]

    def is_same_algorithm(self, other: "OptimizerSettings") -> bool:
        return self.classes[0] in other.classes or other.classes[0] in self.classes

    def is_same_code(self, other: "OptimizerSettings") -> bool:
        is_fused_alike = bool(self.values.get("fused")) == bool(other.values.get("fused"))
        return self.classes == other.classes and is_fused_alike


@dataclass(frozen=True)
class StateSummary:
    """One rank's optimizer state for one parameter."""

    keys: frozenset[str]
    counters: Mapping[str, float]
    fingerprints: Mapping[str, Shard]
    """Of each tensor that has an element for each of the parameter's, in place of its `data`."""
    is_quantized: bool = False
    cuts_blocks: bool = False
    """Whether the shard has a part of each row that is no whole number of quantized blocks."""


@dataclass(frozen=True)
class Difference:
    key: str
    actual: Any
    expected: Any
    error: float = math.inf
    """For a tensor of the state, relative to its size."""
    tolerance: float = 0.0
    is_setting: bool = False


def unwrapped(optimizer: Any) -> Any:
    """The optimizer that holds the state, inside Accelerate's, Fabric's or ZeRO's wrapper."""
    for attribute in ("optimizer", "_optimizer", "optim"):
        inner = vars(optimizer).get(attribute)
        if isinstance(inner, torch.optim.Optimizer):
            return unwrapped(inner)
    return optimizer


def read_settings(optimizer: Any) -> dict[int, OptimizerSettings]:
    """The settings of each tensor that the optimizer holds, by the tensor's id."""
    classes = tuple(
        # Not `__qualname__`, which a class loses when it travels to the ranks by value.
        f"{kind.__module__}.{kind.__name__}"
        for kind in type(optimizer).__mro__
        if kind is type(optimizer) or (hasattr(kind, "step") and kind is not torch.optim.Optimizer)
    )
    # torchao keeps its switch for stochastic rounding outside the groups. There is no standard name
    # for such a switch, so this goes by the word. It matters only for parameters below fp32.
    rounding = {k: v for k, v in vars(optimizer).items() if "stochastic" in k and type(v) is bool}
    found: dict[int, OptimizerSettings] = {}
    for group in optimizer.param_groups:
        # Schedulers and users keep notes of their own in the groups, beside these.
        keys = [key for key in getattr(optimizer, "defaults", ()) if key in group]
        plain = {key: _as_plain(group[key]) for key in keys}
        values = {key: value for key, value in plain.items() if value is not None}
        fine = OptimizerSettings(classes, values)
        coarse = OptimizerSettings(classes, rounding | values)
        found |= {id(p): coarse if p.dtype.itemsize < 4 else fine for p in group["params"]}
    return found


def summarize_state(state: Mapping[str, Any], slot: Slot) -> StateSummary:
    folded = {}
    for key, value in state.items():
        if key == "step" or not isinstance(value, Tensor):
            continue
        shard = slot.alongside(value)
        if shard is not None and shard.data is not None and shard.terms == 1:
            folded[key] = replace(shard, data=fingerprint_on_device(shard.data))
    keys = frozenset(key for key, value in state.items() if value is not None)
    quantized = [local_part(v) for v in state.values() if isinstance(v, Tensor) and is_quantized(v)]
    cuts_blocks = any(_cuts_blocks(local, slot) for local in quantized)
    return StateSummary(keys, _counters(state), folded, bool(quantized), cuts_blocks)


def _cuts_blocks(local: Tensor, slot: Slot) -> bool:
    size = getattr(local, "block_size", None)
    has_whole_rows = local.shape[1:] == slot.full_shape()[1:]
    return not has_whole_rows and isinstance(size, int) and local.shape[-1] % size != 0


def settings_differences(
    actual: OptimizerSettings, expected: OptimizerSettings
) -> list[Difference]:
    keys = (actual.values.keys() & expected.values.keys()) - _SWITCHES
    if not actual.values.get("weight_decay") and not expected.values.get("weight_decay"):
        keys -= {"decoupled_weight_decay"}
    return [
        Difference(key, actual.values[key], value, is_setting=True)
        for key, value in expected.values.items()
        if key in keys and not _is_same(actual.values[key], value)
    ]


@dataclass
class StateTolerance:
    """The rule for optimizer state. The reference keeps its own, so one serves a whole check."""

    declared_eps: float = 0.0
    _largest: dict[object, float] = field(default_factory=dict)
    _noise: dict[object, float] = field(default_factory=dict)

    def differences(
        self,
        step: int,
        actual: Sequence[tuple[int, str, StateSummary]],
        expected: States,
        perturbed: Callable[[Perturbation], States] | None,
    ) -> list[tuple[int, str, Difference]]:
        """Takes and returns entries of `(rank, parameter, ...)`."""
        found = list(self._differences(step, actual, expected))
        for perturbations in ROUNDS:
            # No noise explains a difference that has no finite error, such as a count of steps.
            if perturbed is None or all(math.isinf(entry[2].error) for entry in found):
                break
            clean = _fingerprints_at(actual, expected)
            for states in map(perturbed, perturbations):
                self._measure_noise(clean, _fingerprints_at(actual, states))
            found = list(self._differences(step, actual, expected))
        return found

    def _differences(
        self, step: int, actual: Sequence[tuple[int, str, StateSummary]], expected: States
    ) -> Iterator[tuple[int, str, Difference]]:
        known = _fingerprints_at(actual, expected)
        for rank, name, summary in actual:
            state = {key: v for key, v in expected.get(name, {}).items() if v is not None}
            # State on the ranks alone does no harm yet: a fused optimizer makes it as it skips.
            if state and not summary.keys:
                yield rank, name, Difference(", ".join(state), None, "present")
            for key, count in _counters(state).items():
                if summary.counters.get(key, count) != count:
                    yield rank, name, Difference(key, summary.counters[key], count)
            for key, shard, place in _places(name, summary, state):
                difference = self._of_tensor(step, place, shard, known[place], state[key].dtype)
                if difference is not None:
                    yield rank, name, replace(difference, key=key)

    def _of_tensor(
        self, step: int, place: object, shard: Shard, expected: Tensor, dtype: torch.dtype
    ) -> Difference | None:
        assert shard.data is not None
        if shard.data.shape != expected.shape:
            return None  # The update stage reports the shape.
        size = float(torch.linalg.vector_norm(expected.nan_to_num(0.0, 0.0, 0.0)))
        # A moment can cancel, and then keeps the rounding of the larger values before.
        largest = max(self._largest.get(place, 0.0), size)
        self._largest[place] = largest
        if torch.equal(shard.data, expected):
            return None
        alike = (shard.data == expected) | (shard.data.isnan() & expected.isnan())
        error = float((shard.data - expected).masked_fill(alike, 0).norm())
        slack = slack_for(max(self.declared_eps, eps(dtype))) * math.sqrt(step + 1)
        subnormal = torch.finfo(dtype).tiny * math.sqrt(size_of(shard))
        allowed = slack * largest + MARGIN * self._noise.get(place, 0.0) + subnormal
        if error <= allowed:
            return None
        scale = size or 1.0
        error = error / scale if math.isfinite(error) else math.inf
        return Difference("", float(shard.data.norm()), size, error, allowed / scale)

    def _measure_noise(
        self, clean: Mapping[object, Tensor], other: Mapping[object, Tensor]
    ) -> None:
        for place in clean.keys() & other.keys():
            noise = float(torch.dist(other[place], clean[place]).nan_to_num(0.0, 0.0))
            self._noise[place] = max(self._noise.get(place, 0.0), noise)


def _places(
    name: str, summary: StateSummary, state: Mapping[str, Any]
) -> Iterator[tuple[str, Shard, object]]:
    """Yields `(key, shard, place)` for each of a rank's moments that can be compared."""
    for key, shard in summary.fingerprints.items():
        moment = state.get(key)
        is_alike = isinstance(moment, Tensor) and is_plain(moment) and moment.shape == shard.shape
        if is_alike and size_of(shard) and eps(state[key].dtype) and shard.other_box is None:
            yield key, shard, (name, key, shard.box, shard.span)


def _fingerprints_at(
    actual: Sequence[tuple[int, str, StateSummary]], states: States
) -> dict[object, Tensor]:
    """Fingerprints of `states` at each place where a rank has a shard. Replicas share places."""
    parts = {}
    for _, name, summary in actual:
        for key, shard, place in _places(name, summary, states.get(name, {})):
            parts[place] = states[name][key], shard
    return fingerprints(
        (place, take(plain_data(moment), shard)) for place, (moment, shard) in parts.items()
    )


def _counters(state: Mapping[str, Any]) -> dict[str, float]:
    return {"step": float(state["step"])} if _as_plain(state.get("step")) is not None else {}


def _as_plain(value: Any) -> Any:
    """Numbers, flags, names and tuples of them; `None` for anything else."""
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, tuple | list):
        return tuple(map(_as_plain, value))
    return value if isinstance(value, Number | str) else None


def _is_same(actual: Any, expected: Any) -> bool:
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(_is_same, actual, expected))
    if isinstance(actual, float) and isinstance(expected, int | float):
        return math.isclose(actual, expected, rel_tol=_SETTING_TOLERANCE)
    return bool(actual == expected)
