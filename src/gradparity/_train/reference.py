"""The plain side: a model and an optimizer in the caller, which follow the ranks stage by stage."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._judge.patterns import matching
from gradparity._launch.devices import require_room
from gradparity._mesh import Context
from gradparity._options import Options, Reference
from gradparity._randomness import set_random_state
from gradparity._shards.names import Names
from gradparity._shards.plain import PlainModel, materialize
from gradparity._shards.snapshot import ParamFacts, RandomState
from gradparity._train import step as shared
from gradparity._train.arithmetic import Arithmetic
from gradparity._train.passes import Replayer

_ADAPTIVE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop")


class ReferenceTrainer:
    def __init__(
        self, recipe: shared.Recipe, reference: Reference, options: Options, device: torch.device
    ) -> None:
        self.recipe, self.device = recipe, device
        inner = shared.build_model(recipe, options.seed, device, move=False)
        require_room(inner, device)
        self.on_meta = [name for name, t in _named_tensors(inner) if t.is_meta]
        if self.on_meta:
            materialize(inner, device)
        inner.to(device)  # `move_model` concerns the ranks, whose wrapper then moves it
        names = Names(inner)
        model = _wrapped(inner, reference.wrapper, self._context())
        names.adopt(model)
        self.plain = PlainModel(model, names, device)
        self.replayer = Replayer(self.plain, recipe.loss_fn, device)
        keep = {
            self.plain.first_names[name]
            for pattern in reference.keep_dtype
            for name in matching("Reference(keep_dtype=...)", pattern, self.plain.first_names)
        }
        self.arithmetic = Arithmetic(reference.param_dtype, keep, reference.reduce_dtype)
        self.optimization = shared.make_optimization(recipe.optim, model, inner)

    def facts(self) -> dict[str, ParamFacts]:
        held, params = set(map(id, self.optimization.held())), self.plain.params
        return {
            name: ParamFacts(first, params[first].requires_grad, id(params[first]) in held)
            for name, first in self.plain.first_names.items()
        }

    def load_grads(self, values: Mapping[str, Tensor], having: Collection[str]) -> None:
        """Takes over `values`, but keeps its own view of which parameters have no gradient."""
        for name, param in self.plain.params.items():
            param.grad = None
            if name in having:
                grad = torch.zeros_like(param, requires_grad=False)
                grad = grad.copy_(values[name]) if name in values else grad
                sparse = self.replayer.sparse.get(name)
                param.grad = grad.to_sparse(sparse) if sparse else grad

    def run_hook(self, hook: Callable[..., Any] | None, step: int, random: RandomState) -> None:
        if hook is not None:
            set_random_state(random, self.device)
            ctx = self._context(step=step, optimizer=self.optimization.optimizer)
            shared.call_with_context(hook, self.plain.model, ctx)

    def update(self, random: RandomState) -> None:
        set_random_state(random, self.device)
        self.optimization.optimizer.step()

    def is_well_conditioned(self) -> bool:
        """Whether each element's update depends on that element alone, and steadily so."""
        optimizer = self.optimization.optimizer
        if type(optimizer) is torch.optim.SGD:
            return True
        # A decay that is added to the gradient can cancel it, and the rest is then magnified.
        return type(optimizer) in [getattr(torch.optim, name) for name in _ADAPTIVE] and not any(
            group.get("weight_decay") and not group.get("decoupled_weight_decay")
            for group in optimizer.param_groups
        )

    def optimizer_state(self, deep: bool) -> "OptimizerState":
        return OptimizerState(self.optimization.optimizer, deep)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Undoes what a repeated hook or update does to buffers, attributes and the optimizer."""
        state = self.optimizer_state(deep=False)
        try:
            with self.plain.keeping_state():
                yield
        finally:
            state.restore()

    def _context(self, **hook_fields: Any) -> Context:
        return Context(0, 1, 0, 1, self.device, None, **hook_fields)


class OptimizerState:
    """Unlike a state dict, this is not cast to the parameters' dtype on its way back."""

    def __init__(self, optimizer: Any, deep: bool) -> None:
        self._optimizer, self._deep = optimizer, deep
        self._attributes = dict(vars(optimizer))
        self._groups = [self._copy(group, keep="params") for group in optimizer.param_groups]
        self._state = {param: self._copy(state) for param, state in optimizer.state.items()}

    def restore(self) -> None:
        optimizer = self._optimizer
        vars(optimizer).update(self._attributes)
        for group, saved in zip(optimizer.param_groups, self._groups, strict=False):
            group.update(self._copy(saved, keep="params"))
        optimizer.state.clear()
        optimizer.state.update({param: self._copy(state) for param, state in self._state.items()})

    def _copy(self, entries: Any, keep: str = "") -> Any:
        if not self._deep or not isinstance(entries, dict):
            return copy.copy(entries)
        return {key: v if key == keep else copy.deepcopy(v) for key, v in entries.items()}


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _wrapped(model: nn.Module, wrapper: Callable[..., Any] | None, ctx: Context) -> nn.Module:
    wrapped = shared.call_with_context(wrapper, model, ctx) if wrapper else None
    if wrapped is not None and not isinstance(wrapped, nn.Module):
        raise TypeError(
            "Reference(wrapper=...) must return a module, or None if it works in place; got "
            f"{type(wrapped).__name__}."
        )
    return model if wrapped is None else wrapped
