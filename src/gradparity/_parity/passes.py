"""Runs forward and backward on the reference, one data rank after the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradparity._parity import compat
from gradparity._parity.arithmetic import Arithmetic, Mean, mover, perturb, restoring
from gradparity._parity.batches import fresh_copy
from gradparity._parity.recipe import compute_loss, share_of
from gradparity._randomness import RandomState, random_state, set_random_state
from gradparity._shards.compat import plain_data
from gradparity._shards.digests import digest
from gradparity._shards.plain import Attributes, PlainModel, generator_states, load_generator_states
from gradparity._tolerance.noise import Perturbation

_IN_REFERENCE = "(This happened in the reference: the plain model, in one process with no group.)"
# A larger bias has noise in some of its elements, whatever cancels in others.
_SMALL_BIAS = 16

Draws = Mapping[str, tuple[bytes, bytes]]
"""The generators that a pass drew from, each with its states before and after."""


@dataclass(frozen=True)
class Start:
    """All that one data rank's pass depends on, besides the parameters."""

    micro_batches: Sequence[Any]
    random: RandomState
    buffers: Mapping[str, Tensor]
    attributes: Attributes
    generators: Mapping[str, Any] = field(default_factory=dict)
    grad_scale: float = 1.0
    weights: Sequence[float] = ()
    """What each micro-batch's loss is multiplied by, if they do not count alike."""
    follows: Mapping[str, int] = field(default_factory=dict)
    """Buffers that it gets before each forward, and the data rank that has them at that point."""


@dataclass
class End:
    """What one data rank's pass leaves, besides its gradients."""

    loss: float = 0.0
    loss_dtype: torch.dtype = torch.float32
    buffers_by_micro_batch: list[dict[str, Tensor]] = field(default_factory=list)
    attributes: Attributes = field(default_factory=list)
    params: dict[str, Tensor] = field(default_factory=dict)
    """Those that forward writes to."""
    draws: Draws = field(default_factory=dict)

    @property
    def buffers(self) -> dict[str, Tensor]:
        return self.buffers_by_micro_batch[-1]


@dataclass(frozen=True)
class Pass:
    grads: dict[str, Tensor]
    ends: list[End]

    @property
    def drew_numbers(self) -> bool:
        return any(end.draws for end in self.ends)


@dataclass(frozen=True)
class Graph:
    """What autograd's graph shows of a model."""

    dtypes: frozenset[torch.dtype]
    has_log_softmax: bool
    is_compiled: bool


@contextmanager
def in_reference() -> Iterator[None]:
    """Says on which side an error in the user's code arose, and keeps its type."""
    try:
        yield
    except Exception as error:
        message, *rest = error.args or [""]
        if isinstance(message, str) and not isinstance(error, LookupError):
            if _IN_REFERENCE not in message:
                error.args = (f"{message}\n{_IN_REFERENCE}".lstrip(), *rest)
        else:  # Its arguments are data, such as a missing key.
            error.__notes__ = [*getattr(error, "__notes__", ()), _IN_REFERENCE]
        raise


