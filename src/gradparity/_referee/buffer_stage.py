"""The `buffer` stage: data rank 0's buffers, and those that all ranks must share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered
from gradparity._judge.bits import same_bits
from gradparity._judge.compare import compare
from gradparity._judge.distance import measure
from gradparity._judge.noise import Noise, Shake, Tensors
from gradparity._judge.tolerance import Tolerance
from gradparity._judge.verdict import eps, first_bound
from gradparity._referee.match import Match
from gradparity._referee.replay import StepReplay
from gradparity._shards.snapshot import Snapshot
from gradparity._train.arithmetic import restoring
from gradparity._train.passes import End, Pass


class BufferStage:
    """`ends` are from the step's pass, which ran with the parameters `start`."""

    def __init__(
        self, match: Match, replay: StepReplay, ends: Sequence[End], start: Gathered
    ) -> None:
        self._match, self._replay, self._ends, self._start = match, replay, ends, start
        self._plain = match.reference.plain

    def judge(self, step: int, snapshots: Sequence[Snapshot]) -> list[Finding]:
        match = self._match
        match.buffers = [snapshot.buffers for snapshot in snapshots]
        self._want = self._plain.buffers()
        if not self._want:
            return []
        first, everyone = match.buffers_of(0), match.gathered(match.buffers)
        self._choose_readings(first.tensors())
        got = {
            n: (everyone if n in match.replicated else first)[n] for n in self._want if n in first
        }
        replays = replace(self._replay.replays(), shaken=self._shaken, modelled=self._modelled)
        grain = eps(match.plan.precision.compute)
        rule = Tolerance(Noise(self._want, replays), grain, match.tolerances)
        results = compare(got, self._want, rule)
        match.card.note(
            "These buffers differ between ranks, as BatchNorm's rightly do: {}. Name those that "
            "must be equal in Options(replicated_buffers=...).",
            (name for name in got if len(everyone[name].copies) > len(got[name].copies)),
        )
        return match.conclude("buffer", step, results, got, self._want, match.clues())

    def _choose_readings(self, got: Tensors) -> None:
        """A buffer may reflect the rank's own batches or all of them: expects the nearer."""
        errors = {
            name: measure(got[name], want)
            for name, want in self._want.items()
            if name in got
            and got[name].shape == want.shape
            and not same_bits(got[name], want.cpu())
        }
        off = {
            name: distance.error
            for name, distance in errors.items()
            if distance.error > first_bound(self._want[name].dtype) * distance.size
        }
        for name, reading in self._readings(list(off)) if off else ():
            if reading.shape == got[name].shape:
                error = measure(got[name], reading).error
                if error < off[name]:
                    off[name], self._want[name] = error, reading.to(self._want[name].dtype)

    def _readings(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        replay = self._replay
        with self._rewound():
            ends = replay.run(replay.rank_starts).ends if replay.is_global else self._ends
            joined = None if replay.is_global else replay.joined()
        start = self._replay.rank_starts[0].buffers
        for name in names:
            values = [end.buffers[name] for end in ends if name in end.buffers]
            # What a hook has changed is the hook's to decide.
            if not same_bits(self._ends[0].buffers.get(name, self._want[name]), self._want[name]):
                continue
            others = [joined.ends[0].buffers[name]] if joined is not None else []
            if name in start and all(value.shape == start[name].shape for value in values):
                others += _combinations(torch.stack(values), start[name].to(values[0].device))
            yield from ((name, reading) for reading in [*values[:1], *others])

    def _shaken(self, shake: Shake) -> Tensors:
        with self._rewound():
            return self._moved_by(self._replay.shaken(shake))

    def _modelled(self) -> list[Tensors]:
        with self._rewound():
            return [self._moved_by(done) for done in self._replay.modelled()]

    def _moved_by(self, done: Pass) -> Tensors:
        """What is expected, moved as far as this pass has moved the buffers."""
        clean, moved = self._ends[0].buffers, done.ends[0].buffers
        return {
            name: want + (moved[name] * 1.0 - clean[name] * 1.0)
            if name in clean and moved[name].shape == clean[name].shape == want.shape
            else want
            for name, want in self._want.items()
        }

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        with restoring(self._plain.values()):
            self._plain.load_params(self._start.tensors())
            yield


def _combinations(by_rank: Tensor, start: Tensor) -> list[Tensor]:
    """The ways in which ranks pool a buffer: the mean, the sum of the changes, the extremes."""
    if by_rank.is_complex():
        return [by_rank.mean(0)]
    wide = by_rank.double()
    return [wide.mean(0), start + (wide - start.double()).sum(0), wide.amax(0), wide.amin(0)]
