"""The `buffer` stage: every rank's buffers at the end of the step.

A buffer is expected to be what the replay of the rank's own batch leaves. If it is not, all ranks
must have pooled it in one way: it is then the joined batch's, or the mean of the ranks'.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from gradparity._checker.backward_stage import Backward
from gradparity._checker.plan import Check, State, rewound
from gradparity._checker.pooling import pooled
from gradparity._diagnosis.failure import Mistake
from gradparity._diagnosis.trace import tracing
from gradparity._events import AfterStepDone
from gradparity._reference.passes import End
from gradparity._shards.assemble import Gathered, same_bits
from gradparity._tolerance.compare import MARGIN, compare, eps, first_bound, worst_of
from gradparity._tolerance.distance import measure
from gradparity._tolerance.noise import Noise, Perturbation, Replays, Tensors
from gradparity._tolerance.values import ValueTolerance

# Another reading is taken only if the ranks are this many times nearer to it.
_CLEARLY_NEARER = 3
# A module's output that differs by more than this depends on the other rows of its batch.
_OUTPUT_BOUND = 1e-3
_PROBE_SCALE = 10


def check_buffers(
    check: Check,
    state: State,
    backward: Backward,
    repeat_hooks: Callable[[], None],
    events: Sequence[AfterStepDone],
    was_broadcast: bool,
) -> None:
    """`repeat_hooks` runs the step's hooks once more, on the buffers that the reference holds."""
    card = check.card
    step = events[0].step
    by_rank = [event.buffers for event in events]
    buffers = _Buffers(check, state, backward, repeat_hooks, check.reference.plain.buffers())
    if not buffers.after_hooks:
        return
    dp_ranks = range(check.layout.dp_size)
    everyone = check.gathered(by_rank)
    held = [check.buffers_of(by_rank, dp_rank) for dp_rank in dp_ranks]
    expected = buffers.expected(held, was_broadcast)
    if check.reference.is_program:
        _keep_first_rank_only(check, buffers, step, everyone, expected)
        _leave_to_those_that_keep_them(everyone, held, expected)
    differing = [n for n in expected[0] if n in everyone and everyone[n].unequal_replicas]
    start = backward.replay.rank_starts[0].buffers
    differing = [name for name in differing if name in expected[-1]]
    constant = {
        n for n in differing if n in start and all(_is(e.get(n), start[n]) for e in expected)
    }
    varying = [name for name in differing if name not in constant]
    must_agree = check.replicated_buffers | _remark_on_differing(check, buffers, varying)
    rounds = [(dp_rank, must_agree) for dp_rank in dp_ranks]
    if constant:  # last, so that a rank whose own value is wrong is named alone
        rounds.append((0, must_agree | constant))
    by_dp_rank = []
    for dp_rank, shared in rounds:
        sources = {n: everyone if n in shared else held[dp_rank] for n in expected[dp_rank]}
        actual = {name: source[name] for name, source in sources.items() if name in source}
        noise = Noise(expected[dp_rank], buffers.replays(dp_rank, expected[dp_rank]))
        rule = ValueTolerance(noise, eps(check.plan.precision.compute), check.tolerances)
        results = compare(actual, expected[dp_rank], rule)
        evidence = check.evidence(mistakes=partial(buffers.mistakes, dp_rank))
        card.conclude("buffer", step, results, actual, expected[dp_rank], evidence)
        by_dp_rank.append(results)
    card.score("buffer", step, worst_of(*by_dp_rank))


def _keep_first_rank_only(
    check: Check,
    buffers: "_Buffers",
    step: int,
    everyone: Gathered,
    expected: Sequence[dict[str, Tensor]],
) -> None:
    """What a program does between two updates is seen once, from the first rank's buffers."""
    differing = {n for n in expected[0] if n in everyone and everyone[n].unequal_replicas}
    copies = sorted(differing & buffers.changed_by_hooks)
    # Only if there is something to copy from that rightly differs between the ranks.
    has_source = len(copies) < len(differing)
    if check.card.exempt("first_rank_only", "buffer", step, copies, evidence=has_source):
        for name, values in itertools.product(copies, expected[1:]):
            values.pop(name)


def _leave_to_those_that_keep_them(
    everyone: Gathered, by_dp_rank: Sequence[Gathered], expected: Sequence[dict[str, Tensor]]
) -> None:
    """A program may keep a module, such as an average, on rank 0 alone."""
    for actual, values in zip(by_dp_rank, expected, strict=True):
        for name in [name for name in values if name in everyone and name not in actual]:
            del values[name]


