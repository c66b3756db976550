"""Which device each process gets, and whether the model fits there.

Every choice of a GPU is made here, from plain numbers, before the process touches CUDA.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from unittest import SkipTest

import psutil
import torch
import torch.distributed as dist
from torch import nn

_CHOICES = ("auto", "cpu", "cuda")
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def default_world_size() -> int | None:
    """The size of the caller's own process group, if it has one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else None


def resolve_device(device: str | torch.device) -> Literal["cpu", "cuda"]:
    """Skips the test if it asks for CUDA and there is none. It never falls back to the CPU."""
    __tracebackhide__ = True
    choice = _check_choice("device", str(device) if isinstance(device, torch.device) else device)
    if choice == "auto":
        choice = _check_choice("GRADPARITY_DEVICE", os.environ.get("GRADPARITY_DEVICE") or "auto")
    if choice == "cpu" or (choice == "auto" and not _prefers_cuda()):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    reason = "This check needs a CUDA GPU, and torch sees none."
    if os.environ.get("GRADPARITY_REQUIRE_GPU", "") not in ("", "0"):
        raise RuntimeError(
            f"{reason} It fails instead of being skipped because --gradparity-require-gpu or "
            "GRADPARITY_REQUIRE_GPU is set."
        )
    raise SkipTest(reason)


def _prefers_cuda() -> bool:
    """A process group that the caller has set up decides, since the check will run on it."""
    return torch.cuda.is_available() and (
        default_world_size() is None or "nccl" in dist.get_backend_config()
    )


def _check_choice(source: str, value: object) -> str:
    __tracebackhide__ = True
    if isinstance(value, str) and value in _CHOICES:
        return value
    advice = " Choose GPUs with CUDA_VISIBLE_DEVICES." if str(value).startswith("cuda:") else ""
    raise ValueError(f"{source} must be 'cpu', 'cuda' or 'auto'; got {value!r}.{advice}")


def callers_device(kind: str) -> torch.device:
    """The device of this process: the reference's, or a rank's if it is in a process group."""
    if kind == "cpu":
        return torch.device("cpu")
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if default_world_size() is None:
        return torch.device("cuda", current)
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None:
        return torch.device("cuda", bound.index)
    # GPU 0 is current in any process that has touched CUDA, so it shows no choice of the script's.
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    return torch.device("cuda", current or local_rank % torch.cuda.device_count())


def reference_device_in_place(rank_device: torch.device) -> torch.device:
    """For a reference that rank 0 starts: a GPU that no rank of this machine has, or its own."""
    if rank_device.type == "cpu":
        return rank_device
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
    spare = [
        gpu for gpu in range(local_ranks, torch.cuda.device_count()) if gpu != rank_device.index
    ]
    return torch.device("cuda", spare[-1]) if spare else rank_device


@dataclass(frozen=True)
class Placement:
    """Where the ranks that we start run. `gpus` holds each rank's index, and is empty on a CPU."""

    world_size: int
    gpus: tuple[int, ...] = ()
    visible: str | None = None
    """The GPUs that the ranks see, where they are not those that the caller sees."""

    @property
    def shares_gpus(self) -> bool:
        return len(set(self.gpus)) < len(self.gpus)

    def device(self, rank: int) -> torch.device:
        return torch.device("cuda", self.gpus[rank]) if self.gpus else torch.device("cpu")

    def is_beside(self, rank: int, caller: torch.device, env: Mapping[str, str]) -> bool:
        """Whether the rank has the caller's own GPU."""
        has_same_names = self.visible is None and _chosen_gpus(env) is None
        return has_same_names and self.device(rank) == caller

    def sharing_note(self) -> str:
        count = len(set(self.gpus))
        return (
            f"{self.world_size} ranks shared {count} GPU{'s' if count > 1 else ''}, so NCCL ran "
            "over loopback sockets, not NVLink."
        )

    def variables(self, rank: int, port: int) -> dict[str, str]:
        """What torchrun would set, and what keeps gloo and NCCL on this machine."""
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.world_size),
            # Frameworks use it as the index of their GPU.
            "LOCAL_RANK": str(self.gpus[rank] if self.gpus else rank),
            "LOCAL_WORLD_SIZE": str(self.world_size),
            "GROUP_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
        }
        if self.gpus:
            # NCCL's monitoring service listens on a fixed port, for which two checks would vie.
            variables["NCCL_RAS_ENABLE"] = "0"
        if self.visible is not None:
            variables[_visibility_variables()[0]] = self.visible
        if self.shares_gpus:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            variables["NCCL_HOSTID"] = f"gradparity-{rank}"
            variables |= {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
        return variables


def place_ranks(world_size: int, reference: torch.device, env: Mapping[str, str]) -> Placement:
    """Rank r gets `cuda:r`, modulo the number of GPUs. `env` is `Options.env`.

    The reference stays on the caller's GPU, where the caller's tensors are. If there is one to
    spare, the ranks see that GPU last, so that none of them gets it.
    """
    if reference.type == "cpu":
        return Placement(world_size)
    chosen = _chosen_gpus(env)
    count = torch.cuda.device_count() if chosen is None else len(chosen.split(","))
    gpus = tuple(rank % count for rank in range(world_size))
    if chosen is not None or count <= world_size or reference.index not in gpus:
        return Placement(world_size, gpus)
    names = _visible_gpus()
    names.append(names.pop(reference.index))
    return Placement(world_size, gpus, ",".join(names))


def place_alone(device: torch.device, env: Mapping[str, str]) -> Placement:
    """For a program's reference, which takes `cuda:0`: that must be the caller's GPU."""
    if device.type == "cpu":
        return Placement(1)
    if not device.index or _chosen_gpus(env) is not None:
        return Placement(1, (0,))
    return Placement(1, (0,), _visible_gpus()[device.index])


def _visibility_variables() -> tuple[str, ...]:
    """In the order in which torch heeds them."""
    if torch.version.hip:
        return "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
    return ("CUDA_VISIBLE_DEVICES",)


def _chosen_gpus(environment: Mapping[str, str]) -> str | None:
    name = next((name for name in _visibility_variables() if name in environment), None)
    if name == "ROCR_VISIBLE_DEVICES":  # The others choose among those that it leaves, from 0.
        return ",".join(map(str, range(len(environment[name].split(",")))))
    return None if name is None else environment[name]


def _visible_gpus() -> list[str]:
    listed = _chosen_gpus(os.environ)
    count = torch.cuda.device_count()
    return listed.split(",")[:count] if listed else [str(gpu) for gpu in range(count)]


def threads_per_rank(world_size: int, available: int, env: Mapping[str, str]) -> int:
    """An equal share of the caller's threads, unless `Options(env=...)` sets the number."""
    wanted = env.get("OMP_NUM_THREADS", "")
    return max(1, int(wanted) if wanted.isdecimal() else available // world_size)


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
        if needed > total:
            raise ValueError(
                f"A model of {sum(p.numel() for p in params):,} parameters does not fit: the ranks "
                f"and the reference need at least {needed / 2**30:.1f} GiB of {kind.upper()} "
                f"memory, and there are {total / 2**30:.1f}. Check a copy with fewer or narrower "
                "layers: a fault in the set-up shows there too."
            )


def _ranks_share(device: torch.device) -> float:
    """How much of the ranks' state is sure to lie beside the reference's."""
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        return 0  # The reference may have a GPU to itself.
    return 1 / (default_world_size() or 1)


def _host_memory() -> int:
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)
