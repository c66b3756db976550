"""The user's callables, and the parts of a step that the ranks and the reference share."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._mesh import positional_parameters
from gradparity._nested import tensors_in
from gradparity._randomness import seed_all
from gradparity._reference.compat import write_count
from gradparity._shards.compat import is_dtensor, memory_of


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
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}


def build_model(recipe: Recipe, seed: int, device: torch.device) -> nn.Module:
    seed_all(seed, device)
    model = recipe.ref_builder()
    if not isinstance(model, nn.Module):
        raise TypeError(f"ref_builder() must return an nn.Module; got {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy parameters. Run one forward inside ref_builder.")
    return model


def compute_loss(loss_fn: Callable[..., Any] | None, model: nn.Module, batch: Any) -> Tensor:
    return require_scalar((loss_fn or default_loss)(model, batch))


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    first, *rest = (_project(tensor, seed) for seed, tensor in enumerate(_outputs(model, batch)))
    return sum(rest, first)


def unweighted_loss(model: nn.Module, batch: Any) -> Tensor:
    """Unlike the default loss, it does not take dim 0 of each output for the batch."""
    outputs = [tensor.float() for tensor in _outputs(model, batch)]
    first, *rest = (nn.functional.softplus(t).mean() if t.dim() else t for t in outputs)
    return sum(rest, first)


def _outputs(model: nn.Module, batch: Any) -> list[Tensor]:
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        output = loss
    outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not outputs:
        raise TypeError(
            f"The model returned a {type(output).__name__} with no floating-point tensor in it, "
            "so there is no default loss. Pass loss_fn(model, batch)."
        )
    return outputs


def _project(output: Any, seed: int) -> Tensor:
    """Weights each sample's outputs at random. A plain sum is constant after softmax or a norm."""
    whole: Tensor = output.full_tensor() if is_dtensor(output) else output
    if not whole.dim():
        return whole
    rows = whole.reshape(len(whole), -1).to(torch.promote_types(whole.dtype, torch.float32))
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(rows.shape[1], generator=generator, dtype=torch.float32, device="cpu")
    weights /= math.sqrt(rows.shape[1])  # not afterwards, for the reason in `share_of`
    projected = (rows * weights.to(rows)).sum(1)  # not a matmul, which TF32 or autocast would round
    # Under a linear loss the last bias has the same gradient on all ranks, reduced or not. This
    # bend makes it depend on the data, with a slope between 1 and 2 at any scale.
    return (projected + nn.functional.softplus(projected)).mean()


def share_of(loss: Tensor, micro_batches: int) -> Tensor:
    """What one micro-batch's loss adds to their mean."""
    if micro_batches == 1:
        return loss
    # On CUDA, torch 2.11's Inductor fails on a Python number that compiled autograd has saved.
    return loss / (micro_batches if is_dtensor(loss) else torch.tensor(micro_batches, device="cpu"))


def require_scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn(model, batch) must return a scalar tensor; got {got}.")
    return loss


