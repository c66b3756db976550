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
    left = _as_report("first", first)
    right = _as_report("second", second)
    _require_two(first, second)
    if left.comparisons and right.comparisons:
        difference = _first_difference(left, right, ignored) or _unequal_ends(left, right)
        if difference:
            raise AssertionError("\n  ".join([difference, *_circumstances(left, right)]))
    _require_complete("first", left)
    _require_complete("second", right)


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


class _RunDigests:
    """One run's digests, by step and stage."""

    def __init__(self, report: Report) -> None:
        self.stages: dict[tuple[int, str], _Digests] = {}
        for c in report.comparisons:
            digests = self.stages.setdefault((c.step, c.stage), {})
            if c.digest:  # none for an absent gradient, or for what not every release compares
                digests[c.name] = c.digest
        if report.findings:
            self.end = _order((report.findings[0].step, report.findings[0].stage))
        else:
            self.end = (report.steps - 1, len(STAGES))  # after the last stage

    def at(self, step: int, stage: str) -> _Digests:
        if (step, stage) in self.stages or stage not in _BEFORE_HOOK:
            return self.stages.get((step, stage), {})
        return self.stages.get((step, _BEFORE_HOOK[stage]), {})


def _order(place: tuple[int, str]) -> tuple[int, int]:
    step, stage = place
    return step, STAGES.index(stage) if stage in STAGES else len(STAGES)


def _first_difference(first: Report, second: Report, ignored: set[str]) -> str | None:
    """Describes the first stage that differs, of those that both runs reached."""
    left = _RunDigests(first)
    right = _RunDigests(second)
    end = min(left.end, right.end)
    for step, stage in sorted(left.stages | right.stages, key=_order):
        if stage in ignored or _order((step, stage)) > end:
            continue
        if left.at(step, stage) != right.at(step, stage):
            return _describe(step, stage, left.at(step, stage), right.at(step, stage))
    return None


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
    left = {**first.environment, "mesh": str(first.mesh)}
    right = {**second.environment, "mesh": str(second.mesh)}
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
