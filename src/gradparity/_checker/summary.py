"""Says what a check was of, and what it did not exercise."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradparity._checker.plan import Check
from gradparity._events import SetupDone
from gradparity._reference.recipe import Recipe
from gradparity._shards.shard import Shard, size_of
from gradparity._wording import name_dtype

_FEW_OF_THE_PARAMETERS = 0.1


def describe_check(check: Check, recipe: Recipe, events: Sequence[SetupDone]) -> dict[str, str]:
    """What the ranks really have: a framework may fall back to another wrapper unasked."""
    overrides = check.overrides
    plain = check.reference.plain
    wrappers = sorted({name for event in events for name in event.wrappers})
    sharded = {
        plain.first_names.get(name, name)
        for event in events
        for name, shard in event.params.items()
        if size_of(shard) < math.prod(shard.shape)
    }
    parameters = f"{len(sharded)} of {len(plain.params)} sharded"
    if check.plan.options.init == "same" and not overrides.own_init:
        parameters += ", equal on all ranks before the wrapper ran"
    loss_fn = recipe.loss_fn
    loss = "the output's loss, or a projection of it" if loss_fn is None else _name_of(loss_fn)
    if overrides.loss_fn or overrides.forward_backward:
        loss += ", against the ranks' own"
    return {
        "wrapper": " and ".join(wrappers)
        or ("tensor shards alone" if sharded else "none of torch's"),
        "parameters": parameters,
        "loss": loss,
        "loop": _describe_loop(check, recipe),
        "reference": _describe_reference(check),
    }


def _describe_loop(check: Check, recipe: Recipe) -> str:
    overrides = check.overrides
    parts = []
    if overrides.forward_backward:
        parts.append("the ranks' own micro-batches")
    elif check.plan.accumulate > 1:
        parts.append(f"{check.plan.accumulate} micro-batches")
    has_hooks = recipe.after_backward or recipe.after_step or overrides.after_backward
    if has_hooks or overrides.forward_backward or overrides.step or overrides.optimizer:
        parts.append("code of yours in the step")
    return ", ".join(parts)


def remark_on_the_plan(check: Check, events: Sequence[SetupDone]) -> None:
    """A plan whose patterns miss most layers passes like any other."""
    if check.layout.axes.get("tp", 1) == 1 or check.overrides.layouts:
        return
    peers = [event for rank, event in enumerate(events) if check.layout.along("tp", rank) == 0]
    cut = {
        name
        for event in events
        for name, shard in event.params.items()
        if not any(_has_same_place(peer.params.get(name), shard) for peer in peers)
    }
    total = len(check.reference.plain.params)
    if cut and len(cut) < _FEW_OF_THE_PARAMETERS * total:
        check.card.caveat(
            "nothing_distributed",
            f"Only {len(cut)} of {total} parameters are cut along the axis 'tp': {{}}. Do the "
            "plan's patterns match the layers that they are meant for?",
            sorted(cut),
        )


def _has_same_place(shard: Shard | None, other: Shard) -> bool:
    return shard is not None and (shard.box, shard.span) == (other.box, other.span)


def note_what_was_not_exercised(check: Check, recipe: Recipe) -> None:
    card = check.card
    reference = check.reference
    trained = [name for name, param in reference.plain.params.items() if param.requires_grad]
    card.note(
        "Not exercised: these parameters never had a gradient other than zero: {}.",
        (name for name in trained if name not in card.had_gradient),
    )
    if recipe.after_backward is not None and "after_backward" not in card.active_hooks:
        card.note(
            "Not exercised: after_backward never changed a gradient. If it clips, it never "
            "clipped: lower the threshold."
        )
    if recipe.after_step is not None and "after_step" not in card.active_hooks:
        card.note("Not exercised: after_step never changed a parameter.")


def _describe_reference(check: Check) -> str:
    kind = check.plan.reference
    precision = check.plan.precision
    parts = [f"wrapped by {_name_of(kind.wrapper)}"] if kind.wrapper else []
    dtypes = {
        "computing in": kind.param_dtype,
        "reducing in": kind.reduce_dtype,
        "against ranks that compute in": precision.compute,
    }
    parts += [f"{words} {name_dtype(dtype)}" for words, dtype in dtypes.items() if dtype]
    return ", ".join(parts)


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    name: str = getattr(function, "__name__", type(function).__name__)
    return "a lambda" if name == "<lambda>" else name
