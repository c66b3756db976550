"""The `after_backward` and `after_step` stages: the user's hook, run from the ranks' state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered
from gradparity._judge.bits import same_bits
from gradparity._judge.compare import Result, compare
from gradparity._judge.noise import Noise, Replays, Shake, Tensors
from gradparity._judge.tolerance import Tolerance
from gradparity._referee.match import Match
from gradparity._shards.snapshot import Snapshot
from gradparity._train.arithmetic import cast_params, restoring, rounding_unit, shake_in_place

# A clipping factor is rounded as each norm, the total norm, the ratio and the product.
_FACTOR_ROUNDINGS = 4


class _HookStage:
    stage: str

    def __init__(self, match: Match, step: int, snapshots: Sequence[Snapshot]) -> None:
        self._match, self._step, self._snapshots = match, step, snapshots
        self._reference, self._plain = match.reference, match.reference.plain
        self._hook: Callable[..., Any] | None = getattr(match.reference.recipe, self.stage)
        self.is_idle = self._hook is None and all(s.tensors is None for s in snapshots)

    def run_hook(self) -> None:
        random = self._snapshots[0].random
        assert random is not None
        self._reference.run_hook(self._hook, self._step, random)

    def _again(self, shake: Shake | None) -> Tensors:
        """The hook's result once more, from the ranks' state, shaken."""
        raise NotImplementedError

    def _compare(self, got: Gathered, want: Tensors, before: Tensors) -> list[Result]:
        match = self._match
        if self.stage not in match.card.active_hooks and _differ(want, before):
            match.card.active_hooks.add(self.stage)
        unit = rounding_unit(*{tensor.dtype for tensor in want.values()})
        noise = Noise(want, Replays(self._again, self._in_float64, unit))
        rule = Tolerance(noise, match.storage_grain, match.tolerances, _FACTOR_ROUNDINGS)
        return compare(got, want, rule, match.drifting if self.stage == "after_step" else ())

    def _in_float64(self) -> Iterator[Tensors]:
        """An fp32 norm of millions of elements is biased, and less so when taken in shards."""
        try:
            with cast_params(self._plain, torch.float64):
                result = self._again(None)
        except RuntimeError:  # the hook mixes in tensors of its own
            return
        yield result


class AfterBackward(_HookStage):
    stage = "after_backward"

    def judge(self, raw: Gathered, having: set[str]) -> tuple[list[Finding], Gathered, set[str]]:
        """Also returns the ranks' final gradients, and the names that the reference has one for."""
        self._raw, self._having = raw.tensors(), having
        got = self._match.gathered((s.tensors for s in self._snapshots), else_from=raw)
        self._reference.load_grads(self._raw, having)
        self.run_hook()
        own, on_ranks = self._plain.grads(), got.tensors()
        want = {
            name: own[name] if name in own else torch.zeros_like(value)
            for name, value in self._plain.values().items()
            if name in own or name in on_ranks
        }
        results = self._compare(got, want, self._raw)
        clues = self._match.clues()
        findings = self._match.conclude(self.stage, self._step, results, got, want, clues)
        return findings, got, set(own)

    def _again(self, shake: Shake | None) -> Tensors:
        with self._reference.aside():
            self._reference.load_grads(self._raw, self._having)
            if shake is not None:
                shake_in_place(self._plain.grads(), shake)
            self.run_hook()
            return self._plain.grads()


class AfterStep(_HookStage):
    stage = "after_step"

    def judge(self) -> list[Finding]:
        match = self._match
        self._before = match.params.tensors()
        got = match.gathered((s.tensors for s in self._snapshots), else_from=match.params)
        self.run_hook()
        want = self._plain.values()
        results = self._compare(got, want, self._before)
        clues = match.clues(before=self._before)
        findings = match.conclude(self.stage, self._step, results, got, want, clues)
        if not findings:
            match.follow(got)
        return findings

    def _again(self, shake: Shake | None) -> Tensors:
        values = self._plain.values()
        with self._reference.aside(), restoring(values):
            self._plain.load_params(self._before)
            if shake is not None:
                shake_in_place(values, shake)
            self.run_hook()
            return {name: value.clone() for name, value in self._plain.values().items()}


def _differ(after: Mapping[str, Tensor], before: Tensors) -> bool:
    return any(n in before and not same_bits(t.cpu(), before[n]) for n, t in after.items())
