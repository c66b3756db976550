"""On a check whose device is the CPU, runs a program that names CUDA and NCCL on the CPU and gloo.

`torch.cuda.is_available()` stays false, so that libraries choose their own path for the CPU.
"""

from __future__ import annotations

import inspect
import os
import sys
from contextlib import nullcontext
from functools import wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from gradparity._drivers.compat import MOVES, never_a_frame, on_starting_cuda
from gradparity._record.compat.frames import TORCH_FOLDER

NOTE = (
    "The program names CUDA or NCCL, and ran on the CPU and gloo instead. CUDA's own kernels, "
    "its autocast and its GradScaler were not checked."
)
_CPU = torch.device("cpu")


class OnTheCpu(TorchFunctionMode):
    """Gives torch's functions the CPU in place of a GPU."""

    was_needed = False

    @never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_gpu(kwargs.get("device")):
            self.was_needed = True
            kwargs = {**kwargs, "device": _CPU}
        position = MOVES.get(func)
        if position is not None and len(args) > position and _is_gpu(args[position]):
            if func is not torch.device:
                self.was_needed = True
                args = (*args[:position], _CPU, *args[position + 1 :])
            elif torch.compiler.is_compiling() or not _is_caller_in(TORCH_FOLDER):
                self.was_needed = True
                return _CPU
        return func(*args, **kwargs)

    def install(self) -> dict[Any, Any]:
        """Returns the functions that it has replaced, each with its replacement."""
        from torch.distributed.fsdp import FullyShardedDataParallel  # Too slow for the caller.

        os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
        torch.cuda.is_available = lambda: False
        on_starting_cuda(_needs_a_gpu)
        torch.serialization.register_package(0, lambda storage: None, self._load)
        for name in ("cuda", "pin_memory", "record_stream"):
            setattr(Tensor, name, self._staying())
        torch.cuda.Stream = _CpuStream  # type: ignore[misc, assignment]
        for name, stand_in in _stand_ins().items():
            owner, _, leaf = name.rpartition(".")
            module = getattr(torch, owner)
            # An installed library that counts GPUs would go on to use them, so it gets the truth.
            counts_gpus = leaf in ("device_count", "current_accelerator")
            knowing = "-packages" if counts_gpus else TORCH_FOLDER
            setattr(module, leaf, _unless_called_in(knowing, getattr(module, leaf), stand_in))
        for kind in (DistributedDataParallel, FullyShardedDataParallel, device_mesh.DeviceMesh):
            kind.__init__ = self._with_cpu_arguments(kind.__init__)  # type: ignore[method-assign]
        replaced = {}
        for name in ("init_process_group", "new_group", "barrier", "init_device_mesh"):
            original = getattr(dist, name)
            replaced[original] = self._with_cpu_arguments(original)
            setattr(dist, name, replaced[original])
        vars(device_mesh)["init_device_mesh"] = vars(dist)["init_device_mesh"]
        return replaced

    def _staying(self) -> Any:
        def stay(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self.was_needed = True
            return tensor

        return stay

    def _load(self, storage: Any, location: str) -> Any:
        return storage if location.startswith("cuda") else None

    def _with_cpu_arguments(self, function: Any) -> Any:
        signature = inspect.signature(function)
        is_fsdp1 = "auto_wrap_policy" in signature.parameters

        @wraps(function)
        def on_the_cpu(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = bound.arguments
            changed: dict[str, Any] = {}
            if "nccl" in str(given.get("backend")).lower():
                changed |= {"backend": "gloo", "pg_options": None}
            if given.get("device_type") == "cuda":
                changed["device_type"] = "cpu"
            for name in ("device_ids", "output_device", "device_id"):
                if given.get(name) is not None and not is_fsdp1:
                    changed[name] = None
            self.was_needed |= bool(changed)
            if is_fsdp1:  # Left to itself, it looks for a GPU.
                changed["device_id"] = _CPU
            given.update(changed)
            return function(*bound.args, **bound.kwargs)

        return on_the_cpu


class _CpuStream(torch.cpu.Stream):
    """For loaders that prefetch on a stream of their own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def _is_gpu(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def _stand_ins() -> dict[str, Any]:
    def returning(value: object) -> Any:
        return lambda *args, **kwargs: value

    count = returning(int(os.environ["LOCAL_WORLD_SIZE"]))
    index = returning(int(os.environ["LOCAL_RANK"]))
    idle = ("set_device", "synchronize", "reset_peak_memory_stats", "reset_max_memory_allocated")
    return {
        **{f"cuda.{name}": returning(None) for name in idle},
        "cuda.device_count": count,
        "cuda.current_device": index,
        "cuda.get_device_name": returning("cpu"),
        "cuda.is_bf16_supported": returning(True),
        "cuda.get_rng_state": lambda device=None: torch.get_rng_state(),
        "cuda.set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "cuda.get_rng_state_all": lambda: [torch.get_rng_state()],
        "cuda.set_rng_state_all": lambda states: list(map(torch.set_rng_state, states)),
        "cuda.get_device_capability": returning((8, 0)),
        "cuda.stream": returning(nullcontext()),
        "cuda.current_stream": returning(torch.cpu.Stream()),
        "accelerator.device_index": returning(nullcontext()),
        "accelerator.device_count": count,
        "accelerator.current_device_index": index,
        "accelerator.current_accelerator": returning(_CPU),
        "accelerator.set_device_index": returning(None),
        "accelerator.synchronize": returning(None),
    }


def _unless_called_in(folder: str, original: Any, stand_in: Any) -> Any:
    """Calls `stand_in`, except from torch and from `folder`, which must know there is no GPU."""

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_known = _is_caller_in(folder) or _is_caller_in(TORCH_FOLDER)
        return (original if is_known else stand_in)(*args, **kwargs)

    return either


def _is_caller_in(folder: str) -> bool:
    """Whether the function that asks was called from a file whose path contains `folder`."""
    return folder in sys._getframe(2).f_code.co_filename


def _needs_a_gpu() -> NoReturn:
    raise RuntimeError(
        "This line needs a real GPU, and the check runs on the CPU. Turn that part of the program "
        "off, or check it on a GPU."
    )
