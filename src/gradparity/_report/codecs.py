"""Typed values to and from strict JSON. Reading checks every value, and says where a bad one is."""

import math
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gradparity._wording import name_dtype

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


@dataclass(frozen=True)
class Codec:
    """`read(value, place)` raises `ValueError`, in which `place` names the value."""

    write: Callable[[Any], Any]
    read: Callable[[Any, str], Any]


def _require(holds: bool, value: object, place: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"{place} must be {expected}, but is {reprlib.repr(value)}")


def _plain(kind: type, expected: str, accepts: Callable[[Any], object] = lambda _: True) -> Codec:
    def read(value: Any, place: str) -> Any:
        _require(type(value) is kind and bool(accepts(value)), value, place, expected)
        return value

    return Codec(kind, read)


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


TEXT = _plain(str, "a string")
FLAG = _plain(bool, "true or false")
INTEGER = _plain(int, "a whole number", lambda value: abs(value) < 2**63)
COUNT = _plain(int, "a whole number, 0 or more", lambda value: 0 <= value < 2**63)
NUMBER = Codec(_write_number, _read_number)
DTYPE = Codec(name_dtype, _read_dtype)


def matching(pattern: str, expected: str) -> Codec:
    return _plain(str, expected, re.compile(pattern).fullmatch)


def optional(codec: Codec) -> Codec:
    return Codec(
        lambda value: None if value is None else codec.write(value),
        lambda value, place: None if value is None else codec.read(value, place),
    )


def sequence(codec: Codec, build: Callable[[Iterable[Any]], Any] = list) -> Codec:
    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, list), value, place, "a list")
        return build(codec.read(item, f"{place}[{index}]") for index, item in enumerate(value))

    return Codec(lambda items: [codec.write(item) for item in items], read)


def mapping(codec: Codec) -> Codec:
    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, dict), value, place, "an object")
        return {key: codec.read(item, f"{place}.{key}") for key, item in value.items()}

    return Codec(lambda items: {key: codec.write(item) for key, item in items.items()}, read)


def record(build: Callable[..., Any], /, **fields: Codec) -> Codec:
    """An object that has all of `fields`. Other keys are ignored, so a release may add some."""

    def write(value: Any) -> dict[str, Any]:
        return {key: codec.write(getattr(value, key)) for key, codec in fields.items()}

    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, dict), value, place, "an object")
        if missing := [key for key in fields if key not in value]:
            raise ValueError(f"{place} has no {missing[0]!r}")
        return build(**{key: c.read(value[key], f"{place}.{key}") for key, c in fields.items()})

    return Codec(write, read)
