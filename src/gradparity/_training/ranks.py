"""A watched run of the user's program, and what each rank reports of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._mesh import Context, positional_parameters
from gradparity._nested import leaves
from gradparity._options import Setup
from gradparity._parity.batches import is_numpy
from gradparity._parity.compat import tf32
from gradparity._parity.events import OptimizerView
from gradparity._randomness import derive_seed, random_state, seed_all
from gradparity._record.probes import RankProbes
from gradparity._shards.digests import digest
from gradparity._shards.names import Names, join
from gradparity._shards.reader import ModelReader
from gradparity._shards.shard import Shard, shard_of, size_of
from gradparity._tolerance.optimizers import Settings, read_settings, summarize_state, unwrapped
from gradparity._training import compat
from gradparity._training.events import AfterUpdate, BeforeUpdate, Ended, Task
from gradparity._training.models import Changes, Models, copied, parameters_of
from gradparity._training.watcher import Watcher


def run_ranks(ctx: Context, arguments: Mapping[str, Any], task: Task, emit: Any) -> None:
    with RankProbes(task.probes, ctx.device) as probes:
        watcher = _RankWatcher(ctx, task, emit, probes)
        ended = run_watched(arguments[task.function], ctx, task, watcher)
        emit(replace(ended, recorded=probes.drain(last=True)))


def run_watched(train: Callable[..., Any], ctx: Context, task: Task, watcher: Watcher) -> Ended:
    # Apart, as under torchrun, but so that the reference and its replays start like rank 0.
    seed_all(derive_seed(task.seed, "program", ctx.rank), ctx.device)
    sys.argv[1:] = []
    watcher.install()
    ctx = replace(ctx, folder=task.confinement.folder, restarted=task.restarted)
    # cuDNN uses TF32 unasked, which would blunt the check. A program can still turn it on.
    with tf32(False) if ctx.device.type == "cuda" else nullcontext():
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
    return found, unread


def _settings_of(optimizer: Any, models: Models) -> dict[str, Settings]:
    by_id = read_settings(unwrapped(optimizer))
    slots = models.held_by(optimizer).items()
    return {name: by_id[id(slot.trained)] for name, slot in slots if id(slot.trained) in by_id}


class _RankWatcher(Watcher):
    def __init__(self, ctx: Context, task: Task, emit: Any, probes: RankProbes) -> None:
        super().__init__(ctx.device, emit, task.first_step)
        self.models.namings.update(task.namings)
        self._task = task
        self._probes = probes
        self._phase = ExitStack()
        self._changes = Changes()
        self._at_start: dict[str, Shard] | None = None
        self._random = ""
        self._settings: Mapping[str, Settings] = {}
        self._freezes_norms = False

    def on_new_model(self) -> None:
        if self._at_start is not None:
            self._take_in_new_models()

    def on_start(self) -> None:
        self._at_start = {}
        self._take_in_new_models()
        self._at_start |= copied(self._changes.among(self.models.state()))
        state = random_state(self.device)
        self._random = digest(state.cpu if state.cuda is None else state.cuda)
        if self.step == self._task.first_step:
            largest = max(self.models.found, key=lambda m: len(m.key.parameters), default=None)
            if largest is not None:
                self._probes.watch(largest.root, largest.names)
        self._enter_phase("forward_backward")

    def before_update(self, optimizer: Any, overflowed: bool) -> bool:
        self._phase.close()
        self._take_in_new_models()
        models = self.models
        event = BeforeUpdate(
            step=self.step,
            recorded=self._probes.drain(),
            namings=models.namings,
            trained=models.trained_by(optimizer),
            facts=models.facts(optimizer),
            at_start=self._at_start or {},
            since_start=self._changes.among(models.state()),
            backward=self.backward(models.held_by(optimizer)),
            overflowed=overflowed,
            optimizers=len(self.optimizers()),
            random=self._random,
            has_dropout=compat.Dropout.was_used,
            frozen_norms=models.batch_norm_buffers() if self._freezes_norms else (),
            freezes_norms=self._freezes_norms,
            repeats_order=self.repeats_order,
            wrappers=frozenset().union(*(model.reader.wrappers() for model in models.found)),
        )
        self._at_start, self._settings = None, _settings_of(optimizer, models)
        self._report(event, is_last=self.step == self._task.kill_at)
        self._enter_phase("optimizer")
        return overflowed

    def after_update(self, optimizer: Any) -> None:
        self._phase.close()
        is_last = self.step + 1 == self._task.steps
        held, state = self.models.held_by(optimizer), unwrapped(optimizer).state
        summaries = {
            name: summarize_state(state.get(held[name].trained, {}), held[name])
            for name in self._settings
            if size_of(held[name].value())
        }
        event = AfterUpdate(
            recorded=self._probes.drain(last=is_last or self.step + 1 == self._task.kill_at),
            weights=self._changes.among(self.models.state()),
            optimizer=OptimizerView(self._settings, summaries),
        )
        self._report(event, is_last)

    def _report(self, event: object, is_last: bool) -> None:
        """After its last event a rank waits to be killed: unwinding could write a checkpoint."""
        if is_last:
            self.emit.ask(event)
        else:
            self.emit(event)

    def _take_in_new_models(self) -> None:
        self.models.name_new(param for each in self.optimizers() for param in parameters_of(each))
        new = {n: s for n, s in self.models.state().items() if not self._changes.has_seen(n)}
        if new and self._at_start is not None:
            self._at_start |= copied(self._changes.among(new))
        has_norms = (compat.local_batch_norms(model.root) for model in self.models.found)
        if self._task.splits_batch and not self._freezes_norms and any(has_norms):
            self._freezes_norms = True
            compat.freeze_batch_norm()

    def _enter_phase(self, name: str) -> None:
        self._phase.enter_context(self._probes.phase(name, self.step))
