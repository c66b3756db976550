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

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Role(enum.Enum):
    MODULE_CALL = enum.auto()
    COMPILED_CALL = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER_STEP = enum.auto()
    PREFETCH = enum.auto()
    FSDP_UNIT = enum.auto()


_FSDP2 = "distributed/fsdp/_fully_shard/_fsdp_param_group.py"
_FSDP1 = "distributed/fsdp/_runtime_utils.py"
_ROLES = {
    ("nn/modules/module.py", "_call_impl"): Role.MODULE_CALL,
    ("_dynamo/eval_frame.py", "compile_wrapper"): Role.COMPILED_CALL,
    ("autograd/graph.py", "_engine_run_backward"): Role.BACKWARD,
    ("optim/optimizer.py", "wrapper"): Role.OPTIMIZER_STEP,
    (_FSDP2, "_prefetch_unshard"): Role.PREFETCH,
    (_FSDP1, "_prefetch_handle"): Role.PREFETCH,
    (_FSDP2, "unshard"): Role.FSDP_UNIT,
    (_FSDP2, "post_backward"): Role.FSDP_UNIT,
    (_FSDP1, "_unshard"): Role.FSDP_UNIT,
    (_FSDP1, "_post_backward_hook"): Role.FSDP_UNIT,
}
_ROLE_NAMES = frozenset(name for _, name in _ROLES)
_GENERATED = ("<eval_with_key>", "<frozen ", f"{os.sep}torchinductor_")
_PLUMBING = ("_ops.py", "distributed/distributed_c10d.py", "distributed/c10d_logger.py")
_WAITS_IN_CPP = ("autograd/graph.py", "nn/parallel/distributed.py", "distributed/utils.py")


def role(code: CodeType) -> Role | None:
    if code.co_name not in _ROLE_NAMES:
        return None
    return _ROLES.get((_path_in_torch(code.co_filename), code.co_name))


def subject(frame: FrameType) -> Any:
    """The module of a `MODULE_CALL` frame, or the unit of an `FSDP_UNIT` frame."""
    return frame.f_locals.get("self", frame.f_locals.get("handle"))


def is_generated(filename: str) -> bool:
    return any(mark in filename for mark in _GENERATED)


def is_plumbing(filename: str) -> bool:
    """Whether every collective passes through this file, so that naming it says nothing."""
    return _path_in_torch(filename) in _PLUMBING


def waits_in_cpp(filename: str) -> bool:
    """Whether a collective launched straight from this file is DDP's, which always waits."""
    return _path_in_torch(filename) in _WAITS_IN_CPP


def is_foreign(thread: threading.Thread) -> bool:
    """Whether C++ started the thread: autograd's device threads, and gloo's for callbacks."""
    return isinstance(thread, threading._DummyThread)


@functools.lru_cache(maxsize=4096)
def _path_in_torch(filename: str) -> str:
    if not filename.startswith(TORCH_FOLDER):
        return ""
    return filename.removeprefix(TORCH_FOLDER).replace(os.sep, "/")
