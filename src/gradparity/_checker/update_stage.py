"""The `update` stage: the optimizer's step, its settings and its state."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradparity._checker.coarse_storage import (
    RoundedAway,
    lost_master_weights,
    with_quantized_state_explained,
)
from gradparity._checker.scorecard import Mismatch, Scorecard
from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._diagnosis.optimizers import with_optimizer_causes
from gradparity._events import OptimizerView
from gradparity._findings import Finding
from gradparity._mesh import Layout
from gradparity._randomness import RandomState, derive_seed, drew_numbers, random_state, seed_all
from gradparity._reference.arithmetic import cast_params, restoring, rounding_unit
from gradparity._reference.model import OptimizerState, ReferenceModel
from gradparity._shards.assemble import Gathered, same_bits
from gradparity._shards.compat import is_quantized
from gradparity._shards.quantized import widest_gaps
from gradparity._tolerance.compare import Result, Rule, Verdict, compare, eps, worst_of
from gradparity._tolerance.distance import is_finite
from gradparity._tolerance.noise import Perturbation, Tensors
from gradparity._tolerance.optimizers import (
    Difference,
    OptimizerSettings,
    States,
    StateTolerance,
    settings_differences,
)
from gradparity._tolerance.quantized import QuantizedTolerance
from gradparity._tolerance.updates import UpdateReplays, UpdateTolerance

Differences = list[tuple[int, str, Difference]]
"""Each with its rank and its parameter."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """One update of the ranks, and what the reference needs in order to make it too."""

    step: int
    before: Gathered
    after: Gathered
    views: Sequence[OptimizerView]
    """By rank."""
    random: RandomState
    load_grads: Callable[[int, Perturbation | None, float], None]
    """Gives the reference one replica's final gradients, perturbed by that unit or more."""
    skipped: bool = False
    saw_grads: bool = True
    written: Tensors = field(default_factory=dict)
    """The parameters that forward has written to since `before`."""


