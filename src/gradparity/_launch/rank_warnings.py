"""Collects the ranks' Python warnings, so that a check can state each once and print nothing."""

import textwrap
import warnings
from contextlib import suppress
from pathlib import Path

from gradparity._wording import counted, name_ranks

_MOST = 3
_LONGEST = 240


def divert_warnings(folder: Path, rank: int) -> None:
    """To a file, since a rank is killed without notice once its check has failed."""

    def keep(message: Warning | str, category: type[Warning], *where: object) -> None:
        text = textwrap.shorten(f"{category.__name__}: {message}", _LONGEST, placeholder=" ...")
        with suppress(OSError), (folder / f"warnings-{rank}").open("ab") as file:
            file.write(f"{text}\n".encode(errors="replace"))

    warnings.showwarning = keep  # type: ignore[assignment]


def describe_warnings(folder: Path) -> list[str]:
    ranks_of: dict[str, set[int]] = {}
    for file in sorted(folder.glob("warnings-*")):
        for text in file.read_bytes().decode(errors="replace").splitlines():
            ranks_of.setdefault(text, set()).add(int(file.name.partition("-")[2]))
    lines = [f"On {name_ranks(ranks)}, {text}" for text, ranks in ranks_of.items()]
    if len(lines) > _MOST:
        lines[_MOST:] = [f"The ranks gave {counted(len(lines) - _MOST, 'more warning')}."]
    return lines
