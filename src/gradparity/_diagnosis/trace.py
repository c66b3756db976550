"""Records what enters and leaves each call of each module, and the gradient that comes back."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gradparity._compat import in_autograd_task
from gradparity._events import Loss
from gradparity._nested import map_tensors, tensors_in
from gradparity._shards.assemble import same_bits
from gradparity._shards.compat import own_parameters
from gradparity._shards.names import Names, join
from gradparity._shards.shard import Shard, shard_of
from gradparity._tolerance.distance import measure_whole

# A recomputed output that is this far off was not merely rounded otherwise.
_RECOMPUTED = 0.05


class Site(NamedTuple):
    """One tensor among the inputs or the outputs of one call of a module."""

    side: Literal["input", "output"]
    module: str
    call: int
    place: int


@dataclass
class Trace:
    """The tensors stay on their device. Equal ones in a row are one object."""

    values: dict[Site, Shard] = field(default_factory=dict)
    """In the order of forward."""
    grads: dict[Site, Shard] = field(default_factory=dict)
    """A `Shard` without data stands where a gradient could have come, and none did."""
    calls: Counter[str] = field(default_factory=Counter)
    sources: dict[Site, list[Site]] = field(default_factory=dict)
    """The nearest sites that each was computed from."""
    params: dict[Site, list[str]] = field(default_factory=dict)
    """The parameters that were used between those and it."""
    recomputed_otherwise: list[str] = field(default_factory=list)
    """Modules that gave another output when a checkpoint ran them again."""

    @property
    def outputs(self) -> dict[str, Shard]:
        """The first floating output of each module's first call."""
        return {
            site.module: shard
            for site, shard in reversed(self.values.items())
            if site.side == "output" and shard.data is not None and shard.data.is_floating_point()
        }


@dataclass(frozen=True)
class TracedPass:
    trace: Trace
    loss: Loss | None


def uncompiled_if(compiles: bool) -> AbstractContextManager[Any]:
    """Runs compiled code eagerly if `compiles`, since hooks would change what is compiled."""
    return torch.compiler.set_stance("force_eager") if compiles else nullcontext()


