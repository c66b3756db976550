"""The `result` stage: what a program returns."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradparity._checker.plan import Check
from gradparity._checker.scorecard import Mismatch, mismatch
from gradparity._events import Ended
from gradparity._mesh import Layout
from gradparity._reference.arithmetic import perturb, rounding_unit
from gradparity._reference.wrapped import whole
from gradparity._shards.assemble import Gathered
from gradparity._tolerance.compare import compare, eps
from gradparity._tolerance.noise import Noise, Perturbation, Replays, Tensors
from gradparity._tolerance.values import ValueTolerance


def check_result(check: Check, events: Sequence[Ended], reference: Ended) -> None:
    """The reference has computed its result from the ranks' last weights."""
    card = check.card
    step = reference.step - 1
    card.note(
        "These parts of the result are not numbers, and were not compared: {}.", reference.unread
    )
    # Each rank's result is held to the tolerance, but need not be another's to the bit.
    layout = Layout({"rank": len(events)}, ())
    actual = Gathered({rank: event.result for rank, event in enumerate(events)}, layout)
    expected = whole(reference.result)
    for name in {**expected, **dict.fromkeys(actual)}:
        if name not in actual:
            detail = "only the reference returned it"
            raise mismatch("result", step, name, range(len(events)), "missing", detail)
        if name not in expected:
            detail = "only the ranks returned it"
            raise mismatch("result", step, name, range(len(events)), "unexpected", detail)

    # The program is not run again, so its result is moved by one rounding of its models' dtype.
    graph = check.reference.replayer.graph
    dtypes = [dtype for dtype in (graph.dtypes if graph else ()) if dtype.itemsize > 1]
    unit = rounding_unit(torch.float32, check.plan.precision.compute, *dtypes)

    def perturbed(perturbation: Perturbation) -> Tensors:
        moved = {name: value.clone() for name, value in expected.items()}
        perturb(moved.values(), perturbation, unit)
        return moved

    noise = Noise(expected, Replays(perturbed, unit=unit))
    coarsest = max(map(eps, (check.plan.precision.compute, *dtypes)))
    results = compare(actual, expected, ValueTolerance(noise, coarsest, check.tolerances))
    try:
        card.conclude("result", step, results, actual, expected, check.evidence())
    except Mismatch as failure:
        # A training loss that a model returns has had the reference's own masks.
        failure.may_be_masks = card.has_own_masks
        raise
    finally:
        card.masks_cannot_match |= card.has_unfollowed_loss
    card.score("result", step, results)
