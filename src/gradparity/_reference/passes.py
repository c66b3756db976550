"""Runs forward and backward on the reference, one data rank after the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradparity._batches.batches import fresh_copy
from gradparity._randomness import RandomState, random_state, set_random_state
from gradparity._reference import compat
from gradparity._reference.arithmetic import Arithmetic, Mean, mover, perturb, restoring
from gradparity._reference.dropout import DropoutOff
from gradparity._reference.recipe import compute_loss, share_of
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
    factor: float = 1.0
    """What the mean of the gradients is multiplied by. The first start speaks for all."""
    remainder: Mapping[str, Tensor] = field(default_factory=dict)
    """Added to that: what a program's gradients hold besides the share of its calls."""


@dataclass
class End:
    """What one data rank's pass leaves, besides its gradients."""

    loss: float = 0.0
    loss_dtype: torch.dtype = torch.float32
    buffers_by_micro_batch: list[dict[str, Tensor]] = field(default_factory=list)
    attributes: Attributes = field(default_factory=list)
    params: dict[str, Tensor] = field(default_factory=dict)
    """The parameters that forward writes to."""
    draws: Draws = field(default_factory=dict)
    drew_earlier: bool = False
    """Whether a program's call from an earlier update drew any."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Of a program's calls, with the gradients that they passed back."""

    @property
    def buffers(self) -> dict[str, Tensor]:
        return self.buffers_by_micro_batch[-1]


@dataclass(frozen=True)
class Pass:
    grads: dict[str, Tensor]
    ends: list[End]

    @property
    def drew_numbers(self) -> bool:
        return any(end.draws or end.drew_earlier for end in self.ends)


@dataclass(frozen=True)
class Graph:
    """What autograd's graph shows of a model."""

    dtypes: frozenset[torch.dtype]
    has_log_softmax: bool
    is_compiled: bool

    @classmethod
    def of(cls, outputs: Iterable[Tensor]) -> "Graph":
        nodes = set().union(*map(compat.graph_nodes, outputs))
        kinds = {node.name() for node in nodes}
        return cls(
            dtypes=frozenset().union(*map(compat.output_dtypes, nodes)),
            has_log_softmax="LogSoftmaxBackward0" in kinds,
            is_compiled="CompiledFunctionBackward" in kinds,
        )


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


class Replayer(ABC):
    """Runs passes. Each leaves the model as it was, so it can be repeated any number of times."""

    def __init__(self, plain: PlainModel) -> None:
        self.plain = plain
        self.dropout_off: DropoutOff | None = None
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
        before = self.plain.checksums()
        done = self.run(starts, arithmetic)
        after = self.plain.checksums()
        changed = torch.stack(
            [(before[name] != after[name]).to(self.plain.device) for name in before]
        )
        written = {name for name, has in zip(before, changed.tolist(), strict=True) if has}
        if not written:
            return done
        self.plain.load_params({name: params[name] for name in written})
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
        """Runs each data rank's pass, and takes the mean of their gradients.

        `perturbation` moves the terms of the sums whose order the ranks change.
        """
        mean = Mean(len(starts), arithmetic.reduce_dtype)
        ends: list[End] = []
        with (
            self.plain.keeping_grads(),
            self.plain.keeping_state(),
            arithmetic.applied(self.plain),
            self.dropout_off.applied() if self.dropout_off else nullcontext(),
        ):
            for start in starts:
                for_rank = None
                if perturbation is not None:
                    for_rank = replace(perturbation, seed=hash((perturbation.seed, len(ends))))
                with restoring(self._written_values()):
                    grads, end = self._one_rank(start, arithmetic, ends, for_rank, backward)
                move = mover(for_rank, 0.0) if for_rank is not None and len(starts) > 1 else None
                for name in list(grads):  # one by one, so that they are never all widened at once
                    grad = arithmetic.for_summing(grads.pop(name))
                    if move is not None:
                        move(grad)
                    mean.add(name, grad)
                ends.append(end)
        grads = mean.result(self.plain.params)
        if starts[0].grad_scale != starts[0].factor:
            for grad in grads.values():
                grad.div_(starts[0].grad_scale / starts[0].factor)
        done = Pass(grads, ends)
        add_remainder(done, starts[0].remainder, perturbation, arithmetic.unit)
        return done

    @abstractmethod
    def _micro_batch(
        self,
        batch: Any,
        share: "Share",
        arithmetic: Arithmetic,
        perturbation: Perturbation | None,
        end: End,
    ) -> None:
        """Runs forward and backward, and adds to `end`."""

    def _take_grads(self) -> Iterator[tuple[str, Tensor]]:
        for name, param in self.plain.params.items():
            grad = param.grad
            param.grad = None
            if grad is not None:
                yield name, grad

    def _note_draws(self, end: End, before: Mapping[str, Any]) -> None:
        end.draws = self._draws_since(before)

    def _draws_since(self, before: Mapping[str, Any]) -> Draws:
        after = self._generators(random_state(self.plain.device))
        return {
            name: (_as_bytes(earlier), _as_bytes(after[name]))
            for name, earlier in before.items()
            if name in after and not _is_same(earlier, after[name])
        }

    def _one_rank(
        self,
        start: Start,
        arithmetic: Arithmetic,
        earlier: Sequence[End],
        perturbation: Perturbation | None,
        backward: bool,
    ) -> tuple[dict[str, Tensor], End]:
        plain = self.plain
        count = len(start.micro_batches)
        plain.load_buffers(start.buffers)
        plain.load_attributes(start.attributes)
        load_generator_states(plain.model, plain.names, start.generators)
        set_random_state(start.random, self.plain.device)
        before = self._generators(start.random)
        grads: dict[str, Tensor] = {}
        end = End()
        for index, batch in enumerate(start.micro_batches):
            if index and start.follows:
                plain.load_buffers(end.buffers | _followed(start, earlier, index - 1))
            weight = start.weights[index] if start.weights else 1
            share = Share(weight, count, start.grad_scale, backward)
            self._micro_batch(batch, share, arithmetic, perturbation, end)
            self._move_grads(grads, arithmetic)
            end.buffers_by_micro_batch.append(plain.buffers())
        end.attributes = plain.attributes()
        end.params = {name: values.clone() for name, values in self._written_values().items()}
        self._note_draws(end, before)
        return grads, end

    def _move_grads(self, grads: dict[str, Tensor], arithmetic: Arithmetic) -> None:
        """Moves `.grad` into `grads`."""
        for name, taken in self._take_grads():
            if taken.is_sparse:
                self.sparse[name] = taken.sparse_dim()
            grad = plain_data(taken)
            grads[name] = arithmetic.for_summing(grads[name]).add_(grad) if name in grads else grad

    def _written_values(self) -> dict[str, Tensor]:
        return {name: plain_data(self.plain.params[name]) for name in self._written}

    def _generators(self, state: RandomState) -> dict[str, Any]:
        if state.numpy is None:  # The rank had not imported it, so ours was left as it was.
            state = random_state(self.plain.device)
        of_modules = generator_states(self.plain.model, self.plain.names)
        named = {
            "torch": state.cpu,
            "CUDA": state.cuda,
            "Python": state.python,
            "numpy": state.numpy,
        }
        return {name: value for name, value in (named | of_modules).items() if value is not None}