@contextmanager
def tracing(model: nn.Module, names: Names) -> Iterator[Trace]:
    param_names: dict[int, str] = {}
    for _, prefix, module in names.walk(model):
        for leaf, param in own_parameters(module).items():
            param_names.setdefault(id(param), join(prefix, leaf))
    tracer = _ModuleTracer(param_names)
    with ExitStack() as stack:
        for module, name in _watched(model, names).items():
            # Outermost, so that the user's own hooks count as a part of the module.
            enter = partial(tracer.enter, name)
            leave = partial(tracer.leave, name)
            stack.enter_context(
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.callback(tracer.let_go)
        yield tracer.trace


def is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def _watched(model: nn.Module, names: Names) -> dict[nn.Module, str]:
    """The modules to hook, with their plain names.

    Leaves out a module that only happens to have a plain one's name, as pipeline stage 0 may.
    """
    walked = {path: (name, module) for path, name, module in names.walk(model)}
    watched = names.of_modules(model)
    for path, (name, _) in walked.items():
        while path := path.rpartition(".")[0]:
            if not is_within(name, walked[path][0]):
                watched.pop(walked[path][1], None)
    return watched


class _ModuleTracer:
    def __init__(self, param_names: dict[int, str]) -> None:
        self.trace = Trace()
        self._param_names = param_names
        self._depth: Counter[str] = Counter()
        """A wrapper has the name of its content, and only the outer call counts."""
        self._marks: dict[Any, Site] = {}
        self._graphless: list[Site] = []
        self._last: Shard | None = None

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_forward = not in_autograd_task()  # or else a checkpoint recomputes the call
        if is_forward:
            self._depth[name] += 1
            if self._depth[name] > 1:
                return None
            self.trace.calls[name] += 1
        # A view of its own gets this module's share of the gradient, and no other's.
        view = _once_each(lambda tensor: tensor.view_as(tensor))
        # Other containers are left as they are, since the module may write to them.
        args = tuple(map_tensors(view, a) if isinstance(a, Tensor | tuple) else a for a in args)
        kwargs = {key: view(a) if isinstance(a, Tensor) else a for key, a in kwargs.items()}
        given = [a for a in (*args, *kwargs.values()) if isinstance(a, Tensor | tuple)]
        if is_forward:
            self._record("input", name, tensors_in(given))
        else:
            self._recomputed("input", name, tensors_in(given))
        return args, kwargs

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        is_forward = not in_autograd_task()
        if is_forward:
            self._depth[name] -= 1
            if self._depth[name]:
                return None
        if any(map(_has_graph, tensors_in(output))):
            # The output is often that of the last child. A copy gets a gradient apart from that.
            output = map_tensors(_once_each(torch.clone), output)
        if not is_forward:
            self._recomputed("output", name, tensors_in(output))
            return output
        inside = [site for site in self._graphless if is_within(site.module, name)]
        self._graphless = [site for site in self._graphless if not is_within(site.module, name)]
        # FSDP2 has put stand-ins in the place of the parameters that were named.
        params = own_parameters(module).items()
        param_names = [self._param_names.get(id(param), join(name, leaf)) for leaf, param in params]
        for site in self._record("output", name, tensors_in(output)):
            self.trace.sources[site] += inside
            self.trace.params[site] += param_names
        return output

    def let_go(self) -> None:
        """Breaks the cycle of the tracer and the graph's hooks, which would leak every tensor."""
        self._marks.clear()

    def _record(
        self, side: Literal["input", "output"], name: str, tensors: list[Tensor]
    ) -> list[Site]:
        trace = self.trace
        sites = []
        for place, tensor in enumerate(tensors):
            if (shard := self._kept(tensor)) is None:
                continue
            site = Site(side, name, trace.calls[name] - 1, place)
            sites.append(site)
            trace.values[site] = shard
            trace.sources[site] = []
            trace.params[site] = []
            if torch.is_grad_enabled():
                trace.grads[site] = replace(shard, data=None)
            if not self._follow(site, tensor):
                self._graphless.append(site)
        return sites

    def _follow(self, site: Site, tensor: Tensor) -> bool:
        """Notes the tensor's sources, and hooks its gradient. Says whether it can have one."""
        sources, params = self._upstream(tensor)
        self.trace.sources[site] += sources
        self.trace.params[site] += params
        if not _has_graph(tensor):
            return False
        self._marks[tensor.grad_fn] = site
        tensor.register_hook(partial(self._on_grad, site))
        return True

    def _on_grad(self, site: Site, grad: Tensor | None) -> None:
        if grad is not None and (shard := self._kept(grad)) is not None:
            self.trace.grads[site] = shard

    def _upstream(self, tensor: Tensor) -> tuple[list[Site], list[str]]:
        """Walks the graph back to the nearest sites. Returns those and the parameters between."""
        sources = []
        params = []
        seen = {None}
        pending: list[Any] = [tensor.grad_fn]
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if node in self._marks:
                sources.append(self._marks[node])
            elif hasattr(node, "variable"):
                params.append(self._param_names.get(id(node.variable), ""))
            else:
                pending += [parent for parent, _ in node.next_functions]
        return sources, params

    def _kept(self, tensor: Tensor) -> Shard | None:
        """A copy of the tensor. If it equals the last one kept, that copy is used again."""
        shard = _readable(tensor)
        if shard is None or shard.data is None:
            return None
        last = self._last
        if (
            last is None
            or last.data is None
            or (last.box, last.term, last.terms) != (shard.box, shard.term, shard.terms)
            or last.data.device != shard.data.device
            or not same_bits(last.data, shard.data)
        ):
            self._last = replace(shard, data=shard.data.clone())
        return self._last

    def _recomputed(
        self, side: Literal["input", "output"], name: str, tensors: list[Tensor]
    ) -> None:
        """Finds the call that a checkpoint repeats. A reentrant one has no graph until then."""
        trace = self.trace
        for place, tensor in enumerate(tensors):
            again = _readable(tensor)
            if again is None or again.data is None or not again.data.numel():
                continue
            sites = (Site(side, name, call, place) for call in range(trace.calls[name]))
            before = {site: trace.values[site].data for site in sites if site in trace.values}
            distances = {
                site: measure_whole(again.data, data)
                for site, data in before.items()
                if data is not None and data.shape == again.data.shape
            }
            same = [site for site, d in distances.items() if d.error <= _RECOMPUTED * d.size]
            if distances and not same and side == "output":
                trace.recomputed_otherwise.append(name)
            if waiting := [site for site in same if site not in trace.grads]:
                self._follow(min(waiting, key=lambda site: distances[site].error), tensor)


def _readable(tensor: Tensor) -> Shard | None:
    if tensor.is_nested or tensor.is_meta:
        return None
    try:
        return shard_of(tensor)
    except TypeError:  # a placement or a subclass whose values cannot be put together
        return None


def _has_graph(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.requires_grad and is_dense and torch.is_grad_enabled()


def _once_each(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Applies `function` only once to each tensor, and only to those with a graph.

    That keeps `query is key` true, by which attention chooses its path.
    """
    done: dict[int, Tensor] = {}

    def apply(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = function(tensor) if _has_graph(tensor) else tensor
        return done[id(tensor)]

    return apply
