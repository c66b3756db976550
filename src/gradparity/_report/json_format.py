"""The JSON form of a report. Reading checks every value, and says where a bad one is.

The keys below are a promise to files that already exist, and are therefore spelt out rather than
taken from the dataclasses. To add a key or change its meaning, raise `VERSION` and add a migration.
"""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gradparity._findings import Comparison, Exemption, Finding, Origin, Sharpness
from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._wording import name_dtype

if TYPE_CHECKING:
    from gradparity._report.report import Report

FORMAT = "gradparity-report"
VERSION = 2

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


@dataclass(frozen=True)
class _Codec:
    """`read(value, place)` raises `ValueError`, in which `place` names the value."""

    write: Callable[[Any], Any]
    read: Callable[[Any, str], Any]


def _require(holds: bool, value: object, place: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"{place} must be {expected}, but is {reprlib.repr(value)}")


def _plain(kind: type, expected: str, accepts: Callable[[Any], object] = lambda _: True) -> _Codec:
    def read(value: Any, place: str) -> Any:
        _require(type(value) is kind and bool(accepts(value)), value, place, expected)
        return value

    return _Codec(kind, read)


def _write_number(value: float) -> float | str:
    if math.isfinite(value):
        return float(value)
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _read_number(value: Any, place: str) -> float:
    if isinstance(value, str) and value in _NOT_FINITE:
        return _NOT_FINITE[value]
    # Tools that rewrite JSON turn 1.0 into 1.
    is_number = type(value) is float or (type(value) is int and value.bit_length() < 1024)
    _require(is_number, value, place, "a number")
    return float(value)


def _read_dtype(value: Any, place: str) -> Any:
    dtype = vars(torch).get(value) if isinstance(value, str) else None
    _require(isinstance(dtype, torch.dtype), value, place, f"a dtype of torch {torch.__version__}")
    return dtype


_TEXT = _plain(str, "a string")
_FLAG = _plain(bool, "true or false")
_INTEGER = _plain(int, "a whole number", lambda value: abs(value) < 2**63)
_COUNT = _plain(int, "a whole number, 0 or more", lambda value: 0 <= value < 2**63)
_NUMBER = _Codec(_write_number, _read_number)
_DTYPE = _Codec(name_dtype, _read_dtype)


def _matching(pattern: str, expected: str) -> _Codec:
    return _plain(str, expected, re.compile(pattern).fullmatch)


def _optional(codec: _Codec) -> _Codec:
    return _Codec(
        lambda value: None if value is None else codec.write(value),
        lambda value, place: None if value is None else codec.read(value, place),
    )


def _sequence(codec: _Codec, build: Callable[[Iterable[Any]], Any] = list) -> _Codec:
    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, list), value, place, "a list")
        return build(codec.read(item, f"{place}[{index}]") for index, item in enumerate(value))

    return _Codec(lambda items: [codec.write(item) for item in items], read)


def _mapping(codec: _Codec) -> _Codec:
    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, dict), value, place, "an object")
        return {key: codec.read(item, f"{place}.{key}") for key, item in value.items()}

    return _Codec(lambda items: {key: codec.write(item) for key, item in items.items()}, read)


def _record(build: Callable[..., Any], /, **fields: _Codec) -> _Codec:
    """An object that has all of `fields`. Other keys are ignored, so a release may add some."""

    def write(value: Any) -> dict[str, Any]:
        return {key: codec.write(getattr(value, key)) for key, codec in fields.items()}

    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, dict), value, place, "an object")
        if missing := [key for key in fields if key not in value]:
            raise ValueError(f"{place} has no {missing[0]!r}")
        return build(**{key: c.read(value[key], f"{place}.{key}") for key, c in fields.items()})

    return _Codec(write, read)


