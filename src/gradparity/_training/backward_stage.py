"""The `data` and `grad` stages, and the buffers that forward has changed.

[Note: Data]
Equal gradients prove equal data, however the rows were cut, padded or shared. So the rows decide
nothing while the gradients agree. Where those differ, the rows say whether the data is the cause.

Many programs draw their rows by rank, so that one process never has the same ones. If that is so
from the first update on, a replay of the reference is handed the inputs of the ranks' models.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._errors import CannotCheck
from gradparity._findings import Comparison, Finding
from gradparity._parity import health
from gradparity._parity.scorecard import Mismatch
from gradparity._shards.assemble import Gathered
from gradparity._shards.shard import Shard, Shards
from gradparity._tolerance.compare import MARGIN, Result, compare, eps, first_bound
from gradparity._tolerance.distance import gap, measure, norm
from gradparity._tolerance.noise import Noise, Perturbation, Replays, Tensors
from gradparity._tolerance.values import ValueTolerance
from gradparity._training.data import Rows, has_other_scalars, read_rows
from gradparity._training.events import Backward, BeforeUpdate, OwnBackward
from gradparity._training.models import whole
from gradparity._training.runs import Variant
from gradparity._training.state import ProgramCheck, RankState, data_layout, gather, mismatch

# Gradients that differ by this share of their norm need no replay to be told from rounding.
_GROSS = 0.3
_PURE_FACTOR = 20
# Clipping is measured on gradients that were rounded once before it and once after.
_CLIPPING_ROUNDINGS = 4
# These hold whatever the rows are. Any other error may come from labels that were not handed over.
_TELLING_CAUSES = ("scaled", "replicas_differ", "not_reduced", "missing", "non_finite")
_HANDED_OVER = "one process draws other rows, so the reference was given the ranks' inputs"
_ALIGN = (
    "The reference was given the inputs of the ranks' model, and still differs: perhaps labels or "
    "noise reach the loss outside the model. Let every rank make the whole batch from one seed and "
    "take its own part, or compute the loss inside the model"
)


@dataclass
class _Attempt:
    """The ranks' gradients before clipping, against those of one run of the reference."""

    check: ProgramCheck
    step: int
    actual: Gathered
    own: OwnBackward
    takes_inputs: bool
    _changed: dict[Perturbation, Tensors] = field(default_factory=dict)

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        own, ranks = _own_gradients(self.own.backward), self.actual.tensors()
        names = [name for name in self.own.backward.grads if name in own or name in ranks]
        return {n: own[n] if n in own else torch.zeros_like(ranks[n]) for n in names}

    @cached_property
    def results(self) -> list[Result]:
        declared, check = self.check.precision, self.check
        coarsest = max(map(eps, (self.own.coarsest, declared.compute, declared.reduce)))
        noise = Noise(self.expected, Replays(self._gradients, unit=check.unit))
        rule = ValueTolerance(noise, coarsest, check.tolerances(self.expected))
        return compare(self.actual, self.expected, rule)

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    @property
    def is_gross(self) -> bool:
        return not gap(self.actual.tensors(), self.expected) <= _GROSS

    def changed(self, perturbation: Perturbation) -> Tensors:
        """What a perturbed forward does to the buffers."""
        if perturbation not in self._changed:
            self._gradients(perturbation)
        return self._changed.get(perturbation, {})

    @cached_property
    def is_beyond_flips(self) -> bool:
        """Whether the largest gradient differs in a way that no flipped unit can explain."""
        largest = max(self.expected, key=lambda name: norm(self.expected[name]))
        full = self.actual.get(largest)
        if (
            full is None
            or not full.replicas
            or full.replicas[0].tensor.shape != self.expected[largest].shape
        ):
            return False
        distance = measure(full.replicas[0].tensor, self.expected[largest])
        is_scaled = abs(distance.offset) > _GROSS and distance.is_factor(_PURE_FACTOR)
        return bool(full.unequal_replicas) or is_scaled

    def _gradients(self, perturbation: Perturbation) -> Tensors:
        if abs(perturbation.strength) > 1 and self.is_beyond_flips:
            return self.expected  # The verdict stands, and each replay is a run of the program.
        own = self.check.replays.backward(Variant(perturbation, self.takes_inputs), self.check.unit)
        self._changed[perturbation] = whole(own.since_start)
        return _own_gradients(own.backward)


