"""What a check found."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from gradparity._findings import Comparison, Exemption, Finding, Origin, Sharpness
from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._report.files import write_atomically
from gradparity._report.html.page import as_fragment, as_page
from gradparity._report.json_format import as_json, read_fields
from gradparity._report.text import as_text


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of `check_parity`: returned if parity holds, else on `ParityError.report`."""

    findings: list[Finding]
    """The tensors of the first stage that fails, in the reference's order."""
    comparisons: list[Comparison]
    losses: list[float]
    """The mean loss of the ranks, at each step that was reached."""
    reference_losses: list[float]
    notes: list[str]
    sharpness: Sharpness | None
    origin: Origin | None
    inputs: str
    """How `inputs` was read."""
    steps: int
    mesh: dict[str, int]
    environment: dict[str, str]
    sharding: list[list[ShardingEvent]]
    collectives: list[list[CollectiveEvent]]
    memory: list[list[MemoryEvent]]
    caveats: dict[str, str] = field(default_factory=dict)
    """Why a pass must not be taken at face value, by name."""
    exemptions: list[Exemption] = field(default_factory=list)
    checked: dict[str, str] = field(default_factory=dict)
    """What was checked, in words: the `wrapper`, the `parameters`, the `loss`, the `reference`."""

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def worst(self) -> Comparison | None:
        """The comparison whose error is largest for its tolerance."""
        return max(self.comparisons, key=lambda comparison: comparison.ratio, default=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page if `path` ends in `.html`, and otherwise JSON.

        If that fails, whatever was at `path` stays as it was.
        """
        path = Path(path)
        text = as_page(self) if path.suffix.lower() in (".html", ".htm") else as_json(self)
        write_atomically(path, text.encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Reads a report that this release, or an earlier one, saved as JSON.

        Raises:
            ValueError: The file is damaged, is not a report, or has a newer format.
        """
        return cls(**read_fields(Path(path).read_bytes(), os.fspath(path)))

    def _repr_html_(self) -> str:
        return as_fragment(self)

    def __repr__(self) -> str:
        return as_text(self)