_RANKS = _sequence(_COUNT, tuple)
_FINDING = _record(
    Finding,
    stage=_TEXT,
    step=_COUNT,
    name=_TEXT,
    ranks=_RANKS,
    error=_NUMBER,
    tolerance=_NUMBER,
    cause=_TEXT,
    factor=_optional(_NUMBER),
    detail=_TEXT,
)
_COMPARISON = _record(
    Comparison,
    step=_COUNT,
    stage=_TEXT,
    name=_TEXT,
    digest=_matching("([0-9a-f]{32})?", "32 hexadecimal digits, or empty"),
    error=_NUMBER,
    tolerance=_NUMBER,
    resolution=_optional(_NUMBER),
)
_EXEMPTION = _record(
    Exemption,
    kind=_TEXT,
    stage=_TEXT,
    steps=_sequence(_COUNT, tuple),
    names=_sequence(_TEXT, tuple),
    evidence=_TEXT,
)
_SHARDING = _record(
    ShardingEvent,
    kind=_matching("unshard|reshard", '"unshard" or "reshard"'),
    module=_TEXT,
    params=_sequence(_TEXT, tuple),
    phase=_TEXT,
    prefetch=_FLAG,
    step=_optional(_COUNT),
    index=_COUNT,
)
_COLLECTIVE = _record(
    CollectiveEvent,
    kind=_TEXT,
    dtype=_optional(_DTYPE),
    in_bytes=_COUNT,
    out_bytes=_COUNT,
    ranks=_RANKS,
    op=_optional(_TEXT),
    phase=_TEXT,
    module=_optional(_TEXT),
    peer=_optional(_INTEGER),
    step=_optional(_COUNT),
    index=_COUNT,
    waited_at=_optional(_COUNT),
    source=_TEXT,
)
_MEMORY = _record(
    MemoryEvent, phase=_TEXT, peak_bytes=_INTEGER, live_bytes=_INTEGER, step=_optional(_COUNT)
)
_REPORT = _record(
    dict,
    environment=_mapping(_TEXT),
    mesh=_mapping(_COUNT),
    steps=_COUNT,
    inputs=_TEXT,
    checked=_mapping(_TEXT),
    caveats=_mapping(_TEXT),
    exemptions=_sequence(_EXEMPTION),
    findings=_sequence(_FINDING),
    origin=_optional(_record(Origin, module=_optional(_TEXT), detail=_TEXT)),
    sharpness=_optional(_record(Sharpness, best=_NUMBER, worst=_NUMBER, bluntest=_TEXT)),
    notes=_sequence(_TEXT),
    losses=_sequence(_NUMBER),
    reference_losses=_sequence(_NUMBER),
    comparisons=_sequence(_COMPARISON),
    sharding=_sequence(_sequence(_SHARDING)),
    collectives=_sequence(_sequence(_COLLECTIVE)),
    memory=_sequence(_sequence(_MEMORY)),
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
        for older in range(version, VERSION):
            document = _MIGRATIONS[older](document)
        fields: dict[str, Any] = _REPORT.read(document, "report")
        _require_consistent(fields)
    except ValueError as error:
        raise _damaged(source, str(error)) from None
    return fields


def _from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 recorded no caveats, exemptions or resolutions, nor what was checked."""
    migrated: dict[str, Any] = document | {"caveats": {}, "exemptions": [], "checked": {}}
    if isinstance(found := document.get("comparisons"), list):
        migrated["comparisons"] = [
            each | {"resolution": None} if isinstance(each, dict) else each for each in found
        ]
    return migrated


_MIGRATIONS = {1: _from_version_1}


def _parse(content: bytes, source: str) -> object:
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise _damaged(source, f"byte {error.start} is not {error.encoding} text") from None
    except (ValueError, RecursionError) as error:
        if not content.strip():
            raise _damaged(source, "it is empty") from None
        if re.match(rb"\s*<[!?a-zA-Z]", content):
            raise ValueError(
                f"{source} is HTML or XML, which cannot be loaded. Save the report as .json too."
            ) from None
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
