"""What the checker knows of the plain side, wherever its model came from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from gradparity._randomness import RandomState, set_random_state
from gradparity._reference.arithmetic import Arithmetic, grad_dtype
from gradparity._reference.passes import Replayer, in_reference
from gradparity._reference.recipe import Optimization
from gradparity._shards.compat import cloned, is_plain, is_quantized
from gradparity._shards.plain import PlainModel
from gradparity._shards.reader import ParamFacts
from gradparity._tolerance.noise import Tensors
from gradparity._tolerance.optimizers import OptimizerSettings, States, read_settings, unwrapped

Hook = Literal["after_backward", "after_step"]
_ADAPTIVE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop")


@dataclass(kw_only=True)
class ReferenceModel(ABC):
    """A plain model with its optimizers, which can take each part of a step more than once."""

    device: torch.device
    plain: PlainModel
    optimization: Optimization
    replayer: Replayer
    arithmetic: Arithmetic
    can_repeat_update: bool = True
    is_program: bool = False
    """Of a program's hooks there is only what they changed, so they cannot be run again."""
    written_weights: Tensors = field(default_factory=dict)
    """Those that a program has changed between the start of its pass and its update."""
    _replica_states: dict[int, "OptimizerState"] = field(default_factory=dict)

    @abstractmethod
    def facts(self) -> Mapping[str, ParamFacts]: ...

    @abstractmethod
    def has_hook(self, hook: Hook) -> bool: ...

    @abstractmethod
    def run_hook(self, hook: Hook, step: int, random: RandomState | None) -> None:
        """Does what the user's code does at that point of a step."""

    @abstractmethod
    def after_update(self, before: Tensors, after: Tensors, skipped: bool) -> None:
        """The update has passed. The model holds the ranks' weights, which went to `after`."""

    @abstractmethod
    def after_step(self) -> None:
        """The whole step has passed."""

    def load_grads(self, values: Mapping[str, Tensor], with_gradient: Collection[str]) -> None:
        """Takes over `values`, but keeps its own view of which parameters have no gradient."""
        for name, param in self.plain.params.items():
            param.grad = None
            if name not in with_gradient:
                continue
            value = values.get(name)
            dtype = grad_dtype(param) or (param if value is None else value).dtype
            if is_quantized(param):
                grad = torch.zeros(param.shape, dtype=dtype, device=param.device)
            else:
                grad = torch.zeros_like(param, dtype=dtype, requires_grad=False)
            if value is not None:
                grad.copy_(value)
            sparse = self.replayer.sparse.get(name)
            param.grad = grad.to_sparse(sparse) if sparse else grad

    def update(self, random: RandomState) -> None:
        set_random_state(random, self.device)
        with in_reference():
            self.optimization.step()

    def is_well_conditioned(self) -> bool:
        """Whether each element's update depends on that element alone, and steadily so."""
        return all(map(_is_well_conditioned, self.optimization.optimizers))

    def settings(self) -> dict[str, OptimizerSettings]:
        by_id: dict[int, OptimizerSettings] = {}
        for optimizer in self.optimization.optimizers:
            by_id |= read_settings(unwrapped(optimizer))
        return {name: by_id[id(p)] for name, p in self.plain.params.items() if id(p) in by_id}

    def states(self) -> States:
        """The optimizers' live state, by the parameter's name."""
        by_id: dict[int, Any] = {}
        for optimizer in map(unwrapped, self.optimization.optimizers):
            by_id |= {id(p): state for p, state in getattr(optimizer, "state", {}).items()}
        return {n: dict(by_id[id(p)]) for n, p in self.plain.params.items() if id(p) in by_id}

    def group_of(self, name: str) -> Any:
        groups = (g for optimizer in self.optimization.optimizers for g in optimizer.param_groups)
        return next(g for g in groups if any(p is self.plain.params[name] for p in g["params"]))

    def cast_states(self, dtype: torch.dtype) -> None:
        """Casts the state that has an element for each of a parameter's."""
        for optimizer in self.optimization.optimizers:
            for param, state in optimizer.state.items():
                for key, value in state.items():
                    is_alike = isinstance(value, Tensor) and value.shape == param.shape
                    if is_alike and key != "step" and value.is_floating_point() and is_plain(value):
                        state[key] = value.to(dtype)

    def save_optimizers(self, deep: bool) -> "OptimizerState":
        return OptimizerState.of(self.optimization, deep)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Undoes what a repeated hook or update does to buffers, attributes and the optimizers."""
        state = self.save_optimizers(deep=False)
        schedulers = [(s, dict(vars(s))) for s in self.optimization.schedulers]
        try:
            with self.plain.keeping_state():
                yield
        finally:
            state.restore()
            for scheduler, attributes in schedulers:
                vars(scheduler).update(attributes)

    @contextmanager
    def as_replica(self, model_rank: int) -> Iterator[None]:
        """Swaps in the optimizer state of one replica. See [Note: Replicas that drift]."""
        if model_rank == 0:
            yield
            return
        with self.aside():
            saved = self._replica_states.get(model_rank) or self.save_optimizers(deep=True)
            saved.restore_state()
            yield
            self._replica_states[model_rank] = self.save_optimizers(deep=False)


@dataclass(frozen=True)
class OptimizerState:
    """A saved state. Unlike a state dict, it is not cast to the parameters' dtype when restored."""

    saved: list[tuple[Any, dict[str, Any], list[Any], dict[Any, Any]]]
    """For each optimizer: itself, its attributes, its groups and its state."""
    deep: bool

    @classmethod
    def of(cls, optimization: Optimization, deep: bool) -> "OptimizerState":
        saved = []
        for optimizer in optimization.optimizers:
            groups = [_copied(group, deep) for group in optimizer.param_groups]
            state = {param: _copied(entries, deep) for param, entries in optimizer.state.items()}
            saved.append((optimizer, dict(vars(optimizer)), groups, state))
        return cls(saved, deep)

    def restore(self) -> None:
        for optimizer, attributes, groups, _ in self.saved:
            vars(optimizer).update(attributes)
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                group.update(_copied(saved, self.deep))
        self.restore_state()

    def restore_state(self) -> None:
        for optimizer, _, _, state in self.saved:
            optimizer.state.clear()
            for param, entries in state.items():
                optimizer.state[param] = _copied(entries, self.deep)


def _copied(entries: Any, deep: bool) -> Any:
    if not deep or not isinstance(entries, dict):
        return copy.copy(entries)
    return {key: v if key == "params" else _deep_copy(v) for key, v in entries.items()}


def _deep_copy(value: Any) -> Any:
    return cloned(value) if isinstance(value, Tensor) else copy.deepcopy(value)


def _is_well_conditioned(optimizer: Any) -> bool:
    if type(optimizer) is torch.optim.SGD:
        return True
    if type(optimizer) not in [getattr(torch.optim, name) for name in _ADAPTIVE]:
        return False
    # A decay that is added to the gradient can cancel it, and the rest is then magnified.
    return not any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay")
        for group in optimizer.param_groups
    )