def _remark_on_differing(check: Check, buffers: "_Buffers", names: Sequence[str]) -> set[str]:
    """BatchNorm's statistics may differ between ranks, since training never reads them.

    Returns those that must not differ: a hook has set them, and they change the loss.
    """
    card = check.card
    by_hooks = [name for name in names if name in buffers.changed_by_hooks]
    if by_hooks and buffers.change_the_loss(by_hooks):
        return {name for name in by_hooks if buffers.change_the_loss([name])}
    is_asked = check.plan.reference.batch == "auto" and card.wants_caveat("depends_on_split")
    is_new = not card.differing_buffers.issuperset(names)
    card.differing_buffers.update(names)
    if is_asked and is_new and buffers.change_the_loss(names):
        card.caveat(
            "depends_on_split",
            "Each rank updates buffers that act on the loss from its own batch alone, among {}, "
            "where one process would use all the rows. Pool what they are updated with.",
            names,
        )
    card.note(
        "These buffers differ between ranks, as BatchNorm's rightly do: {}. Name those that must "
        "be equal in Options(replicated_buffers=...).",
        names,
    )
    return set()


@dataclass(frozen=True)
class _Buffers:
    """What the reference's buffers are after one step, by each reading of its batches."""

    check: Check
    state: State
    backward: Backward
    repeat_hooks: Callable[[], None]
    after_hooks: Tensors
    """Those of `backward.ends[0]`, after the hooks have run on them."""

    @cached_property
    def changed_by_hooks(self) -> set[str]:
        before = self.backward.ends[0].buffers
        return {
            n for n, t in self.after_hooks.items() if n not in before or not same_bits(t, before[n])
        }

    def expected(self, actual: Sequence[Gathered], was_broadcast: bool) -> list[dict[str, Tensor]]:
        """For each data rank, each buffer by the reading that all ranks are nearest to."""
        ends = self.backward.ends
        step = self.backward.replay.step
        finished = [self._finished(end) for end in ends]
        chosen = [dict(finished[dp_rank % len(ends)]) for dp_rank in range(len(actual))]
        errors = {name: _error(name, actual, chosen) for name in chosen[0]}
        if not (off := [n for n, e in errors.items() if e > first_bound(chosen[0][n].dtype)]):
            return chosen
        readings = {}
        for description, by_rank in self._other_readings(off, was_broadcast):
            for name in off:
                error = _error(name, actual, by_rank)
                if _CLEARLY_NEARER * error < errors[name]:
                    errors[name] = error
                    readings[name] = (description, by_rank)
        for name, (description, by_rank) in readings.items():
            detail = f"it is that of {description}"
            if self.check.card.exempt(
                "pooled_buffer", "buffer", step, [name], evidence=True, detail=detail
            ):
                for reading, values in zip(chosen, by_rank, strict=True):
                    reading[name] = values[name]
        return chosen

    def mistakes(self, dp_rank: int) -> Iterator[Mistake]:
        ends = self.backward.rank_ends
        if self.backward.replay.reading.is_joined:
            detail = "it is that of the rank's own batch, though forward takes the rows of all"
            yield Mistake("depends_on_split", detail, self._finished(ends[dp_rank % len(ends)]))

    def _other_readings(
        self, names: Collection[str], was_broadcast: bool
    ) -> Iterator[tuple[str, Sequence[Tensors]]]:
        backward = self.backward
        count = self.check.layout.dp_size
        apart = [self._finished(end) for end in backward.rank_ends]
        if backward.replay.reading.is_joined:
            mixed = self._of_modules_that_mix_rows(names)
            yield (
                "the rank's own batch",
                [{n: t for n, t in b.items() if n not in mixed} for b in apart],
            )
        for description, end in backward.pooled_ends():
            yield description, [self._finished(end)] * count
        if self.changed_by_hooks:
            yield (
                "the mean of the ranks'",
                [pooled(apart, lambda name, values: values.mean(0))] * count,
            )
        if was_broadcast:
            yield "the first rank's batch, which it broadcast", [apart[0]] * count

    def _of_modules_that_mix_rows(self, names: Collection[str]) -> set[str]:
        """Such as a synchronised norm, which computes something else on one rank's rows alone."""
        replay = self.backward.replay
        plain = self.check.reference.plain
        outputs = []
        with self._rewound():
            for start in (replay.rank_starts[0], replay.reading.starts[0]):
                with tracing(plain.model, plain.names) as trace:
                    self.check.reference.replayer.run([start], replay.arithmetic, backward=False)
                outputs.append({name: shard.data for name, shard in trace.outputs.items()})
        apart, joined = outputs
        owners = {name: name.rpartition(".")[0] for name in names}
        return {name for name, at in owners.items() if _differs(apart.get(at), joined.get(at))}

    def change_the_loss(self, names: Collection[str]) -> bool:
        """Gives them very different values, since a small change may flip no discrete choice."""
        replay = self.backward.replay
        replayer = self.check.reference.replayer
        start = replace(
            replay.rank_starts[0], micro_batches=replay.rank_starts[0].micro_batches[:1]
        )
        generator = torch.Generator().manual_seed(0)
        moved = dict(start.buffers)
        for name in names:
            if name in moved and moved[name].is_floating_point():
                noise = torch.rand(moved[name].shape, generator=generator, device="cpu").to(
                    moved[name]
                )
                moved[name] = moved[name] + _PROBE_SCALE * (1 + moved[name].abs()) * noise
        first = replayer.run([start], replay.arithmetic, backward=False).ends[0].loss
        try:
            probe = replace(start, buffers=moved)
            second = replayer.run([probe], replay.arithmetic, backward=False).ends[0].loss
        except (RuntimeError, ValueError, IndexError, AssertionError):  # so the model reads them
            return True
        return not math.isclose(first, second, rel_tol=first_bound(torch.float32))

    def replays(self, dp_rank: int, expected: Tensors) -> Replays:
        def moved_as(ends: Sequence[End]) -> Tensors:
            """What is expected, moved as far as this pass has moved the buffers."""
            index = dp_rank % len(ends)
            clean = self.backward.ends[index].buffers
            moved = ends[index].buffers
            return {
                name: value + (moved[name] * 1.0 - clean[name] * 1.0)
                if name in clean and moved[name].shape == clean[name].shape == value.shape
                else value
                for name, value in expected.items()
            }

        return Replays(
            perturbed=lambda perturbation: moved_as(self._perturbed_ends(perturbation)),
            modelled=lambda: map(moved_as, self._modelled_ends),
            unit=self.backward.replay.replays().unit,
        )

    @cached_property
    def _perturbed_ends(self) -> Callable[[Perturbation], Sequence[End]]:
        """All data ranks share each replay."""
        return cache(partial(_perturbed_ends, self.check, self.state, self.backward))

    @cached_property
    def _modelled_ends(self) -> list[list[End]]:
        with self._rewound():
            return [done.ends for done in self.backward.replay.modelled()]

    def _finished(self, end: End) -> Tensors:
        """The buffers that a pass leaves, after the step's hooks."""
        if end is self.backward.ends[0]:
            return self.after_hooks
        if not self.changed_by_hooks:
            return end.buffers
        reference = self.check.reference
        plain = self.check.reference.plain
        with reference.aside(), plain.keeping_grads(), self._rewound():
            plain.load_buffers(end.buffers)
            plain.load_attributes(end.attributes)
            self.repeat_hooks()
            return plain.buffers()

    def _rewound(self) -> AbstractContextManager[None]:
        return rewound(self.check, self.state)


