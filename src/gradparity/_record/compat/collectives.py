"""Intercepts collectives in the dispatcher, the one place that all of them pass through."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from gradparity._compat import TorchChanged, moved, patched, require, uncompiled


class Call(NamedTuple):
    """One launch, with its arguments under the same names for every op."""

    kind: str
    group: str
    ranks: tuple[int, ...]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    on_cpu: bool
    is_async: bool
    op: str | None
    peer: int | None
    tag: int
    sent: tuple[int, ...]  # of an all-to-all, in elements for each rank
    expected: tuple[int, ...]


class Interceptor(Protocol):
    """Is told of launches and waits.

    A work is given by its address, since holding the work would keep its tensors alive.
    """

    def launch(self, call: Call, run: Callable[[], int | None]) -> None:
        """`run()` launches, and returns the work, if there is one."""

    def missed(self, error: TorchChanged) -> None:
        """A launch could not be read. It goes ahead unless this raises."""

    def coalescing(self) -> None:
        """This thread begins a batch of launches that will share one work."""

    def coalesced(self, work: int | None) -> None:
        """The batch has ended. `work` stands for it, and for other launches that had no work."""

    def waiting(
        self, works: list[int], tensors: list[torch.Tensor], timed: bool
    ) -> AbstractContextManager[None]:
        """Entered around a wait for works, or for the collectives that write to tensors."""


_Signature = tuple[str, int | None, int | None]
"""An op's kind, and the positions of its inputs and outputs among the arguments."""

_OPS: Mapping[str, _Signature] = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
}
# Older versions of torch lack these.
_NEWER_OPS: Mapping[str, _Signature] = {"gather_into_tensor_": ("gather", 1, 0)}


@contextmanager
def intercept(interceptor: Interceptor) -> Iterator[None]:
    """Routes every launch and wait of this process through `interceptor`. Does not nest."""
    require(dist.Work, "unbox")  # needed only after a launch, when it is too late to step aside
    with ExitStack() as stack:
        launches = stack.enter_context(_library("c10d"))
        for name, (op, signature) in _find_ops().items():
            _register(launches, name, _launch_kernel(op, signature, interceptor))
        waits = stack.enter_context(_library("_c10d_functional"))
        for name in _find_waits():
            op = getattr(torch.ops._c10d_functional, name).default
            _register(waits, name, _wait_kernel(op, interceptor))
        stack.enter_context(patched(dist.Work, "wait", functools.partial(_wait, interceptor)))
        start_coalescing = functools.partial(_start_coalescing, interceptor)
        stack.enter_context(patched(dist.ProcessGroup, "_start_coalescing", start_coalescing))
        end_coalescing = functools.partial(_end_coalescing, interceptor)
        stack.enter_context(patched(dist.ProcessGroup, "_end_coalescing", end_coalescing))
        yield