def check_backward(
    check: ProgramCheck, events: Sequence[BeforeUpdate], own: OwnBackward, before: RankState
) -> None:
    """`before` is the ranks' state as the optimizer is about to step."""
    step, backwards = events[0].step, [event.backward for event in events]
    clipping = _agreed_clipping(backwards)
    actual = gather(_unclipped(backwards, clipping))
    rows = read_rows([backward.calls for backward in backwards], own.backward.calls)
    _remember_rows(check, events, rows)
    attempt = _Attempt(check, step, actual, own, takes_inputs=False)
    is_unseen = _overflows(check, events, own)
    if not is_unseen:
        attempt = _with_the_ranks_data(attempt, events, rows)
        health.require_finite(check.card, step, attempt.expected)
        _check_gradients(attempt, events, rows, clipping)
        _check_clipping(attempt, clipping)
        _remark_on_rescaling(check, step, own)
    if not (is_unseen and check.hands_over):
        _check_changed(attempt, events, before)
    losses = [backward.loss for backward in backwards if backward.loss is not None]
    if losses and attempt.own.backward.loss is not None:
        check.card.losses.append(sum(losses) / len(losses))
        check.card.reference_losses.append(attempt.own.backward.loss)


# Data.


def _remember_rows(check: ProgramCheck, events: Sequence[BeforeUpdate], rows: Rows | None) -> None:
    if rows is None:
        return
    step = events[0].step
    earlier = check.history.add(step, rows)
    if earlier is not None and any(event.repeats_order for event in events):
        check.card.caveat(
            "repeated_data",
            "An epoch has the order of the one before, though its DistributedSampler shuffles. "
            "Call sampler.set_epoch(epoch) before each.",
        )
    if rows.agree:
        check.had_same_rows = True
        check.card.comparisons.append(Comparison("data", step, "rows", 0.0, 0.0, ""))


def _with_the_ranks_data(
    attempt: _Attempt, events: Sequence[BeforeUpdate], rows: Rows | None
) -> _Attempt:
    """The attempt to be judged. See [Note: Data]."""
    check, step = attempt.check, attempt.step
    if rows is None or rows.agree:
        if not check.hands_over:
            return attempt
    elif not check.hands_over and not attempt.is_gross and attempt.passed:
        return attempt
    else:
        _require_rows_of_their_own(check, step, rows)
    calls = [event.backward.calls or () for event in events]
    check.hands_over = True
    own = check.replays.backward(Variant(takes_inputs=True), check.unit)
    check.card.exempt("handed_over", "data", step, ["rows"], evidence=True, detail=_HANDED_OVER)
    check.card.caveat(
        "unseen_data",
        "One process draws other rows than the ranks, so it was given theirs. Rows that no rank "
        "reads, or that the ranks prepare wrongly, went unchecked.",
    )
    handed = _Attempt(check, step, attempt.actual, own, takes_inputs=True)
    if not handed.passed:
        _require_repeatable(handed, events)
        is_telling = all(finding.cause in _TELLING_CAUSES for finding in _findings(handed, events))
        if not is_telling or has_other_scalars(calls[0], own.backward.calls or ()):
            detail = f"the ranks read other rows than one process does. {_ALIGN}"
            raise mismatch("data", step, "rows", range(len(events)), "other_data", detail)
    return handed


def _require_rows_of_their_own(check: ProgramCheck, step: int, rows: Rows) -> None:
    """Raises unless the ranks may merely have drawn another batch of the right size."""
    ranks = range(len(rows.by_rank))
    if detail := rows.duplication():
        raise mismatch("data", step, "rows", ranks, "duplicated_data", detail)
    if detail := rows.other_size():
        raise mismatch("data", step, "rows", ranks, "other_data", detail)
    if check.had_same_rows and not check.hands_over:
        earlier = check.history.first_with(rows)
        again = f", and have those of update {earlier} again" if earlier not in (None, step) else ""
        raise mismatch("data", step, "rows", ranks, "other_data", rows.difference() + again)
    if detail := check.history.rereading():
        raise mismatch("data", step, "rows", ranks, "duplicated_data", detail)


