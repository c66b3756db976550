"""What the training step needs of torch's scalers, backends and pytrees."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState


def has_unscaled(grad_scale: Callable[[], Any]) -> bool:
    """Whether the `GradScaler` behind `grad_scale`, if there is one, has unscaled this step."""
    cells = getattr(grad_scale, "__closure__", None) or ()
    owners = [getattr(grad_scale, "__self__", None), *(cell.cell_contents for cell in cells)]
    return any(
        state["stage"] is OptState.UNSCALED
        for owner in owners
        if isinstance(owner, GradScaler) and owner.is_enabled()
        for state in owner._per_optimizer_states.values()
    )


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Turns TF32 on or off for CUDA's matmuls, convolutions and recurrent layers."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "tf32" if enabled else "ieee"
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
