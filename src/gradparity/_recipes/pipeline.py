"""Runs a model as a pipeline of `torch.distributed.pipelining` stages that keep its names."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradparity._mesh import Context, call_with_context, require_count
from gradparity._options import Setup, require_callable
from gradparity._recipes import compat
from gradparity._shards.compat import children, is_dtensor
from gradparity._wording import counted, some

_AXIS = "pp"
_CHECKPOINTS = ("never", "always", "except_last")

Boundary = tuple[Tensor, ...]
_Holders = dict[int, tuple[int, str]]
"""For each `pp` rank that has a weight: a stage that holds it, and its name there."""


def pipelined(
    wrapper: Callable[..., nn.Module | None] | None,
    criterion: Callable[[Any, Tensor], Tensor],
    *,
    micro_batches: int,
    stages: Iterable[Iterable[str]] | None = None,
    schedule: str | type = "GPipe",
    checkpoint: Literal["never", "always", "except_last"] = "never",
    infer_shapes: bool = False,
) -> Callable[[nn.Module, Context], Setup]:
    """A `dist_wrapper` that splits the model along the mesh's `pp` axis and runs a schedule.

    A batch is `(*inputs, target)`. Give `check_parity` a `loss_fn` that applies `criterion` to the
    whole model, and `accumulate=micro_batches` if the result depends on how the batch is cut.
    The gradients of a weight that stages on several ranks share are summed after each pass.

    Args:
        wrapper: `(stage)` or `(stage, ctx)`: wraps each stage, as in DDP or `fully_shard`.
        criterion: `(output, target)`, returning the mean loss of a micro-batch.
        micro_batches: How many equal parts each data rank's batch is cut into.
        stages: For each stage, the names of the submodules that it runs in turn. An
            `nn.Sequential` is split evenly by default. Stage `i` runs on `pp` rank `i % size`,
            but a V-shaped schedule goes down the ranks and back up.
        schedule: A schedule class, or its name, such as `"1F1B"` or `"Interleaved1F1B"`.
        checkpoint: In which micro-batches a stage drops its activations and recomputes them.
        infer_shapes: Lets torch find what passes between the stages, for wrappers that change
            its dtype or shape. By default that is measured on the plain model.
    """
    require_callable("pipelined(wrapper=...)", wrapper, optional=True)
    require_callable("pipelined(criterion=...)", criterion)
    require_count("micro_batches", micro_batches)
    if checkpoint not in _CHECKPOINTS:
        raise ValueError(f"checkpoint must be one of {_CHECKPOINTS}; got {checkpoint!r}.")
    names = None if stages is None else _read_stage_names(stages)
    kind = compat.schedule_class(schedule)
    plan = _Plan(wrapper, criterion, micro_batches, names, kind, checkpoint, infer_shapes)

    def split_and_wrap(model: nn.Module, ctx: Context) -> Setup:
        pipeline = _Pipeline(plan, model, ctx)
        return Setup(pipeline.model, forward_backward=pipeline.run)

    return split_and_wrap


class Stage(nn.Module):
    """Runs some of a model's submodules in turn, and holds them under their plain names."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self._names = tuple(names)
        self.recomputes = False
        for name in names:
            self._hold(name, _submodule(model, name))

    def forward(self, *inputs: Any) -> Any:
        if self.recomputes:
            return checkpoint(self._run, *inputs, use_reentrant=False)
        return self._run(*inputs)

    def _run(self, *inputs: Any) -> Any:
        for name in self._names:
            # Looked up on each call, since a wrapper may have replaced the submodule.
            output = self.get_submodule(name)(*inputs)
            inputs = _as_arguments(output)
        return output

    def _hold(self, name: str, module: nn.Module) -> None:
        *parents, leaf = name.split(".")
        holder: nn.Module = self
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module())
            holder = holder.get_submodule(parent)
        holder.add_module(leaf, module)


@dataclass(frozen=True)
class _Plan:
    wrapper: Callable[..., nn.Module | None] | None
    criterion: Callable[[Any, Tensor], Tensor]
    micro_batches: int
    names: list[list[str]] | None
    schedule: type
    checkpoint: str
    infer_shapes: bool

    def recomputes(self, micro_batch: int) -> bool:
        is_last = micro_batch == self.micro_batches - 1
        return self.checkpoint == "always" or (self.checkpoint == "except_last" and not is_last)