@dataclass(kw_only=True)
class UpdateCheck:
    """Serves one check. It remembers how well each parameter's updates could be seen."""

    stepper: ReferenceModel
    card: Scorecard
    layout: Layout
    declared: torch.dtype | None = None
    """`Precision.optimizer`."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    has_own_step: bool = False
    has_moved: bool = False
    """Whether the reference's optimizer has ever changed a parameter."""
    _state: StateTolerance = field(default_factory=StateTolerance)
    _rounded_away: RoundedAway = field(default_factory=RoundedAway)
    _noise: dict[str, float] = field(default_factory=dict)
    _sharp: set[str] = field(default_factory=set)
    """The parameters for which a lost update would have shown, at some step."""
    _comparable: set[str] = field(default_factory=set)
    """Those that the ranks have stepped with the reference's algorithm."""

    def check(self, update: Update, model_ranks: Sequence[int] = (0,)) -> None:
        """Steps the reference, which must hold `before`, and leaves it with the ranks' result."""
        stepper = self.stepper
        by_replica = []
        if update.skipped and len(stepper.optimization.optimizers) > 1:
            update = _skipped_in_part(stepper, update)
        settings = stepper.settings()
        for view in update.views:
            self._comparable.update(
                name
                for name, on_rank in view.settings.items()
                if name in settings and on_rank.is_same_algorithm(settings[name])
            )
        for model_rank in model_ranks:
            with stepper.as_replica(model_rank):
                by_replica.append(
                    self._check_replica(update, settings, model_rank, len(model_ranks) > 1)
                )
        results = worst_of(*reversed(by_replica))
        if self.declared is None and not update.skipped:
            optimizers = stepper.optimization.optimizers
            lost = lost_master_weights(stepper.plain.params, optimizers, update.views, update.step)
            self.card.fail(Mismatch(lost))
        self.card.score("update", update.step, results)
        self._note_how_sharp(update, settings, results)
        inexact = {result.name for result in results if not result.verdict.is_exact}
        stepper.plain.load_params(update.after.tensors(), inexact)

    def check_state(self, step: int, views: Sequence[OptimizerView]) -> None:
        """For the end of the last step, after the hooks."""
        ranks = [
            r for r in range(len(views)) if not self.card.has_drift or not self.layout.model_rank(r)
        ]
        if differences := self._state_differences(step, views, ranks, None):
            self.card.fail(Mismatch(with_optimizer_causes([], differences, step)))

    def remark_on_blunt_updates(self, are_weights_coarser: bool) -> None:
        self._rounded_away.remark(self.card)
        trained = [name for name in self.stepper.settings() if name in self.card.had_gradient]
        blunt = [name for name in trained if name not in self._sharp]
        # A lost update also shows in the optimizer's state, where that is compared.
        is_unseen = are_weights_coarser or any(name not in self._comparable for name in blunt)
        is_unseen |= any(is_quantized(self.stepper.plain.params[name]) for name in blunt)
        if is_unseen or 2 * len(blunt) > len(trained):
            self.card.caveat(
                "blunt_update",
                "The updates of {} were so small for their dtype, or so random, that a lost one "
                "would not have shown. Raise the learning rate, or keep fp32 master weights.",
                blunt,
            )

    def _check_replica(
        self,
        update: Update,
        settings: Mapping[str, OptimizerSettings],
        model_rank: int,
        has_drift: bool,
    ) -> list[Result]:
        stepper = self.stepper
        plain = self.stepper.plain
        before = update.before.seen_from(model_rank).tensors()
        after = update.after.seen_from(model_rank)
        if has_drift:
            plain.load_params(before)
        plain.load_params(update.written)
        update.load_grads(model_rank, None, 0.0)
        stepped = {name for name, param in plain.params.items() if param.grad is not None}
        ranks = [
            r
            for r in range(len(update.views))
            if not has_drift or self.layout.model_rank(r) == model_rank
        ]
        differences: Differences = []
        if not update.skipped:
            differences = _other_settings(update, ranks, settings, stepped & self._comparable)
        # The copy is as large as the model twice over, so it is made only if it can be of use.
        is_same_code = self._is_same_code(update, settings)
        is_noisy = not (update.saw_grads and stepper.is_well_conditioned())
        is_coarse = any(
            eps(p.dtype) > eps(torch.float32) or is_quantized(p)
            for p in plain.params.values()
            if p.requires_grad
        )
        again = None
        gaps = {}
        is_random = False
        is_in_doubt = is_noisy or is_coarse or differences or not is_same_code
        if not update.skipped and is_in_doubt and stepper.can_repeat_update:
            again = _Again(stepper, update, model_rank, stepper.save_optimizers(deep=True))
        if not update.skipped:
            stepper.update(update.random)
            is_random = drew_numbers(update.random, random_state(stepper.device))
            if is_random:
                gaps = widest_gaps(
                    {n: p for n, p in plain.params.items() if n not in self.tolerances}
                )
            elif is_coarse:
                self._rounded_away.count(plain.params, before, settings)
            self.has_moved = self.has_moved or any(
                name in stepped and not same_bits(value, before[name].to(value))
                for name, value in plain.values().items()
            )

        def compared(declared: torch.dtype | None, noise: dict[str, float]) -> list[Result]:
            replays = None
            if again is not None:
                replays = UpdateReplays(
                    perturbed=lambda perturbation: again.perturbed(perturbation, declared)[0],
                    exact=again.exact,
                    decay={name: _decay(setting) for name, setting in settings.items()},
                    may_round_otherwise=not is_same_code,
                    is_noisy=is_noisy or declared is not None,
                )
            rule: Rule = UpdateTolerance(
                before, plain.values(), replays, eps(declared), self.tolerances, noise
            )
            if gaps and again is not None:
                rule = QuantizedTolerance(rule, before, plain.values(), gaps, again.redrawn)
            return compare(after, plain.values(), rule, has_drift)

        # Where the reference steps on its own gradients, their noise stays in its state.
        results = compared(self.declared, {} if update.saw_grads else self._noise)
        if differences and again is not None and self.has_own_step:
            differences = self._unless_made_up_for(differences, again, results)
        differences += self._state_differences(update.step, update.views, ranks, again)
        if update.saw_grads and (is_random or not has_drift):
            results = [self._unless_parted(result, after) for result in results]
        failed = [result for result in results if not result.passed]
        if not failed and not differences:
            return results
        evidence = Evidence(self.layout, before=before)
        findings = diagnose("update", update.step, failed, after, plain.values(), evidence)
        findings = with_optimizer_causes(findings, differences, update.step)
        if self.declared is None:
            findings = with_quantized_state_explained(findings, update.views, stepper.states())
        if self.declared is None and any("Muon" in s.classes[0] for s in settings.values()):
            findings = _with_muon_explained(findings, compared(torch.bfloat16, {}), differences)
        by_name = {finding.name: finding for finding in findings}
        try:
            self.card.fail(Mismatch([by_name[r.name] for r in results if r.name in by_name]))
        except Mismatch as failure:
            failure.subjects = {(each.key, n) for _, n, each in differences if each.is_setting}
            self._score_failure(update.step, results, by_name)
            raise
        return results

    def _unless_parted(self, result: Result, after: Gathered) -> Result:
        """Replicas may drift by the rounding of their gradients. With equal ones they must not."""
        if result.replicas == 1 or result.name in self.card.drifting or not result.passed:
            return result
        ranks = sorted(rank for replica in after[result.name].replicas for rank in replica.ranks)
        return replace(result, unequal_replicas=tuple(ranks))

    def _score_failure(self, step: int, results: Sequence[Result], names: Container[str]) -> None:
        failing = Verdict(math.inf, 0.0)
        scored = [
            replace(r, verdict=failing) if r.passed and r.name in names else r for r in results
        ]
        self.card.score("update", step, scored)
        if self.has_own_step:
            self.card.note(
                "If Setup(step=...) changes the gradients before it steps, as an engine that clips "
                "does, give the reference the same with after_backward."
            )

    def _is_same_code(self, update: Update, settings: Mapping[str, OptimizerSettings]) -> bool:
        held = [entry for view in update.views for entry in view.settings.items()]
        if self.declared is not None or not settings.keys() <= {name for name, _ in held}:
            return False
        return all(name in settings and ranks.is_same_code(settings[name]) for name, ranks in held)

    def _state_differences(
        self,
        step: int,
        views: Sequence[OptimizerView],
        ranks: Sequence[int],
        again: "_Again | None",
    ) -> Differences:
        summaries = [
            (rank, name, summary)
            for rank in ranks
            for name, summary in views[rank].state.items()
            if name in self._comparable
        ]
        perturbed = None if again is None else lambda p: again.perturbed(p, self.declared)[1]
        self._state.declared_eps = eps(self.declared)
        return self._state.differences(step, summaries, self.stepper.states(), perturbed)

    def _unless_made_up_for(
        self, differences: Differences, again: "_Again", results: Sequence[Result]
    ) -> Differences:
        """The user's own step may do by hand what a setting does, such as weight decay.

        That is so if the update is right, and would not be with the ranks' setting.
        """
        right = {result.name for result in results if result.passed}
        with_theirs = again.with_settings(differences)
        expected = self.stepper.plain.values()
        rule = UpdateTolerance(again.update.before.tensors(), expected)
        names = [name for name in dict.fromkeys(n for _, n, _ in differences) if name in right]
        verdicts = rule((name, with_theirs[name]) for name in names)
        shown = [name for name, verdict in zip(names, verdicts, strict=True) if not verdict.passed]
        # A zero weight shows no decay, so one tensor speaks for all that have the same setting.
        is_made_up = bool(shown) and all(name in right for _, name, _ in differences)
        step = again.update.step
        if self.card.exempt("setting_by_hand", "update", step, names, evidence=is_made_up):
            return []
        return differences

    def _note_how_sharp(
        self, update: Update, settings: Mapping[str, OptimizerSettings], results: Sequence[Result]
    ) -> None:
        resolutions = {
            r.name: r.verdict.resolution for r in results if r.name not in update.written
        }
        self._sharp |= {name for name, r in resolutions.items() if r is not None and r < 1}
        stepped = settings if self.stepper.can_repeat_update else resolutions
        unseen = [
            n for n in stepped if n not in self._comparable and resolutions.get(n) is not None
        ]
        self.card.exempt(
            "unseen_optimizer", "update", update.step, unseen, evidence=not update.skipped
        )
        inexact = [result.name for result in results if not result.verdict.is_exact]
        is_declared = self.declared is not None
        self.card.exempt("declared_precision", "update", update.step, inexact, evidence=is_declared)


