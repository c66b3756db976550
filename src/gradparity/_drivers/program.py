"""A watched run of the user's program, and the events that each rank makes of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradparity._batches.batches import is_numpy
from gradparity._compat import TorchChanged
from gradparity._diagnosis.trace import Trace, TracedPass, tracing, uncompiled_if
from gradparity._drivers import without_gpu
from gradparity._drivers.calls import Arguments, without_unused_outputs
from gradparity._drivers.compat import fork_workers_by_default, scaler_state, seed_numpys_entropy
from gradparity._drivers.gradients import Read
from gradparity._drivers.models import copied
from gradparity._drivers.sources import RankSources
from gradparity._drivers.starting import join_our_ranks
from gradparity._drivers.updates import Phase, Window
from gradparity._drivers.watcher import Watcher
from gradparity._events import (
    AfterBackwardDone,
    AfterStepDone,
    BackwardDone,
    Call,
    Ended,
    Loss,
    ModelKey,
    Naming,
    OptimizerView,
    Overrides,
    SetupDone,
    UpdateDone,
)
from gradparity._files.guard import Confinement
from gradparity._launch.leftovers import finish_open_files
from gradparity._mesh import Context, positional_parameters
from gradparity._nested import leaves
from gradparity._options import Setup
from gradparity._randomness import derive_seed, random_state, seed_all
from gradparity._record.collectives import COLLECTIVES, Launch, Listener
from gradparity._record.events import Recorded
from gradparity._record.probes import RankProbes
from gradparity._record.stack import script_line, serves_data_parallel
from gradparity._reference import compat
from gradparity._reference.dropout import DropoutOff, layer_rates
from gradparity._reference.following import Width
from gradparity._reference.recipe import parameters_of
from gradparity._shards.compat import data_parallel_groups
from gradparity._shards.names import Names, join
from gradparity._shards.reader import ModelReader
from gradparity._shards.shard import Shard, Shards, shard_of, size_of
from gradparity._tolerance.optimizers import (
    OptimizerSettings,
    read_settings,
    summarize_state,
    unwrapped,
)

_EVALUATED = (
    "Between updates, calls in training mode change BatchNorm's statistics. Those calls were not "
    "replayed. If they are an evaluation, call model.eval() first."
)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What one run of the program is to do."""

    function: str
    """The argument of `check_training` that it runs."""
    confinement: Confinement
    seed: int
    steps: int | None
    dropout_off: bool
    width: Width
    probes: tuple[str, ...] = ()
    kill_at: int | None = None
    first_step: int = 0
    restarted: bool = False
    namings: Mapping[ModelKey, Naming] = field(default_factory=dict)
    traced_step: int | None = None
    compiles: bool = False


@dataclass(frozen=True)
class Refusal:
    """Continues the sentence "This cannot be checked: "."""

    reason: str


def run_ranks(ctx: Context, arguments: Mapping[str, Any], task: Task, emit: Any) -> None:
    with RankProbes(task.probes, ctx.device) as probes, ExitStack() as listening:
        kind = _RankWatcher if task.traced_step is None else _TracingWatcher
        watcher = kind(ctx.device, task, emit, probes)
        with suppress(TorchChanged):  # The probes have a note on that.
            listening.enter_context(COLLECTIVES.listening(_InsideCalls(watcher)))
        ended = run_watched(arguments[task.function], ctx, task, watcher, watcher.dropout)
        watcher.note_changes()
        watcher.end_step(is_last=True)
        emit(ended)


def run_watched(
    train: Callable[..., Any], ctx: Context, task: Task, watcher: Watcher, dropout: DropoutOff
) -> Ended:
    # Apart, as under torchrun, but so that the reference starts like rank 0.
    seed_all(derive_seed(task.seed, "program", ctx.rank), ctx.device)
    seed_numpys_entropy(derive_seed(task.seed, "entropy", ctx.rank))
    sys.argv[1:] = []
    replaced = join_our_ranks(ctx)
    if ctx.device.type == "cpu":
        replaced |= watcher.on_the_cpu.install()
    watcher.install(replaced)
    fork_workers_by_default()
    ctx = replace(ctx, folder=task.confinement.folder, restarted=task.restarted)
    if ctx.device.type == "cuda":
        # cuDNN uses TF32 unasked, which would blunt the check. A program can still turn it on.
        compat.set_tf32(False)
    with (
        dropout.applied() if task.dropout_off else nullcontext(),
        watcher.sources.mode,
        watcher.on_the_cpu if ctx.device.type == "cpu" else nullcontext(),
    ):
        try:
            result = train(ctx) if positional_parameters(train) else train()
        except SystemExit as exit_:
            if exit_.code:
                raise
            result = None
    return Ended(watcher.step, *_read_result(result))


