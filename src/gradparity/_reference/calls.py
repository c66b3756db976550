"""Repeats a program's calls on the reference's models, and runs backward from their gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradparity._events import Call
from gradparity._launch import compat as flags
from gradparity._nested import leaves, map_leaves
from gradparity._randomness import set_random_state
from gradparity._reference.arithmetic import Arithmetic, perturb
from gradparity._reference.following import Link
from gradparity._reference.passes import (
    End,
    Graph,
    Replayer,
    Share,
    in_reference,
    perturb_terms_of_small_biases,
)
from gradparity._reference.wrapped import ModuleAttributes, WrappedModel
from gradparity._shards.compat import plain_data
from gradparity._shards.plain import load_generator_states
from gradparity._tolerance.noise import Perturbation


class Input:
    """Stands for a tensor among a call's arguments."""

    def __init__(self, place: str) -> None:
        self.place = place


def name_place(place: Sequence[Any]) -> str:
    return ".".join(map(str, place))


def tensors_by_place(value: Any) -> dict[str, Tensor]:
    found = leaves(value).items()
    return {name_place(place): leaf for place, leaf in found if isinstance(leaf, Tensor)}


class Setting(NamedTuple):
    """What the program had switched on around a call."""

    autocast: torch.dtype | None
    flags: Mapping[str, Any]
    default_device: str | None

    @classmethod
    def read(cls, device: torch.device) -> Setting:
        is_cast = torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_cast else None
        return cls(autocast, flags.read_flags(), flags.read_default_device())

    def only_switched(self) -> Setting:
        """Drops the flags that have their present values, so that a replay may choose those."""
        present = flags.read_flags()
        return self._replace(flags={k: v for k, v in self.flags.items() if present.get(k) != v})

    def enter(self, stack: ExitStack, device: torch.device) -> None:
        if self.flags:
            stack.callback(flags.write_flags, flags.read_flags())
            flags.write_flags(self.flags)
        if self.default_device is not None:
            stack.enter_context(torch.device(self.default_device))
        if self.autocast is not None:
            stack.enter_context(torch.autocast(device.type, self.autocast))


@dataclass(kw_only=True, eq=False)
class OwnCall:
    """A call that the program made in the reference's process."""

    call: Call
    """With the inputs that it ran on, and the outputs that it computed itself."""
    as_read: Call
    """With the inputs that the program gave it."""
    function: Callable[..., Any]
    arguments: Any
    setting: Setting
    attributes: ModuleAttributes
    link: Link | None
    is_handed: bool
    """Whether it got inputs of the ranks in place of other ones."""
    passes_own_masks: bool = False
    """Whether the gradients that it passed back went through other masks than the ranks'."""
    followed: dict[str, Tensor] = field(default_factory=dict)
    """The ranks' outputs, joined, with which the program went on."""


@dataclass(frozen=True, kw_only=True)
class Repeat:
    """A call of either side, as the reference is to make it."""

    call: Call
    tag: str
    """Tells its outputs from those of the other calls of the pass."""
    function: Callable[..., Any]
    arguments: Any
    setting: Setting
    modes: Mapping[nn.Module, bool]
    """The modules that are in another mode than at their first call."""
    buffers: Mapping[str, Tensor]
    output_grads: Mapping[str, Tensor]
    is_earlier: bool
    """Whether it was made before the last update, which has had its buffers and its draws."""
    is_own: bool = False
    around: Callable[[], AbstractContextManager[Any]] = nullcontext

    def output(self, place: str) -> str:
        name = ".".join(filter(None, ["output", place]))
        of = f" of {self.call.module}" if self.call.module else ""
        return f"{name}{of}#{self.tag}"

    def input_grad(self, place: str) -> str:
        index = place.partition(".")[2]
        return f"gradient of input {index} of {self.call.module or 'the model'}#{self.tag}"


