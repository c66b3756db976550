"""Guesses how the ranks' batches would have been padded, had they been one batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from gradparity._batches.batches import is_array, is_numpy
from gradparity._batches.rows import Rows, line_up
from gradparity._nested import Place

_IGNORED_LABEL = -100  # the default of torch's losses
_MOST_FILLS = 6  # each guess costs the checker a forward pass for each rank


@dataclass(frozen=True)
class Padding:
    shapes: Mapping[Place, Sequence[int]]
    """Of one row."""
    fills: Mapping[Place, float]
    on_left: bool

    def applied(self, rows: Rows) -> Rows:
        found = rows.leaves()
        return rows.replaced({place: self._pad(found[place], place) for place in self.shapes})

    def _pad(self, column: Any, place: Place) -> Any:
        tensor = _as_tensor(column)
        amounts: list[int] = []
        for size, wanted in reversed(list(zip(tensor.shape[1:], self.shapes[place], strict=True))):
            amounts += [wanted - size, 0] if self.on_left else [0, wanted - size]
        padded = torch.nn.functional.pad(tensor, amounts, value=self.fills[place])
        return padded.numpy() if is_numpy(column) else padded.requires_grad_(column.requires_grad)


def guess_paddings(parts: Sequence[Rows], *, on_cpu: bool) -> Iterator[Padding]:
    """The likeliest first. None if the batches need no padding, or if none could hide."""
    columns = {place: values for place, values in line_up(parts).items() if _can_pad(values)}
    ragged = {
        place: [_as_tensor(value) for value in values]
        for place, values in columns.items()
        if place in parts[0].columns and len({value.shape[1:] for value in values}) > 1
    }
    if not ragged:
        return
    first = next(iter(ragged.values()))
    if len(parts[0].columns) == 1 and first[0].is_floating_point():
        return  # with no mask, lengths or padding token, a model cannot tell padding from data
    shapes = {
        place: [max(sizes) for sizes in zip(*(t.shape[1:] for t in tensors), strict=True)]
        for place, tensors in ragged.items()
    }
    choices = [_fills(place, tensors, first, on_cpu) for place, tensors in ragged.items()]
    ranked = sorted(product(*map(enumerate, choices)), key=lambda way: sum(n for n, _ in way))
    for on_left in (False, True):
        for way in islice(ranked, _MOST_FILLS):
            yield Padding(shapes, dict(zip(ragged, (f for _, f in way), strict=True)), on_left)


def _can_pad(values: Sequence[Any]) -> bool:
    return (
        all(map(is_array, values))
        and len({value.ndim for value in values}) == 1
        and all(
            v.dtype.kind in "biuf" if is_numpy(v) else v.layout == torch.strided for v in values
        )
    )


def _as_tensor(column: Any) -> Tensor:
    tensor: Tensor = torch.from_numpy(column.copy()) if is_numpy(column) else column.detach()
    return tensor


def _fills(
    place: Place, tensors: Sequence[Tensor], inputs: Sequence[Tensor], on_cpu: bool
) -> list[float]:
    """What this column may be padded with. `inputs` is the first column that needs padding."""
    values = torch.cat([tensor.flatten() for tensor in tensors])
    if values.is_floating_point() or values.is_complex() or not len(values):
        return [0]
    if ((values == 0) | (values == 1)).all() and not _is_named_label(place):
        return [0, 1]  # a mask of what counts, or of what does not
    if (lowest := int(values.min())) < 0:
        return [lowest, 0]
    fills: list[float] = [*_repeated_at_an_end(tensors), 0]
    if values.dtype.is_signed:
        is_other = tensors is not inputs
        if _is_named_label(place) or (is_other and all(map(_follows, tensors, inputs))):
            fills.insert(0, _IGNORED_LABEL)
        elif is_other and on_cpu:
            # If these are ids after all, a GPU would abort on the index and stay unusable.
            fills.append(_IGNORED_LABEL)
    return list(dict.fromkeys(fills))


def _is_named_label(place: Place) -> bool:
    return any("label" in str(key).lower() for key in place)


def _follows(labels: Tensor, ids: Tensor) -> bool:
    """Whether `labels` are the ids themselves, or each position's next one."""
    if labels.shape != ids.shape or labels.dtype != ids.dtype or labels.device != ids.device:
        return False
    return torch.equal(labels, ids) or torch.equal(labels[..., :-1], ids[..., 1:])


def _repeated_at_an_end(tensors: Sequence[Tensor]) -> list[int]:
    """The padding token, if some rows are padded already."""
    ends = [end for t in tensors if t.shape[-1] > 1 for end in (t[..., -2:], t[..., :2])]
    repeated = [value for end in ends for value in end[..., 0][end[..., 0] == end[..., 1]].tolist()]
    return [max(repeated, key=repeated.count)] if repeated else []
