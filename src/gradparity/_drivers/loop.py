"""The ranks' side of `check_parity`: the training loop, which emits an event after each stage."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradparity._batches.batches import RankBatch, fresh_copy
from gradparity._diagnosis.trace import TracedPass, tracing, uncompiled_if
from gradparity._events import (
    AfterBackwardDone,
    AfterStepDone,
    BackwardDone,
    Loss,
    OptimizerView,
    Overrides,
    SetupDone,
    UpdateDone,
)
from gradparity._launch.contract import Emit
from gradparity._mesh import Context, call_with_context
from gradparity._options import Options, Setup, as_setup
from gradparity._randomness import derive_seed, random_state, seed_all
from gradparity._record.probes import RankProbes
from gradparity._reference import compat
from gradparity._reference.dropout import DropoutOff, layer_rates
from gradparity._reference.recipe import (
    Optimization,
    Recipe,
    as_optimization,
    build_model,
    compute_loss,
    make_optimization,
    parameters_of,
    share_of,
)
from gradparity._shards.borrowing import borrowing
from gradparity._shards.compat import is_quantized, plain_data
from gradparity._shards.names import Names
from gradparity._shards.plain import generator_states
from gradparity._shards.reader import ModelReader
from gradparity._shards.shard import Shards, shard_of, unscaled
from gradparity._tolerance.optimizers import (
    OptimizerSettings,
    read_settings,
    summarize_state,
    unwrapped,
)

if TYPE_CHECKING:
    from gradparity._drivers.checkpoints import Checkpointing


@dataclass(frozen=True)
class RankWork:
    batches: Sequence[RankBatch]
    """One for each step."""
    options: Options
    probes: tuple[str, ...] = ()
    in_place: bool = False
    first_step: int = 0
    load: Checkpointing | None = None
    save: Checkpointing | None = None
    dropout_off: bool = False


def train(ctx: Context, arguments: Mapping[str, Any], work: RankWork, emit: Emit) -> None:
    with ExitStack() as stack:
        rank = set_up(ctx, Recipe(**arguments), work, stack)
        if work.load is not None:
            work.load.run(rank.setup.model, rank.optimization, replace(ctx, step=work.first_step))
        emit(rank.describe())
        for step in range(work.first_step, len(work.batches)):
            rank.run_step(step, emit)
        if work.save is not None:
            work.save.run(rank.setup.model, rank.optimization, replace(ctx, step=len(work.batches)))


def trace(
    ctx: Context, arguments: Mapping[str, Any], payload: tuple[RankWork, bool], emit: Emit
) -> None:
    """Trains as before, emitting `None` for each step but the last, and that one's `TracedPass`."""
    work, compiles = payload
    with ExitStack() as stack:
        rank = set_up(ctx, Recipe(**arguments), replace(work, probes=()), stack)
        last = len(work.batches) - 1
        for step in range(last):
            rank.run_step(step, lambda event: None)
            emit(None)
        with uncompiled_if(compiles), tracing(rank.setup.model, rank.names) as traced:
            loss = rank.backward(last).loss
        emit(TracedPass(traced, loss))


def set_up(ctx: Context, recipe: Recipe, work: RankWork, stack: ExitStack) -> Rank:
    options = work.options
    probes = stack.enter_context(RankProbes(work.probes, ctx.device))
    graphs_before = compat.compiled_graphs()
    with probes.phase("setup", None):
        apart = options.init == "per_rank" and ctx.rank > 0
        seed = derive_seed(options.seed, "init", ctx.rank) if apart else options.seed
        model = build_model(recipe, seed, ctx.device)
        if work.in_place:
            stack.enter_context(borrowing(model, ctx.device if options.move_model else None))
        tensors = (*model.parameters(), *model.buffers())
        if options.move_model and not any(tensor.is_meta for tensor in tensors):
            model.to(ctx.device)
        del tensors  # or the weights that the wrapper replaces would stay in memory
        names = Names(model)
        # The only seeding of the run: from here on, the user's own seeding faults show.
        seed_all(derive_seed(options.seed, "run", ctx.dp_rank), ctx.device)
        setup = as_setup(call_with_context(recipe.dist_wrapper, model, ctx), model)
        if torch.initial_seed() == seed and any(map(is_quantized, setup.model.parameters())):
            # The wrapper has set the seed that we gave the builder. Stochastic rounding would then
            # use the numbers that drew the weights, and lean one way, which would be our fault.
            seed_all(derive_seed(seed, "rounding"), ctx.device)
        names.adopt(setup.model, setup.rename)
        optimization = _optimization(recipe, setup, model)
        del model
    probes.watch(setup.model, names)
    rank = Rank(
        ctx=ctx,
        recipe=recipe,
        work=work,
        probes=probes,
        setup=setup,
        names=names,
        reader=ModelReader(setup, names, ctx.mesh),
        optimization=optimization,
        graphs_before=graphs_before,
    )
    if setup.grad_scale is not None:
        stack.enter_context(compat.on_unscale(rank.note_unscale))
    return rank


