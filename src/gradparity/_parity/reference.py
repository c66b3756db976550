"""The plain side: a model and its optimizers in the checker, which follow the ranks."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._launch.devices import require_room
from gradparity._mesh import Context, call_with_context
from gradparity._options import Reference
from gradparity._parity.arithmetic import Arithmetic, grad_dtype
from gradparity._parity.passes import Replayer, in_reference
from gradparity._parity.recipe import Optimization, Recipe, build_model, make_optimization
from gradparity._randomness import RandomState, set_random_state
from gradparity._shards.borrowing import borrowing
from gradparity._shards.compat import cloned, is_plain, is_quantized
from gradparity._shards.names import Names, matching
from gradparity._shards.plain import PlainModel, materialize
from gradparity._shards.reader import ParamFacts
from gradparity._tolerance.optimizers import Settings, States, read_settings, unwrapped

_ADAPTIVE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop")


def build_reference(
    recipe: Recipe,
    kind: Reference,
    seed: int,
    device: torch.device,
    cleanup: ExitStack,
) -> "ReferenceModel":
    """`cleanup` puts back whatever of the model the caller holds too."""
    with in_reference():
        inner = build_model(recipe, seed, device)
    require_room(inner, device)
    cleanup.enter_context(borrowing(inner, device))
    on_meta = [n for n, t in (*inner.named_parameters(), *inner.named_buffers()) if t.is_meta]
    if on_meta:
        materialize(inner, device)
    inner.to(device)  # `move_model` concerns the ranks, whose wrapper then moves it
    names = Names(inner)
    with in_reference():
        model = _wrapped(inner, kind.wrapper, _context(device))
        optimization = make_optimization(recipe.optim, model, inner)
    optimization.require_hook_for_metrics(recipe.after_step)
    names.adopt(model)
    plain = PlainModel(model, names, device)
    keep = {
        plain.first_names[name]
        for pattern in kind.keep_dtype
        for name in matching("Reference(keep_dtype=...)", pattern, plain.first_names)
    }
    replayer = Replayer(plain, recipe.loss_fn)
    return ReferenceModel(
        recipe=recipe,
        device=device,
        plain=plain,
        replayer=replayer,
        sparse=replayer.sparse,
        arithmetic=Arithmetic(kind.param_dtype, frozenset(keep), kind.reduce_dtype),
        optimization=optimization,
        on_meta=on_meta,
    )


@dataclass(frozen=True, kw_only=True)
class Stepper:
    """A plain model with its optimizers, which can take a step more than once."""

    device: torch.device
    plain: PlainModel
    optimization: Optimization
    sparse: Mapping[str, int] = field(default_factory=dict)
    """The parameters whose gradients are sparse, with their sparse dimensions."""
    _replica_states: dict[int, "OptimizerState"] = field(default_factory=dict)

    def load_grads(self, values: Mapping[str, Tensor], with_gradient: Collection[str]) -> None:
        """Takes over `values`, but keeps its own view of which parameters have no gradient."""
        for name, param in self.plain.params.items():
            param.grad = None
            if name in with_gradient:
                value = values.get(name)
                dtype = grad_dtype(param) or (param if value is None else value).dtype
                grad = (
                    torch.zeros_like(param, dtype=dtype, requires_grad=False)
                    if not is_quantized(param)
                    else torch.zeros(param.shape, dtype=dtype, device=param.device)
                )
                grad = grad if value is None else grad.copy_(value)
                sparse = self.sparse.get(name)
                param.grad = grad.to_sparse(sparse) if sparse else grad

    def update(self, random: RandomState) -> None:
        set_random_state(random, self.device)
        with in_reference():
            self.optimization.step()

    def is_well_conditioned(self) -> bool:
        """Whether each element's update depends on that element alone, and steadily so."""
        return all(map(_is_well_conditioned, self.optimization.optimizers))

    def settings(self) -> dict[str, Settings]:
        by_id: dict[int, Settings] = {}
        for optimizer in self.optimization.optimizers:
            by_id |= read_settings(unwrapped(optimizer))
        return {name: by_id[id(p)] for name, p in self.plain.params.items() if id(p) in by_id}

    def states(self) -> States:
        """The optimizers' live state, by the parameter's name."""
        optimizers = map(unwrapped, self.optimization.optimizers)
        by_id = {id(p): state for o in optimizers for p, state in getattr(o, "state", {}).items()}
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
        schedulers = [(each, dict(vars(each))) for each in self.optimization.schedulers]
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


@dataclass(frozen=True, kw_only=True)
class ReferenceModel(Stepper):
    recipe: Recipe
    replayer: Replayer
    arithmetic: Arithmetic
    on_meta: list[str]
    """The tensors that the builder left on the meta device."""

    def facts(self) -> dict[str, ParamFacts]:
        held, params = set(map(id, self.optimization.held())), self.plain.params
        return {
            name: ParamFacts(first, params[first].requires_grad, id(params[first]) in held)
            for name, first in self.plain.first_names.items()
        }

    def run_hook(
        self, hook: Callable[..., Any] | None, step: int, random: RandomState | None
    ) -> None:
        if hook is not None:
            assert random is not None
            set_random_state(random, self.device)
            optimizer, scheduler = self.optimization.as_given, self.optimization.scheduler_as_given
            ctx = _context(self.device, step=step, optimizer=optimizer, scheduler=scheduler)
            with in_reference():
                call_with_context(hook, self.plain.model, ctx)


@dataclass(frozen=True)
class OptimizerState:
    """Unlike a state dict, this is not cast to the parameters' dtype on its way back."""

    saved: list[tuple[Any, dict[str, Any], list[Any], dict[Any, Any]]]
    """For each optimizer: itself, its attributes, its groups and its state."""
    deep: bool

    @classmethod
    def of(cls, optimization: Optimization, deep: bool) -> "OptimizerState":
        saved = []
        for optimizer in optimization.optimizers:
            groups = [_copied(group, deep) for group in optimizer.param_groups]
            state = {param: _copied(own, deep) for param, own in optimizer.state.items()}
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
            optimizer.state.update({param: _copied(own, self.deep) for param, own in state.items()})


def _copied(entries: Any, deep: bool) -> Any:
    if not deep or not isinstance(entries, dict):
        return copy.copy(entries)
    return {key: v if key == "params" else _deep_copy(v) for key, v in entries.items()}


def _deep_copy(value: Any) -> Any:
    return cloned(value) if isinstance(value, Tensor) else copy.deepcopy(value)


def _is_well_conditioned(optimizer: Any) -> bool:
    if type(optimizer) is torch.optim.SGD:
        return True
    # A decay that is added to the gradient can cancel it, and the rest is then magnified.
    return type(optimizer) in [getattr(torch.optim, name) for name in _ADAPTIVE] and not any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay")
        for group in optimizer.param_groups
    )


def _context(device: torch.device, **in_hooks: Any) -> Context:
    return Context(rank=0, world_size=1, dp_rank=0, dp_size=1, device=device, mesh=None, **in_hooks)


def _wrapped(model: nn.Module, wrapper: Callable[..., Any] | None, ctx: Context) -> nn.Module:
    wrapped = call_with_context(wrapper, model, ctx) if wrapper else None
    if wrapped is not None and not isinstance(wrapped, nn.Module):
        raise TypeError(
            "Reference(wrapper=...) must return a module, or None if it works in place; got "
            f"{type(wrapped).__name__}."
        )
    return model if wrapped is None else wrapped
