"""The distributed side: the programs that run on each rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from gradparity._mesh import Context
from gradparity._options import Options, Setup
from gradparity._parity.batches import RankBatch, fresh_copy
from gradparity._parity.compat import has_unscaled
from gradparity._randomness import derive_seed, random_state, seed_all
from gradparity._record.probes import RankProbes
from gradparity._shards import compat
from gradparity._shards.names import Names
from gradparity._shards.pieces import piece_of
from gradparity._shards.reader import ModelReader
from gradparity._shards.snapshot import Loss, Pieces, SetupFacts, Snapshot
from gradparity._train import step as shared
from gradparity._train.losses import share_of
from gradparity._train.sync import without_sync
from gradparity._train.tracing import tracing


@dataclass(frozen=True)
class RankWork:
    batches: Sequence[RankBatch]
    options: Options
    probes: tuple[str, ...] = ()


def train(ctx: Context, arguments: Mapping[str, Any], work: RankWork, emit: Any) -> None:
    """Yields a snapshot after set-up, then four for each step."""
    with RankProbes(work.probes, ctx.device) as probes:
        rank = _Rank(ctx, shared.Recipe(**arguments), work, probes)
        emit(rank.after_setup())
        for step in range(len(work.batches)):
            for snapshot in rank.step(step):
                emit(snapshot)
                del snapshot


def trace(ctx: Context, arguments: Mapping[str, Any], work: RankWork, emit: Any) -> None:
    """Trains as before, yielding `None` for each step but the last, whose pass it traces."""
    with RankProbes((), ctx.device) as probes:
        rank = _Rank(ctx, shared.Recipe(**arguments), work, probes)
        last = len(work.batches) - 1
        for step in range(last):
            for _ in rank.step(step):
                pass
            emit(None)
        with tracing(rank.setup.model, rank.names) as traced:
            rank.backward(last)
        emit(traced)


class _Rank:
    def __init__(
        self, ctx: Context, recipe: shared.Recipe, work: RankWork, probes: RankProbes
    ) -> None:
        self._ctx, self._recipe, self._work, self._probes = ctx, recipe, work, probes
        self._graphs_before = compat.compiled_graphs()
        with probes.phase("setup", None):
            self._set_up()
        self._reader = ModelReader(self.setup, self.names)
        probes.watch(self.setup.model, self.names)

    def _set_up(self) -> None:
        ctx, options = self._ctx, self._work.options
        apart = options.init == "per_rank" and ctx.rank > 0
        seed = derive_seed(options.seed, "init", ctx.rank) if apart else options.seed
        model = shared.build_model(self._recipe, seed, ctx.device, options.move_model)
        self.names = Names(model)
        # The only seeding of the run: from here on, the user's own seeding faults show.
        seed_all(derive_seed(options.seed, "run", ctx.dp_rank), ctx.device)
        self.setup = shared.as_setup(
            shared.call_with_context(self._recipe.dist_wrapper, model, ctx), model
        )
        self.names.adopt(self.setup.model, self.setup.rename)
        own = self.setup.optimizer
        if own is None or (callable(own) and (isinstance(own, type) or not hasattr(own, "step"))):
            factory = own or self._recipe.optim
            self._optimization = shared.make_optimization(factory, self.setup.model, model)
        else:
            self._optimization = shared.as_optimization(own, "Setup(optimizer=...)")

    def after_setup(self) -> Snapshot:
        given = {f.name for f in fields(Setup) if getattr(self.setup, f.name) not in (None, False)}
        facts = SetupFacts(self._reader.facts(self._optimization.held()), frozenset(given))
        return self._snapshot(self._reader.params(), buffers=self._reader.buffers(), setup=facts)

    def step(self, step: int) -> Iterator[Snapshot]:
        yield self.backward(step)
        yield self._after_backward(step)
        yield self._update(step)
        yield self._after_step(step)
        self._optimization.clear_grads(self._reader.trained(), self._work.options.set_to_none)

    def backward(self, step: int) -> Snapshot:
        random, batch = random_state(self._ctx.device), self._work.batches[step]
        loss: Loss | None
        if self.setup.forward_backward is None:
            loss = self._accumulate(step, batch.micro)
        else:
            whole = fresh_copy(batch.whole, self._ctx.device)
            with self._probes.phase("forward_backward", step):
                loss = _read_loss(self.setup.forward_backward(self.setup.model, whole))
        scale = self._grad_scale()
        return self._snapshot(
            _unscaled(self._reader.grads(), scale),
            random=random,
            loss=loss,
            grad_scale=scale,
            compiled=compat.compiled_graphs() > self._graphs_before,
            broadcasts_buffers=compat.broadcasts_buffers(self.setup.model),
        )

    def _accumulate(self, step: int, batches: Sequence[Any]) -> Loss:
        model, loss_fn = self.setup.model, self.setup.loss_fn or self._recipe.loss_fn
        backward, losses = self.setup.backward or Tensor.backward, []
        for number, batch in enumerate(batches, 1):
            batch = fresh_copy(batch, self._ctx.device)
            sync = number == len(batches) or self._work.options.sync_each_micro_batch
            with nullcontext() if sync else without_sync(model):
                with self._probes.phase("forward", step):
                    loss = shared.compute_loss(loss_fn, model, batch)
                with self._probes.phase("backward", step):
                    backward(share_of(loss, len(batches)))
            losses.append(_tensor_loss(loss))
        return Loss(sum(loss.value for loss in losses) / len(losses), losses[0].dtype)

    def _after_backward(self, step: int) -> Snapshot:
        random = random_state(self._ctx.device)
        if not self._run_hook(self.setup.after_backward or self._recipe.after_backward, step):
            return self._snapshot(random=random)
        return self._snapshot(_unscaled(self._reader.grads(), self._grad_scale()), random=random)

    def _update(self, step: int) -> Snapshot:
        random, optimizer = random_state(self._ctx.device), self._optimization.optimizer
        with self._probes.phase("optimizer", step):
            own_step = self.setup.step
            outcome = own_step(self.setup.model, optimizer) if own_step else optimizer.step()
            self._optimization.schedule()
        return self._snapshot(self._reader.params(), random=random, skipped=outcome is False)

    def _after_step(self, step: int) -> Snapshot:
        random = random_state(self._ctx.device)
        ran = self._run_hook(self.setup.after_step or self._recipe.after_step, step)
        return self._snapshot(
            self._reader.params() if ran else None,
            last=step == len(self._work.batches) - 1,
            random=random,
            buffers=self._reader.buffers(),
        )

    def _run_hook(self, hook: Callable[..., Any] | None, step: int) -> bool:
        if hook is not None:
            ctx = replace(self._ctx, step=step, optimizer=self._optimization.optimizer)
            with self._probes.phase("optimizer", step):
                shared.call_with_context(hook, self.setup.model, ctx)
        return hook is not None

    def _grad_scale(self) -> float:
        """The factor that the gradients carry right now."""
        scale = self.setup.grad_scale
        return 1.0 if scale is None or has_unscaled(scale) else float(scale())

    def _snapshot(
        self, tensors: Pieces | None = None, last: bool = False, **facts: Any
    ) -> Snapshot:
        return Snapshot(self._probes.drain(last=last), tensors, **facts)


def _read_loss(loss: Any) -> Loss | None:
    if isinstance(loss, int | float):
        return Loss(float(loss), torch.float32)
    if loss is not None and (not isinstance(loss, Tensor) or loss.numel() != 1):
        raise TypeError(
            "Setup(forward_backward=...) must return the mean loss of the rank's batch as a "
            f"scalar, or None; got {loss!r}."
        )
    return None if loss is None else _tensor_loss(loss)


def _tensor_loss(loss: Tensor) -> Loss:
    piece = piece_of(loss)
    assert piece.data is not None
    # The ranks' losses are averaged, so each term of a partial sum stands for all the terms.
    return Loss(float(piece.data) * piece.weight * piece.terms, loss.dtype)


def _unscaled(grads: Pieces | None, scale: float) -> Pieces | None:
    if grads is None or scale == 1:
        return grads
    return {
        name: piece if piece.data is None else replace(piece, data=piece.data / scale)
        for name, piece in grads.items()
    }