def _optimization(recipe: Recipe, setup: Setup, plain: torch.nn.Module) -> Optimization:
    given = setup.optimizer
    is_factory = callable(given) and (isinstance(given, type) or not hasattr(given, "step"))
    if given is None or is_factory:
        return make_optimization(given or recipe.optim, setup.model, plain)
    return as_optimization(given, "Setup(optimizer=...)")


@dataclass(kw_only=True)
class Rank:
    ctx: Context
    recipe: Recipe
    work: RankWork
    probes: RankProbes
    setup: Setup
    names: Names
    reader: ModelReader
    optimization: Optimization
    graphs_before: int
    is_unscaled: bool = False
    """Whether a scaler has divided this step's gradients by its scale."""
    successors: list[Any] = field(default_factory=list)
    """The optimizers that the user's own step has stepped, beside those that it was given."""

    def run_step(self, step: int, emit: Emit) -> None:
        emit(self.backward(step))
        emit(self._after_backward(step))
        writes = self.optimization.gradient_writes()
        emit(self._update(step))
        emit(self._after_step(step))
        self.optimization.clear_grads(self.reader.trained(), self.work.options.set_to_none, writes)

    def describe(self) -> SetupDone:
        given = {f.name: bool(getattr(self.setup, f.name)) for f in fields(Overrides)}
        return SetupDone(
            step=0,
            params=self.reader.params(),
            buffers=self.reader.buffers(),
            facts=self.reader.facts(self.optimization.held()),
            overrides=Overrides(**given),
            wrappers=frozenset(self.reader.wrappers()),
            units=self.reader.units(),
            notes=(self.optimization.note,) if self.optimization.note else (),
            recorded=self.probes.drain(),
        )

    def backward(self, step: int) -> BackwardDone:
        model = self.setup.model
        batch = self.work.batches[step]
        random = random_state(self.ctx.device)
        generators = generator_states(model, self.names)
        self.is_unscaled = False
        dropout = DropoutOff()
        with dropout.applied() if self.work.dropout_off else nullcontext():
            losses = self._pass(step, batch)
        if self.work.dropout_off:
            dropout.masks |= layer_rates(model)
        return BackwardDone(
            step=step,
            random=random,
            generators=generators,
            loss=replace(losses[0], values=tuple(x.values[0] for x in losses)) if losses else None,
            grads=self._unscaled_grads(),
            grad_scale=self._grad_scale(),
            is_compiled=compat.compiled_graphs() > self.graphs_before,
            uses_inductor=compat.uses_inductor(),
            masks=frozenset(dropout.masks),
            broadcast_buffers=self.reader.broadcast_buffers(),
            recorded=self.probes.drain(),
        )

    def note_unscale(self) -> None:
        self.is_unscaled = True

    def _pass(self, step: int, batch: RankBatch) -> list[Loss]:
        if self.setup.forward_backward is None:
            return self._accumulate(step, batch.micro)
        whole = fresh_copy(batch.whole, self.ctx.device)
        with self.probes.phase("forward_backward", step):
            return _as_losses(self.setup.forward_backward(self.setup.model, whole))

    def _accumulate(self, step: int, batches: Sequence[Any]) -> list[Loss]:
        model = self.setup.model
        loss_fn = self.setup.loss_fn or self.recipe.loss_fn
        backward = self.setup.backward or Tensor.backward
        losses = []
        for number, batch in enumerate(batches, 1):
            batch = fresh_copy(batch, self.ctx.device)
            sync = number == len(batches) or self.work.options.sync_each_micro_batch
            with nullcontext() if sync else compat.without_sync(model):
                with self.probes.phase("forward", step):
                    loss = compute_loss(loss_fn, model, batch)
                with self.probes.phase("backward", step):
                    backward(share_of(loss, len(batches)))
            losses += _as_losses(loss)
        return losses

    def _after_backward(self, step: int) -> AfterBackwardDone:
        random = random_state(self.ctx.device) if self.recipe.after_backward is not None else None
        is_shared = self.setup.after_backward is None and self.recipe.after_backward is not None
        if is_shared and self.setup.scaler is not None and not self.is_unscaled:
            # The hook is the plain model's too, and so knows of no scale.
            for optimizer in self.optimization.optimizers:
                self.setup.scaler.unscale_(optimizer)
        ran = self._run_hook(self.setup.after_backward or self.recipe.after_backward, step)
        grads = self._unscaled_grads() if ran else None
        return AfterBackwardDone(
            step=step, random=random, grads=grads, recorded=self.probes.drain()
        )

    def _update(self, step: int) -> UpdateDone:
        random = random_state(self.ctx.device)
        skipped = False
        self.successors = []
        with self.probes.phase("optimizer", step):
            with self._watching_settings() as settings:
                if self.setup.step is None:
                    self.optimization.step()
                else:
                    skipped = self.setup.step(self.setup.model, self.optimization.as_given) is False
            self.optimization.schedule()
        return UpdateDone(
            step=step,
            random=random,
            params=self.reader.params(),
            optimizer=self._view_optimizers(settings),
            skipped=skipped,
            recorded=self.probes.drain(),
        )

    def _after_step(self, step: int) -> AfterStepDone:
        random = random_state(self.ctx.device) if self.recipe.after_step is not None else None
        is_last = step == len(self.work.batches) - 1
        ran = self._run_hook(self.setup.after_step or self.recipe.after_step, step)
        return AfterStepDone(
            step=step,
            random=random,
            params=self.reader.params() if ran else None,
            optimizer=self._view_optimizers({}) if ran and is_last else None,
            buffers=self.reader.buffers(),
            is_last=is_last,
            recorded=self.probes.drain(last=is_last),
        )

    def _run_hook(self, hook: Callable[..., Any] | None, step: int) -> bool:
        """Returns whether there was a hook to run."""
        if hook is None:
            return False
        optimizer = self.optimization.as_given
        scheduler = self.optimization.scheduler_as_given
        ctx = replace(self.ctx, step=step, optimizer=optimizer, scheduler=scheduler)
        with self.probes.phase("optimizer", step):
            call_with_context(hook, self.setup.model, ctx)
        return True

    @contextmanager
    def _watching_settings(self) -> Iterator[dict[int, OptimizerSettings]]:
        """Reads each optimizer's settings as it steps. The user's own step may set them first."""
        settings: dict[int, OptimizerSettings] = {}
        with ExitStack() as stack:
            if self.setup.step is not None:
                stack.enter_context(compat.before_any_step(partial(self._note_stepping, settings)))
            for given in self.optimization.optimizers:
                optimizer = unwrapped(given)
                if self.setup.step is None and optimizer is given:
                    settings.update(read_settings(optimizer))
                else:
                    stack.enter_context(
                        compat.before_step(optimizer, lambda o: settings.update(read_settings(o)))
                    )
            yield settings

    def _note_stepping(self, settings: dict[int, OptimizerSettings], optimizer: Any) -> None:
        """`Setup(step=...)` may step a new optimizer in the place of the one that it is given."""
        known = [*self.optimization.optimizers, *map(unwrapped, self.optimization.optimizers)]
        if optimizer not in known and unwrapped(optimizer) is optimizer:
            self.successors.append(optimizer)
            settings.update(read_settings(optimizer))

    def _view_optimizers(self, settings: Mapping[int, OptimizerSettings]) -> OptimizerView:
        states: dict[int, Mapping[str, Any]] = {}
        for optimizer in (*map(unwrapped, self.optimization.optimizers), *self.successors):
            for param in parameters_of(optimizer):
                state = getattr(optimizer, "state", {}).get(param)
                # Two optimizers may hold it, and only one of them keep state.
                states[id(param)] = states.get(id(param), {}) if state is None else state
        slots = {
            name: slot
            for name, slot in self.reader.slots().items()
            if slot.trained.numel() and (slot.flat is None or slot.flat.value.numel())
        }
        return OptimizerView(
            settings={
                n: settings[id(s.trained)] for n, s in slots.items() if id(s.trained) in settings
            },
            state={
                name: summarize_state(states[id(slot.trained)], slot)
                for name, slot in slots.items()
                if id(slot.trained) in states
            },
        )

    def _grad_scale(self) -> float:
        """The factor that the gradients carry right now."""
        scale = self.setup.grad_scale
        return 1.0 if scale is None or self.is_unscaled else float(scale())

    def _unscaled_grads(self) -> Shards | None:
        grads = self.reader.grads()
        scale = self._grad_scale()
        if grads is None or scale == 1:
            return grads
        return {name: unscaled(shard, scale) for name, shard in grads.items()}


def _as_losses(loss: Any) -> list[Loss]:
    if loss is None:
        return []
    if isinstance(loss, int | float):
        return [Loss((float(loss),), torch.float32)]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(
            "Setup(forward_backward=...) must return the mean loss of the rank's batch as a "
            f"scalar, or None; got {loss!r}."
        )
    if unfinished := compat.unfinished_reduction(loss):
        ranks, order = unfinished
        return [Loss((float(plain_data(loss)),), loss.dtype, partial_over=ranks, order=order)]
    shard = shard_of(loss)
    # The ranks' losses are averaged, so each term of a partial sum stands for all the terms.
    return [Loss((float(plain_data(loss)) * shard.weight * shard.terms,), loss.dtype)]
