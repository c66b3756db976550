"""Refuses a model that cannot fit, before the system runs out of memory and kills something."""

import re
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_room(model: nn.Module, device: torch.device) -> None:
    """Counts only what every check needs, so that none is refused that could have run."""
    params = list(model.parameters())
    state = sum(param.nbytes * (1 + param.requires_grad) for param in params)
    # Weights and gradients: the reference's, the ranks' at their most sharded, and those that the
    # ranks hand over through the host's memory.
    needs = {device.type: state * (1 + _ranks_share(device))}
    needs["cpu"] = needs.get("cpu", 0) + state
    for kind, needed in needs.items():
        total = torch.cuda.mem_get_info(device)[1] if kind == "cuda" else _host_memory()
        if total is not None and needed > total:
            raise ValueError(
                f"A model of {sum(p.numel() for p in params):,} parameters does not fit: the ranks "
                f"and the reference need at least {needed / 2**30:.1f} GiB of {kind.upper()} "
                f"memory, and there are {total / 2**30:.1f}. Check a copy with fewer or narrower "
                "layers: a fault in the set-up shows there too."
            )


def _ranks_share(device: torch.device) -> float:
    """How much of the ranks' state is sure to lie beside the reference's."""
    if dist.is_initialized():
        return 1 / dist.get_world_size()
    return 1 / torch.cuda.device_count() if device.type == "cuda" else 1


def _host_memory() -> int | None:
    """With swap, and within a container's limit. `None` where the system does not say."""
    limits = []
    with suppress(OSError):
        sizes = re.findall(r"(?:MemTotal|SwapTotal): +(\d+) kB", Path("/proc/meminfo").read_text())
        limits.append(1024 * sum(map(int, sizes)))
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" stands for no limit
            limits.append(int(Path(file).read_text()))
    return min(filter(None, limits), default=None)
