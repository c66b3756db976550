"""Which batch the reference takes: each rank's own, or all of them joined.

[Note: Readings]
Most losses give the same gradients however a batch is cut. Then the replay of each rank's batch is
the only reading, and the sharpest. Where the cut matters, as with unequal token counts or a
contrastive loss, the ranks may rightly match the joined batch instead. Whether it matters is asked
of the reference alone, so that the joined batch's rounding cannot excuse a fault elsewhere.

The question is asked with dropout off and BatchNorm frozen, and in fp32. With dropout on, the
joined batch would draw other masks. So there each micro-batch is replayed with its own masks, and
its loss is given the weight that it has in the joined batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from gradparity._batches.batches import Join
from gradparity._checker.replay import Reading, StepReplay
from gradparity._checker.scorecard import mismatch
from gradparity._reference import compat
from gradparity._reference.arithmetic import Arithmetic, rounding_unit
from gradparity._reference.built import BuiltReference
from gradparity._reference.passes import BatchReplayer, Pass, Replayer, Start
from gradparity._reference.recipe import unweighted_loss
from gradparity._shards.names import join as join_names
from gradparity._tolerance.compare import eps, first_bound
from gradparity._tolerance.distance import fingerprint, gap, is_finite
from gradparity._tolerance.noise import Perturbation

# One process may differ from the mean of its parts by this much with no noise measured.
LEAST_GAP = 1e-4
# A gap must be this many times the noise. It is measured once, with a perturbation that is strong
# enough to flip the units that another batch size flips.
GAP_MARGIN = 4
FP32_STRENGTH = 64
_FLOAT8_UNIT = 2**-5


def forced_reading(replay: StepReplay, batch: str, question: "SplitQuestion") -> Reading:
    """The reading that `Reference(batch=...)` asks for."""
    if question.per_rank.drew_numbers:
        raise ValueError(
            f'Reference(batch="{batch}") cannot be used with active dropout or other random '
            "layers, since the joined batch draws other numbers. Set the dropout to 0, or use "
            'batch="auto".'
        )
    join = question.join
    if join is None or (batch == "across_ranks" and not join.across):
        raise unjoinable(batch, question.obstacle)
    return joined_readings(replay.rank_starts[0], join)[0 if batch == "global" else -1]


def joined_only(replay: StepReplay) -> StepReplay | None:
    """With the reading that `Reference(batch=...)` forces in the place of each rank's batch."""
    plan = replay.check.plan
    joins = plan.feed.steps[replay.step].joins
    if plan.reference.batch not in ("global", "across_ranks") or not joins:
        return None
    readings = joined_readings(replay.rank_starts[0], joins[0])
    reading = readings[0 if plan.reference.batch == "global" else -1]
    starts = [*reading.starts] * len(replay.rank_starts)
    return replace(replay, rank_starts=starts, reading=replace(replay.reading, starts=starts))


def require_synchronised_norms(replay: StepReplay, done: Pass) -> None:
    """In one process `SyncBatchNorm` is a plain one, so each rank's batch apart would pass."""
    check = replay.check
    plain = check.reference.plain
    is_apart = len(replay.reading.starts) > 1 and check.plan.reference.batch == "auto"
    start = replay.rank_starts[0]
    for module, attributes in zip(plain.modules(), start.attributes, strict=True):
        if not (is_apart and isinstance(module, nn.SyncBatchNorm) and attributes["training"]):
            continue
        name = plain.module_names[module]
        count = join_names(name, "num_batches_tracked")
        has_counted = count in start.buffers and done.ends[0].buffers[count] > start.buffers[count]
        if has_counted or join_names(name, "weight") in done.grads:
            detail = (
                "it is a SyncBatchNorm in the plain model, but each rank normalises by its own "
                "batch alone"
            )
            ranks = range(check.layout.world_size)
            check.card.fail(mismatch("grad", replay.step, name, ranks, "depends_on_split", detail))


def unjoinable(batch: str, obstacle: str) -> ValueError:
    return ValueError(
        f'Reference(batch="{batch}") needs the joined batch, but the ranks\' batches do not line '
        f"up: {obstacle}. Pad them to one shape, or pass inputs as global batches."
    )


