"""Collects what was compared and noticed, and turns it into the report."""

from collections.abc import Iterable, Sequence

from gradparity._findings import Comparison, Sharpness
from gradparity._judge.compare import Result
from gradparity._record.events import CollectiveEvent, MemoryEvent, Recorded, ShardingEvent
from gradparity._wording import some


class Scorecard:
    def __init__(self, world_size: int) -> None:
        self.comparisons: list[Comparison] = []
        self.losses: list[float] = []
        self.reference_losses: list[float] = []
        self.had_gradient: set[str] = set()
        self.active_hooks: set[str] = set()
        self.sharding: list[list[ShardingEvent]] = [[] for _ in range(world_size)]
        self.collectives: list[list[CollectiveEvent]] = [[] for _ in range(world_size)]
        self.memory: list[list[MemoryEvent]] = [[] for _ in range(world_size)]
        self._notes: dict[str, dict[str, None]] = {}
        self._sharpness: dict[str, float] = {}

    def note(self, text: str, about: Iterable[object] | None = None) -> None:
        """Notes `text` once. Its `{}` lists all that it was ever `about`, if there was any."""
        subjects = dict.fromkeys(map(str, about or ()))
        if about is None or subjects:
            self._notes.setdefault(text, {}).update(subjects)

    def notes(self) -> list[str]:
        return [text.replace("{}", some(about, 4)) for text, about in self._notes.items()]

    def keep_events(self, by_rank: Sequence[Recorded]) -> None:
        for rank, recorded in enumerate(by_rank):
            self.sharding[rank] += recorded.sharding
            self.collectives[rank] += recorded.collectives
            self.memory[rank] += recorded.memory

    def score(self, stage: str, step: int, results: Sequence[Result]) -> None:
        self.comparisons += [
            Comparison(stage, step, r.name, r.verdict.error, r.verdict.tolerance, r.digest)
            for r in results
        ]
        passed = [result for result in results if result.passed]
        self.note(
            "Rounding flipped a nearly tied unit (ReLU, max-pooling, top-k). The flip was "
            "reproduced and set aside, in: {}.",
            (result.name for result in passed if result.verdict.flipped),
        )
        self.note(
            "Copies along an axis that does not split the data differ, within the noise: {}.",
            (result.name for result in passed if result.copies > 1),
        )
        if stage == "grad":
            self._rate(passed)

    def sharpness(self) -> Sharpness | None:
        if not self._sharpness:
            return None
        bluntest = max(self._sharpness, key=self._sharpness.__getitem__)
        return Sharpness(min(self._sharpness.values()), self._sharpness[bluntest], bluntest)

    def _rate(self, results: Sequence[Result]) -> None:
        """Keeps each tensor's bluntest step, since a fault may come at any step."""
        self.note(
            "Too noisy for any wrong factor to show, as is a gradient that is zero in theory: {}.",
            (result.name for result in results if result.is_blunt),
        )
        for result in results:
            if result.verdict.sharpness is not None and not result.is_blunt:
                known = self._sharpness.get(result.name, 0.0)
                self._sharpness[result.name] = max(known, result.verdict.sharpness)