class Replayer:
    """A pass leaves the model as it was, so that it can be repeated any number of times."""

    def __init__(self, plain: PlainModel, loss_fn: Callable[..., Any] | None) -> None:
        self._plain, self._loss_fn, self._device = plain, loss_fn, plain.device
        self.graph: Graph | None = None
        """That of the first pass, which runs in the reference's own arithmetic."""
        self.sparse: dict[str, int] = {}
        """The parameters whose gradients are sparse, with their sparse dimensions."""
        self._written: set[str] = set()

    def run_first(
        self, starts: Sequence[Start], arithmetic: Arithmetic, params: Mapping[str, Tensor]
    ) -> Pass:
        """A step's first pass. It finds the parameters that forward writes to, as in MoCo.

        `params` are the values that the step starts from.
        """
        before = self._plain.checksums()
        done = self.run(starts, arithmetic)
        after = self._plain.checksums()
        changed = torch.stack([(before[name] != after[name]).to(self._device) for name in before])
        written = {name for name, has in zip(before, changed.tolist(), strict=True) if has}
        if not written:
            return done
        self._plain.load_params({name: params[name] for name in written})
        self._written |= written
        return self.run(starts, arithmetic)

    def run(
        self,
        starts: Sequence[Start],
        arithmetic: Arithmetic,
        perturbation: Perturbation | None = None,
        *,
        backward: bool = True,
    ) -> Pass:
        """`perturbation` moves the terms of sums whose order the ranks change."""
        mean = Mean(len(starts), arithmetic.reduce_dtype)
        ends: list[End] = []
        with (
            self._plain.keeping_grads(),
            self._plain.keeping_state(),
            arithmetic.applied(self._plain),
        ):
            for start in starts:
                own = perturbation and replace(
                    perturbation, seed=hash((perturbation.seed, len(ends)))
                )
                with restoring(self._written_values()):
                    grads, end = self._one_rank(start, arithmetic, ends, own, backward)
                move = mover(own, 0.0) if own is not None and len(starts) > 1 else None
                for name in list(grads):  # one by one, so that they are never all widened at once
                    grad = arithmetic.for_summing(grads.pop(name))
                    if move is not None:
                        move(grad)
                    mean.add(name, grad)
                ends.append(end)
        grads = mean.result(self._plain.params)
        if starts[0].grad_scale != 1:
            for grad in grads.values():
                grad.div_(starts[0].grad_scale)
        return Pass(grads, ends)

    def _one_rank(
        self,
        start: Start,
        arithmetic: Arithmetic,
        earlier: Sequence[End],
        perturbation: Perturbation | None,
        backward: bool,
    ) -> tuple[dict[str, Tensor], End]:
        plain, count = self._plain, len(start.micro_batches)
        plain.load_buffers(start.buffers)
        plain.load_attributes(start.attributes)
        load_generator_states(plain.model, plain.names, start.generators)
        set_random_state(start.random, self._device)
        before = self._generators(start.random)
        grads: dict[str, Tensor] = {}
        end = End()
        for index, batch in enumerate(start.micro_batches):
            if index and start.follows:
                plain.load_buffers(end.buffers | _followed(start, earlier, index - 1))
            weight = start.weights[index] if start.weights else 1
            loss = self._forward(batch, arithmetic)
            if weight:  # A batch in which nothing counts has no mean.
                end.loss, end.loss_dtype = end.loss + weight * loss.item() / count, loss.dtype
            if weight and backward and loss.requires_grad:
                self._backward(share_of(loss, count), weight * start.grad_scale, perturbation)
                self._move_grads(grads, arithmetic)
            end.buffers_by_micro_batch.append(plain.buffers())
        end.attributes = plain.attributes()
        end.params = {name: values.clone() for name, values in self._written_values().items()}
        after = self._generators(random_state(self._device))
        end.draws = {
            name: (_as_bytes(state), _as_bytes(after[name]))
            for name, state in before.items()
            if name in after and not _is_same(state, after[name])
        }
        return grads, end

    def _forward(self, batch: Any, arithmetic: Arithmetic) -> Tensor:
        batch = fresh_copy(batch, self._device)
        # Inside our own autocast block, the user's would keep its copies of earlier weights.
        torch.clear_autocast_cache()
        with in_reference(), arithmetic.forward(self._device):
            loss = compute_loss(self._loss_fn, self._plain.model, batch)
        if self.graph is None:
            nodes = compat.graph_nodes(loss)
            kinds = {node.name() for node in nodes}
            self.graph = Graph(
                dtypes=frozenset().union(*map(compat.output_dtypes, nodes)),
                has_log_softmax="LogSoftmaxBackward0" in kinds,
                is_compiled="CompiledFunctionBackward" in kinds,
            )
        return loss

    def _backward(self, loss: Tensor, factor: float, perturbation: Perturbation | None) -> None:
        if perturbation is not None:
            _perturb_terms_of_small_biases(loss, perturbation)
        with in_reference():
            # In the ranks' order of operations: another order would round differently.
            (loss * factor if factor != 1 else loss).backward()

    def _move_grads(self, grads: dict[str, Tensor], arithmetic: Arithmetic) -> None:
        """Moves `.grad` into `grads`."""
        for name, param in self._plain.params.items():
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                self.sparse[name] = param.grad.sparse_dim()
            grad, param.grad = plain_data(param.grad), None
            grads[name] = arithmetic.for_summing(grads[name]).add_(grad) if name in grads else grad

    def _written_values(self) -> dict[str, Tensor]:
        return {name: plain_data(self._plain.params[name]) for name in self._written}

    def _generators(self, state: RandomState) -> dict[str, Any]:
        if state.numpy is None:  # The rank had not imported it, so ours was left as it was.
            state = random_state(self._device)
        own = generator_states(self._plain.model, self._plain.names)
        named = {
            "torch": state.cpu,
            "CUDA": state.cuda,
            "Python": state.python,
            "numpy": state.numpy,
        }
        return {name: value for name, value in (named | own).items() if value is not None}


def _followed(start: Start, earlier: Sequence[End], micro_batch: int) -> dict[str, Tensor]:
    return {
        name: earlier[source].buffers_by_micro_batch[micro_batch][name]
        for name, source in start.follows.items()
        if source < len(earlier) and name in earlier[source].buffers
    }


def _is_same(before: Any, after: Any) -> bool:
    return torch.equal(before, after) if isinstance(before, Tensor) else bool(before == after)


def _as_bytes(state: Any) -> bytes:
    return (digest(state) if isinstance(state, Tensor) else repr(state)).encode()


def _perturb_terms_of_small_biases(loss: Tensor, perturbation: Perturbation) -> None:
    """A bias's gradient is a sum over rows. Under an L1 loss, its terms ignore the weights."""

    def perturbed(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        copies = tuple(grad if grad is None or grad.is_sparse else grad.clone() for grad in grads)
        fp32 = [c for c in copies if c is not None and c.dtype == torch.float32 and not c.is_sparse]
        perturb(fp32, perturbation)
        return copies

    for node in compat.graph_nodes(loss):
        leaves = (getattr(parent, "variable", None) for parent, _ in node.next_functions)
        if any(leaf is not None and leaf.numel() < _SMALL_BIAS for leaf in leaves):
            node.register_prehook(perturbed)
