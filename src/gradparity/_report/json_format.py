"""The JSON form of a report: its fields, and those of its records, under their own names.

Those names are therefore a promise to files that exist. To add a field or change its meaning, raise
`VERSION` and add a migration.
"""

import dataclasses
import json
import math
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from gradparity._nested import leaves
from gradparity._wording import name_dtype

if TYPE_CHECKING:
    from gradparity._report.report import Report

FORMAT = "gradparity-report"
VERSION = 2


def as_json(report: "Report") -> str:
    document = {"format": FORMAT, "version": VERSION, **_as_plain(report)}
    lines = (f" {json.dumps(key)}: {_by_line(value, ' ')}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _as_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return name_dtype(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # As a string, since strict JSON has no NaN or Infinity.
    return value


def _by_line(value: object, indent: str) -> str:
    """One record a line, so that the diff of two stored reports shows the tensors that changed."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict | list)):
        return json.dumps(value, allow_nan=False)
    lines = (f"{indent} {_by_line(item, indent + ' ')}" for item in value)
    return "[\n" + ",\n".join(lines) + f"\n{indent}]"


def read_report(kind: type["Report"], content: bytes, source: str) -> "Report":
    """Parses, migrates and validates a saved report. `source` names the file in errors."""
    import msgspec  # Only here, so that a check does not wait for it.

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
        # Fields with a default are required too, or a file without its caveats would read as a
        # clean pass.
        for field in dataclasses.fields(kind):
            if field.name not in document:
                raise ValueError(f"report has no {field.name!r}")
        # Not strict, which lets it read "NaN", and the 1 that other tools make of 1.0.
        report = msgspec.convert(document, kind, strict=False, dec_hook=_read_dtype)
        _require_as_written(report, document)
        _require_consistent(report)
    except (ValueError, msgspec.ValidationError) as error:
        raise _damaged(source, str(error)) from None
    return report


def _read_dtype(kind: type, name: object) -> torch.dtype:
    dtype = vars(torch).get(str(name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r:.40} is no dtype of torch {torch.__version__}")
    return dtype


def _from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 recorded no caveats or exemptions, nor what was checked."""
    return document | {"caveats": {}, "exemptions": [], "checked": {}}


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


def _require_as_written(report: "Report", document: dict[str, Any]) -> None:
    """Nothing may have been read as another type, such as a number from a string."""
    given = leaves(_as_plain(document))
    for place, value in leaves(_as_plain(report)).items():
        if given.get(place, value) != value:
            raise ValueError(f"{'.'.join(map(str, place))} has the wrong type")


def _require_consistent(report: "Report") -> None:
    if len(report.losses) != len(report.reference_losses):
        raise ValueError("losses and reference_losses differ in length")
    if not len(report.sharding) == len(report.collectives) == len(report.memory):
        raise ValueError("sharding, collectives and memory differ in their number of ranks")
    for index, finding in enumerate(report.findings):
        if any(rank < 0 for rank in finding.ranks):
            raise ValueError(f"findings[{index}].ranks must be whole numbers, 0 or more")
        if finding.step < 0:
            raise ValueError(f"findings[{index}].step must be a whole number, 0 or more")
    for comparison in report.comparisons:
        if comparison.error > comparison.tolerance and not report.findings:
            raise ValueError("it has an error above its tolerance, but has no findings")
        if not 0 <= comparison.step < report.steps:
            raise ValueError(f"it compares step {comparison.step}, but steps is {report.steps}")
        if not re.fullmatch("([0-9a-f]{32})?", comparison.digest):
            raise ValueError(
                f"the digest of {comparison.name!r} must be 32 hexadecimal digits, or empty"
            )
    places = Counter((c.step, c.stage, c.name) for c in report.comparisons)
    for (step, stage, name), count in places.items():
        if count > 1:
            raise ValueError(f"{name!r} is listed {count} times in {stage!r} of step {step}")


def _damaged(source: str, reason: str) -> ValueError:
    return ValueError(
        f"{source} is not a readable gradparity report: {reason}. Restore the file, or run the "
        "check and save it again."
    )