# Gradients.


def _overflows(check: ProgramCheck, events: Sequence[BeforeUpdate], own: OwnBackward) -> bool:
    """Whether a `GradScaler` found gradients that cannot be compared."""
    step, card = events[0].step, check.card
    skipping = [rank for rank, event in enumerate(events) if event.overflowed]
    if skipping and len(skipping) < len(events):
        detail = "only these ranks' GradScaler skipped the update; FSDP1 needs ShardedGradScaler"
        raise mismatch("grad", step, "overflow", skipping, "replicas_differ", detail)
    card.note("The update was skipped at step {}.", [step] if skipping else [])
    names = own.backward.grads
    if card.exempt("overflow", "grad", step, names, evidence=bool(skipping) and own.overflowed):
        return True
    # In float16, a smaller batch has larger gradients for each row, and overflows at another scale.
    has_float16 = torch.float16 in (own.coarsest, check.precision.compute, check.precision.reduce)
    is_broken = [
        not math.isfinite(b.loss or 0.0) for b in (*(e.backward for e in events), own.backward)
    ]
    if skipping and (not has_float16 or any(is_broken[:-1]) > is_broken[-1]):
        detail = (
            "the ranks' gradients are not finite and the reference's are, which no scale explains"
        )
        raise mismatch("grad", step, "overflow", skipping, "non_finite", detail)
    detail = "the GradScaler found an overflow on one side only"
    kind, name = ("skipped_update", "skipped_steps") if skipping else ("unseen_gradients",) * 2
    if card.exempt(
        kind, "grad", step, names, evidence=bool(skipping) != own.overflowed, detail=detail
    ):
        card.caveat(name, f"At step {{}}, {detail}. Lower its init_scale.", [step])
        return True
    return False


def _check_gradients(
    attempt: _Attempt,
    events: Sequence[BeforeUpdate],
    rows: Rows | None,
    clipping: Sequence[Mapping[str, float]],
) -> None:
    check, step = attempt.check, attempt.step
    if not attempt.passed:
        _require_repeatable(attempt, events)
    check.card.score("grad", step, attempt.results)
    check.card.had_gradient |= {r.name for r in attempt.results if r.verdict.sharpness is not None}
    if attempt.passed:
        return
    findings = _findings(attempt, events)
    is_clipped = any(factor != 1 for own in clipping for factor in own.values())
    if is_clipped and all(finding.cause == "scaled" for finding in findings):
        sizes = (
            math.hypot(*map(norm, side.values()))
            for side in (attempt.actual.tensors(), attempt.expected)
        )
        detail = "before clipping, the norm is {:.4g} on the ranks and {:.4g} in the reference"
        first = findings[0]
        findings.insert(
            0, replace(first, name="grad_norm", detail=f"{detail.format(*sizes)}: {first.detail}")
        )
    if rows is None and any(event.backward.calls for event in events):
        check.card.note("The rows could not be compared, so other data may be the cause.")
    raise Mismatch(findings)


def _findings(attempt: _Attempt, events: Sequence[BeforeUpdate]) -> list[Finding]:
    calls = [len(backward.calls or ()) for backward in (events[0].backward, attempt.own.backward)]
    more_calls = calls[0] // calls[1] if calls[1] else 1
    evidence = Evidence(data_layout(len(events)), micro_batches=max(more_calls, 1))
    failed = [result for result in attempt.results if not result.passed]
    findings = diagnose("grad", attempt.step, failed, attempt.actual, attempt.expected, evidence)
    allowed = {result.name: result.verdict.allowed for result in failed}
    return [_if_not_reduced(finding, attempt, allowed[finding.name]) for finding in findings]


