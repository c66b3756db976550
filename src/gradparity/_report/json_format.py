"""The JSON form of a report.

The keys below are a promise to files that already exist, and are therefore spelt out rather than
taken from the dataclasses. If a record changes, convert here; if the meaning of a key changes,
raise `VERSION` and keep a reader for the old one.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from gradparity._findings import Comparison, Finding, Origin, Sharpness
from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._report.codecs import (
    COUNT,
    DTYPE,
    FLAG,
    INTEGER,
    NUMBER,
    TEXT,
    mapping,
    matching,
    optional,
    record,
    sequence,
)

if TYPE_CHECKING:
    from gradparity._report.report import Report

FORMAT = "gradparity-report"
VERSION = 1

_RANKS = sequence(COUNT, tuple)
_FINDING = record(
    Finding,
    stage=TEXT,
    step=COUNT,
    name=TEXT,
    ranks=_RANKS,
    error=NUMBER,
    tolerance=NUMBER,
    cause=TEXT,
    factor=optional(NUMBER),
    detail=TEXT,
)
_COMPARISON = record(
    Comparison,
    step=COUNT,
    stage=TEXT,
    name=TEXT,
    digest=matching("([0-9a-f]{32})?", "32 hexadecimal digits, or empty"),
    error=NUMBER,
    tolerance=NUMBER,
)
_SHARDING = record(
    ShardingEvent,
    kind=matching("unshard|reshard", '"unshard" or "reshard"'),
    module=TEXT,
    params=sequence(TEXT, tuple),
    phase=TEXT,
    prefetch=FLAG,
    step=optional(COUNT),
    index=COUNT,
)
_COLLECTIVE = record(
    CollectiveEvent,
    kind=TEXT,
    dtype=optional(DTYPE),
    in_bytes=COUNT,
    out_bytes=COUNT,
    ranks=_RANKS,
    op=optional(TEXT),
    phase=TEXT,
    module=optional(TEXT),
    peer=optional(INTEGER),
    step=optional(COUNT),
    index=COUNT,
    waited_at=optional(COUNT),
    source=TEXT,
)
_MEMORY = record(
    MemoryEvent, phase=TEXT, peak_bytes=INTEGER, live_bytes=INTEGER, step=optional(COUNT)
)
_REPORT = record(
    dict,
    environment=mapping(TEXT),
    mesh=mapping(COUNT),
    steps=COUNT,
    inputs=TEXT,
    findings=sequence(_FINDING),
    origin=optional(record(Origin, module=optional(TEXT), detail=TEXT)),
    sharpness=optional(record(Sharpness, best=NUMBER, worst=NUMBER, bluntest=TEXT)),
    notes=sequence(TEXT),
    losses=sequence(NUMBER),
    reference_losses=sequence(NUMBER),
    comparisons=sequence(_COMPARISON),
    sharding=sequence(sequence(_SHARDING)),
    collectives=sequence(sequence(_COLLECTIVE)),
    memory=sequence(sequence(_MEMORY)),
)


def as_json(report: Report) -> str:
    document = {"format": FORMAT, "version": VERSION, **_REPORT.write(report)}
    lines = (f" {json.dumps(key)}: {_by_line(value, ' ')}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _by_line(value: object, indent: str) -> str:
    """One record a line, so that the diff of two stored reports shows the tensors that changed."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict | list)):
        return json.dumps(value, allow_nan=False)
    lines = (f"{indent} {_by_line(item, indent + ' ')}" for item in value)
    return "[\n" + ",\n".join(lines) + f"\n{indent}]"


def read_fields(content: bytes, source: str) -> dict[str, Any]:
    """The fields of the `Report` in `content`, which is called `source` in errors."""
    document = _parse(content, source)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(
            f'{source} is JSON, but not a gradparity report: it lacks "format": "{FORMAT}". '
            "Pass a file that Report.save wrote."
        )
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, but this release of gradparity reads only up "
            f"to version {VERSION}. Upgrade gradparity."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"its format version must be 1 or more, but is {version!r:.40}")
        fields: dict[str, Any] = _REPORT.read(document, "report")
        _require_consistent(fields)
    except ValueError as error:
        raise _damaged(source, str(error)) from None
    return fields


def _parse(content: bytes, source: str) -> object:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise _damaged(source, f"byte {error.start} is not {error.encoding} text") from None
    if not text.strip():
        raise _damaged(source, "it is empty")
    if re.match(r"\s*<[!?a-zA-Z]", text):
        raise ValueError(
            f"{source} is HTML or XML, which cannot be loaded. Save the report as .json too."
        )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(source, f"it is cut short, or is not JSON ({error})") from None


def _require_consistent(fields: dict[str, Any]) -> None:
    if len(fields["losses"]) != len(fields["reference_losses"]):
        raise ValueError("losses and reference_losses differ in length")
    if len({len(fields[probe]) for probe in ("sharding", "collectives", "memory")}) > 1:
        raise ValueError("sharding, collectives and memory differ in their number of ranks")
    if not fields["findings"] and any(c.error > c.tolerance for c in fields["comparisons"]):
        raise ValueError("it has an error above its tolerance, but has no findings")
    places = Counter((c.step, c.stage, c.name) for c in fields["comparisons"])
    for (step, stage, name), count in places.items():
        if step >= fields["steps"]:
            raise ValueError(f"it compares step {step}, but steps is {fields['steps']}")
        if count > 1:
            raise ValueError(f"{name!r} is listed {count} times in {stage!r} of step {step}")


def _damaged(source: str, reason: str) -> ValueError:
    return ValueError(
        f"{source} is not a readable gradparity report: {reason}. Restore the file, or run the "
        "check and save it again."
    )
