"""Reads a rank's own pieces of a wrapped model's tensors, under the reference's names."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from gradparity._options import Setup
from gradparity._shards import compat
from gradparity._shards.names import Names, join
from gradparity._shards.pieces import piece_of, place
from gradparity._shards.snapshot import ParamFacts, Piece, Pieces


@dataclass(frozen=True)
class _Slot:
    """One name of a parameter. Tied names share an `identity`; the optimizer holds `trained`."""

    identity: Hashable
    trained: Tensor
    flat: compat.FlatEntry | None = None

    def value(self) -> Piece:
        if self.flat is None:
            return piece_of(self.trained)
        return place(self.flat.value, self.flat.shape, self.flat.spec, self.flat.span)

    def grad(self) -> Piece:
        if self.flat is None:
            return piece_of(self.trained.grad, like=self.trained)
        return place(self.flat.grad, self.flat.shape, self.flat.spec, self.flat.span)


class ModelReader:
    """Issues no collective and changes nothing in the model."""

    def __init__(self, setup: Setup, names: Names) -> None:
        self._setup = setup
        self._names = names
        self._at_setup = dict(self._live_slots())

    def facts(self, optimized: Iterable[Tensor]) -> dict[str, ParamFacts]:
        held = {id(param) for param in optimized}
        first: dict[Hashable, str] = {}
        return {
            name: ParamFacts(
                first_name=first.setdefault(slot.identity, name),
                requires_grad=slot.trained.requires_grad,
                in_optimizer=id(slot.trained) in held,
            )
            for name, slot in self._at_setup.items()
        }

    def params(self) -> Pieces:
        pieces = {name: slot.value() for name, slot in self._slots().items()}
        if self._setup.read_params is None:
            return pieces
        given = self._ask(self._setup.read_params, "read_params")
        if given is None:
            raise TypeError("Setup(read_params=...) returned None; return the named tensors.")
        return _overlay(pieces, given)

    def grads(self) -> Pieces | None:
        """`None` if the set-up's own reader says that they cannot be seen."""
        pieces = {name: slot.grad() for name, slot in self._slots().items()}
        if self._setup.read_grads is None:
            return pieces
        given = self._ask(self._setup.read_grads, "read_grads")
        return None if given is None else _overlay(pieces, given)

    def buffers(self) -> Pieces:
        return {
            self._names.of_tensor(join(prefix, name)): piece_of(buffer)
            for _, prefix, module in self._names.walk(self._setup.model)
            for name, buffer in compat.own_buffers(module).items()
        }

    def trained(self) -> list[Tensor]:
        return [slot.trained for slot in self._at_setup.values()]

    def _slots(self) -> dict[str, _Slot]:
        """Each parameter once, under its first name."""
        # DDP over tensor parallel unregisters its parameters, and FSDP2 may leave unsharded
        # stand-ins registered: in both cases the ones from set-up are those that train.
        slots = dict(self._at_setup)
        for name, slot in self._live_slots():
            was_sharded = name in slots and compat.is_dtensor(slots[name].trained)
            if not was_sharded or slot.trained.grad is not None:
                slots[name] = slot
        first: dict[Hashable, tuple[str, _Slot]] = {}
        for name, slot in slots.items():
            first.setdefault(slot.identity, (name, slot))
        return dict(first.values())

    def _live_slots(self) -> Iterator[tuple[str, _Slot]]:
        managed: dict[nn.Module, dict[str, _Slot]] = {}
        for _, prefix, module in self._names.walk(self._setup.model):
            for index, entry in enumerate(compat.flat_entries(module)):
                for owner, name in entry.places:
                    slot = _Slot((id(module), index), entry.trained, entry)
                    managed.setdefault(owner, {})[name] = slot
            own = compat.own_parameters(module)
            slots = {name: _Slot(id(p), p) for name, p in own.items() if name != compat.FLAT_PARAM}
            for name, slot in (slots | managed.get(module, {})).items():
                yield self._names.of_tensor(join(prefix, name)), slot

    def _ask(self, read: Callable[[Any], Any], field: str) -> dict[str, Piece] | None:
        given = read(self._setup.model)
        if given is None:
            return None
        pieces = {}
        for path, tensor in given.items() if isinstance(given, Mapping) else given:
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"Setup({field}=...) must map names to tensors, but {path!r} is a "
                    f"{type(tensor).__name__}. Convert it to its real values."
                )
            pieces[self._names.of_path(path)] = piece_of(tensor)
        return pieces


def _overlay(found: Pieces, given: Pieces) -> Pieces:
    return {**{name: replace(piece, fallback=True) for name, piece in found.items()}, **given}