class _Pipeline:
    """One rank's stages. Their schedule is built from the first batch, which has the shapes."""

    def __init__(self, plan: _Plan, model: nn.Module, ctx: Context) -> None:
        self._plan = plan
        self._ctx = ctx
        self._group = _pipeline_group(ctx)
        stages = _split_model(model, _stage_names(plan, model, self._group.size()))
        self._count = len(stages)
        self._plain = [] if plan.infer_shapes else copy.deepcopy(stages)
        ranks = _stage_ranks(plan.schedule, len(stages), self._group.size())
        self._tied = _tied_across_ranks(stages, ranks)
        held = [(r, param) for r, s in zip(ranks, stages, strict=True) for param in s.parameters()]
        # torch divides each stage's gradients by the number of micro-batches. A weight that two
        # stages of one rank share would be divided twice, so then the loss is divided instead.
        self._divides_loss = len({(rank, id(param)) for rank, param in held}) < len(held)
        local = [index for index, rank in enumerate(ranks) if rank == self._group.rank()]
        self._stages = {index: stages[index] for index in local}
        self._wrapped = {index: self._wrap(stages[index]) for index in local}
        first, *others = self._wrapped.values()
        self.model = nn.ModuleList([first, *others]) if others else first
        self._schedule: Any = None
        self._shapes: list[torch.Size] = []

    def run(self, model: nn.Module, batch: Any) -> Tensor | None:
        *inputs, target = _read_batch(batch, self._plan.micro_batches)
        self._prepare(inputs)
        losses: list[Tensor] = []
        self._schedule.step(
            *(inputs if 0 in self._stages else ()),
            target=target if self._count - 1 in self._stages else None,
            losses=losses,
        )
        for holders in self._tied:
            self._sum_tied(holders)
        if not losses:
            return None
        stacked = torch.stack(losses).detach()
        return stacked.sum() if self._divides_loss else stacked.mean()

    def _sum_tied(self, holders: _Holders) -> None:
        """Sums the gradient of a tied weight over the ranks that hold it.

        Each adds the same terms in the same order, and so ends with the same bits.
        """
        here = self._group.rank()
        if here not in holders:
            return
        index, name = holders[here]
        param = self._stages[index].get_parameter(name)
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        grad: Any = param.grad
        local_grad = grad.to_local() if is_dtensor(grad) else grad
        terms = {
            rank: local_grad.clone(memory_format=torch.contiguous_format)
            for rank in sorted(holders)
        }
        exchanges = []
        for peer in holders.keys() - {here}:
            send = dist.P2POp(dist.isend, terms[here], group=self._group, group_peer=peer)
            receive = dist.P2POp(dist.irecv, terms[peer], group=self._group, group_peer=peer)
            exchanges += [send, receive]
        for work in dist.batch_isend_irecv(exchanges):
            work.wait()
        local_grad.copy_(torch.stack(list(terms.values())).sum(0))

    def _wrap(self, stage: Stage) -> nn.Module:
        wrapper = self._plan.wrapper
        wrapped = call_with_context(wrapper, stage, self._ctx) if wrapper else None
        if not isinstance(wrapped, nn.Module | None):
            raise TypeError(
                "The wrapper of a stage must return a module, or None if it works in place; got "
                f"{type(wrapped).__name__}."
            )
        return stage if wrapped is None else wrapped

    def _prepare(self, inputs: Sequence[Tensor]) -> None:
        shapes = [tensor.shape for tensor in inputs]
        if self._schedule is None:
            self._schedule = self._build_schedule(inputs)
            self._shapes = shapes
        if shapes != self._shapes:
            raise ValueError(
                f"A pipeline's shapes are fixed, but its inputs went from {self._shapes} to "
                f"{shapes}. Pad all batches to one shape."
            )

    def _build_schedule(self, inputs: Sequence[Tensor]) -> Any:
        plan = self._plan
        micro_batch = tuple(tensor[: len(tensor) // plan.micro_batches] for tensor in inputs)
        boundaries = _measure_boundaries(self._plain, micro_batch, self._ctx.device)
        self._plain = []
        stages = [self._build_stage(index, boundaries[index : index + 2]) for index in self._stages]
        given = stages[0] if compat.runs_one_stage(plan.schedule) else stages
        if not self._divides_loss:
            return plan.schedule(given, plan.micro_batches, loss_fn=plan.criterion)

        def share_of_loss(output: Any, target: Tensor) -> Tensor:
            return plan.criterion(output, target) / plan.micro_batches

        return plan.schedule(given, plan.micro_batches, loss_fn=share_of_loss, scale_grads=False)

    def _build_stage(self, index: int, boundaries: Sequence[Boundary]) -> Any:
        def before_forward(micro_batch: int) -> None:
            self._stages[index].recomputes = self._plan.recomputes(micro_batch)

        examples = () if self._plan.infer_shapes else boundaries  # the stage's input and output
        kind = compat.stage_class(before_forward)
        module = self._wrapped[index]
        return kind(module, index, self._count, self._ctx.device, *examples, group=self._group)


def _pipeline_group(ctx: Context) -> Any:
    if ctx.mesh is None or _AXIS not in (ctx.mesh.mesh_dim_names or ()):
        raise ValueError("A pipeline needs a 'pp' axis. Pass mesh={'dp': 2, 'pp': 2}, for example.")
    return ctx.mesh.get_group(_AXIS)


def _stage_names(plan: _Plan, model: nn.Module, ranks: int) -> list[list[str]]:
    """The submodules of each stage. Raises unless the schedule can run that many stages."""
    is_single = compat.runs_one_stage(plan.schedule)
    per_rank = 1 if is_single else 2
    names = plan.names or _even_split(model, per_rank * ranks)
    if is_single or compat.places_stages_in_a_v(plan.schedule):
        fits = len(names) == per_rank * ranks
        wanted = counted(per_rank, "stage")
    else:
        fits = len(names) % ranks == 0
        wanted = "the same number of stages"
    if not fits:
        raise ValueError(
            f"{len(names)} stages do not fit {plan.schedule.__name__} on {ranks} 'pp' ranks. "
            f"Give {wanted} for each rank."
        )
    return names


def _stage_ranks(schedule: type, stages: int, ranks: int) -> list[int]:
    if compat.places_stages_in_a_v(schedule):
        return [*range(ranks), *reversed(range(ranks))]
    return [index % ranks for index in range(stages)]


def _tied_across_ranks(stages: Sequence[Stage], ranks: Sequence[int]) -> list[_Holders]:
    holders: dict[nn.Parameter, _Holders] = {}
    for index, stage in enumerate(stages):
        for name, param in stage.named_parameters():
            if param.requires_grad:
                holders.setdefault(param, {}).setdefault(ranks[index], (index, name))
    return [by_rank for by_rank in holders.values() if len(by_rank) > 1]


def _read_batch(batch: Any, micro_batches: int) -> Sequence[Tensor]:
    parts = batch if isinstance(batch, tuple | list) else [batch]
    if len(parts) < 2 or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(
            "A pipeline's batch must be a tuple of tensors, the inputs and then the target; got "
            f"{', '.join(type(part).__name__ for part in parts)}."
        )
    if len(parts[0]) % micro_batches:
        raise ValueError(
            f"A data rank's {len(parts[0])} rows do not make {micro_batches} equal micro-batches. "
            "Change the batch size or micro_batches."
        )
    return parts


def _measure_boundaries(
    stages: Sequence[Stage], inputs: Boundary, device: torch.device
) -> list[Boundary]:
    """What enters each stage, and what leaves the last."""
    boundaries = [inputs]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for stage in stages:
            boundaries.append(_as_arguments(stage(*boundaries[-1])))
    return [
        tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in boundary)
        for boundary in boundaries
    ]


def _as_arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _split_model(model: nn.Module, names: Sequence[Sequence[str]]) -> list[Stage]:
    stages = [Stage(model, stage_names) for stage_names in names]
    held = {param for stage in stages for param in stage.parameters()}
    if left_out := [name for name, param in model.named_parameters() if param not in held]:
        raise ValueError(f"No stage holds {some(left_out)}. Add their modules to stages=.")
    return stages


def _even_split(model: nn.Module, count: int) -> list[list[str]]:
    if not isinstance(model, nn.Sequential):
        raise TypeError(
            f"Only an nn.Sequential is split by default, not a {type(model).__name__}. Name each "
            "stage's submodules, as in stages=[['embed', 'blocks.0'], ['blocks.1', 'head']]."
        )
    names = [name for name, _ in children(model)]
    if len(names) < count:
        raise ValueError(f"{len(names)} layers cannot fill {count} stages. Use fewer stages.")
    return [names[len(names) * i // count : len(names) * (i + 1) // count] for i in range(count)]


def _read_stage_names(stages: Iterable[Iterable[str]]) -> list[list[str]]:
    by_stage = []
    if isinstance(stages, Iterable):
        by_stage = [_read_one_stage(stage) for stage in stages]
    if not by_stage or not all(by_stage):
        raise TypeError(
            "stages must list the names of each stage's submodules, as in "
            f"[['embed', 'blocks.0'], ['blocks.1', 'head']]; got {stages!r}."
        )
    return by_stage


def _read_one_stage(stage: object) -> list[str]:
    """The names in `stage`, which may be a single one. Empty unless all of them are valid."""
    if not isinstance(stage, Iterable):
        return []
    names = [stage] if isinstance(stage, str) else list(stage)
    if all(isinstance(name, str) and name for name in names):
        return names
    return []


def _submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise ValueError(
            f"stages names {name!r}, which is no submodule of the model. Take the names from "
            "model.named_modules()."
        ) from None
