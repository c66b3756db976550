"""Turns dropout off without replacing a function of torch, which others compare and patch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from gradparity._reference import compat
from gradparity._shards.compat import local_part

_PLAIN = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_NATIVE = (torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout)
# For each function that drops, the position and the keyword of its rate.
_RATES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((*_PLAIN, F.feature_alpha_dropout, *_NATIVE), (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Mask(NamedTuple):
    """A mask that would have been drawn. `shape` is that of this process's part of the input."""

    rate: float
    shape: tuple[int, ...]


class DropoutOff(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.masks: set[Mask] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Also in backward, where a checkpoint runs its forward again."""
        with self, compat.in_backward_too(self):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        position, keyword = _RATES.get(func, (None, ""))
        if func in _RECURRENT:  # Of their arguments, only the rate is a float.
            position = next((i for i, arg in enumerate(args) if type(arg) is float), None)
        rate = 0.0
        if keyword in kwargs:
            rate = kwargs[keyword]
            kwargs = {**kwargs, keyword: 0.0}
        elif position is not None and position < len(args):
            rate = args[position]
            args = (*args[:position], 0.0, *args[position + 1 :])
        if rate and args and kwargs.get("training", True) and not torch.compiler.is_compiling():
            self.masks.add(Mask(rate, tuple(local_part(args[0]).shape)))
        return func(*args, **kwargs)


def layer_rates(model: nn.Module) -> set[Mask]:
    """The rates of the dropout layers, which a compiled model does not report as it runs."""
    layers = (module for module in model.modules() if isinstance(module, compat.Dropout))
    return {Mask(layer.p, ()) for layer in layers if layer.training and layer.p}
