"""How a run of either call ends: its report, and a second run if dropout stood in the way."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gradparity._checker import health
from gradparity._checker.inbox import Recordings
from gradparity._checker.plan import Check
from gradparity._checker.scorecard import Mismatch
from gradparity._checker.update_stage import UpdateCheck
from gradparity._findings import Origin
from gradparity._report.report import Report, describe_environment

_DROPOUT_OFF = (
    "No reference can match these ranks' masks, as on sharded activations, in pipelines, under "
    "Inductor, or where a loss reaches into a model. So the check was run again with dropout off."
)


@dataclass(frozen=True)
class Outcome:
    report: Report
    may_be_masks: bool
    """Whether it has failed in a way that dropout's masks could explain."""
    masks_cannot_match: bool
    """Whether it has found evidence that no reference can draw them."""


def with_masks_if_possible(run: Callable[[bool], Outcome], waived: Collection[str]) -> Report:
    """`run(dropout_off)` makes one whole run. The first failure stands unless there is evidence."""
    first = run(False)
    if not first.may_be_masks:
        return first.report
    second = run(True)
    if not (first.masks_cannot_match or second.masks_cannot_match):
        return first.report
    report = second.report
    if not report.passed or "dropout_off" in waived:
        return replace(report, notes=[*report.notes, _DROPOUT_OFF])
    return replace(report, caveats={**report.caveats, "dropout_off": _DROPOUT_OFF})


def conclude_pass(check: Check, updates: UpdateCheck, recordings: Recordings, steps: int) -> None:
    health.require_training(check.card, steps, updates.has_moved)
    updates.remark_on_blunt_updates(are_weights_coarser=bool(check.storage_eps))
    recordings.remark_on_axes()


def write_outcome(
    check: Check,
    recordings: Recordings,
    failure: Mismatch | None,
    origin: Origin | None,
    checked: Mapping[str, str],
    steps: int,
    notes: Sequence[str] = (),
) -> Outcome:
    card = check.card
    reference = [" or ".join(card.readings), checked.get("reference")]
    checked = {**checked, "reference": ", ".join(filter(None, reference))}
    report = Report(
        findings=failure.findings if failure else [],
        comparisons=card.comparisons,
        losses=card.losses,
        reference_losses=card.reference_losses,
        notes=[*card.notes(), *notes],
        caveats={} if failure else card.caveats(),
        exemptions=card.exemptions(),
        checked={topic: text for topic, text in checked.items() if text},
        sharpness=None if failure else card.sharpness(),
        origin=origin,
        inputs=check.plan.feed.description,
        steps=steps,
        mesh=dict(check.layout.axes),
        environment=describe_environment(check.reference.device),
        sharding=recordings.sharding,
        collectives=recordings.collectives,
        memory=recordings.memory,
    )
    return Outcome(report, failure is not None and failure.may_be_masks, card.masks_cannot_match)
