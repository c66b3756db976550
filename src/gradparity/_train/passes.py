"""Replays the ranks' forward and backward on the reference, one data rank after the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradparity._parity.batches import fresh_copy
from gradparity._randomness import drew_numbers, random_state, set_random_state
from gradparity._shards.compat import dtypes_in_graph, plain_data
from gradparity._shards.plain import Attributes, PlainModel
from gradparity._shards.snapshot import RandomState
from gradparity._train.arithmetic import Arithmetic, Mean
from gradparity._train.losses import share_of
from gradparity._train.step import compute_loss


@dataclass(frozen=True)
class Start:
    """All that one data rank's pass depends on, besides the parameters."""

    micro_batches: Sequence[Any]
    random: RandomState
    buffers: Mapping[str, Tensor]
    attributes: Attributes
    grad_scale: float = 1.0
    follows_first: bool = False
    """Before each forward, it gets the buffers that the first data rank has at that point."""


@dataclass
class End:
    """What one data rank's pass leaves, besides its gradients."""

    loss: float = 0.0
    loss_dtype: torch.dtype = torch.float32
    buffers_by_micro_batch: list[dict[str, Tensor]] = field(default_factory=list)
    attributes: Attributes = field(default_factory=list)
    drew_numbers: bool = False

    @property
    def buffers(self) -> dict[str, Tensor]:
        return self.buffers_by_micro_batch[-1]


@dataclass(frozen=True)
class Pass:
    grads: dict[str, Tensor]
    ends: list[End]


class Replayer:
    """A pass leaves the model as it was, so that it can be repeated any number of times."""

    def __init__(
        self, plain: PlainModel, loss_fn: Callable[..., Any] | None, device: torch.device
    ) -> None:
        self._plain, self._loss_fn, self._device = plain, loss_fn, device
        self.activation_dtypes: set[torch.dtype] = set()
        """Those of the first pass, which runs in the reference's own arithmetic."""
        self.sparse: dict[str, int] = {}
        """The parameters whose gradients are sparse, with their sparse dimensions."""

    def run(self, starts: Sequence[Start], arithmetic: Arithmetic) -> Pass:
        mean = Mean(len(starts), arithmetic.reduce_dtype)
        ends: list[End] = []
        with self._undone(), arithmetic.applied(self._plain):
            for start in starts:
                grads, end = self._one_rank(start, arithmetic, ends[0] if ends else None)
                mean.add(grads)
                ends.append(end)
        grads = mean.result(self._plain.params)
        if starts[0].grad_scale != 1:
            for grad in grads.values():
                grad.div_(starts[0].grad_scale)
        return Pass(grads, ends)

    def _one_rank(
        self, start: Start, arithmetic: Arithmetic, first: End | None
    ) -> tuple[dict[str, Tensor], End]:
        plain, count = self._plain, len(start.micro_batches)
        plain.load_buffers(start.buffers)
        plain.load_attributes(start.attributes)
        set_random_state(start.random, self._device)
        grads: dict[str, Tensor] = {}
        end = End()
        for index, batch in enumerate(start.micro_batches):
            if index and first and start.follows_first:
                plain.load_buffers(first.buffers_by_micro_batch[index - 1])
            loss = self._forward(batch, arithmetic)
            end.loss, end.loss_dtype = end.loss + loss.item() / count, loss.dtype
            # In the ranks' order of operations: another order would round differently.
            loss = share_of(loss, count)
            if loss.requires_grad:
                (loss * start.grad_scale if start.grad_scale != 1 else loss).backward()
            self._harvest(grads, arithmetic)
            end.buffers_by_micro_batch.append(plain.buffers())
        end.attributes = plain.attributes()
        end.drew_numbers = drew_numbers(start.random, random_state(self._device))
        return grads, end

    def _forward(self, batch: Any, arithmetic: Arithmetic) -> Tensor:
        dtype = arithmetic.autocast
        with torch.autocast(self._device.type, dtype) if dtype else nullcontext():
            loss = compute_loss(self._loss_fn, self._plain.model, fresh_copy(batch, self._device))
        self.activation_dtypes = self.activation_dtypes or dtypes_in_graph(loss)
        return loss

    def _harvest(self, grads: dict[str, Tensor], arithmetic: Arithmetic) -> None:
        """Moves `.grad` into `grads`. A working copy's gradients add up in the reduce dtype."""
        for name, param in self._plain.params.items():
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                self.sparse[name] = param.grad.sparse_dim()
            grad, param.grad = plain_data(param.grad), None
            if arithmetic.param_dtype is not None:
                wide = arithmetic.reduce_dtype is None or arithmetic.reduce_dtype.itemsize != 2
                grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) if wide else grad
            grads[name] = grads[name].add_(grad) if name in grads else grad

    @contextmanager
    def _undone(self) -> Iterator[None]:
        params = self._plain.params.values()
        grads = [param.grad for param in params]
        for param in params:
            param.grad = None
        try:
            with self._plain.keeping_state():
                yield
        finally:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
