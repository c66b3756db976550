"""torch's process-wide flags, and the stores behind process groups."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.deterministic

# A flag's name, its getter and its setter.
_Flag = tuple[str, Callable[[], Any], Callable[[Any], Any]]

_ATTRIBUTES = {
    "backends.cudnn": ("enabled", "benchmark", "deterministic", "allow_tf32"),
    "backends.mkldnn": ("enabled", "deterministic"),
    "backends.cuda.matmul": (
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    ),
    "utils.deterministic": ("fill_uninitialized_memory",),
}
# Parents come first: an operator with no precision of its own inherits its backend's.
_FP32_PRECISIONS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)


def read_flags() -> dict[str, Any]:
    """Every flag that changes what an operator computes."""
    values = {}
    for name, read, _ in _flags():
        # The older TF32 getters raise once the newer setters have contradicted them.
        with suppress(RuntimeError):
            values[name] = read()
    return values


def write_flags(values: Mapping[str, Any]) -> None:
    """Sets only what differs, since some setters import Inductor and others warn."""
    for name, read, write in _flags():
        if name in values and read() != values[name]:
            write(values[name])


def file_store(path: str, world_size: int) -> Any:
    return dist.FileStore(path, world_size)  # type: ignore[attr-defined]


def connect_to_default_store() -> Any:
    """A connection of its own where possible: a `get` on the shared one blocks its other users."""
    store: Any = dist.distributed_c10d._get_default_store()
    with suppress(RuntimeError, AttributeError):  # A store written in Python need not offer it.
        return store.clone()
    return store


def _flags() -> Iterator[_Flag]:
    yield "default_dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "determinism", _read_determinism, _write_determinism
    yield "matmul", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for path, names in _ATTRIBUTES.items():
        owner: Any = torch
        for part in path.split("."):
            owner = getattr(owner, part)
        for name in names:
            yield f"{path}.{name}", partial(getattr, owner, name), partial(setattr, owner, name)
    cuda = torch.backends.cuda
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp"):
        yield name, getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}")
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    for backend, op in _FP32_PRECISIONS:
        yield f"fp32.{backend}.{op}", partial(read, backend, op), partial(write, backend, op)


def _read_determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _write_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])
