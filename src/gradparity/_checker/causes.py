"""Why a loss or gradients are wrong: the reference makes each known mistake on purpose."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from gradparity._checker.first_pass import comparable
from gradparity._checker.replay import LOSS, StepReplay, units_for
from gradparity._diagnosis.diagnose import SAME_ROUNDING, diagnose, likeness
from gradparity._diagnosis.failure import Mistake
from gradparity._findings import Finding
from gradparity._reference.arithmetic import Mean
from gradparity._reference.passes import Pass, Start
from gradparity._shards.assemble import FullTensor, Gathered
from gradparity._tolerance.compare import Result, eps
from gradparity._tolerance.distance import fingerprint, sketch
from gradparity._tolerance.noise import Tensors
from gradparity._wording import name_dtype, some

# A fit of the micro-batches' weights needs this many elements for each, and no more tensors.
_ELEMENTS_PER_WEIGHT = 8
_FITTED_TENSORS = 8
_SAMPLED_ELEMENTS = 64
_SAME_WEIGHT = 0.03
_LARGEST_HALF_ROUNDING = 0.05
# With a blunter tolerance, a loss could be off by a logarithm by chance.
_SHARP_OFFSET = 1e-3


@dataclass(frozen=True)
class FailedPass:
    """The ranks' pass, and the reading of the batches that fits it best."""

    replay: StepReplay
    done: Pass
    expected: Tensors
    actual: Gathered | None
    grads: Sequence[Result]
    has_same_forward: bool
    """Whether the ranks' loss, or the outputs of their calls, are the reference's to the bit."""
    as_split: Sequence[Start] = ()
    """Each batch apart, if the reading joins or weights them."""
    _rank_samples: dict[int, Tensors] = field(default_factory=dict)

    @cached_property
    def failed(self) -> list[Result]:
        return [result for result in self.grads if not result.passed]

    def grad_findings(self) -> list[Finding]:
        replay = self.replay
        if self.actual is None:
            return []
        evidence = replay.check.evidence(
            replay.micro_batches,
            rank_gradients=self._rank_gradients,
            earlier=replay.earlier,
            lower_precisions=self._lower_precisions,
            mistakes=self._mistakes,
        )
        return diagnose("grad", replay.step, self.failed, self.actual, self.expected, evidence)

    def call_findings(
        self, stage: str, failed: Sequence[Result], actual: Mapping[str, FullTensor]
    ) -> list[Finding]:
        """For what a program's calls returned or passed back."""
        evidence = self.replay.check.evidence(
            lower_precisions=self._lower_precisions, mistakes=self._mistakes
        )
        expected = self.replay.outputs(self.done)
        return diagnose(stage, self.replay.step, failed, actual, expected, evidence)

    def loss_finding(
        self, result: Result, mean: Mapping[str, FullTensor], losses: Mapping[int, float]
    ) -> Finding:
        """One number shows little of its cause, but the gradients that follow from it may."""
        replay = self.replay
        card = self.replay.check.card
        allowed = result.verdict.allowed
        behind = self.grad_findings()
        factors = [finding.factor for finding in behind if finding.factor is not None]
        evidence = replay.check.evidence(factors=factors, mistakes=self._mistakes)
        expected = {LOSS: replay.outputs(self.done)[LOSS]}
        (finding,) = diagnose("loss", replay.step, [result], mean, expected, evidence)
        rounded = [f for f in behind if f.cause == "precision"]
        offset = self._offset(allowed, are_grads_right=bool(self.grads) and not behind)
        if finding.cause == "unknown" and 2 * len(rounded) > len(behind):
            finding = replace(finding, cause="precision", detail=rounded[0].detail)
        elif finding.cause == "unknown" and self._replicas_differ(losses, allowed):
            detail = "ranks that have the same data got different losses"
            finding = replace(finding, cause="replicas_differ", detail=detail)
        elif finding.cause == "unknown" and offset:
            finding = replace(finding, cause="offset", detail=offset)
        sides = f"{card.losses[-1]:.7g} on the ranks against {card.reference_losses[-1]:.7g}"
        return replace(
            finding,
            name="loss",
            detail="; ".join(filter(None, [sides, finding.detail])),
            ranks=self._wrong_ranks(losses, allowed) or finding.ranks,
        )

    def _offset(self, allowed: float, are_grads_right: bool) -> str:
        check = self.replay.check
        offset = check.card.losses[-1] - check.card.reference_losses[-1]
        detail = f"it is off by {offset:.4g}"
        detail += ", and yet the gradients are right" if are_grads_right else ""
        for axis, size in check.layout.axes.items():
            fits = size > 1 and abs(abs(offset) - math.log(size)) <= allowed
            if fits and (are_grads_right or allowed < _SHARP_OFFSET):
                return f"{detail}; that is the logarithm of the size of axis {axis!r}"
        return detail if are_grads_right else ""

    def _wrong_ranks(self, losses: Mapping[int, float], allowed: float) -> tuple[int, ...]:
        if self.replay.reading.is_joined:
            return ()
        ends = self.done.ends
        dp_rank = self.replay.check.layout.dp_rank
        return tuple(
            r for r, loss in losses.items() if not abs(loss - ends[dp_rank(r)].loss) <= allowed
        )

    def _replicas_differ(self, losses: Mapping[int, float], allowed: float) -> bool:
        layout = self.replay.check.layout
        if "cp" in layout.axes:  # there each rank has the loss of its own tokens
            return False
        first = {layout.dp_rank(rank): loss for rank, loss in reversed(list(losses.items()))}
        return any(abs(loss - first[layout.dp_rank(r)]) > allowed for r, loss in losses.items())

    def _rank_gradients(self) -> Iterator[Tensors]:
        replay = self.replay
        starts = replay.reading.starts if len(replay.reading.starts) > 1 else replay.rank_starts
        if len(starts) > 1:
            yield from map(self._rank_gradient, range(len(starts)), starts)

    def _rank_gradient(self, dp_rank: int, start: Start) -> Tensors:
        grads = self.replay.run([start]).grads
        self._rank_samples[dp_rank] = {name: grads[name] for name in self._sample if name in grads}
        return grads

    @cached_property
    def _sample(self) -> list[str]:
        """A few small gradients that fail, which can show what a reduction would make of all."""
        wrong = {result.name: self.expected[result.name] for result in self.failed}
        enough = (name for name in wrong if wrong[name].numel() >= _SAMPLED_ELEMENTS)
        few = {
            n: wrong[n] for n in sorted(enough, key=lambda n: wrong[n].numel())[:_FITTED_TENSORS]
        }
        return sorted(comparable(self.actual, few)) if self.actual is not None else []

    def _may_be_reduced_in(self, dtype: torch.dtype) -> bool:
        """Asked of the sample, which spares a failure up to four passes."""
        if self.actual is None or not self._rank_samples or self.replay.reading.is_joined:
            return True
        mean = Mean(len(self._rank_samples), dtype)
        ranks = self.actual.tensors()
        for sample in self._rank_samples.values():
            for name, grad in sample.items():
                mean.add(name, grad.clone())
        fits = [
            likeness(sketch(ranks[name], self.expected[name]), sketch(grad, self.expected[name]))
            for name, grad in mean.result(self.replay.check.reference.plain.params).items()
        ]
        return not fits or max(fits) > SAME_ROUNDING

    def _mistakes(self) -> Iterator[Mistake]:
        """The loss and the gradients that each common mistake would give."""
        replay = self.replay
        if self.as_split:
            detail = "the plain model gives the same when it too is run on each batch apart"
            yield Mistake("depends_on_split", detail, replay.outputs(replay.run(self.as_split)))
        for detail, weights in self._miscounts:
            pairs = zip(replay.rank_starts, weights, strict=True)
            starts = [replace(start, weights=counts) for start, counts in pairs]
            yield Mistake("not_accumulated", detail, replay.outputs(replay.run(starts)))
        # A mode that changed the gradients would have changed the loss.
        if self.has_same_forward:
            return
        for training, mode in ((False, "eval"), (True, "train")):
            if any(saved["training"] != training for saved in replay.rank_starts[0].attributes):
                starts = [_in_mode(start, training) for start in replay.reading.starts]
                detail = f"the plain model gives the same in {mode} mode"
                try:
                    yield Mistake("training_mode", detail, replay.outputs(replay.run(starts)))
                except Exception:  # the model cannot run so, and therefore the ranks did not
                    continue

    @cached_property
    def _miscounts(self) -> list[tuple[str, list[list[float]]]]:
        """How often each data rank may have counted each micro-batch, in words and in numbers."""
        count = self.replay.micro_batches
        ranks = len(self.replay.rank_starts)
        if count == 1 or any(len(s.micro_batches) != count for s in self.replay.rank_starts):
            return []
        if (fitted := self._fitted_weights(count)) is not None:
            return [(detail, fitted.tolist())] if (detail := _describe_fit(fitted)) else []
        guesses = [
            _only(count - 1, count),
            [count * weight for weight in _only(count - 1, count)],
            *(
                [weight if other == index else 1.0 for other in range(count)]
                for index, weight in itertools.product(range(count), (0.0, 2.0))
            ),
        ]
        return [(_describe_weights(weights), [weights] * ranks) for weights in guesses]

    def _fitted_weights(self, count: int) -> Tensor | None:
        """Those that fit the wrong gradients best, if there are enough of these to say."""
        if self.actual is None:
            return None
        wrong = {r.name: self.expected[r.name] for r in self.failed[-_FITTED_TENSORS:]}
        names = sorted(comparable(self.actual, wrong))
        ranks = self.actual.tensors()
        starts = self.replay.rank_starts
        if sum(wrong[name].numel() for name in names) < _ELEMENTS_PER_WEIGHT * count * len(starts):
            return None

        def folded(grads: Tensors) -> Tensor:
            parts = (grads[n] if n in grads else torch.zeros_like(wrong[n]) for n in names)
            return torch.cat([fingerprint(part) for part in parts]).nan_to_num(0.0, 0.0, 0.0)

        alone = (replace(s, weights=_only(i, count)) for s in starts for i in range(count))
        basis = torch.stack([folded(self.replay.run([start]).grads) for start in alone], 1)
        # Fitted as the change from 1, so that a micro-batch with no gradient counts as right.
        change = torch.linalg.pinv(basis) @ (folded(ranks) * len(starts) - basis.sum(1))
        weights: Tensor = (1 + change).view(len(starts), count)
        return weights

    def _lower_precisions(self) -> Iterator[tuple[str, Tensors]]:
        """The gradients in each precision that is a common accident.

        Equal losses leave only the sums in doubt. That spares the passes in half precision, which
        can take minutes on a CPU.
        """
        replay = self.replay
        check = self.replay.check
        same_loss = self.has_same_forward
        finest = min(eps(param.dtype) for param in check.reference.plain.params.values())
        dtypes = [d for d in (torch.bfloat16, torch.float16, torch.float32) if finest < eps(d)]
        base = replay.arithmetic
        guesses = {}
        for dtype in dtypes:
            name = name_dtype(dtype)
            units = units_for(check, dtype, replay.ranks_compile)
            guesses[f"a reduction in {name}"] = replace(base, reduce_dtype=dtype)
            if not same_loss:
                guesses[f"computing in {name}"] = replace(base, param_dtype=dtype, units=units)
            if not same_loss and dtype.itemsize == 2:
                guesses[f"autocast to {name}"] = replace(base, autocast=dtype)
        guesses["a reduction in float8_e4m3fn"] = replace(base, reduce_dtype=torch.float8_e4m3fn)
        guesses["a reduction in float8_e5m2"] = replace(base, reduce_dtype=torch.float8_e5m2)
        if check.reference.device.type == "cuda":
            guesses["computing in TF32"] = replace(base, tf32=True)
        for description, arithmetic in guesses.items():
            wire = arithmetic.reduce_dtype
            if wire is not None and wire != base.reduce_dtype and not self._may_be_reduced_in(wire):
                continue
            try:
                yield description, replay.outputs(replay.run(arithmetic=arithmetic))
            except RuntimeError:  # the model cannot run so, and therefore the ranks did not
                continue
        is_small = any(result.verdict.error < _LARGEST_HALF_ROUNDING for result in self.failed)
        if replay.micro_batches > 1 and is_small:
            for dtype in dtypes:
                yield f"adding up micro-batches in {name_dtype(dtype)}", self._accumulated(dtype)

    def _accumulated(self, dtype: torch.dtype) -> Tensors:
        starts = self.replay.rank_starts
        count = self.replay.micro_batches
        mean: dict[str, Tensor] = {}
        for start in starts:
            totals: dict[str, Tensor] = {}
            for index in range(count):
                grads = self.replay.run([replace(start, weights=_only(index, count))]).grads
                for name, grad in grads.items():
                    total = grad + totals.get(name, 0)
                    totals[name] = total if total.is_complex() else total.to(dtype).to(grad.dtype)
            mean |= {name: mean.get(name, 0) + t / len(starts) for name, t in totals.items()}
        return mean