@dataclass(frozen=True)
class Optimization:
    optimizers: Sequence[Any]
    schedulers: Sequence[Any] = ()
    note: str = ""

    @property
    def as_given(self) -> Any:
        """What hooks and `Setup(step=...)` get: the optimizer, or a list if there are several."""
        return self.optimizers[0] if len(self.optimizers) == 1 else list(self.optimizers)

    @property
    def scheduler_as_given(self) -> Any:
        if not self.schedulers:
            return None
        return self.schedulers[0] if len(self.schedulers) == 1 else list(self.schedulers)

    def require_hook_for_metrics(self, after_step: object) -> None:
        for scheduler in self.schedulers:
            needed = _step_needs(scheduler)
            if needed and after_step is None:
                raise TypeError(
                    f"optim gives a {type(scheduler).__name__}, whose step needs {needed!r}, which "
                    "only you know. Step it in after_step, as in "
                    "lambda model, ctx: ctx.scheduler.step(...), or leave it out."
                )

    def held(self) -> list[Tensor]:
        return [param for optimizer in self.optimizers for param in parameters_of(optimizer)]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def schedule(self) -> None:
        """Steps the schedulers. One that needs an argument is left to `after_step`."""
        for scheduler in itertools.filterfalse(_step_needs, self.schedulers):
            with warnings.catch_warnings():
                # After a skipped step the scheduler warns, wrongly, of the order of calls.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                scheduler.step()

    def gradient_writes(self) -> int:
        return sum(write_count(param.grad) for param in self.held() if param.grad is not None)

    def clear_grads(self, params: Iterable[Tensor], set_to_none: bool, writes: int) -> None:
        """Clears through the optimizers, unless the user's own code has zeroed the gradients.

        `writes` is `gradient_writes()` from before the update. It tells gradients that were zeroed
        from a shard that was zero anyway.
        """
        held = self.held()
        grads = (part for p in held if p.grad is not None for part in memory_of(p.grad))
        has_grads = any(param.grad is not None for param in held)
        was_written = has_grads and self.gradient_writes() != writes
        if not was_written or any(grad.any() for grad in grads):
            for optimizer in self.optimizers:
                if set_to_none:
                    optimizer.zero_grad()  # Not every optimizer takes the argument.
                else:
                    optimizer.zero_grad(set_to_none=False)
        held_ids = set(map(id, held))
        for param in params:
            if id(param) not in held_ids:
                param.grad = None


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def make_optimization(
    optim: Callable[..., Any], model: nn.Module, inner: nn.Module
) -> Optimization:
    """`inner` is the plain model inside `model`, for a factory that reaches for what DDP hides."""
    parameters = positional_parameters(optim)
    if not parameters or parameters[0].name != "model":
        return _from_optim(_call_with_parameters(optim, model))
    try:
        return _from_optim(optim(model))
    except (AttributeError, LookupError, TypeError) as error:
        if inner is model or inner not in model.modules():
            raise
        note = (
            f"optim raised {type(error).__name__} on the wrapped model ({error}), so it was given "
            "the plain model inside."
        )
    return replace(_from_optim(optim(inner)), note=note)


def _call_with_parameters(optim: Callable[..., Any], model: nn.Module) -> Any:
    parameters = list(model.parameters())
    try:
        return optim(parameters)
    except AttributeError as error:
        if error.obj is not parameters:
            raise
        raise TypeError(
            f"optim gets a list of parameters, but it asks for .{error.name}. To get the model, "
            "name its first parameter `model`: lambda model: SGD(model.parameters())."
        ) from None


def as_optimization(made: Any, argument: str) -> Optimization:
    """Sorts what the user's `argument` gave into optimizers and schedulers, by their attributes."""
    parts = []
    for group in _listed(made):
        parts += [part for part in _listed(group) if part is not None]
    optimizers = [part for part in parts if hasattr(part, "param_groups")]
    schedulers = [part for part in parts if not hasattr(part, "param_groups")]
    if not optimizers or not all(hasattr(part, "step") for part in parts):
        raise TypeError(
            f"{argument} must give an optimizer or (optimizer, scheduler), where each may also be "
            f"a list; got {type(made).__name__}."
        )
    return Optimization(optimizers, schedulers)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _from_optim(made: Any) -> Optimization:
    """Unlike those of a `Setup`, which may have its own `step`, these must need no closure."""
    optimization = as_optimization(made, "optim")
    for optimizer in optimization.optimizers:
        _require_no_closure(optimizer)
    return optimization


def _require_no_closure(optimizer: Any) -> None:
    if isinstance(optimizer, torch.optim.LBFGS) or _step_needs(optimizer) == "closure":
        raise TypeError(
            f"{type(optimizer).__name__} cannot be checked: it takes a closure, to run forward and "
            "backward passes of its own inside one step. Check the set-up with another optimizer, "
            "such as SGD."
        )


def _step_needs(part: Any) -> str | None:
    """The first argument that its `step` cannot do without."""
    required = (p.name for p in positional_parameters(part.step) if p.default is p.empty)
    # A scheduler replaces its optimizer's method by a function that still shows `self`.
    return next((name for name in required if name != "self"), None)
