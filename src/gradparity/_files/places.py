"""The places outside its own folder in which a run may write."""

from __future__ import annotations

import getpass
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

SHARED_MEMORY = "/dev/shm"
_HUGGING_FACE_FOLDERS = ("hub", "xet", "assets", "datasets", "modules", "metrics", "evaluate")
_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE"),
    *("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
    *("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "PYTHONPYCACHEPREFIX"),
)


@dataclass(frozen=True)
class Places:
    """Each is a real path, with no link in it."""

    caches: tuple[str, ...]
    """Those of torch and its neighbours, which replace their own files."""
    allowed: tuple[str, ...]
    """By `Options(writable=...)`."""
    temporary: tuple[str, ...]
    """Open to new files, which only the run that wrote them may read."""
    settings: tuple[str, ...]
    """Open to new files, which any run may read: other libraries' caches and default settings."""

    @classmethod
    def find(cls, environment: Mapping[str, str], writable: Iterable[str]) -> Places:
        home = environment.get("HOME") or os.path.expanduser("~")
        cache = environment.get("XDG_CACHE_HOME") or f"{home}/.cache"
        config = environment.get("XDG_CONFIG_HOME") or f"{home}/.config"
        torch_home = environment.get("TORCH_HOME") or f"{cache}/torch"
        hugging_face = environment.get("HF_HOME") or f"{cache}/huggingface"
        triton_home = environment.get("TRITON_HOME") or home
        caches = [
            f"{torch_home}/hub",
            f"{cache}/torch/kernels",
            f"{cache}/torch_extensions",
            f"{triton_home}/.triton",
            f"{home}/.nv",
            compiler_cache(environment),
        ]
        caches += [f"{hugging_face}/{name}" for name in _HUGGING_FACE_FOLDERS]
        caches += [environment[name] for name in _CACHE_VARIABLES if environment.get(name)]
        return cls(
            caches=_resolved(caches),
            allowed=_resolved(writable),
            temporary=_resolved([tempfile.gettempdir(), "/tmp", "/var/tmp", SHARED_MEMORY]),
            settings=_resolved([cache, config, hugging_face]),
        )


def compiler_cache(environment: Mapping[str, str]) -> str:
    """Where Inductor keeps it for the caller. A run's own temporary folder would start cold."""
    if chosen := environment.get("TORCHINDUCTOR_CACHE_DIR"):
        return chosen
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user need not have a name.
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def _resolved(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(os.path.realpath(os.path.expanduser(path)) for path in paths)
