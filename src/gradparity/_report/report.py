"""What a check found, and how it is saved."""

from __future__ import annotations

import os
import platform
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

import gradparity
from gradparity._findings import Comparison, Exemption, Finding, Origin, Sharpness
from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._report.json_format import as_json, read_report
from gradparity._report.page import as_html
from gradparity._report.text import as_text


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of a check: returned if parity holds, else on `ParityError.report`."""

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
        is_page = path.suffix.lower() in (".html", ".htm")
        text = as_html(self, standalone=True) if is_page else as_json(self)
        _write_atomically(path, text.encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Reads a report that this release, or an earlier one, saved as JSON.

        Raises:
            ValueError: The file is damaged, is not a report, or has a newer format.
        """
        return read_report(cls, Path(path).read_bytes(), os.fspath(path))

    def _repr_html_(self) -> str:
        return as_html(self, standalone=False)

    def __repr__(self) -> str:
        return as_text(self)


def describe_environment(device: torch.device) -> dict[str, str]:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "gradparity": gradparity.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.system(),
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
    }


def _write_atomically(path: Path, content: bytes) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    # Not from tempfile, whose files only their owner can read.
    draft = target.parent / f".gradparity-{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
