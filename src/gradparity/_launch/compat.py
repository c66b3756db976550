"""torch's process-wide state, and the private parts of its process groups."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.deterministic
from torch.utils._config_module import _UNSET_SENTINEL
from torch.utils._device import DeviceContext

# A flag's name, its getter and its setter.
_Flag = tuple[str, Callable[[], Any], Callable[[Any], Any]]

STORAGE_LOADER = ("torch.storage", "_load_from_bytes")
"""The function that a pickled tensor names for its storage, which remembers its GPU."""

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # type: ignore[attr-defined]

_ATTRIBUTES = {
    "backends.cudnn": ("enabled", "benchmark", "deterministic", "allow_tf32"),
    "backends.mkldnn": ("enabled", "deterministic"),
    "backends.cuda.matmul": ("allow_fp16_accumulation",),
    "utils.deterministic": ("fill_uninitialized_memory",),
}
# Parents come first: an operator with no precision of its own inherits its backend's.
_FP32_PRECISIONS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
BOOKKEEPING = (
    "torch._dynamo.utils.counters",
    "torch._library.simple_registry.",
    "torch._opaque_base.",
    "torch._subclasses.",
    "torch.autograd.profiler.",
    "torch.distributed.fsdp._fully_shard._fully_shard.cls_to_fsdp_cls",
    "torch.distributed.tensor._redistribute._planner_cache",
    "torch.fx.operator_schemas.",
    "torch.jit._builtins.",
    "torch.utils._stats.",
    "torch.utils.hooks.RemovableHandle.next_id",
)
"""The counters and caches that torch changes as it trains, and that decide no later result."""
_FIRST_ATTENTION_ORDER = [1, 2, 0, 3]  # flash, memory-efficient, math, cuDNN
_COMPILER_CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")


def read_flags() -> dict[str, Any]:
    """Every flag that changes what an operator computes."""
    values = {}
    for name, read, _ in _flags():
        try:  # noqa: SIM105 (this runs around every stage, where suppress() shows)
            values[name] = read()
        except RuntimeError:  # The older TF32 getters, once the newer setters contradict them.
            pass
    return values


def write_flags(values: Mapping[str, Any]) -> None:
    """Sets only what differs, since some setters import Inductor and others warn."""
    for name, read, write in _flags():
        try:
            differs = name in values and read() != values[name]
        except RuntimeError:
            differs = True
        if differs:
            write(values[name])


@cache
def settle_attention_order(device: torch.device) -> None:
    """On some GPUs, a process's first attention moves cuDNN to the front. This makes it happen now.

    Otherwise restoring the caller's flags would undo it, and new ranks would use other kernels than
    the reference. An order that the user has set stays.
    """
    before = torch._C._get_sdp_priority_order()
    tiny = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
    with suppress(RuntimeError), warnings.catch_warnings():  # No kernel may be enabled for it.
        warnings.simplefilter("ignore")
        torch._fused_sdp_choice(tiny, tiny, tiny)
    if before[: len(_FIRST_ATTENTION_ORDER)] != _FIRST_ATTENTION_ORDER:
        torch._C._set_sdp_priority_order(before)


def settle_device_guard() -> None:
    """Without a GPU, the first fake tensor, such as DTensor makes, installs a stand-in for CUDA.

    In torch 2.11 that belongs to the thread, and crashes the process once the thread has ended.
    """
    if not torch.cuda.is_available():
        torch._C._ensureCUDADeviceGuardSet()


def read_default_device() -> str | None:
    """Without its index. Unlike `torch.get_default_device`, this does not touch CUDA."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((m.device.type for m in reversed(modes) if isinstance(m, DeviceContext)), None)


def write_default_device(kind: str | None) -> None:
    if read_default_device() != kind:
        torch.set_default_device(kind)


