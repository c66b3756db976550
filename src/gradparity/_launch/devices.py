"""Turns the `device` argument into the kind of device that the ranks use."""

import os
from typing import Literal
from unittest import SkipTest

import torch
import torch.distributed as dist

from gradparity._launch import default_world_size

_CHOICES = ("auto", "cpu", "cuda")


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
