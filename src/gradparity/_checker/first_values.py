"""The `setup` stage of a program: what its ranks start from, in each model that comes to light."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from gradparity._checker.plan import Check
from gradparity._checker.scorecard import Mismatch, mismatch
from gradparity._checker.setup_stage import structure_findings
from gradparity._diagnosis.diagnose import diagnose
from gradparity._events import SetupDone
from gradparity._findings import Finding
from gradparity._reference import compat
from gradparity._reference.found import FirstValue, FoundReference, OwnUpdate
from gradparity._shards.assemble import Gathered, same_bits
from gradparity._shards.compat import own_buffers
from gradparity._shards.names import join
from gradparity._shards.shard import Shards
from gradparity._tolerance.compare import compare
from gradparity._tolerance.values import exactly


def require_process_group(check: Check, events: Sequence[SetupDone]) -> None:
    alone = [rank for rank, event in enumerate(events) if not event.has_group]
    if alone and len(events) > 1:
        detail = "they make an update without having joined a process group"
        step = events[0].step
        check.card.fail(mismatch("setup", step, "the program", alone, "no_process_group", detail))


def check_new_tensors(
    check: Check, events: Sequence[SetupDone], own: OwnUpdate, known: Container[str]
) -> list[Finding]:
    """Returns the findings on idle tensors, which stand only if something reads those."""
    step = events[0].step
    card = check.card
    plain = check.reference.plain
    # A dry run on a rank's own rows moves these, and training never reads them. A model that
    # comes to light later, such as an average, has them from the rank's trained one.
    statistics = {
        join(name, leaf)
        for module, name in plain.module_names.items()
        if isinstance(module, compat.BatchNorm) and (module.training or step)
        for leaf in own_buffers(module)
    }
    new = {
        name: tensor
        for name, tensor in (plain.values() | plain.buffers()).items()
        if name not in known and name not in statistics
    }
    by_rank = ({**event.params, **event.buffers} for event in events)
    actual = check.gathered({n: s for n, s in shards.items() if n in new} for shards in by_rank)
    if found := structure_findings(check, events, actual, new):
        card.fail(Mismatch([replace(finding, step=step) for finding in found.values()]))
    expected = actual.tensors()
    results = compare(actual, expected, partial(exactly, expected))
    failed = [result for result in results if not result.passed]
    findings = diagnose("setup", step, failed, actual, expected, check.evidence())
    findings += _other_first_values(check, events, own, {finding.name for finding in findings})
    unread = [each for each in findings if each.name in own.idle and not card.is_waived(each)]
    names = {finding.name for finding in unread}
    card.score("setup", step, [result for result in results if result.name not in names])
    card.fail(Mismatch([finding for finding in findings if finding not in unread]))
    return unread


@contextmanager
def unless_read(
    check: Check, findings: Sequence[Finding], latest: Callable[[], Sequence[Shards]]
) -> Iterator[None]:
    """Around the step. A weight that nothing reads may start apart, if the step overwrites it."""
    names = {finding.name for finding in findings}
    check.card.unshared |= names
    try:
        yield
    except Mismatch as failure:
        if findings and failure.findings[0].stage in ("forward", "grad"):
            raise Mismatch(findings) from None
        raise
    if not findings:
        return
    check.card.unshared -= names
    after = check.gathered(latest())
    reference = check.reference
    assert isinstance(reference, FoundReference)
    left = [f for f in findings if not _is_overwritten(check, after, f, reference.own.idle)]
    if reference.is_last:  # The program is stopped before it can overwrite them.
        text = "{} start apart. Check another update, to see whether they are overwritten."
        check.card.caveat("unseen_state", text, [finding.name for finding in left])
        return
    detail = "it starts so, and the first update has not mended that"
    check.card.fail(
        Mismatch([replace(f, stage="after_step", detail=f"{f.detail}; {detail}") for f in left])
    )


def _is_overwritten(check: Check, after: Gathered, finding: Finding, idle: Container[str]) -> bool:
    if len(after[finding.name].replicas) > 1:
        return False
    if finding.cause != "first_values":
        return True
    # The reference has had the ranks' value since, so only a copy of a trained weight is safe.
    value = after[finding.name].replicas[0].tensor
    trained = (p for name, p in check.reference.plain.params.items() if name not in idle)
    return any(same_bits(value, param.detach()) for param in trained)


def _other_first_values(
    check: Check, events: Sequence[SetupDone], own: OwnUpdate, known: Container[str]
) -> list[Finding]:
    findings = []
    for name, first in own.first_values.items():
        is_drawn = _is_drawn_otherwise(first, own, events)
        if check.card.exempt("drawn_otherwise", "setup", 0, [name], evidence=is_drawn):
            continue
        detail = "it is zero on the ranks only"
        if not first.is_zero_on_ranks:
            detail = "one process starts from other values, and no random draw explains that"
        ranks = first.ranks or tuple(range(len(events)))
        if name not in known:
            findings.append(
                Finding("setup", 0, name, ranks, first.error, 0.0, "first_values", None, detail)
            )
    return findings


def _is_drawn_otherwise(first: FirstValue, own: OwnUpdate, events: Sequence[SetupDone]) -> bool:
    if any(not first.draws <= event.draws for event in events):
        return True
    # Ranks that build a model on the meta device draw its weights anew.
    has_other_draws = any(
        draw.is_global and draw not in own.draws for event in events for draw in event.draws
    )
    return has_other_draws and any(draw.is_global for draw in first.draws)