def payload_bytes(tensor: torch.Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else tensor.nbytes


def _find_ops() -> dict[str, tuple[Any, _Signature]]:
    for name in _OPS:
        if not hasattr(torch.ops.c10d, name):
            raise moved(f"the operator c10d::{name}")
    return {
        name: (getattr(torch.ops.c10d, name).default, signature)
        for name, signature in {**_OPS, **_NEWER_OPS}.items()
        if hasattr(torch.ops.c10d, name)
    }


def _find_waits() -> list[str]:
    require(torch.ops._c10d_functional, "wait_tensor")
    names = ("wait_tensor", "wait_tensors")
    return [name for name in names if hasattr(torch.ops._c10d_functional, name)]


@contextmanager
def _library(namespace: str) -> Iterator[torch.library.Library]:
    library = torch.library.Library(namespace, "IMPL")
    destroy = require(library, "_destroy")
    try:
        yield library
    finally:
        destroy()


def _register(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    # BackendSelect lies below modes and tensor subclasses, and is active on every thread.
    library.impl(name, uncompiled(kernel), "BackendSelect", with_keyset=True)


def _launch_kernel(op: Any, signature: _Signature, interceptor: Interceptor) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    if "process_group" not in names:
        raise moved(f"the process_group argument of {op}")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        if keys.has(torch._C.DispatchKey.Meta):
            return op.redispatch(keys, *args, **kwargs)
        try:
            call = _read_call(signature, args, dict(zip(names, args, strict=False)))
        except (AttributeError, LookupError, TypeError, TorchChanged) as error:
            interceptor.missed(moved(f"an argument of {op} ({error!r})"))
            return op.redispatch(keys, *args, **kwargs)
        result = None

        def run() -> int | None:
            nonlocal result
            result = op.redispatch(keys, *args, **kwargs)
            boxed = result[-1] if isinstance(result, tuple) else result
            return None if boxed is None else _address(dist.Work.unbox(boxed))

        interceptor.launch(call, run)
        return result

    return kernel


def _wait_kernel(op: Any, interceptor: Interceptor) -> Callable[..., Any]:
    def kernel(keys: Any, tensors: Any) -> Any:
        keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        if keys.has(torch._C.DispatchKey.Meta):
            return op.redispatch(keys, tensors)
        with interceptor.waiting([], _flatten(tensors), False):
            return op.redispatch(keys, tensors)

    return kernel


def _wait(interceptor: Interceptor, original: Callable[..., Any]) -> Callable[..., Any]:
    # pybind11 knows a call from an override by the name `wait`, and would recurse under another.
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        timed = any((*args, *kwargs.values()))
        with interceptor.waiting([_address(self) or 0], [], timed):
            return original(self, *args, **kwargs)

    return uncompiled(wait)


def _start_coalescing(interceptor: Interceptor, original: Callable[..., Any]) -> Callable[..., Any]:
    def start_coalescing(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        interceptor.coalescing()

    return uncompiled(start_coalescing)


def _end_coalescing(interceptor: Interceptor, original: Callable[..., Any]) -> Callable[..., Any]:
    def end_coalescing(*args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        interceptor.coalesced(_address(work))
        return work

    return uncompiled(end_coalescing)


def _address(work: object) -> int | None:
    """The address of the C++ work, which pybind11 keeps in the first word of its instances.

    A weak reference will not do: the caller gets another Python object for the same work.
    NCCL returns no work from a blocking call, nor from a send or receive that it coalesces.
    """
    if work is None:
        return None
    return ctypes.c_void_p.from_address(id(work) + object.__basicsize__).value


def _read_call(signature: _Signature, args: tuple[Any, ...], named: Mapping[str, Any]) -> Call:
    kind, inputs_at, outputs_at = signature
    group = dist.ProcessGroup.unbox(named["process_group"])
    ranks = _global_ranks(group)
    inputs = [] if inputs_at is None else _flatten(args[inputs_at])
    outputs = [] if outputs_at is None else _flatten(args[outputs_at])
    peer = next((named[name] for name in ("root_rank", "dst", "src") if name in named), None)
    # A barrier has no inputs or outputs. Its first argument is a dummy tensor on its device.
    tensors = inputs + outputs or _flatten(args[0])
    on_cpu = all(tensor.is_cpu for tensor in tensors)
    sent: tuple[int, ...] = ()
    expected: tuple[int, ...] = ()
    if kind == "all_to_all":
        sent = _shares(inputs, named.get("input_split_sizes"), group.size())
        expected = _shares(outputs, named.get("output_split_sizes"), group.size())
    return Call(
        kind=kind,
        group=group.group_name if ranks else "",
        ranks=ranks,
        inputs=inputs,
        outputs=outputs,
        on_cpu=on_cpu,
        is_async=named.get("async_op", kind != "monitored_barrier"),
        op=_reduce_ops()[named["reduce_op"].op()] if "reduce_op" in named else None,
        peer=ranks[peer] if peer is not None and 0 <= peer < len(ranks) else None,
        tag=named.get("tag", 0) if on_cpu else 0,  # NCCL ignores tags
        sent=sent,
        expected=expected,
    )


def _global_ranks(group: dist.ProcessGroup) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):  # built by hand, not by init_process_group or new_group
        return ()


def _shares(tensors: list[torch.Tensor], rows: list[int] | None, size: int) -> tuple[int, ...]:
    """The elements that an all-to-all exchanges with each of `size` ranks."""
    if rows is None:  # the form with one tensor for each rank
        return tuple(tensor.numel() for tensor in tensors)
    if not rows:  # one tensor, cut evenly
        return (tensors[0].numel() // size,) * size
    return tuple(count * math.prod(tensors[0].shape[1:]) for count in rows)


def _flatten(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in _flatten(item)]


@functools.cache
def _reduce_ops() -> dict[int, str]:
    members = require(dist.ReduceOp, "RedOpType.__members__")
    return {int(value): name.lower() for name, value in members.items()}


# torch resolves an operator on its first use. Here the fork server does that once for all ranks.
with suppress(TorchChanged):
    _find_ops()