def joined_readings(first: Start, join: Join) -> list[Reading]:
    """The whole batch and, if that differs, the ranks joined within each micro-batch."""
    cuts = {"the joined batch": [join.whole]}
    if len(join.across) > 1:
        cuts["each micro-batch joined across the ranks"] = list(join.across)
    return [
        Reading(
            description,
            [replace(first, micro_batches=batches, follows={})],
            is_joined=True,
            is_one_batch=len(batches) == 1,
        )
        for description, batches in cuts.items()
    ]


@dataclass(frozen=True)
class SplitQuestion:
    """Whether one process would get other gradients than the mean over one step's batches."""

    replay: StepReplay
    per_rank: Pass
    other_replayer: Replayer | None = None
    """One with another loss than the check's."""
    out_of_memory: list[str] = field(default_factory=list)
    """The errors of the passes that did not fit."""

    @property
    def obstacle(self) -> str:
        batches = self.replay.check.plan.feed.steps[self.replay.step]
        return batches.obstacle or "no way of joining them leaves each rank's result as it is"

    @cached_property
    def join(self) -> Join | None:
        """The first way of joining the batches that the model takes, and that changes no part."""
        joins = self.replay.check.plan.feed.steps[self.replay.step].joins
        if len(joins) == 1 and not joins[0].padded:
            return joins[0]
        return next(filter(self._is_sound, joins), None)

    @cached_property
    def gap(self) -> float | None:
        """The relative difference: 0 if it is rounding, and `None` if it cannot be asked."""
        if sum(len(start.micro_batches) for start in self.replay.rank_starts) == 1:
            return 0.0
        if self._frozen is None or self.join is None:
            return None
        whole = joined_readings(self._frozen[0], self.join)[0].starts
        # Early on, all rows have nearly the same loss, so the first step asks the gradients.
        if self.replay.step > 0 and self._has_same_loss(whole):
            return 0.0
        joined = self._run(whole)
        found = None if joined is None else self._gap(joined, self._split)
        reference = self.replay.check.reference
        assert isinstance(reference, BuiltReference)
        if found and reference.recipe.loss_fn is None and self.other_replayer is None:
            # The gap may be our own loss's, as on an LSTM's last state, whose dim 0 is the layer.
            replayer = BatchReplayer(reference.plain, unweighted_loss)
            unweighted = replace(self, other_replayer=replayer).gap
            if not unweighted:
                return unweighted
        return found

    @property
    def why_not(self) -> str:
        """Why `gap` is `None`."""
        if self._frozen is None:
            return "the pass draws random numbers even in eval mode"
        if self.out_of_memory:
            return "the joined batch does not fit into memory"
        if self.join is None:
            return f"the ranks' batches cannot be joined: {self.obstacle}"
        return "the plain model does not run on the joined batch"

    def is_same_across(self) -> bool:
        """Whether joining the ranks alone gives what joining the micro-batches too gives."""
        assert self._frozen is not None and self.join is not None
        whole, *_, across = (
            self._run(r.starts) for r in joined_readings(self._frozen[0], self.join)
        )
        return whole is not None and across is not None and self._gap(across, whole) == 0

    def may_have_other_readings(self) -> bool:
        return self.gap != 0 or self._has_batch_norm

    def other_readings(self) -> Iterator[Reading]:
        """Those that the ranks may rightly match in place of the replay of each batch."""
        if self.join is None:
            return
        draws = self.per_rank.drew_numbers
        if not draws:
            yield from joined_readings(self.replay.rank_starts[0], self.join)
        if self.gap and self._frozen is not None and (draws or self._has_batch_norm):
            for reading in joined_readings(self._frozen[0], self.join):
                yield from self._as_weights(reading, self._frozen, self.gap)

    def _as_weights(
        self, joined: Reading, frozen: Sequence[Start], gap: float
    ) -> Iterator[Reading]:
        """Each batch apart, with weights that give `joined`'s gradients, if there are any."""
        parts = [replace(s, micro_batches=[batch]) for s in frozen for batch in s.micro_batches]
        runs = (self._run(starts) for starts in (joined.starts, *([part] for part in parts)))
        prints = [self._fingerprint(done) for done in runs if done is not None]
        if len(prints) <= len(parts) or not prints[0].isfinite().all():
            return
        target = prints[0]
        basis = torch.stack(prints[1:], 1)
        counts = basis.isfinite().all(0) & basis.any(0)
        basis = basis.nan_to_num(0.0, 0.0, 0.0) * counts
        shares = torch.linalg.pinv(basis) @ target * counts
        residual = float((basis @ shares - target).norm() / target.norm())
        if residual < min(gap, 1) / GAP_MARGIN:
            weights = (shares * len(parts)).view(len(frozen), -1).tolist()
            pairs = zip(self.replay.rank_starts, weights, strict=True)
            starts = [replace(start, weights=row) for start, row in pairs]
            description = f"each rank's batch, weighted as in {joined.description}"
            yield Reading(
                description, starts, is_joined=True, is_one_batch=joined.is_one_batch, unit=residual
            )

    def _fingerprint(self, done: Pass) -> Tensor:
        values = self.replay.check.reference.plain.values()
        trained = (name for name in values if name in self.per_rank.grads)
        grads = (done.grads[n] if n in done.grads else torch.zeros_like(values[n]) for n in trained)
        return torch.cat([fingerprint(grad) for grad in grads] or [torch.zeros(1).double()])

    def _is_sound(self, join: Join) -> bool:
        starts = self._frozen or self.replay.rank_starts
        if join.padded:
            pairs = zip(starts, join.padded, strict=True)
            padded = self._run(
                [replace(start, micro_batches=batch.micro) for start, batch in pairs]
            )
            if self._frozen is None or padded is None or self._gap(padded, self._split) != 0:
                return False
        return self._run(joined_readings(starts[0], join)[0].starts, backward=False) is not None

    def _has_same_loss(self, whole: Sequence[Start]) -> bool:
        apart = _mean_loss(self.per_rank) if self._is_reusable else self._loss(self._frozen or ())
        return math.isclose(apart, self._loss(whole), rel_tol=first_bound(torch.float32) / 4)

    def _loss(self, starts: Sequence[Start]) -> float:
        """NaN if it cannot be had."""
        arithmetic = self._arithmetic  # It may run a pass of its own.
        # No backward follows, and the joined batch's activations would be the check's peak.
        with saved_tensors_hooks(lambda tensor: None, _refuse_backward):
            done = self._run(starts, backward=False, arithmetic=arithmetic)
        return math.nan if done is None else _mean_loss(done)

    def _gap(self, other: Pass, base: Pass | None) -> float | None:
        if base is None or not math.isfinite(other.ends[0].loss):
            return None
        found = gap(other.grads, base.grads)
        if found <= LEAST_GAP:
            return 0.0
        return 0.0 if math.isfinite(found) and found <= GAP_MARGIN * self._noise else found

    @cached_property
    def _noise(self) -> float:
        # What loss_fn or Reference(wrapper=...) rounds stays rounded, whatever we cast.
        unit = FP32_STRENGTH * eps(torch.float32)
        if self._arithmetic.param_dtype != torch.float32:
            unit = max(unit, rounding_unit(self.replay.reference_dtype))
        if self._has_float8_layers:
            unit = _FLOAT8_UNIT
        arithmetic = replace(self._arithmetic, perturbation=Perturbation(0, 1), unit=unit)
        moved = self._run(self._frozen or (), arithmetic=arithmetic)
        if moved is None or self._split is None:
            return math.inf
        return gap(moved.grads, self._split.grads)

    @cached_property
    def _split(self) -> Pass | None:
        return self.per_rank if self._is_reusable else self._run(self._frozen or ())

    @property
    def _is_reusable(self) -> bool:
        """Whether the replay of each rank's batch is the split side of the question."""
        is_frozen = not self.per_rank.drew_numbers and not self._has_batch_norm
        is_same = self._arithmetic == self.replay.arithmetic and self.other_replayer is None
        return is_frozen and is_same and self._grad_scale == self.replay.rank_starts[0].grad_scale

    @cached_property
    def _grad_scale(self) -> float:
        """The ranks', which keeps float16 from underflowing, unless it has overflowed."""
        scale = self.replay.rank_starts[0].grad_scale
        return scale if scale == 1 or all(map(is_finite, self.per_rank.grads.values())) else 1.0

    @cached_property
    def _frozen(self) -> list[Start] | None:
        """Each rank's start with BatchNorm frozen and no random layer active, if possible."""
        starts = [self._freeze(start, all_modules=False) for start in self.replay.rank_starts]
        if not self.per_rank.drew_numbers or self._draws_nothing(starts):
            return starts
        starts = [self._freeze(start, all_modules=True) for start in self.replay.rank_starts]
        return starts if self._draws_nothing(starts) else None

    def _draws_nothing(self, starts: Sequence[Start]) -> bool:
        first = replace(starts[0], micro_batches=starts[0].micro_batches[:1])
        done = self._run([first], backward=False)
        return done is not None and not done.drew_numbers

    def _freeze(self, start: Start, all_modules: bool) -> Start:
        plain = self.replay.check.reference.plain
        # One process has one set of buffers, where BatchNorm gives each rank its own.
        attributes = []
        buffers = dict(self.replay.rank_starts[0].buffers)
        for module, saved in zip(plain.modules(), start.attributes, strict=True):
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward for it in eval mode
                saved = saved | {"dropout": 0.0}
            elif all_modules or isinstance(module, compat.BatchNorm | compat.Dropout):
                saved = saved | {"training": False}
            attributes.append(saved)
            if isinstance(module, compat.BatchNorm) and not module.track_running_stats:
                name = plain.module_names[module]
                ones = torch.ones(module.num_features)
                buffers[join_names(name, "running_mean")] = 0 * ones
                buffers[join_names(name, "running_var")] = ones
        return replace(start, attributes=attributes, buffers=buffers, grad_scale=self._grad_scale)

    @cached_property
    def _has_batch_norm(self) -> bool:
        modules = self.replay.check.reference.plain.modules()
        return any(
            isinstance(module, compat.BatchNorm)
            and (saved["training"] or not module.track_running_stats)
            for module, saved in zip(modules, self.replay.rank_starts[0].attributes, strict=True)
        )

    @property
    def _has_float8_layers(self) -> bool:
        modules = self.replay.check.reference.plain.modules()
        return any("float8" in type(module).__name__.lower() for module in modules)

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        """As fine as the model allows, so that rounding hides no small imbalance."""
        usual = self.replay.arithmetic
        reference = self.replay.check.reference
        fine = Arithmetic(tf32=False if reference.device.type == "cuda" else None)
        is_low = any(eps(p.dtype) > eps(torch.float32) for p in reference.plain.params.values())
        if not is_low and usual.param_dtype is None:
            return fine
        first = self.replay.rank_starts[0]
        fine = replace(fine, param_dtype=torch.float32)
        try:
            starts = [replace(first, micro_batches=first.micro_batches[:1])]
            reference.replayer.run(starts, fine, backward=False)
        except Exception:  # it casts some tensors itself
            return usual
        return fine

    def _run(
        self, starts: Sequence[Start], backward: bool = True, arithmetic: Arithmetic | None = None
    ) -> Pass | None:
        replayer = self.other_replayer or self.replay.check.reference.replayer
        try:
            return replayer.run(starts, arithmetic or self._arithmetic, backward=backward)
        except (torch.OutOfMemoryError, MemoryError) as error:
            self.out_of_memory.append(str(error).partition("\n")[0])
            return None
        except Exception:  # a fixed batch size, or a wrong guess at padding
            return None


def _mean_loss(done: Pass) -> float:
    return sum(end.loss for end in done.ends) / len(done.ends)


def _refuse_backward(saved: None) -> Tensor:
    """A loss that takes gradients itself, as a gradient penalty does, then gets a whole pass."""
    raise RuntimeError("This pass has kept nothing for backward.")