def _read_result(result: Any) -> tuple[dict[str, Shard], list[str]]:
    found: dict[str, Shard] = {}
    unread = []
    for place, leaf in leaves(result).items():
        name = ".".join(map(str, place)) or "result"
        if is_numpy(leaf) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, nn.Module):
            reader = ModelReader(Setup(leaf), Names())
            found |= {join(name, n): s for n, s in {**reader.params(), **reader.buffers()}.items()}
        elif isinstance(leaf, Tensor):
            found[name] = shard_of(leaf)
        elif isinstance(leaf, Integral):
            found[name] = shard_of(torch.tensor(int(leaf), device="cpu"))
        elif isinstance(leaf, Real):  # It has come from a tensor, and has a tensor's rounding.
            found[name] = shard_of(torch.tensor(float(leaf), dtype=torch.float32, device="cpu"))
        elif leaf is not None:
            unread.append(name)
    return {name: copied(shard) for name, shard in found.items()}, unread


class _InsideCalls(Listener):
    """Notes the calls that launch collectives other than those of data parallel."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def launched(self, launch: Launch) -> None:
        running = self._watcher.running
        if running is None:
            return
        call, _ = running
        if not call.communicates:
            call.communicates = not serves_data_parallel()


class _RankWatcher(Watcher):
    """Weights and buffers travel only when they have changed."""

    sources: RankSources

    def __init__(self, device: torch.device, task: Task, emit: Any, probes: RankProbes) -> None:
        super().__init__(device, task.first_step)
        self.models.namings.update(task.namings)
        self.sources = RankSources(self)
        self.dropout = DropoutOff()
        self._constants: dict[str, Tensor] = {}
        self._task = task
        self._emit = emit
        self._probes = probes
        self._phase = ExitStack()
        self._is_probed = False
        self._sent: set[str] = set()
        self._graphs_before = compat.compiled_graphs()
        self._between = Recorded()
        self._update_line = ""
        self._settings: Mapping[str, OptimizerSettings] = {}
        self._random_at_step = random_state(torch.device("cpu"))
        self._overflowed = False

    def refuse(self, reason: str) -> NoReturn:
        self._emit.ask(Refusal(reason))
        raise AssertionError(reason)

    def take_in_models(self, begins: bool) -> None:
        held = chain.from_iterable(map(parameters_of, self.optimizers()))
        self.models.choose_namings(held)
        if self.models.apply_namings() and not self.step:
            constants = self.models.constants()
            self._constants = {name: t.clone() for name, t in constants.items()} | self._constants
        if begins and self.window.phase is Phase.BETWEEN:
            self._between = self._probes.drain()
        if begins:
            self._enter_phase("forward_backward")
        if not self._is_probed and self.optimizers():
            self._is_probed = True
            self._probes.watch(self.models.collection, self.models.names)

    def enter_call(self, call: Call, module: nn.Module, arguments: Arguments, function: Any) -> Any:
        if call.is_model:
            call.arguments = arguments.pickled()
            self.sources.log.add_call(call)
        return {}

    def before_update(self, optimizer: Any, grads: Read, calls: list[Call]) -> None:
        self._phase.close()
        self.end_step(is_last=False)
        self._update_line = script_line()
        self._emit(self._set_up(optimizer))
        done = self._backward(grads, calls)
        self._report(done, is_last=self.step == self._task.kill_at)
        self._emit(
            AfterBackwardDone(
                step=self.step,
                recorded=Recorded(),
                line=self._update_line,
                random=None,
                grads=grads.final,
                params=self.weights.take(self.models.weights()) or None,
            )
        )
        by_id = read_settings(unwrapped(optimizer))
        held = self.models.held_by(optimizer).items()
        self._settings = {n: by_id[id(s.trained)] for n, s in held if id(s.trained) in by_id}
        self._random_at_step = random_state(self.device)
        self._overflowed = grads.overflowed
        self._enter_phase("optimizer")

    def after_update(self, optimizer: Any) -> None:
        self._phase.close()
        held = self.models.held_by(optimizer)
        state = unwrapped(optimizer).state
        summaries = {
            name: summarize_state(state.get(held[name].trained, {}), held[name])
            for name in self._settings
            if size_of(held[name].value())
        }
        self._emit(
            UpdateDone(
                step=self.step,
                recorded=self._probes.drain(),
                line=self._update_line,
                random=self._random_at_step,
                params=self.weights.take(self.models.weights()),
                optimizer=OptimizerView(self._settings, summaries),
                skipped=self._overflowed,
            )
        )
        if self.step + 1 == self._task.steps:
            self.step += 1
            self.window = Window(changed=self.take_changes())
            self.end_step(is_last=True)

    def end_step(self, is_last: bool) -> None:
        """Ends the step of the update before, once it is known what the program did after it."""
        if is_last:
            self._phase.close()
        if self.step == self._task.first_step:
            return
        weights, buffers = self._changed(lambda name: name in self._sent)
        recorded = self._between
        self._between = Recorded()
        if is_last:
            recorded = recorded.followed_by(self._probes.drain(last=True))
        event = AfterStepDone(
            step=self.step - 1,
            recorded=recorded,
            line=self._update_line,
            random=None,
            params=weights or None,
            optimizer=None,
            buffers=buffers,
            is_last=is_last,
        )
        self._report(event, is_last=self.step == self._task.steps)

    def _set_up(self, optimizer: Any) -> SetupDone:
        weights, buffers = self._changed(lambda name: name not in self._sent)
        self._sent.update(weights, buffers)
        if "replicate" in self.models.wrappers():
            # It makes the first weights equal only inside its first forward.
            present = self.models.weights()
            weights = {**weights, **self.weights.take({name: present[name] for name in weights})}
        recorded = self._between
        self._between = Recorded()
        constants = self._constants
        self._constants = {}
        notes = [_EVALUATED] if self.window.evaluated else []
        if self.on_the_cpu.was_needed:
            notes.append(without_gpu.NOTE)
        return SetupDone(
            step=self.step,
            recorded=recorded,
            params=weights,
            buffers={**buffers, **self.window.evaluated},
            facts=self.models.facts(optimizer),
            overrides=Overrides(),
            wrappers=self.models.wrappers(),
            units=self.models.units(),
            notes=tuple(notes),
            namings=self.models.namings,
            trained=self.models.trained_by(optimizer),
            has_group=torch.distributed.is_initialized(),
            constants=constants,
            draws=frozenset(() if self.step else self.sources.made),
        )

    def _backward(self, grads: Read, calls: list[Call]) -> BackwardDone:
        loss = self.loss()
        masks = self.dropout.masks | layer_rates(self.models.collection)
        return BackwardDone(
            step=self.step,
            recorded=self._probes.drain(),
            line=self.window.backward_line,
            random=calls[0].random if calls else random_state(self.device),
            generators={},
            loss=None if loss is None else Loss((loss,), torch.float32),
            grads=grads.raw,
            grad_scale=self.gradients.loss_scale(),
            is_compiled=compat.compiled_graphs() > self._graphs_before,
            uses_inductor=compat.uses_inductor(),
            masks=frozenset(masks),
            broadcast_buffers={},
            calls=list(map(without_unused_outputs, calls)),
            overflowed=grads.overflowed,
            repeats_order=self.repeats_order,
            data_peers=self._data_peers(calls),
            reads=self.sources.log.take(),
            scaler=scaler_state(self.gradients.scaler),
        )

    def _data_peers(self, calls: list[Call]) -> frozenset[int]:
        if not any(call.communicates for call in calls):
            return frozenset()
        wrappers = data_parallel_groups(self.models.collection).values()
        groups = {group for wrapper in wrappers for group in wrapper.groups}
        return frozenset().union(*map(torch.distributed.get_process_group_ranks, groups))

    def _changed(self, is_wanted: Callable[[str], bool]) -> tuple[Shards, Shards]:
        changed = {name: shard for name, shard in self.window.changed.items() if is_wanted(name)}
        weights = {name: shard for name, shard in changed.items() if name in self.weights.latest}
        return weights, {name: shard for name, shard in changed.items() if name not in weights}

    def _report(self, event: object, is_last: bool) -> None:
        """Emits an event. After its last, a rank waits to be killed.

        Unwinding the program instead could write a checkpoint.
        """
        if not is_last:
            self._emit(event)
            return
        if not isinstance(event, BackwardDone):  # A pre-emption gives no time for that.
            finish_open_files()
        self._emit.ask(event)

    def _enter_phase(self, name: str) -> None:
        self._phase.close()
        self._phase.enter_context(self._probes.phase(name, self.step))


class _TracingWatcher(_RankWatcher):
    """Emits `None` for each update before the traced one, and then that one's `TracedPass`."""

    _trace: Trace | None = None

    def take_in_models(self, begins: bool) -> None:
        super().take_in_models(begins)
        if begins and self.step == self._task.traced_step:
            self._phase.enter_context(uncompiled_if(self._task.compiles))
            models = self.models
            self._trace = self._phase.enter_context(tracing(models.collection, models.names))

    def before_update(self, optimizer: Any, grads: Read, calls: list[Call]) -> None:
        self.sources.log.take()  # It reads samples, which may move a data set's own generator.
        if self._trace is None:
            self._emit(None)
        else:
            self._emit.ask(TracedPass(self._trace, None))

    def after_update(self, optimizer: Any) -> None:
        pass