def read_compiler_settings() -> dict[str, list[object]]:
    """What has been set in Dynamo's and Inductor's configs. Their own copies take milliseconds."""
    settings = {}
    for name in _COMPILER_CONFIGS:
        if entries := getattr(sys.modules.get(name), "_config", None):
            values = list(map(attrgetter("user_override"), entries.values()))
            is_by_context = isinstance(values[0], ContextVar)
            settings[name] = list(map(ContextVar.get, values)) if is_by_context else values
    return settings


def write_compiler_settings(settings: Mapping[str, list[object]]) -> None:
    for name, present in read_compiler_settings().items():
        wanted = settings.get(name, [_UNSET_SENTINEL] * len(present))
        if present == wanted:
            continue
        config: Any = sys.modules[name]
        for (key, entry), old, new in zip(config._config.items(), wanted, present, strict=False):
            if old is not new and not (old is _UNSET_SENTINEL and new == entry.default):
                setattr(config, key, copy.copy(entry.default) if old is _UNSET_SENTINEL else old)


@contextmanager
def keeping_gpu_generators() -> Iterator[None]:
    """`torch.manual_seed` reseeds every GPU, or queues a seed for when CUDA starts."""
    cuda: Any = torch.cuda
    states = [(generator, generator.get_state()) for generator in cuda.default_generators]
    queued = dict(vars(cuda._lazy_seed_tracker))
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        vars(cuda._lazy_seed_tracker).update(queued)


def global_hooks() -> object:
    """What torch calls for every module, optimizer or operator, in a form that can be compared."""
    homes = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    hooks = [
        list(value)
        for home in homes
        for name, value in vars(home).items()
        if name.startswith("_global_") and isinstance(value, dict)
    ]
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    saving = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks, modes, autocast, saving, torch.is_anomaly_enabled()


def has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(any(counters.get(kind, {}).values()) for kind in ("frames", "stats"))


def count_groups() -> int:
    return len(dist.distributed_c10d._world.pg_map)


def set_default_group_timeout(timeout: timedelta) -> None:
    """For every group that is made without one, as a mesh's subgroups are."""
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(dist.distributed_c10d, name, timeout)


def file_store(path: str, world_size: int) -> Any:
    return dist.FileStore(path, world_size)  # type: ignore[attr-defined]


def memory_store() -> Any:
    return dist.HashStore()  # type: ignore[attr-defined]


def connect_to_default_store() -> Any:
    """A connection of its own where possible: a `get` on the shared one blocks its other users."""
    store: Any = dist.distributed_c10d._get_default_store()
    with suppress(RuntimeError, AttributeError):  # A store written in Python need not offer it.
        return store.clone()
    return store


def file_behind(store: Any) -> str | None:
    """The path of a `FileStore`, under any prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "path", None)


@cache
def _flags() -> tuple[_Flag, ...]:
    return tuple(_list_flags())


def _list_flags() -> Iterator[_Flag]:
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
    yield "sdp_order", torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order
    read_math_sdp = cuda.fp16_bf16_reduction_math_sdp_allowed
    yield "math_sdp_reduction", read_math_sdp, cuda.allow_fp16_bf16_reduction_math_sdp
    for dtype in ("fp16", "bf16"):
        # A pair, whose second half is about split-K, and which the public getter cuts short.
        name = f"allow_{dtype}_reduced_precision_reduction"
        yield name, getattr(torch._C, f"_get_cublas_{name}"), partial(setattr, cuda.matmul, name)
    read = torch._C._get_fp32_precision_getter
    write = torch._C._set_fp32_precision_setter
    for backend, op in _FP32_PRECISIONS:
        yield f"fp32.{backend}.{op}", partial(read, backend, op), partial(write, backend, op)


def _read_determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _write_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def is_hooked_step(function: Any) -> bool:
    """Whether it is what torch puts around an optimizer class's `step`, at the first instance."""
    return type(function) is FunctionType and function.__code__ is _HOOKED_STEP


def hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return hooked  # type: ignore[no-any-return]
