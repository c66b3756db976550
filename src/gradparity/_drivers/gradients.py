"""A program's gradients: as they were before any clipping or scale, and where they come from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradparity._drivers import compat
from gradparity._drivers.models import copied
from gradparity._reference.compat import graph_nodes
from gradparity._reference.found import Clipping
from gradparity._reference.recipe import parameters_of
from gradparity._shards.checksums import checksum
from gradparity._shards.reader import Slot
from gradparity._shards.shard import Shard, unscaled
from gradparity._tolerance.distance import not_finite

_SAMPLED_ELEMENTS = 64


@dataclass(frozen=True)
class Read:
    """The gradients of one update."""

    raw: dict[str, Shard]
    final: dict[str, Shard] | None
    """`None` if they were not clipped."""
    clippings: list[Clipping]
    overflowed: bool


@dataclass
class Gradients:
    """Keeps the gradients from before any clipping, which would hide a wrong factor."""

    optimizers: Callable[[], Iterable[Any]]
    scalers: list[Any] = field(default_factory=list)
    _raw: dict[str, Shard] = field(default_factory=dict)
    _clippings: list[Clipping] = field(default_factory=list)
    _clipped_samples: Tensor | None = None

    @property
    def scaler(self) -> Any:
        """The latest that has scaled a loss."""
        return next(filter(compat.has_scaled, reversed(self.scalers)), None)

    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else float(self.scaler.get_scale())

    def forget_clipping(self) -> None:
        self._raw = {}
        self._clippings = []

    def around_clipping(
        self, slots: Mapping[str, Slot], clip: compat.Clip, do_it: Callable[[], Any]
    ) -> Any:
        scales = self.scales(slots)
        for name, slot in slots.items():
            if name not in self._raw:
                self._raw[name] = unscaled(copied(slot.grad()), scales[name])
        self._clippings.append(Clipping(list(slots), clip, max(scales.values(), default=1.0)))
        outcome = do_it()
        self._clipped_samples = self._samples(slots)
        return outcome

    def read(self, slots: Mapping[str, Slot], held: Iterable[str], is_scaled: bool) -> Read:
        """The gradients that the optimizer holds, and any that were clipped together with them."""
        clippings = [clip for clip in self._clippings if not set(clip.names).isdisjoint(held)]
        # What the program does by hand after clipping cannot be done again on other gradients.
        if clippings and not self._is_as_clipped(slots):
            clippings = []
        wanted = set(held).union(*(clip.names for clip in clippings))
        slots = {name: slot for name, slot in slots.items() if name in wanted}
        scales = self.scales(slots)
        final = {name: unscaled(slot.grad(), scales[name]) for name, slot in slots.items()}
        overflowed = False
        if is_scaled:
            values = {name: final[name].data for name in held}
            overflowed = bool(not_finite({n: t for n, t in values.items() if t is not None}))
        if not clippings:
            return Read(final, None, [], overflowed)
        raw = {name: self._raw.pop(name, shard) for name, shard in final.items()}
        self._clippings = [clip for clip in self._clippings if clip not in clippings]
        self._clipped_samples = None
        return Read(raw, final, clippings, overflowed)

    def scales(self, slots: Mapping[str, Slot]) -> dict[str, float]:
        """The factor that each gradient carries right now."""
        scale = self.loss_scale()
        if self.scaler is None:
            return dict.fromkeys(slots, scale)
        divided: set[int] = set()
        for optimizer in self.optimizers():
            if compat.overflow_flags(self.scaler, optimizer) is not None:
                divided.update(map(id, parameters_of(optimizer)))
        return {name: 1.0 if id(slot.trained) in divided else scale for name, slot in slots.items()}

    def _is_as_clipped(self, slots: Mapping[str, Slot]) -> bool:
        """Whether a sample of the gradients is still as the latest clipping left it."""
        if self._clipped_samples is None:
            return True
        present = self._samples({name: slots[name] for name in self._clippings[-1].names})
        if present.shape != self._clipped_samples.shape:
            return False
        return torch.allclose(present, self._clipped_samples, atol=0.0, equal_nan=True)

    def _samples(self, slots: Mapping[str, Slot]) -> Tensor:
        scales = self.scales(slots)
        samples = [torch.zeros(0, dtype=torch.float64, device="cpu")]
        for name, slot in slots.items():
            if (grad := slot.grad().data) is not None:
                samples.append(grad.flatten()[:_SAMPLED_ELEMENTS].abs().double() / scales[name])
        device = samples[-1].device
        return torch.cat([sample.to(device) for sample in samples])


@dataclass
class BeyondCalls:
    """Whether the gradients of one update may hold more than what came back through the calls.

    Only then must the checker replay the reference's own calls, which is a fifth of its work.
    """

    is_possible: bool = False
    _inputs: list[Tensor] = field(default_factory=list)
    _entries: set[Any] = field(default_factory=set)
    """The nodes of autograd's graph through which a gradient enters a call."""
    _after_backward: int | None = None
    """The checksum of the gradients."""

    def add_call(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        self._inputs += [tensor for tensor in inputs if tensor.requires_grad]
        self._entries.update(tensor.grad_fn for tensor in outputs)

    def before_backward(self, roots: Iterable[Tensor], grads: Iterable[Shard]) -> None:
        for tensor in (*roots, *self._inputs):
            nodes = graph_nodes(tensor, ends=self._entries)
            self.is_possible |= tensor.is_leaf or any(map(_may_reach_a_weight, nodes))
        self._inputs = []
        self.note_edits(grads)

    def after_backward(self, grads: Iterable[Shard]) -> None:
        self._entries = set()
        self._after_backward = checksum(_present(grads))

    def note_edits(self, grads: Iterable[Shard]) -> None:
        """Looks for anything that the program has done to its gradients by hand."""
        if self._after_backward is None:
            self.is_possible |= any(grad.any() for grad in _present(grads))
        else:
            self.is_possible |= checksum(_present(grads)) != self._after_backward


def _may_reach_a_weight(node: Any) -> bool:
    # A custom function may run a backward of its own, as a reentrant checkpoint does.
    return hasattr(node, "variable") or isinstance(node, BackwardCFunction)


def _present(grads: Iterable[Shard]) -> list[Tensor]:
    return [shard.data for shard in grads if shard.data is not None]
