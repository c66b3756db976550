"""Whether two runs are equal to the bit, and if not, where they part."""

import os
from collections.abc import Collection, Iterator

from gradparity._findings import STAGES
from gradparity._report.report import Report
from gradparity._report.text import headline
from gradparity._wording import counted, some

Run = Report | str | os.PathLike[str]
_Digests = dict[str, str]

# A run that has no such hook leaves these tensors as the stage before left them.
_BEFORE_HOOK = {"after_backward": "grad", "after_step": "update"}


def assert_same_run(first: Run, second: Run, *, ignore: Collection[str] = ()) -> None:
    """Asserts that the ranks of two checks had the same bits in every tensor, at every stage.

    Args:
        first: A report, or the path of one that was saved as JSON.
        second: The same, for the other run. It may use another wrapper or mesh.
        ignore: Stages to leave out, such as `"grad"` if only one run can see its gradients.
            `"update"` cannot be left out.

    Raises:
        AssertionError: The runs differ. The message names the first step, stage and tensor.
        ValueError: A file cannot be read, or equality would prove nothing.
    """
    __tracebackhide__ = True
    ignored = _as_stages(ignore)
    reports = _as_report("first", first), _as_report("second", second)
    _require_two(first, second)
    difference = next(_differences(*reports, ignored), None) or _unequal_ends(*reports)
    if difference:
        raise AssertionError("\n  ".join([difference, *_circumstances(*reports)]))
    _require_complete("first", reports[0])
    _require_complete("second", reports[1])


def _as_stages(ignore: Collection[str]) -> set[str]:
    stages = [ignore] if isinstance(ignore, str) else list(ignore)
    allowed = [stage for stage in STAGES if stage not in ("update", "collectives")]
    if wrong := [stage for stage in stages if stage not in allowed]:
        raise ValueError(f"ignore takes any of {', '.join(allowed)}; got {wrong[0]!r}.")
    return set(stages)


def _as_report(which: str, run: Run) -> Report:
    if not isinstance(run, Report | str | os.PathLike):
        raise TypeError(
            f"The {which} run must be a Report or the path of a saved one; got "
            f"{type(run).__name__}. A failed check's report is on ParityError.report."
        )
    return run if isinstance(run, Report) else Report.load(run)


def _require_two(first: Run, second: Run) -> None:
    if isinstance(first, Report) or isinstance(second, Report):
        is_one = first is second
    else:
        is_one = os.path.samefile(first, second)
    if is_one:
        raise ValueError("Both arguments are the same run, which proves nothing. Pass two runs.")


class _Record:
    """One run's digests, by step and stage."""

    def __init__(self, report: Report) -> None:
        self.stages: dict[tuple[int, str], _Digests] = {}
        for c in report.comparisons:
            digests = self.stages.setdefault((c.step, c.stage), {})
            if c.digest:  # none for an absent gradient, or for what not every release compares
                digests[c.name] = c.digest
        failure = report.findings[0] if report.findings else None
        self.end = _order((failure.step, failure.stage) if failure else (report.steps - 1, ""))

    def at(self, step: int, stage: str) -> _Digests:
        if (step, stage) in self.stages or stage not in _BEFORE_HOOK:
            return self.stages.get((step, stage), {})
        return self.stages.get((step, _BEFORE_HOOK[stage]), {})


def _order(place: tuple[int, str]) -> tuple[int, int]:
    step, stage = place
    return step, STAGES.index(stage) if stage in STAGES else len(STAGES)


def _differences(first: Report, second: Report, ignored: set[str]) -> Iterator[str]:
    """Describes each stage that differs, of those that both runs reached."""
    if not (first.comparisons and second.comparisons):
        return
    records = _Record(first), _Record(second)
    end = min(record.end for record in records)
    for step, stage in sorted(records[0].stages | records[1].stages, key=_order):
        if stage not in ignored and _order((step, stage)) <= end:
            left, right = (record.at(step, stage) for record in records)
            if left != right:
                yield _describe(step, stage, left, right)


def _describe(step: int, stage: str, left: _Digests, right: _Digests) -> str:
    start = f"The runs part in the {stage} stage of step {step}"
    names = left | right
    name, *others = (name for name in names if left.get(name) != right.get(name))
    if name in left and name in right:
        lines = [f"{start}: {name} differs."]
    else:
        lines = [f"{start}: only the {'first' if name in left else 'second'} has {name}."]
    if others:
        lines.append(
            f"{len(others) + 1} of {len(names)} tensors differ there: also {some(others)}."
        )
    if not (left and right) and stage != "update":
        lines.append(f"One run has no such stage. To compare the rest, pass ignore=[{stage!r}].")
    return "\n  ".join(lines)


def _unequal_ends(first: Report, second: Report) -> str | None:
    if not (first.comparisons and second.comparisons):
        return None
    if first.passed != second.passed:
        return "The runs are equal as far as both go, but only one of them passed its check."
    if first.steps != second.steps:
        return (
            f"The runs are equal as far as both go, but the first has "
            f"{counted(first.steps, 'step')} and the second {second.steps}."
        )
    return None


def _circumstances(first: Report, second: Report) -> Iterator[str]:
    """What else sets the runs apart, and may be the reason."""
    for which, report in (("first", first), ("second", second)):
        if not report.passed:
            yield f"The {which} run ended early. {headline(report)}"
    left, right = ({**r.environment, "mesh": str(r.mesh)} for r in (first, second))
    for key in left | right:
        if left.get(key) != right.get(key):
            yield f"{key}: {left.get(key)} in the first, {right.get(key)} in the second."


def _require_complete(which: str, report: Report) -> None:
    if not report.passed:
        raise ValueError(
            f"The {which} run ended at a failure, so the runs cannot be shown equal over all "
            f"their steps. Fix that first. {headline(report)}"
        )
    updated = {c.step for c in report.comparisons if c.stage == "update" and c.digest}
    if not updated or len(updated) < report.steps:
        raise ValueError(
            f"The {which} run has the updated parameters of {len(updated)} of its "
            f"{counted(report.steps, 'step')}, so equality would prove nothing. Pass a report as "
            "check_parity returned it."
        )
