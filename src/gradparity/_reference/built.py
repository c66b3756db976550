"""The reference of `check_parity`: a model and its optimizers, built from the user's callables."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradparity._launch.devices import require_room
from gradparity._mesh import Context, call_with_context
from gradparity._options import Options, Reference
from gradparity._randomness import RandomState, set_random_state
from gradparity._reference.arithmetic import Arithmetic
from gradparity._reference.model import Hook, ReferenceModel
from gradparity._reference.passes import BatchReplayer, in_reference
from gradparity._reference.recipe import Recipe, build_model, make_optimization
from gradparity._shards.borrowing import borrowing
from gradparity._shards.names import Names, matching
from gradparity._shards.plain import PlainModel, materialize
from gradparity._shards.reader import ParamFacts
from gradparity._tolerance.noise import Tensors


def build_reference(
    recipe: Recipe,
    kind: Reference,
    options: Options,
    device: torch.device,
    cleanup: ExitStack,
) -> "BuiltReference":
    """`cleanup` puts back whatever of the model the caller holds too."""
    with in_reference():
        inner = build_model(recipe, options.seed, device)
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
    return BuiltReference(
        recipe=recipe,
        device=device,
        plain=plain,
        replayer=BatchReplayer(plain, recipe.loss_fn),
        set_to_none=options.set_to_none,
        arithmetic=Arithmetic(kind.param_dtype, frozenset(keep), kind.reduce_dtype),
        optimization=optimization,
        on_meta=on_meta,
    )


@dataclass(kw_only=True)
class BuiltReference(ReferenceModel):
    recipe: Recipe
    on_meta: list[str]
    """The tensors that the builder left on the meta device."""
    set_to_none: bool
    _gradient_writes: int = 0

    def facts(self) -> dict[str, ParamFacts]:
        held = set(map(id, self.optimization.held()))
        params = self.plain.params
        return {
            name: ParamFacts(first, params[first].requires_grad, id(params[first]) in held)
            for name, first in self.plain.first_names.items()
        }

    def has_hook(self, hook: Hook) -> bool:
        return getattr(self.recipe, hook) is not None

    def run_hook(self, hook: Hook, step: int, random: RandomState | None) -> None:
        if not self.has_hook(hook):
            return
        assert random is not None
        set_random_state(random, self.device)
        ctx = _context(
            self.device,
            step=step,
            optimizer=self.optimization.as_given,
            scheduler=self.optimization.scheduler_as_given,
        )
        with in_reference():
            call_with_context(getattr(self.recipe, hook), self.plain.model, ctx)

    def after_update(self, before: Tensors, after: Tensors, skipped: bool) -> None:
        self.optimization.schedule()
        self._gradient_writes = self.optimization.gradient_writes()

    def after_step(self) -> None:
        params = self.plain.params.values()
        self.optimization.clear_grads(params, self.set_to_none, self._gradient_writes)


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
