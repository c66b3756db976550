"""What a fork server may import in its ranks' place, and which variables it then has read."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping

from gradparity._launch.processes import (
    CHILD_MODULE,
)

# DDP and the first use of an optimizer import Dynamo, so nearly every check needs it.
ALWAYS = (CHILD_MODULE, "gradparity._drivers.loop", "torch._dynamo")

# Other packages may read RANK or touch CUDA as they are imported, so each rank imports its own.
_PACKAGES = frozenset(
    {"gradparity", "torch", "torchao", "transformers", "numpy", "sympy", "pytest", "_pytest"}
)
_HAS_SIDE_EFFECTS = ("torch.testing._internal", "torchao.prototype", "readline", "rlcompleter")

_READ_AT_IMPORT = (
    *("TORCH", "PYTORCH", "ATEN_", "C10_", "AOT", "INDUCTOR", "TRITON_", "GLOG_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "DNNL_", "ONEDNN_", "NPY_"),
    *("CUDA_", "HIP_", "ROCR_", "HF_", "TRANSFORMERS_", "PYTHON", "LD_", "MALLOC_"),
)
# torch and its neighbours set these in the caller as they run, and read them only on use.
_READ_ON_USE = frozenset(
    {
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
        "TRITON_PTXAS_PATH",
        "TRITON_LIBDEVICE_PATH",
        "CUDA_MODULE_LOADING",
        "KMP_DUPLICATE_LIB_OK",
        "KMP_INIT_AT_FORK",
    }
)


def worth_preloading(modules: Iterable[str]) -> list[str]:
    """Those of a rank's imports that a fork server can safely make in its place."""
    return [
        name
        for name in modules
        if (package_of(name) in _PACKAGES or package_of(name) in sys.stdlib_module_names)
        and not name.startswith(_HAS_SIDE_EFFECTS)
        and not name.endswith("__main__")
    ]


def in_use(modules: Iterable[str]) -> list[str]:
    """Those of the caller's imports that its ranks are likely to repeat. The checker is not."""
    packages = _PACKAGES - {"gradparity"}
    return worth_preloading(name for name in modules if package_of(name) in packages)


def are_related(module: str, other: str) -> bool:
    """Whether one is likely to import the other, so that they must be left out together."""
    depth = 2 if package_of(module) == "torch" else 1
    return module.split(".")[:depth] == other.split(".")[:depth]


def package_of(module: str) -> str:
    return module.partition(".")[0]


def import_settings(environment: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """The variables that a forked rank is too late to change."""
    return frozenset(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_READ_AT_IMPORT) and name not in _READ_ON_USE
    )
