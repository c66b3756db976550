"""Recognises torch's own functions on the Python stack.

Reading the stack tells the phase and the module without a hook that dynamo could see.
"""

from __future__ import annotations

import enum
import functools
import os
import threading
from types import CodeType, FrameType
from typing import Any

import torch

from gradparity._compat import moved, require

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Role(enum.Enum):
    MODULE_CALL = enum.auto()
    COMPILED_CALL = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER_STEP = enum.auto()
    PREFETCH = enum.auto()
    FSDP_GATHER = enum.auto()
    FSDP_REDUCE = enum.auto()


_FSDP2 = "distributed/fsdp/_fully_shard/_fsdp_param_group.py"
_FSDP1 = "distributed/fsdp/_runtime_utils.py"
_FSDP2_STATE = "distributed/fsdp/_fully_shard/_fsdp_state.py"
_ROLES = {
    ("nn/modules/module.py", "_call_impl"): Role.MODULE_CALL,
    ("_dynamo/eval_frame.py", "compile_wrapper"): Role.COMPILED_CALL,
    ("autograd/graph.py", "_engine_run_backward"): Role.BACKWARD,
    (_FSDP2_STATE, "_root_post_backward_final_callback"): Role.BACKWARD,
    ("optim/optimizer.py", "wrapper"): Role.OPTIMIZER_STEP,
    (_FSDP2, "_prefetch_unshard"): Role.PREFETCH,
    (_FSDP1, "_prefetch_handle"): Role.PREFETCH,
    (_FSDP2, "unshard"): Role.FSDP_GATHER,
    (_FSDP2, "post_backward"): Role.FSDP_REDUCE,
    (_FSDP1, "_unshard"): Role.FSDP_GATHER,
    (_FSDP1, "_post_backward_hook"): Role.FSDP_REDUCE,
}
_ROLE_NAMES = frozenset(name for _, name in _ROLES)
_GENERATED = ("<eval_with_key>", "<frozen ", f"{os.sep}torchinductor_")
_PLUMBING = ("_ops.py", "distributed/distributed_c10d.py", "distributed/c10d_logger.py")
_DATA_PARALLEL = (
    "nn/parallel/",
    "nn/modules/_functions.py",
    "distributed/fsdp/",
    "distributed/_composable/",
)
_WAITS_IN_CPP = ("autograd/graph.py", "nn/parallel/distributed.py", "distributed/utils.py")


def role(code: CodeType) -> Role | None:
    if code.co_name not in _ROLE_NAMES:
        return None
    return _ROLES.get((_path_in_torch(code.co_filename), code.co_name))


def require_phase_roles() -> None:
    """Raises unless the functions that mark forward and the optimizer's step are recognised."""
    # Only the wrapper that torch puts around a step is of interest, so any function will do.
    step = require(torch.optim.Optimizer, "profile_hook_step")(role)
    for function in (require(torch.nn.Module, "_call_impl"), step):
        if role(function.__code__) is None:
            raise moved(f"the function {function.__code__.co_name}")


def subject(frame: FrameType) -> Any:
    """The module of a `MODULE_CALL` frame, or the unit of an `FSDP_GATHER` or `FSDP_REDUCE` one."""
    return frame.f_locals.get("self", frame.f_locals.get("handle"))


def is_generated(filename: str) -> bool:
    return any(mark in filename for mark in _GENERATED)


def is_plumbing(filename: str) -> bool:
    """Whether every collective passes through this file, so that naming it says nothing."""
    return _path_in_torch(filename) in _PLUMBING


def waits_in_cpp(filename: str) -> bool:
    """Whether a collective launched straight from this file is DDP's, which always waits."""
    return _path_in_torch(filename) in _WAITS_IN_CPP


def is_data_parallel(filename: str) -> bool:
    """Whether it is a part of DDP, of FSDP or of `SyncBatchNorm`."""
    return _path_in_torch(filename).startswith(_DATA_PARALLEL)


def is_foreign(thread: threading.Thread) -> bool:
    """Whether C++ started the thread: autograd's device threads, and gloo's for callbacks."""
    return isinstance(thread, threading._DummyThread)


@functools.lru_cache(maxsize=4096)
def _path_in_torch(filename: str) -> str:
    if not filename.startswith(TORCH_FOLDER):
        return ""
    return filename.removeprefix(TORCH_FOLDER).replace(os.sep, "/")