class CallReplayer(Replayer):
    """A micro-batch is the calls that one backward reaches."""

    plain: WrappedModel

    def _micro_batch(
        self,
        batch: Sequence[Repeat],
        share: Share,
        arithmetic: Arithmetic,
        perturbation: Perturbation | None,
        end: End,
    ) -> None:
        if arithmetic.param_dtype is not None and not self.plain.can_be_cast:
            raise RuntimeError("The wrapper of this model chooses its precision itself.")
        torch.clear_autocast_cache()
        self.plain.drop_gathered_weights()
        roots: list[Tensor] = []
        grads: list[Tensor] = []
        inputs: dict[str, Tensor] = {}
        for repeat in batch:
            given = self._inputs(repeat.call, arithmetic)
            outputs = self._call(repeat, given, arithmetic, end)
            inputs |= {repeat.input_grad(place): given[place] for place in repeat.call.input_grads}
            for place in repeat.call.outputs.keys() & outputs.keys():
                end.outputs[repeat.output(place)] = plain_data(outputs[place])
            for place, grad in repeat.output_grads.items():
                if place in outputs and outputs[place].requires_grad:
                    roots.append(outputs[place])
                    grads.append(_like(outputs[place], grad, share.weight * share.grad_scale))
                    if repeat.is_own and perturbation is not None:
                        # These came from the reference's own outputs, which rounding moves too.
                        perturb([plain_data(grads[-1])], perturbation, arithmetic.unit)
        if roots:
            self.graph = self.graph or Graph.of(roots)
            end.loss += _first_order_loss(roots, grads)
        if roots and share.runs_backward:
            self._backward(roots, grads, batch, perturbation)
        for name, tensor in inputs.items():
            grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            end.outputs[name] = grad / share.grad_scale
        self.plain.drop_gathered_weights()

    def _inputs(self, call: Call, arithmetic: Arithmetic) -> dict[str, Tensor]:
        inputs = {}
        for place, tensor in call.inputs.items():
            device = self.plain.device if place in call.on_device else torch.device("cpu")
            dtype = arithmetic.param_dtype if tensor.is_floating_point() else None
            inputs[place] = tensor.to(device, dtype, copy=True)
            inputs[place].requires_grad_(place in call.differentiable)
        return inputs

    def _call(
        self, repeat: Repeat, inputs: Mapping[str, Tensor], arithmetic: Arithmetic, end: End
    ) -> dict[str, Tensor]:
        plain = self.plain
        call = repeat.call
        # The model may write to its input, which a leaf would not allow.
        given = {place: t.clone() if t.requires_grad else t for place, t in inputs.items()}
        args, kwargs = map_leaves(
            lambda _, leaf: given[leaf.place] if isinstance(leaf, Input) else leaf, repeat.arguments
        )
        with ExitStack() as stack:
            if repeat.is_earlier:
                stack.callback(plain.load_buffers, plain.buffers())
            plain.load_buffers(repeat.buffers)
            for module, training in repeat.modes.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = training
            load_generator_states(plain.model, plain.names, call.generators)
            set_random_state(call.random, plain.device)
            before = self._generators(call.random)
            stack.enter_context(in_reference())
            stack.enter_context(torch.set_grad_enabled(call.has_graph))
            repeat.setting.enter(stack, plain.device)
            stack.enter_context(arithmetic.forward(plain.device))
            with repeat.around():
                outputs = tensors_by_place(repeat.function(*args, **kwargs))
            if not repeat.is_earlier or repeat.output_grads:
                drawn = self._draws_since(before)
                if repeat.is_earlier:
                    end.drew_earlier |= bool(drawn)
                elif not end.draws:
                    end.draws = drawn
        return outputs

    def _backward(
        self,
        roots: Sequence[Tensor],
        grads: Sequence[Tensor],
        batch: Sequence[Repeat],
        perturbation: Perturbation | None,
    ) -> None:
        if perturbation is not None:
            perturb_terms_of_small_biases(roots[0], perturbation)
        with in_reference(), batch[-1].around():
            torch.autograd.backward(roots, grads)

    def _note_draws(self, end: End, before: Mapping[str, Any]) -> None:
        """Each call has noted its own, since each starts from a state of its own."""

    def _take_grads(self) -> Iterator[tuple[str, Tensor]]:
        return self.plain.take_grads()


def _like(output: Tensor, grad: Tensor, factor: float) -> Tensor:
    """`grad * factor` in the form of `output`, so as a DTensor if that is one."""
    if plain_data(output).shape != grad.shape:
        raise RuntimeError("The ranks hold only a part of this output, as a plain tensor.")
    with torch.no_grad():
        result = torch.empty_like(output)
    plain_data(result).copy_(grad * factor if factor != 1 else grad)
    return result


def _first_order_loss(roots: Sequence[Tensor], grads: Sequence[Tensor]) -> float:
    """Stands in for the program's loss, which we cannot call. It has the same gradient."""
    pairs = zip(map(plain_data, roots), map(plain_data, grads), strict=True)
    return float(sum((root * grad).real.sum(dtype=torch.float32) for root, grad in pairs))