def _if_not_reduced(finding: Finding, attempt: _Attempt, allowed: float) -> Finding:
    """No rank's batch is replayed alone, but gradients that were never averaged still average."""
    if finding.cause != "replicas_differ":
        return finding
    replicas = attempt.actual[finding.name].replicas
    ranks = sum(len(replica.ranks) for replica in replicas)
    total = torch.stack([replica.tensor.double() * len(replica.ranks) for replica in replicas]).sum(
        0
    )
    errors = (measure(total / count, attempt.expected[finding.name]).error for count in (ranks, 1))
    if not min(errors) <= allowed * ranks:
        return finding
    detail = "each rank has a gradient of its own, and only their mean or sum is the reference's"
    return replace(finding, cause="not_reduced", detail=detail)


def _require_repeatable(attempt: _Attempt, events: Sequence[BeforeUpdate]) -> None:
    """Refuses a failure that random numbers in forward can account for."""
    if not attempt.own.backward.drew_numbers:
        return
    check = attempt.check
    other = check.replays.backward(Variant(takes_inputs=attempt.takes_inputs, reseeds=True), 0.0)
    if gap(_own_gradients(other.backward), attempt.expected) > MARGIN * check.unit:
        raise CannotCheck(
            "its forward draws random numbers other than dropout's, as stochastic depth and a VAE "
            "do, and one process cannot draw what the ranks draw. Turn that off for the check, or "
            "use check_parity, which replays each rank's numbers.",
            "unrepeatable_reference",
        )


# Clipping.


def _agreed_clipping(backwards: Sequence[Backward]) -> list[dict[str, float]]:
    """Each rank's factors. Those that differ only by how they were measured are made one."""
    agreed: list[dict[str, float]] = [{} for _ in backwards]
    for name in {name for backward in backwards for name in backward.clipping}:
        first = next(b.clipping[name] for b in backwards if name in b.clipping)
        for own, backward in zip(agreed, backwards, strict=True):
            factor, shard = backward.clipping.get(name, first), backward.grads.get(name)
            dtype = torch.float32 if shard is None or shard.data is None else shard.data.dtype
            is_same = math.isclose(factor, first, rel_tol=_CLIPPING_ROUNDINGS * eps(dtype))
            own[name] = first if is_same else factor
    return agreed


def _unclipped(
    backwards: Sequence[Backward], clipping: Sequence[Mapping[str, float]]
) -> list[Shards]:
    """Clipping would hide a wrong factor, which is the commonest fault of all."""
    divided: dict[tuple[int, float], Tensor] = {}  # Equal replicas arrive as one, and stay so.

    def undo(shard: Shard, factor: float) -> Shard:
        if shard.data is None or factor == 1:
            return shard
        if (key := (id(shard.data), factor)) not in divided:
            divided[key] = shard.data / factor
        return replace(shard, data=divided[key])

    return [
        {name: undo(shard, factors.get(name, 1)) for name, shard in backward.grads.items()}
        for backward, factors in zip(backwards, clipping, strict=True)
    ]


def _own_gradients(backward: Backward) -> dict[str, Tensor]:
    return whole(_unclipped([backward], [backward.clipping])[0])


def _check_clipping(attempt: _Attempt, clipping: Sequence[Mapping[str, float]]) -> None:
    """The gradients were right, so the factors may differ only by as much as their norms may."""
    own, expected = attempt.own.backward.clipping, attempt.expected
    groups: dict[float, list[Result]] = {}
    for result in attempt.results:
        groups.setdefault(own.get(result.name, 1.0), []).append(result)
    worst = Comparison("grad", attempt.step, "grad_norm", 0.0, 0.0, "")
    for wanted, results in groups.items():
        factors = [[rank.get(result.name, 1.0) for result in results] for rank in clipping]
        furthest = [max(each, key=lambda factor: abs(factor - wanted)) for each in factors]
        error = max(abs(factor / wanted - 1) for factor in furthest)
        tensors = [expected[result.name] for result in results]
        if not error or not (size := math.hypot(*map(norm, tensors))):
            continue
        dtype = max((tensor.dtype for tensor in tensors), key=eps)
        # torch sums a norm in the gradients' own precision, which for a large tensor is biased.
        summed = math.hypot(*(float(torch.linalg.vector_norm(tensor)) for tensor in tensors))
        allowed = math.hypot(*(result.verdict.allowed for result in results)) / size
        allowed += (
            first_bound(dtype) + _CLIPPING_ROUNDINGS * eps(dtype) + MARGIN * abs(summed / size - 1)
        )
        if error > allowed:
            raise _wrong_clipping(attempt.step, furthest, wanted, error, allowed)
        worst = max(worst, replace(worst, error=error, tolerance=allowed), key=lambda c: c.ratio)
    if own or any(clipping):
        attempt.check.card.comparisons.append(worst)


