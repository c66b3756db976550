"""The parts of a training step that the ranks and the reference share."""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._mesh import call_with_context as call_with_context
from gradparity._mesh import positional_parameters
from gradparity._options import as_setup as as_setup
from gradparity._randomness import seed_all
from gradparity._shards.compat import plain_data
from gradparity._train.losses import default_loss, require_scalar

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Recipe:
    """The user's callables, under the names of `check_parity`'s arguments."""

    ref_builder: Callable[[], nn.Module]
    dist_wrapper: Callable[..., Any]
    optim: Callable[..., Any]
    loss_fn: Callable[[Any, Any], Any] | None = None
    after_backward: Callable[..., Any] | None = None
    after_step: Callable[..., Any] | None = None

    def arguments(self) -> Mapping[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def build_model(recipe: Recipe, seed: int, device: torch.device, move: bool) -> nn.Module:
    seed_all(seed, device)
    model = recipe.ref_builder()
    if not isinstance(model, nn.Module):
        raise TypeError(f"ref_builder() must return an nn.Module; got {type(model).__name__}.")
    # Someone else holds it too. If the builder hands out one model again and again, a check must
    # not train that model.
    if sys.getrefcount(model) > 2 and recipe.ref_builder() is model:
        model = copy.deepcopy(model)
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("The model has lazy parameters. Run one forward inside ref_builder.")
    return model.to(device) if move and not any(t.is_meta for t in tensors) else model


def compute_loss(loss_fn: Callable[..., Any] | None, model: nn.Module, batch: Any) -> Tensor:
    return require_scalar((loss_fn or default_loss)(model, batch))


@dataclass(frozen=True)
class Optimization:
    optimizer: Any
    scheduler: Any = None

    def held(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def schedule(self) -> None:
        if self.scheduler is not None:
            with warnings.catch_warnings():
                # After a skipped step the scheduler warns, wrongly, of the order of calls.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()

    def clear_grads(self, params: Iterable[Tensor], set_to_none: bool) -> None:
        """Clears through the optimizer, unless the user's own code has zeroed the gradients."""
        held = self.held()
        grads = [plain_data(param.grad) for param in held if param.grad is not None]
        if not grads or any(grad.any() for grad in grads):
            self.optimizer.zero_grad(**{} if set_to_none else {"set_to_none": False})
        held_ids = set(map(id, held))
        for param in params:
            if id(param) not in held_ids:
                param.grad = None


def make_optimization(
    optim: Callable[..., Any], model: nn.Module, inner: nn.Module
) -> Optimization:
    """`inner` is the plain model inside `model`, for a factory that reaches for what DDP hides."""
    parameters = positional_parameters(optim)
    if not parameters or parameters[0].name != "model":
        return as_optimization(optim(list(model.parameters())), "optim")
    try:
        made = optim(model)
    except (AttributeError, LookupError, TypeError):
        if inner is model or inner not in model.modules():
            raise
        made = optim(inner)
    return as_optimization(made, "optim")


def as_optimization(made: Any, argument: str) -> Optimization:
    optimizer, *rest = made if isinstance(made, tuple | list) and len(made) == 2 else [made]
    if not hasattr(optimizer, "step") or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"{argument} must give an optimizer or (optimizer, scheduler); got "
            f"{type(made).__name__}."
        )
    return Optimization(optimizer, *rest)
