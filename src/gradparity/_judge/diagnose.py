"""Names the cause of each failure from evidence, or says that none fits. Runs only on failure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gradparity._findings import Finding
from gradparity._judge.assemble import Whole
from gradparity._judge.case import Case, Clues, make_case
from gradparity._judge.compare import Result
from gradparity._judge.noise import Tensors
from gradparity._judge.replay_causes import (
    could_be_local,
    if_not_reduced,
    is_reproduced,
    lower_precision,
)
from gradparity._judge.value_causes import from_values, if_small_and_scaled
from gradparity._mesh import Layout


def diagnose(
    stage: str,
    step: int,
    failed: Sequence[Result],
    got: Mapping[str, Whole],
    want: Tensors,
    clues: Clues,
) -> list[Finding]:
    def cases(causes: Iterable[str]) -> Iterator[Case]:
        """Builds each case anew, so that only one failing tensor is in memory at a time."""
        for result in failed:
            if not result.problem and found[result.name].cause in causes:
                yield make_case(result, got.get(result.name), want[result.name], clues)

    found = {r.name: _unexplained(stage, step, r, got.get(r.name), clues.layout) for r in failed}
    for case in cases({"unknown"}):
        found[case.result.name] = from_values(found[case.result.name], case, clues)
    open_causes = {"unknown", "localized", "replicas_differ", "scaled"}
    if any(could_be_local(case) for case in cases(open_causes)):
        for dp_rank, own in enumerate(clues.own_gradients()):
            for case in cases({*open_causes, "not_reduced"}):
                name = case.result.name
                found[name] = if_not_reduced(found[name], case, dp_rank, own, clues.layout)
    for mistake in clues.mistakes() if any(cases({"unknown", "localized"})) else ():
        for case in cases({"unknown", "localized"}):
            if is_reproduced(case, mistake):
                name = case.result.name
                found[name] = replace(found[name], cause=mistake.cause, detail=mistake.detail)
    for name, detail in lower_precision(lambda: cases({"unknown", "localized"}), clues).items():
        found[name] = replace(found[name], cause="precision", detail=detail)
    shared = [*clues.factors, *(f.factor for f in found.values() if f.factor is not None)]
    for case in cases({"unknown"}):
        found[case.result.name] = if_small_and_scaled(found[case.result.name], case, shared, clues)
    return list(found.values())


def _unexplained(
    stage: str, step: int, result: Result, whole: Whole | None, layout: Layout
) -> Finding:
    ranks = whole.ranks if whole else tuple(range(layout.world_size))
    if whole and whole.copies:
        ranks = whole.copies[result.copy].ranks or ranks
    error, tolerance = result.verdict.error, result.verdict.tolerance
    return Finding(
        stage, step, result.name, ranks, error, tolerance, "unknown", None, result.problem
    )