def _wrong_clipping(
    step: int, factors: Sequence[float], wanted: float, error: float, allowed: float
) -> Mismatch:
    listed = " and ".join(f"{factor:.4g}" for factor in dict.fromkeys(factors))
    detail = f"clipping multiplies by {listed} on the ranks, and by {wanted:.4g} in the reference"
    is_local = len(set(factors)) > 1
    finding = Finding(
        stage="grad",
        step=step,
        name="grad_norm",
        ranks=tuple(range(len(factors))),
        error=error,
        tolerance=allowed,
        cause="local_norm" if is_local else "scaled",
        factor=None if is_local else factors[0] / wanted,
        detail=detail,
    )
    return Mismatch([finding])


def _remark_on_rescaling(check: ProgramCheck, step: int, own: OwnBackward) -> None:
    """Dividing by a count or a loss scale hides nothing. Dividing by a norm does."""
    if not 0 < own.rescaled < math.inf:
        return
    dtypes = (shard.data.dtype for shard in own.backward.grads.values() if shard.data is not None)
    close = _CLIPPING_ROUNDINGS * max(map(eps, dtypes), default=0.0)
    factor = max(own.rescaled, 1 / own.rescaled)
    if not math.isclose(factor, round(factor), rel_tol=close):
        check.card.caveat(
            "unseen_gradients",
            "The program rescales its gradients by other means than torch's clip_grad_norm_, so a "
            "factor that is common to them all went unchecked.",
        )


# What forward has changed.


def _check_changed(attempt: _Attempt, events: Sequence[BeforeUpdate], before: RankState) -> None:
    check, step, card = attempt.check, attempt.step, attempt.check.card
    expected = {n: t for n, t in whole(attempt.own.since_start).items() if n in before}
    frozen = {name for event in events for name in event.frozen_norms}
    calls = {len(backward.calls or ()) for backward in (events[0].backward, attempt.own.backward)}
    counters = [
        n for n, t in expected.items() if not eps(t.dtype) and t.numel() == 1 and n not in frozen
    ]
    detail = "it may count forwards, of which the reference makes another number"
    if card.exempt("counter", "buffer", step, counters, evidence=len(calls) > 1, detail=detail):
        card.caveat(
            "depends_on_split",
            "The counter {} was not compared: the two sides make other numbers of forwards.",
            counters,
        )
        frozen |= set(counters)
    weights = attempt.own.facts
    for stage, is_weight in (("after_backward", True), ("buffer", False)):
        own = {n: t for n, t in expected.items() if (n in weights) == is_weight and n not in frozen}
        replays = Replays(lambda p, own=own: {**own, **attempt.changed(p)}, unit=check.unit)  # type: ignore[misc]
        check_values(check, stage, step, before.gathered(own), own, replays, len(events))


def check_values(
    check: ProgramCheck,
    stage: str,
    step: int,
    actual: Gathered,
    expected: Tensors,
    replays: Replays,
    world_size: int,
) -> None:
    rule = ValueTolerance(Noise(expected, replays), fixed=check.tolerances(expected))
    results = compare(actual, expected, rule)
    check.card.conclude(stage, step, results, actual, expected, Evidence(data_layout(world_size)))
    check.card.score(stage, step, results)
