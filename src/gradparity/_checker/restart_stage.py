"""The `restart` stage: ranks that start again must go on from where the old ones stopped."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from gradparity._checker.plan import Check, State
from gradparity._checker.scorecard import Mismatch, Scorecard, mismatch
from gradparity._diagnosis.diagnose import diagnose
from gradparity._events import BackwardDone, SetupDone
from gradparity._findings import Finding
from gradparity._shards.digests import digest
from gradparity._tolerance.compare import Verdict, compare
from gradparity._tolerance.noise import Tensors
from gradparity._tolerance.values import exactly

_LOST = {"data": "the position in the data", "optimizer_state": "the optimizer's state"}


def weights_digest(weights: Tensors, names: Collection[str]) -> str:
    return digest(*(weights[name] for name in names if name in weights))


def check_restart(
    killed: Check,
    check: Check,
    state: State,
    events: Sequence[SetupDone],
    earlier: Mapping[int, str],
) -> State:
    """Returns the new ranks' state. `earlier` has the `weights_digest` before each step so far."""
    card = check.card
    step = max(earlier)
    weights = check.reference.plain.params
    transient = check.reference.plain.transient_buffers()
    saved = []
    for params, buffers in zip(state.params.by_rank.values(), state.buffers, strict=True):
        saved.append({n: s for n, s in {**params, **buffers}.items() if n not in transient})
    before = killed.gathered(saved)
    after = check.gathered({**event.params, **event.buffers} for event in events)
    expected = {name: tensor for name, tensor in before.tensors().items() if name in after}

    def as_on_some_rank(tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        """The ranks' buffers may differ, and a checkpoint keeps one rank's."""
        return [
            min(
                (exactly({name: old.tensor}, [(name, new)])[0] for old in before[name].replicas),
                key=lambda verdict: verdict.error,
            )
            for name, new in tensors
        ]

    results = [
        result if len(before[result.name].replicas) == 1 else replace(result, unequal_replicas=())
        for result in compare(after, expected, as_on_some_rank)
    ]
    card.score("restart", step, [replace(result, replicas=1) for result in results])
    if failed := [result for result in results if not result.passed]:
        present = weights_digest(after.tensors(), weights)
        same = [update for update, known in earlier.items() if known == present and update < step]
        same_as = same[-1] if same else None
        findings = diagnose("restart", step, failed, after, expected, check.evidence())
        card.fail(Mismatch([_explained(f, f.name in weights, same_as) for f in findings]))
        check.reference.plain.load_params(after.tensors())
    return replace(
        state,
        params=check.gathered(event.params for event in events),
        buffers=[event.buffers for event in events],
        attributes=[state.attributes[0]] * check.layout.dp_size,
    )


def check_scaler(
    card: Scorecard, killed: Sequence[BackwardDone], restarted: Sequence[BackwardDone]
) -> None:
    """Takes the passes of one update, as the old ranks and the new ones made it."""
    before = killed[0].scaler
    ranks = [rank for rank, event in enumerate(restarted) if event.scaler != before]
    if ranks:
        detail = f"its state is {dict(restarted[ranks[0]].scaler)}, and was {dict(before)}"
        card.fail(mismatch("restart", killed[0].step, "GradScaler", ranks, "not_restored", detail))


def _explained(finding: Finding, is_weight: bool, same_as: int | None) -> Finding:
    if finding.cause in ("replicas_differ", "precision", "permuted", "non_finite"):
        return replace(finding, detail=f"after the restart, {finding.detail}")
    if not is_weight:
        detail = "this buffer was not restored"
    elif same_as is None:
        detail = "this weight was not restored" + (f" ({finding.detail})" if finding.detail else "")
    elif same_as == 0:
        detail = "the weights are the initial ones, so none was restored"
    else:
        detail = (
            f"the weights are those from before update {same_as}, not {finding.step}. If that is "
            f"the last checkpoint, pass Restart(after={same_as})"
        )
    return replace(finding, cause="not_restored", factor=None, detail=detail)


def after_restart(failure: Mismatch) -> list[Finding]:
    """Says what a failure in a later stage means, given that all was well before the restart."""
    if ("batch size", "") in failure.subjects:  # That follows from another number of ranks.
        return failure.findings
    findings = []
    for finding in failure.findings:
        lost = _LOST.get(finding.stage) or _LOST.get(finding.cause)
        if lost is None and ("lr", finding.name) in failure.subjects:
            lost = "the schedule"
        if lost is not None:
            finding = replace(finding, detail=f"{lost} was lost in the restart: {finding.detail}")
        findings.append(finding)
    return findings


def remark_on_random_state(
    card: Scorecard, killed: Sequence[BackwardDone], restarted: Sequence[BackwardDone]
) -> None:
    """Takes the passes of one update, as the old ranks and the new ones made it."""
    # Other ranks cannot each have their own state back, and so only the first is held to it.
    count = len(killed) if len(killed) == len(restarted) else 1
    pairs = enumerate(zip(killed[:count], restarted[:count], strict=True))
    card.caveat(
        "repeated_randomness",
        "The random state of rank {} was not restored after the restart, so dropout's masks start "
        "over. Save and load each rank's generators with the checkpoint.",
        [rank for rank, (old, new) in pairs if _first_state(old) != _first_state(new)],
    )


def _first_state(event: BackwardDone) -> str:
    """That of torch's generator, at the first call that drew numbers."""
    random = next((call.random for call in event.calls or () if call.drew_numbers), None)
    if random is None:
        return ""
    return digest(random.cpu if random.cuda is None else random.cuda)
