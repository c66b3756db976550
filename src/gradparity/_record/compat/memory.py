"""Reads the CUDA and CPU allocators in the same way."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from gradparity._compat import is_compiler_running, moved, patched, require, uncompiled

Sample = Callable[[], tuple[int, int]]
"""Returns the peak since its last call and the bytes held now, both from an arbitrary zero."""

_COUNT_EVERYWHERE = "FLAGS_caffe2_report_cpu_memory_usage"


def sample_allocator(device: torch.device) -> AbstractContextManager[Sample]:
    """Yields a function that samples the device's allocator. Does not nest."""
    if device.type == "cuda":
        return _sample_cuda(device)
    if device.type == "cpu":
        return _sample_cpu()
    raise ValueError(f"Memory can be recorded on 'cpu' and 'cuda', but not on {device.type!r}.")


def intercept_backward(
    around: Callable[[], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """Enters `around()` for each `backward` and `autograd.grad` that really runs."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with _Unnoticed(around):
                return original(*args, **kwargs)

        return uncompiled(run_backward, callees=False)

    return patched(torch.autograd, "_engine_run_backward", wrap)


class _Unnoticed:
    """Hides a context manager from dynamo, but not the code inside its block."""

    @uncompiled
    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._block = None if is_compiler_running() else make()

    @uncompiled
    def __enter__(self) -> None:
        if self._block:
            self._block.__enter__()

    @uncompiled
    def __exit__(self, *error: Any) -> None:
        if self._block:
            self._block.__exit__(*error)


@contextmanager
def _sample_cuda(device: torch.device) -> Iterator[Sample]:
    _allocate_workspaces(device)
    # Requested bytes leave out the rounding of blocks, which depends on what was cached before.
    is_native = torch.cuda.get_allocator_backend() == "native"
    counter = "requested_bytes" if is_native else "allocated_bytes"

    def sample() -> tuple[int, int]:
        counts = torch.cuda.memory_stats_as_nested_dict(device)[counter]["all"]
        torch.cuda.reset_peak_memory_stats(device)
        return counts["peak"], counts["current"]

    yield sample


def _allocate_workspaces(device: torch.device) -> None:
    """Makes cuBLAS and cuBLASLt allocate their workspaces now, so that no phase is charged.

    Each keeps one for this thread and one for autograd's.
    """

    def multiply(matrix: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])

    with torch.inference_mode(False), torch.enable_grad():
        matrix = torch.ones(32, 32, device=device, requires_grad=True)
        product = multiply(matrix)
        product.register_hook(multiply)
        product.sum().backward()


@contextmanager
def _sample_cpu() -> Iterator[Sample]:
    """The CPU allocator keeps a running total, and tells it only to the profiler."""
    if require(torch.autograd, "_profiler_enabled")():
        raise RuntimeError(
            "CPU memory is read through torch's profiler, which is already running. "
            "Record memory outside the torch.profiler block."
        )

    def sample() -> tuple[int, int]:
        totals = _stop_profiler()
        _start_profiler()
        return max(totals), totals[-1]

    with _count_on_all_threads():
        _start_profiler()
        try:
            yield sample
        finally:
            _stop_profiler()


@contextmanager
def _count_on_all_threads() -> Iterator[None]:
    """Without this flag the total misses what other threads free, as gloo's do now and then."""
    try:
        library = next((Path(torch.__file__).parent / "lib").glob("libc10.*"))
        flag = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), _COUNT_EVERYWHERE)
    except (StopIteration, OSError, ValueError):
        raise moved(f"libc10's {_COUNT_EVERYWHERE}") from None
    before = flag.value
    flag.value = True
    try:
        yield
    finally:
        flag.value = before


def _start_profiler() -> None:
    api = require(torch._C, "_profiler")
    config = require(api, "ProfilerConfig")(
        state=require(api, "ProfilerState.KINETO"),
        report_input_shapes=False,
        profile_memory=True,
        with_stack=False,
        with_flops=False,
        with_modules=False,
        experimental_config=require(api, "_ExperimentalConfig")(),
    )
    activities = {api.ProfilerActivity.CPU}
    with _quiet_kineto():
        require(torch.autograd, "_prepare_profiler")(config, activities)
    # No operator runs in this scope, so allocations are all that is logged.
    scopes = {require(api, "RecordScope.LITE_INTERPRETER")}
    require(torch.autograd, "_enable_profiler")(config, activities, scopes)


def _stop_profiler() -> list[int]:
    """The total after each allocation and release, and last of all the total now."""
    torch.empty(1, dtype=torch.uint8, device="cpu")  # its release reports the total now
    allocation = require(torch._C._profiler, "_EventType.Allocation")
    events = require(torch.autograd, "_disable_profiler")().experimental_event_tree()
    entries = []
    for event in events:
        if event.tag != allocation:
            continue
        fields = event.extra_fields
        if fields.device.type == "cpu":
            entries.append((event.start_time_ns, fields.total_allocated, fields.alloc_size))
    if not entries:
        raise RuntimeError(
            "The profiler reported no CPU allocations, so something else has restarted it. "
            "Do not use torch.profiler while memory is being recorded."
        )
    entries.sort(key=lambda entry: entry[0])
    # The byte that was allocated above is not the program's.
    marker = max(at for at, (_, _, size) in enumerate(entries) if size == 1)
    return [total for at, (_, total, _) in enumerate(entries) if at != marker]


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Keeps Kineto from logging each start and stop. It reads the variable on its first use."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        del os.environ["KINETO_LOG_LEVEL"]