@dataclass(frozen=True)
class _Again:
    """Takes the reference's step again, and leaves no trace of it."""

    stepper: ReferenceModel
    update: Update
    model_rank: int
    saved: OptimizerState

    def perturbed(
        self, perturbation: Perturbation, dtype: torch.dtype | None
    ) -> tuple[Tensors, States]:
        with self._rewound():
            self.update.load_grads(self.model_rank, perturbation, rounding_unit(dtype))
            return self._step(self.update.random), self.stepper.states()

    def exact(self) -> Tensors | None:
        plain = self.stepper.plain
        is_coarse = all(p.dtype.itemsize < 4 for p in plain.params.values() if p.requires_grad)
        wide = torch.float32 if is_coarse else torch.float64
        frozen = [name for name, param in plain.params.items() if not param.requires_grad]
        try:
            with self._rewound(), cast_params(plain, wide, keep=frozen):
                self.stepper.cast_states(wide)
                self.update.load_grads(self.model_rank, None, 0.0)
                seed_all(self.update.step, self.stepper.device)
                return self._step(random_state(self.stepper.device))
        except (RuntimeError, AssertionError, TypeError):  # it keeps tensors of its own dtype
            return None

    def redrawn(self, seed: int) -> Tensors:
        with self._rewound():
            self.update.load_grads(self.model_rank, None, 0.0)
            seed_all(derive_seed(seed, "redraw", self.update.step), self.stepper.device)
            return self._step(random_state(self.stepper.device))

    def with_settings(self, differences: Differences) -> Tensors:
        with self._rewound():
            for _, name, difference in differences:
                self.stepper.group_of(name)[difference.key] = difference.actual
            self.update.load_grads(self.model_rank, None, 0.0)
            return self._step(self.update.random)

    def _step(self, random: RandomState) -> dict[str, Tensor]:
        self.stepper.update(random)
        return {name: value.clone() for name, value in self.stepper.plain.values().items()}

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        plain = self.stepper.plain
        with self.stepper.aside(), restoring(plain.memory()), plain.keeping_grads():
            plain.load_params(self.update.before.seen_from(self.model_rank).tensors())
            plain.load_params(self.update.written)
            self.saved.restore()
            yield


