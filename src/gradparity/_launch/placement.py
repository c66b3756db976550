"""Which GPU each rank gets, and the environment that tells it so."""

import os
import socket
import sys
from collections.abc import Mapping

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def assign_gpus(world_size: int, gpu_count: int) -> list[int]:
    """Each rank's GPU. Ranks share one only when they outnumber the GPUs."""
    return [rank % gpu_count for rank in range(world_size)]


def sharing_note(gpus: list[int]) -> str | None:
    count = len(set(gpus))
    if count == len(gpus):
        return None
    return (
        f"{len(gpus)} ranks shared {count} GPU{'s' if count > 1 else ''}, so NCCL ran over "
        "loopback sockets, not NVLink."
    )


def rank_variables(rank: int, world_size: int, gpus: list[int] | None, port: int) -> dict[str, str]:
    """What torchrun would set, and what keeps gloo and NCCL on this machine."""
    variables = {
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        # Frameworks use it as the index of their GPU.
        "LOCAL_RANK": str(gpus[rank] if gpus else rank),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if sys.platform != "win32":
        variables |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    if gpus:
        # NCCL's monitoring service listens on a fixed port, for which concurrent checks would vie.
        variables["NCCL_RAS_ENABLE"] = "0"
    if gpus and sharing_note(gpus):
        # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
        variables |= {"NCCL_HOSTID": f"gradparity-{rank}", "NCCL_IB_DISABLE": "1"}
    return variables


def threads_per_rank(world_size: int, available: int, env: Mapping[str, str]) -> int:
    """An equal share of the caller's threads, unless `Options(env=...)` sets the number."""
    wanted = env.get("OMP_NUM_THREADS", "")
    return max(1, int(wanted) if wanted.isdecimal() else available // world_size)


def free_port() -> int:
    """For a framework that sets up a store of its own; the ranks' store is a file."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
