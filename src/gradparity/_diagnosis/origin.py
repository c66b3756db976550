"""Finds the module where a wrong loss or gradient starts, from traces of both sides."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradparity._findings import Finding, Origin
from gradparity._mesh import Layout
from gradparity._nested import tensors_in
from gradparity._shards.assemble import Gathered
from gradparity._shards.names import Names
from gradparity._shards.shard import Shard, Shards, shard_of
from gradparity._tolerance.compare import MARGIN, eps, first_bound
from gradparity._tolerance.distance import measure
from gradparity._tolerance.noise import Perturbation


@dataclass
class Trace:
    """Of the first call of each module, by name, in the order in which they came to exist."""

    outputs: dict[str, Shard] = field(default_factory=dict)
    grads: dict[str, Shard] = field(default_factory=dict)
    backward: list[tuple[str, str]] = field(default_factory=list)
    """`("output", module)` and `("param", name)`, as their gradients arrived."""


@contextmanager
def tracing(model: nn.Module, names: Names) -> Iterator[Trace]:
    trace = Trace()
    hooked: set[Any] = set()

    def on_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        first = next((t for t in tensors_in(output) if t.is_floating_point()), None)
        if first is None or name in trace.outputs:
            return
        trace.outputs[name] = _kept(first)
        # A container often returns its last child's output, for which that child answers.
        if first.grad_fn is not None and first.grad_fn not in hooked:
            hooked.add(first.grad_fn)
            first.register_hook(partial(on_grad, name))

    def on_grad(name: str, grad: Tensor | None) -> None:
        if grad is not None and name not in trace.grads:
            trace.grads[name] = _kept(grad)
            trace.backward.append(("output", name))

    with ExitStack() as stack:
        for module, name in names.of_modules(model).items():
            stack.enter_context(module.register_forward_hook(partial(on_output, name)))
        yield trace


@contextmanager
def tracing_params(params: dict[str, nn.Parameter], trace: Trace) -> Iterator[None]:
    with ExitStack() as stack:
        for name, param in params.items():
            if param.requires_grad:
                arrived = partial(_note_arrival, trace, name)
                stack.enter_context(param.register_post_accumulate_grad_hook(arrived))
        yield


def _note_arrival(trace: Trace, name: str, param: Tensor) -> None:
    trace.backward.append(("param", name))


def _kept(tensor: Tensor) -> Shard:
    shard = shard_of(tensor.detach())
    assert shard.data is not None
    return replace(shard, data=shard.data.to("cpu", copy=True))


TraceReference = Callable[[int, Perturbation | None], Trace]
"""Runs one data rank's pass of the failing step on the reference."""


def origin_without_ranks(
    findings: Sequence[Finding], traced: TraceReference, obstacle: str
) -> Origin:
    if findings[0].stage == "loss":
        return Origin(None, f"The modules' outputs could not be compared: {obstacle}.")
    origin = _in_backward(findings, traced(0, None), set(), set())
    detail = f"{origin.detail} Gradients between modules were not compared: {obstacle}."
    return Origin(origin.module, detail)


def origin_from_traces(
    findings: Sequence[Finding], traced: TraceReference, traces: Sequence[Trace], layout: Layout
) -> Origin:
    is_loss = findings[0].stage == "loss"

    def side(trace: Trace) -> Shards:
        return trace.outputs if is_loss else trace.grads

    wrong: set[str] = set()
    compared: set[str] = set()
    for dp_rank in reversed(range(layout.dp_size)):
        ranks = [rank for rank in range(len(traces)) if layout.dp_rank(rank) == dp_rank]
        actual = Gathered({rank: side(traces[rank]) for rank in ranks}, layout)
        own = traced(dp_rank, None)
        perturbed = [side(traced(dp_rank, Perturbation(0, sign))) for sign in (1, -1)]
        verdicts = _differences(actual, side(own), perturbed)
        compared |= verdicts.keys()
        wrong |= {name for name, differs in verdicts.items() if differs}
    if is_loss:
        return _in_forward(own, wrong, compared)
    return _in_backward(findings, own, wrong, compared)


def _differences(actual: Gathered, own: Shards, perturbed: Sequence[Shards]) -> dict[str, bool]:
    """Leaves out what cannot be lined up, such as a local shard of an activation."""
    verdicts = {}
    for name, shard in own.items():
        replicas, expected = actual[name].replicas if name in actual else (), shard.data
        if not replicas or expected is None or not expected.numel():
            continue
        if replicas[0].tensor.shape == expected.shape:
            errors = [measure(replica.tensor, expected) for replica in replicas]
            least = max(first_bound(expected.dtype), eps(expected.dtype)) * errors[0].size
            allowed = MARGIN * max(least, *(_moved(trace, name, shard) for trace in perturbed))
            verdicts[name] = any(not distance.error <= allowed for distance in errors)
    return verdicts


def _in_backward(
    findings: Sequence[Finding], own: Trace, wrong_outputs: Set[str], compared: Set[str]
) -> Origin:
    wrong_params = {finding.name for finding in findings}
    last_right = None
    for kind, name in own.backward:
        if kind == "param" and name in wrong_params:
            module = name.rpartition(".")[0]
            return Origin(module, f"In backward order, the first wrong gradient is {name}.")
        if kind == "output" and name in wrong_outputs:
            return _between(last_right, name)
        if kind == "output" and name in compared:
            last_right = name
    name = findings[0].name
    return Origin(name.rpartition(".")[0], f"The reference's backward never reaches {name}.")


def _moved(trace: Mapping[str, Shard], name: str, clean: Shard) -> float:
    moved = trace[name].data if name in trace else None
    if moved is None or clean.data is None or moved.shape != clean.data.shape:
        return 0.0
    return measure(moved, clean.data).error


def _in_forward(own: Trace, wrong: set[str], compared: set[str]) -> Origin:
    skipped = 0
    for name in own.outputs:
        if name in wrong:
            caveat = f" ({skipped} before it are sharded or cut, and were not compared)"
            detail = f"The first module whose output differs is {_called(name)}"
            return Origin(name, f"{detail}{caveat if skipped else ''}.")
        skipped += name not in compared
    if "" not in compared:
        return Origin(None, "The modules' outputs could not be compared: they are sharded or cut.")
    return Origin(
        None,
        "On each rank's first micro-batch the model's output is right, so look at the loss "
        "function and at how the losses of batches are combined.",
    )


def _between(last_right: str | None, first_wrong: str) -> Origin:
    if last_right is None:
        return Origin(
            None,
            f"The gradient is already wrong where backward starts, at the output of "
            f"{_called(first_wrong)}, so look at the loss and at how it is scaled.",
        )
    return Origin(
        last_right,
        f"In backward order, the gradient is right as it enters {_called(last_right)}, and wrong "
        f"as it reaches the output of {_called(first_wrong)}.",
    )


def _called(module: str) -> str:
    return repr(module) if module else "the model itself"