def _perturbed_ends(
    check: Check, state: State, backward: Backward, perturbation: Perturbation
) -> list[End]:
    with rewound(check, state):
        return backward.replay.perturbed(perturbation).ends


def _is(tensor: Tensor | None, other: Tensor) -> bool:
    return tensor is not None and same_bits(tensor, other.to(tensor.device))


def _error(name: str, actual: Sequence[Gathered], expected: Sequence[Tensors]) -> float:
    """The worst over the data ranks, relative to the buffer's size."""
    worst = 0.0
    for ranks, values in zip(actual, expected, strict=True):
        replicas = ranks[name].replicas if name in ranks else ()
        if not replicas or name not in values or replicas[0].tensor.shape != values[name].shape:
            return math.inf
        if values[name].numel() and not same_bits(
            replicas[0].tensor.to(values[name].device), values[name]
        ):
            distance = measure(replicas[0].tensor, values[name])
            worst = max(worst, distance.error / (distance.size or 1.0))
    return worst


def _differs(apart: Tensor | None, joined: Tensor | None) -> bool:
    """Whether the first rank's rows come out otherwise when the other ranks' follow them."""
    if apart is None or joined is None or not apart.dim() or not apart.numel():
        return False
    if joined[: len(apart)].shape != apart.shape:
        return False
    distance = measure(apart, joined[: len(apart)])
    return distance.error > max(_OUTPUT_BOUND, MARGIN * eps(apart.dtype)) * distance.size