def _only(index: int, count: int) -> list[float]:
    return [float(other == index) for other in range(count)]


def _describe_fit(weights: Tensor) -> str:
    """Nothing, unless a loop over micro-batches could have these weights."""
    mean = weights.mean(0)
    near = _SAME_WEIGHT * float(weights.max())
    if weights.min() < -near or (weights.amax(1) - weights.amin(1)).max() <= near:
        return ""
    if (weights - mean).abs().max() <= near:
        return _describe_weights(mean.tolist())
    # Other fractions on each rank would be its token counts.
    if (weights - weights.round()).abs().max() > near:
        return ""
    rank = int((weights - 1).abs().amax(1).argmax())
    return f"on data rank {rank}, {_describe_weights(weights[rank].tolist())}"


def _describe_weights(weights: Sequence[float]) -> str:
    shown = [round(w) if abs(w - round(w)) < _SAME_WEIGHT else float(f"{w:.3g}") for w in weights]
    odd = [index for index, weight in enumerate(shown) if weight != 1]
    if not any(shown[:-1]):
        return "it is that of the last micro-batch alone"
    if len(odd) == 1 and shown[odd[0]] in (0, 2):
        fate = "is counted twice" if shown[odd[0]] else "is lost"
        return f"micro-batch {odd[0]} of {len(shown)} (from 0) {fate}"
    return f"the micro-batches count {some(map(str, shown), 8)} times, and should count once each"


def _in_mode(start: Start, training: bool) -> Start:
    return replace(start, attributes=[saved | {"training": training} for saved in start.attributes])
