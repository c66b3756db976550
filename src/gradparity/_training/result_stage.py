"""How a program ends: too early, or with a `result`."""

from __future__ import annotations

from collections.abc import Sequence

from gradparity._errors import CannotCheck, WorkerError
from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered
from gradparity._tolerance.distance import gap
from gradparity._tolerance.noise import Perturbation, Replays, Tensors
from gradparity._training.backward_stage import check_values
from gradparity._training.events import (
    Ended,
    Finish,
)
from gradparity._training.models import whole
from gradparity._training.state import (
    ProgramCheck,
    ProgramPlan,
    Ranks,
    mismatch,
)
from gradparity._wording import counted

REFERENCE = "In the reference (world size 1)"
# A replay that has trained on other rows is this far off or more, which is no rounding.
_OTHER_RUN = 1e-3


def ended_early(step: int, side: str, world_size: int, must_go_on: bool) -> Exception:
    made, where = counted(step, "update"), side[0].lower() + side[1:]
    if step == 0:
        return CannotCheck(
            f"{where}, it ended without an update. An update is a step of a "
            "torch.optim.Optimizer, in the process that train runs in."
        )
    if must_go_on:
        return WorkerError(
            f"{side}: the program ended after {made}, before the check had. Let it run longer, or "
            "lower steps or Restart(after=...)."
        )
    detail = f"{where} the program ends after {made}, and on the other side it goes on"
    return mismatch("data", step, "updates", range(world_size), "other_data", detail)


def check_end(
    check: ProgramCheck, plan: ProgramPlan, ranks: Ranks, events: Sequence[Ended]
) -> None:
    """The `result` stage."""
    step = events[0].step
    must_go_on = plan.steps is not None or (plan.restart is not None and step <= plan.restart.after)
    if step == 0 or must_go_on:
        raise ended_early(step, ranks.run.side, len(events), must_go_on)
    own = check.reference.next()
    if not isinstance(own, Ended):  # It may only have met a new model, as for a last evaluation.
        check.reference.answer(check.replays.idle_lead())
        own = check.reference.next()
    if not isinstance(own, Ended):
        raise ended_early(step, ranks.run.side, len(events), must_go_on=False)
    check.card.note(
        "These parts of the result are not numbers, and were not compared: {}.", own.unread
    )
    # Each rank's result is held to the tolerance, but need not be another's to the bit.
    layout = Layout({"rank": len(events)}, ())
    actual = Gathered({rank: event.result for rank, event in enumerate(events)}, layout)
    expected = whole(own.result)
    for name in {**expected, **dict.fromkeys(actual)}:
        if (name in actual) != (name in expected):
            cause, side = ("missing", "reference") if name in expected else ("unexpected", "ranks")
            raise mismatch(
                "result", step - 1, name, range(len(events)), cause, f"only the {side} returned it"
            )

    def perturbed(perturbation: Perturbation) -> Tensors:
        weights = dict(ranks.state.gathered().tensors())
        result = whole(check.replays.result(Finish(weights, perturbation, check.unit)).result)
        return {
            name: value
            if check.hands_over and gap({name: result[name]}, {name: value}) > _OTHER_RUN
            else result[name]
            for name, value in expected.items()
            if name in result
        }

    check_values(
        check,
        "result",
        step - 1,
        actual,
        expected,
        Replays(perturbed, unit=check.unit),
        len(events),
    )