class Share(NamedTuple):
    """How one micro-batch counts in its pass."""

    weight: float
    micro_batches: int
    grad_scale: float
    runs_backward: bool


class BatchReplayer(Replayer):
    """A micro-batch is a batch for the user's loss function."""

    def __init__(self, plain: PlainModel, loss_fn: Callable[..., Any] | None) -> None:
        super().__init__(plain)
        self._loss_fn = loss_fn

    def _micro_batch(
        self,
        batch: Any,
        share: Share,
        arithmetic: Arithmetic,
        perturbation: Perturbation | None,
        end: End,
    ) -> None:
        batch = fresh_copy(batch, self.plain.device)
        # Inside our own autocast block, the user's would keep its copies of earlier weights.
        torch.clear_autocast_cache()
        with in_reference(), arithmetic.forward(self.plain.device):
            loss = compute_loss(self._loss_fn, self.plain.model, batch)
        self.graph = self.graph or Graph.of([loss])
        if not share.weight:  # A batch in which nothing counts has no mean.
            return
        end.loss += share.weight * loss.item() / share.micro_batches
        end.loss_dtype = loss.dtype
        if not share.runs_backward or not loss.requires_grad:
            return
        loss = share_of(loss, share.micro_batches)
        if perturbation is not None:
            perturb_terms_of_small_biases(loss, perturbation)
        factor = share.weight * share.grad_scale
        with in_reference():
            # In the ranks' order of operations: another order would round differently.
            (loss * factor if factor != 1 else loss).backward()


def add_remainder(
    done: Pass,
    remainder: Mapping[str, Tensor],
    perturbation: Perturbation | None = None,
    unit: float = 0.0,
) -> None:
    for name, part in remainder.items():
        part = part.clone()
        if perturbation is not None:
            perturb([part], perturbation, unit)
        values = done.ends[0].outputs if name in done.ends[0].outputs else done.grads
        values[name] = part.add_(values[name]) if name in values else part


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


def perturb_terms_of_small_biases(loss: Tensor, perturbation: Perturbation) -> None:
    """Perturbs the terms that backward sums into the gradient of each small parameter.

    A bias's gradient is a sum over rows. Under an L1 loss those terms do not depend on the weights,
    so perturbing the weights would show no noise in it.
    """

    def perturbed(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        copies = tuple(grad if grad is None or grad.is_sparse else grad.clone() for grad in grads)
        fp32 = [c for c in copies if c is not None and c.dtype == torch.float32 and not c.is_sparse]
        perturb(map(plain_data, fp32), perturbation)
        return copies

    for node in compat.graph_nodes(loss):
        leaves = (getattr(parent, "variable", None) for parent, _ in node.next_functions)
        if any(leaf is not None and leaf.numel() < _SMALL_BIAS for leaf in leaves):
            node.register_prehook(perturbed)
