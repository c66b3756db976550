"""Collects what a check compared, excused and noticed.

[Note: Exemptions]
A comparison is skipped, loosened or adopted from the ranks only where `Scorecard.exempt` says so.
It takes evidence from the reference or an option of the user's, never the ranks' word alone, and
puts what it excused into the report. Each kind has a test with a fault hidden inside it.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._errors import HealthCheckError
from gradparity._findings import Comparison, Exemption, Finding, Sharpness
from gradparity._shards.assemble import FullTensor
from gradparity._shards.digests import start_digests
from gradparity._tolerance.compare import Result
from gradparity._tolerance.noise import Tensors
from gradparity._wording import some

EXEMPTIONS = {
    "own_init": "Setup(own_init=True) lets the ranks choose the first values",
    "own_tolerance": "Options(tolerances=...) replaces the measured tolerance",
    "declared_precision": "precision=... lets the ranks round more coarsely",
    "unit_inputs": "the reference's working copy casts each unit's inputs, as FSDP does",
    "masks_by_dtype": "random masks depend on the dtype, so the reference ran in the ranks'",
    "other_kernels": "the ranks run other kernels in the plain model's own low precision",
    "unrepeatable_kernels": "the plain model's backward does not repeat itself either",
    "flipped_unit": "perturbed replays flip the same nearly tied unit (ReLU, max-pooling, top-k)",
    "all_noise": "the plain model's own value is all noise, as is one that is zero in theory",
    "drifting_replicas": "replicas along a model axis differ, and each is within the noise",
    "joined_batch": "the plain model gives the ranks' result on the joined batch",
    "overflow": "the plain model's scaled gradients overflow too",
    "skipped_update": "Setup(step=...) returned False, or only the ranks' scaler overflowed",
    "unseen_loss": "Setup(forward_backward=...) returned no loss",
    "unseen_gradients": "the Setup keeps its gradients to itself, so the update was judged",
    "late_reduction": "after Setup(after_backward=...) they are the plain model's",
    "unseen_optimizer": "the optimizers cannot be compared, so only the update was judged",
    "setting_by_hand": "the update is right, and would be wrong if the setting were all there is",
    "other_rounding": "the optimizer need not round to nearest, and its errors scatter",
    "pooled_buffer": "the buffer is not that of the rank's own batch",
    "handed_over": "one process reads other rows, so the reference was given the ranks'",
    "beyond_calls": "the calls of its models do not explain the reference's own gradient either",
    "drawn_otherwise": "the reference's first values come from draws that the ranks did not share",
    "scaled_rate": "one process chose its learning rate for the batch of one rank",
    "waived": "Options(waive=...) names its cause",
    "first_rank_only": "between updates the program computes it, perhaps from buffers that differ",
}
_MOST_SUBJECTS = 4


class Mismatch(Exception):
    """Ends a check at the first stage that fails."""

    def __init__(self, findings: Sequence[Finding], may_be_masks: bool = False) -> None:
        super().__init__(findings)
        self.may_be_masks = may_be_masks
        """Whether dropout's masks, which the reference may be unable to draw, could explain it."""
        self.line = ""
        """Where in a program it arose, if not where its stage was run."""
        self.subjects: set[tuple[str, str]] = set()
        """The settings that differ, such as "lr", each with its weight's name if it has one."""
        self.findings = list(findings)


def mismatch(
    stage: str, step: int, name: str, ranks: Iterable[int], cause: str, detail: str
) -> Mismatch:
    """For what differs in kind, and so has no error to measure."""
    return Mismatch([Finding(stage, step, name, tuple(ranks), math.inf, 0.0, cause, None, detail)])


@dataclass
class _Remarks:
    """Texts that are each said once. A `{}` lists all that the text was ever about."""

    subjects: dict[str, dict[str, None]] = field(default_factory=dict)

    def add(self, text: str, about: Iterable[object] | None) -> None:
        subjects = dict.fromkeys(map(str, about or ()))
        if about is None or subjects:
            self.subjects.setdefault(text, {}).update(subjects)

    def texts(self) -> list[str]:
        return [
            text.replace("{}", some(about, _MOST_SUBJECTS)) if about else text
            for text, about in self.subjects.items()
        ]


