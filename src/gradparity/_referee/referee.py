"""Runs one check: starts the ranks, judges each stage as it arrives, and writes the report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from gradparity._errors import WorkerError
from gradparity._findings import Finding, Origin
from gradparity._launch.contract import Launcher, Ranks
from gradparity._launch.isolation import Isolation
from gradparity._record.ledger import CollectiveLedger
from gradparity._referee.health import Health
from gradparity._referee.match import Match, Plan
from gradparity._referee.origin import OriginFinder
from gradparity._referee.scorecard import Scorecard
from gradparity._referee.setup_stage import judge_setup
from gradparity._referee.step import Stage, Step
from gradparity._report.progress import Progress
from gradparity._report.report import Report, describe_environment
from gradparity._train import rank
from gradparity._train.reference import ReferenceTrainer
from gradparity._train.step import Recipe


class Referee:
    def __init__(
        self, plan: Plan, recipe: Recipe, device: torch.device, launcher: Launcher
    ) -> None:
        self._plan, self._launcher = plan, launcher
        self._isolated = Isolation(device, launcher.threads)
        self._ledger = CollectiveLedger()
        health = Health(plan.options.waive)
        health.require_distinct_data(plan.feed)
        with self._isolated():
            reference = ReferenceTrainer(recipe, plan.reference, plan.options, device)
        health.require_trainable(reference.plain.params.values())
        self._match = Match(plan, reference, Scorecard(plan.layout.world_size), health)

    def run(self) -> Report:
        steps = len(self._plan.feed.steps)
        with (
            self._launcher.start(rank.train, self._work(steps)) as ranks,
            Progress(steps) as progress,
        ):
            findings = self._first_failure(ranks, progress)
            if not findings:
                ranks.finish()
        if findings:
            return self._report(findings, self._origin(findings))
        self._match.health.require_training()
        self._note_what_was_not_exercised()
        return self._report([], None)

    def _first_failure(self, ranks: Ranks, progress: Progress) -> list[Finding]:
        for step, stage, is_last in self._stages():
            progress.show(step)
            snapshots = ranks.gather()
            self._match.card.keep_events([snapshot.recorded for snapshot in snapshots])
            mismatch = self._ledger.add([snapshot.recorded.issued for snapshot in snapshots])
            if mismatch := mismatch or (self._ledger.close() if is_last else None):
                where = ("collectives", step, mismatch.name, mismatch.ranks)
                return [
                    Finding(*where, math.inf, 0.0, "collective_mismatch", None, mismatch.detail)
                ]
            with self._isolated():
                if findings := stage(snapshots):
                    return findings
            del snapshots  # or two stages' tensors would be in memory at once
        return []

    def _stages(self) -> Iterator[tuple[int, Stage, bool]]:
        yield 0, lambda snapshots: judge_setup(self._match, snapshots), False
        steps = len(self._plan.feed.steps)
        for number in range(steps):
            self._step = Step(self._match, number)
            stages = self._step.stages()
            for stage in stages:
                yield number, stage, number == steps - 1 and stage is stages[-1]

    def _work(self, steps: int) -> list[rank.RankWork]:
        plan = self._plan
        options = replace(plan.options, split=None)  # used here only, so it need not pickle
        by_dp_rank = zip(*(step.by_rank for step in plan.feed.steps[:steps]), strict=True)
        works = [rank.RankWork(batches, options, plan.probes) for batches in by_dp_rank]
        return [works[plan.layout.dp_rank(r)] for r in range(plan.layout.world_size)]

    def _origin(self, findings: Sequence[Finding]) -> Origin | None:
        if findings[0].stage not in ("loss", "grad"):
            return None
        finder = OriginFinder(self._match, self._step.backward.replay, findings)
        obstacle, traces = finder.obstacle(), []
        try:
            steps = findings[0].step + 1
            if not obstacle:
                with self._launcher.start(rank.trace, self._work(steps)) as ranks:
                    traces = [ranks.gather() for _ in range(steps)][-1]
        except WorkerError:
            obstacle = "the ranks failed when the step was run again with hooks"
        try:
            with self._isolated():
                return finder.without_ranks(obstacle) if obstacle else finder.with_ranks(traces)
        except RuntimeError as error:  # the verdict stands, whatever the hooks make of the model
            return Origin(None, f"The reference's modules could not be watched: {error}")

    def _note_what_was_not_exercised(self) -> None:
        card, reference, plan = self._match.card, self._match.reference, self._plan
        trained = [name for name, param in reference.plain.params.items() if param.requires_grad]
        card.note(
            "Not exercised: these parameters never had a gradient other than zero: {}.",
            (name for name in trained if name not in card.had_gradient),
        )
        if (
            reference.recipe.after_backward is not None
            and "after_backward" not in card.active_hooks
        ):
            card.note(
                "Not exercised: after_backward never changed a gradient. If it clips, it never "
                "clipped: lower the threshold."
            )
        if reference.recipe.after_step is not None and "after_step" not in card.active_hooks:
            card.note("Not exercised: after_step never changed a parameter.")
        same_start = plan.options.init == "same" and "own_init" not in self._match.overrides
        if same_start and plan.layout.world_size > 1:
            card.note(
                "Not exercised: the ranks' initial weights were equal before the wrapper ran. "
                'Options(init="per_rank") checks that it makes them so.'
            )

    def _report(self, findings: list[Finding], origin: Origin | None) -> Report:
        card, plan = self._match.card, self._plan
        return Report(
            findings=findings,
            comparisons=card.comparisons,
            losses=card.losses,
            reference_losses=card.reference_losses,
            notes=[*card.notes(), *self._launcher.notes],
            sharpness=None if findings else card.sharpness(),
            origin=origin,
            inputs=plan.feed.description,
            steps=len(plan.feed.steps),
            mesh=dict(plan.layout.axes),
            environment=describe_environment(self._match.reference.device),
            sharding=card.sharding,
            collectives=card.collectives,
            memory=card.memory,
        )
