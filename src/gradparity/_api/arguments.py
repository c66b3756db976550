"""Checks `check_parity`'s arguments, before any rank starts."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from gradparity._base.options import Precision, require_callable
from gradparity._train.step import Recipe

PROBES = ("sharding", "collectives", "memory")
T = TypeVar("T")


def check_recipe(recipe: Recipe) -> None:
    if isinstance(recipe.ref_builder, nn.Module):
        raise TypeError(
            "ref_builder is a model, but each rank must build its own. Pass a function that "
            "returns a fresh one, such as the class or lambda: MyModel(...)."
        )
    if isinstance(recipe.dist_wrapper, nn.Module):
        raise TypeError(
            "dist_wrapper is a module, but it must be a function that wraps one on each rank, "
            "such as DistributedDataParallel, fully_shard or lambda model: ..."
        )
    if isinstance(recipe.optim, torch.optim.Optimizer):
        raise TypeError(
            "optim is an optimizer instance, but each rank needs its own. Pass the class, or a "
            "function of the parameters, such as functools.partial(torch.optim.AdamW, lr=1e-3)."
        )
    if isinstance(recipe.loss_fn, nn.Module) and type(recipe.loss_fn).__name__.endswith("Loss"):
        raise TypeError(
            "loss_fn is a criterion, but it must call the model itself: pass "
            "lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    require_signature("ref_builder", recipe.ref_builder, "")
    require_signature("dist_wrapper", recipe.dist_wrapper, "model", "model, ctx")
    require_signature("optim", recipe.optim, "params")
    if recipe.loss_fn is not None:
        require_signature("loss_fn", recipe.loss_fn, "model, batch")
    for name in ("after_backward", "after_step"):
        if (hook := getattr(recipe, name)) is not None:
            require_signature(name, hook, "model", "model, ctx")


def require_signature(argument: str, function: Callable[..., Any], *forms: str) -> None:
    require_callable(argument, function)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # built-ins have none
        return
    for form in forms:
        try:
            signature.bind(*form.split())
        except TypeError:
            continue
        return
    calls = " or ".join(f"{argument}({form})" for form in forms)
    raise TypeError(
        f"{argument} is called as {calls}, but it takes ({', '.join(signature.parameters)}). Bind "
        "any other arguments with functools.partial or a lambda."
    )


def as_instance(argument: str, value: T | None, kind: type[T]) -> T:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"{argument} must be a gradparity.{kind.__name__}(...); got {type(value).__name__}."
        )
    return kind() if value is None else value


def as_precision(precision: Precision | torch.dtype | None) -> Precision:
    if isinstance(precision, torch.dtype):
        return Precision(None if precision.itemsize == 1 else precision, precision)
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(
            "precision must be a dtype, such as torch.bfloat16, or a gradparity.Precision(...); "
            f"got {precision!r}."
        )
    return precision or Precision()


def as_probes(probes: Iterable[str] | str) -> tuple[str, ...]:
    kinds = (probes,) if isinstance(probes, str) else tuple(probes)
    for kind in kinds:
        if kind not in PROBES:
            raise ValueError(f"Unknown probe {kind!r}. Choose from {', '.join(map(repr, PROBES))}.")
    return kinds