class Scorecard:
    def __init__(self, waived: Collection[str]) -> None:
        self._waived = waived
        self._comparisons: list[Comparison] = []
        self._hashing: dict[int, Future[str]] = {}
        self.losses: list[float] = []
        self.reference_losses: list[float] = []
        self.had_gradient: set[str] = set()
        """The parameters for which the reference had a gradient other than zero."""
        self.active_hooks: set[str] = set()
        """The reference's hooks that changed something."""
        self.differing_buffers: set[str] = set()
        self.could_hide: dict[str, float] = {}
        """By gradient, the relative error that its measured noise would let pass."""
        self.unshared: set[str] = set()
        """The tensors whose replicas are let differ, so that only the first one is compared."""
        self.readings: dict[str, None] = {}
        """How the reference read the batches."""
        self.masks_cannot_match = False
        """With dropout off: whether there is evidence that no reference could draw the ranks'."""
        self.has_unfollowed_loss = False
        """Whether a program's model returns a loss, which one process computes for itself."""
        self.has_own_masks = False
        """Whether it has drawn random numbers for that."""
        self._notes = _Remarks()
        self._caveats: dict[str, _Remarks] = {}
        self._exempted: dict[tuple[str, str, str], tuple[set[int], dict[str, None]]] = {}
        self._sharpness: dict[str, float] = {}

    @property
    def comparisons(self) -> list[Comparison]:
        self._await_digests()
        return self._comparisons

    def note(self, text: str, about: Iterable[object] | None = None) -> None:
        """A fact that asks nothing of the user. With an empty `about`, nothing is noted."""
        self._notes.add(text, about)

    def caveat(self, name: str, text: str, about: Iterable[object] | None = None) -> None:
        """Why a pass must not be taken at face value."""
        if name not in self._waived:
            self._caveats.setdefault(name, _Remarks()).add(text, about)

    def wants_caveat(self, name: str) -> bool:
        """Whether looking for its evidence could still change the report."""
        return name not in self._waived and name not in self.caveats()

    def refuse(self, name: str, reason: str) -> None:
        """Ends a check that would prove nothing, unless the user has waived that."""
        if name not in self._waived:
            raise HealthCheckError(name, reason)

    def fail(self, failure: Mismatch) -> None:
        """Raises it with the findings that the user has not waived. If it returns, there are none.

        The caller then goes on from the ranks' values, as it would after a pass.
        """
        left = []
        for finding in failure.findings:
            detail = f"Options(waive=...) names its cause, {finding.cause}"
            where = finding.stage, finding.step, [finding.name]
            if not self.exempt("waived", *where, evidence=self.is_waived(finding), detail=detail):
                left.append(finding)
            elif finding.cause in ("replicas_differ", "not_reduced"):
                self.unshared.add(finding.name)
        if left:
            failure.findings = left
            raise failure

    def is_waived(self, finding: Finding) -> bool:
        waivers = (waiver.partition(":") for waiver in self._waived)
        return any(
            cause == finding.cause and fnmatchcase(finding.name.lower(), pattern.lower() or "*")
            for cause, _, pattern in waivers
        )

    def exempt(
        self,
        kind: str,
        stage: str,
        step: int,
        names: Iterable[str],
        *,
        evidence: bool,
        detail: str = "",
    ) -> bool:
        """Whether `names` are excused from the usual rule. See [Note: Exemptions]."""
        if evidence and (listed := dict.fromkeys(names)):
            key = kind, stage, detail or EXEMPTIONS[kind]
            steps, known = self._exempted.setdefault(key, (set(), {}))
            steps.add(step)
            known.update(listed)
        return evidence

    def exempted_steps(self, kind: str) -> set[int]:
        return {s for key, (steps, _) in self._exempted.items() if key[0] == kind for s in steps}

    @property
    def has_drift(self) -> bool:
        return any(key[0] == "drifting_replicas" and key[1] != "buffer" for key in self._exempted)

    @property
    def drifting(self) -> set[str]:
        kinds = self._exempted.items()
        return {
            name for key, (_, names) in kinds if key[0] == "drifting_replicas" for name in names
        }

    def conclude(
        self,
        stage: str,
        step: int,
        results: Sequence[Result],
        actual: Mapping[str, FullTensor],
        expected: Tensors,
        evidence: Evidence,
    ) -> None:
        """Raises `Mismatch`, with the causes, if any result fails. A pass is left to `score`."""
        if failed := [result for result in results if not result.passed]:
            try:
                self.fail(Mismatch(diagnose(stage, step, failed, actual, expected, evidence)))
            except Mismatch:
                self.score(stage, step, results)
                raise

    def score(self, stage: str, step: int, results: Sequence[Result]) -> None:
        """Puts a stage's results into the report, once."""
        digests = start_digests([result.contents for result in results])
        if any(isinstance(digest, Future) for digest in digests):
            self._await_digests()  # or tensors that wait to be hashed would pile up
        for result, digest in zip(results, digests, strict=True):
            if isinstance(digest, Future):
                self._hashing[len(self._comparisons)] = digest
            verdict = result.verdict
            if stage == "grad" and verdict.resolution and verdict.exemption != "own_tolerance":
                hidden = max(verdict.resolution, self.could_hide.get(result.name, 0.0))
                verdict = replace(verdict, resolution=hidden)
            comparison = Comparison(
                stage=stage,
                step=step,
                name=result.name,
                error=verdict.error,
                tolerance=verdict.tolerance,
                digest=digest if isinstance(digest, str) else "",
                resolution=verdict.resolution,
            )
            self._comparisons.append(comparison)
            if result.passed:
                self._note_exemptions(stage, step, result)
        if stage == "grad":
            self.rate(results)
        if all(result.passed for result in results):
            self._require_sharp(stage, results)

    def notes(self) -> list[str]:
        return self._notes.texts()

    def caveats(self) -> dict[str, str]:
        return {name: " ".join(r.texts()) for name, r in self._caveats.items() if r.subjects}

    def exemptions(self) -> list[Exemption]:
        return [
            Exemption(kind, stage, steps=tuple(sorted(steps)), names=tuple(names), evidence=text)
            for (kind, stage, text), (steps, names) in self._exempted.items()
        ]

    def sharpness(self) -> Sharpness | None:
        if not self._sharpness:
            return None
        bluntest = max(self._sharpness, key=self._sharpness.__getitem__)
        return Sharpness(min(self._sharpness.values()), self._sharpness[bluntest], bluntest)

    def _await_digests(self) -> None:
        while self._hashing:
            index, digest = self._hashing.popitem()
            self._comparisons[index] = replace(self._comparisons[index], digest=digest.result())

    def _note_exemptions(self, stage: str, step: int, result: Result) -> None:
        """Those whose evidence the rule itself has drawn from the reference's replays."""
        if kind := result.verdict.exemption:
            self.exempt(kind, stage, step, [result.name], evidence=True)
        self.exempt("drifting_replicas", stage, step, [result.name], evidence=result.replicas > 1)

    def rate(self, results: Sequence[Result]) -> None:
        """Keeps each gradient's bluntest step, since a fault may come at any step."""
        for result in results:
            if result.passed and result.verdict.sharpness is not None and not result.is_blunt:
                known = self._sharpness.get(result.name, 0.0)
                self._sharpness[result.name] = max(known, result.verdict.sharpness)

    def _require_sharp(self, stage: str, results: Sequence[Result]) -> None:
        """A few gradients that are pure noise are normal. A stage that is mostly noise is not."""
        rated = [result for result in results if result.verdict.sharpness is not None]
        blunt = [result.name for result in rated if result.is_blunt]
        judged = len(results) if stage == "update" else len(rated)
        if stage in ("grad", "after_backward", "update") and 2 * len(blunt) > judged:
            self.refuse(
                "too_noisy",
                f"in the {stage} stage, the tolerance of {len(blunt)} of {judged} tensors is so "
                f"wide that a doubled value would pass ({some(blunt)}). Use a like-for-like "
                "Reference instead of a declared precision, or a better conditioned model.",
            )