def _other_settings(
    update: Update,
    ranks: Sequence[int],
    expected: Mapping[str, OptimizerSettings],
    names: Container[str],
) -> Differences:
    differences: Differences = []
    for rank in ranks:
        for name, actual in update.views[rank].settings.items():
            if name in names:
                found = settings_differences(actual, expected[name])
                differences += [(rank, name, difference) for difference in found]
    return differences


def _skipped_in_part(stepper: ReferenceModel, update: Update) -> Update:
    """A scaler skips only those optimizers whose own gradients have overflowed."""
    update.load_grads(0, None, 0.0)
    params = stepper.plain.params
    grads = stepper.plain.grads()
    before = update.before.tensors()
    after = update.after.tensors()
    idle: set[str] = set()
    has_overflowed = False
    for optimizer in stepper.optimization.optimizers:
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        names = [name for name in grads if id(params[name]) in held]
        overflows = not all(is_finite(grads[name]) for name in names)
        has_overflowed |= overflows
        # To skip all of them together is right as well.
        if overflows or all(same_bits(before[name], after[name]) for name in names):
            idle.update(names)
    if not has_overflowed or idle == grads.keys():
        return update

    def load_grads(model_rank: int, perturbation: Perturbation | None, unit: float) -> None:
        update.load_grads(model_rank, perturbation, unit)
        for name in idle:
            params[name].grad = None

    return replace(update, skipped=False, load_grads=load_grads)


def _decay(settings: OptimizerSettings) -> float:
    rate, decay = (settings.values.get(key) for key in ("lr", "weight_decay"))
    return (
        abs(rate * decay)
        if isinstance(rate, int | float) and isinstance(decay, int | float)
        else 0.0
    )


def _with_muon_explained(
    findings: Sequence[Finding], in_bfloat16: Sequence[Result], differences: Differences
) -> list[Finding]:
    """Muon is known to orthogonalise in bfloat16, which sharding makes round otherwise."""
    within = {r.name for r in in_bfloat16 if r.passed} - {name for _, name, _ in differences}
    detail = "Muon works in bfloat16 inside: declare Precision(optimizer=torch.bfloat16)"
    return [
        replace(f, cause="precision", factor=None, detail=detail) if f.name in within else f
        for f in findings
    ]
