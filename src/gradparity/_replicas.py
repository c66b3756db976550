"""`assert_replicas_equal`: compares the copies of a real job's weights, with no reference.

Each rank sorts its tensors into a few *bundles*, whose tensors all have the same replicas, and
sends one checksum for each. Only if those differ do some ranks send anything about single tensors.
"""

from __future__ import annotations

import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradparity._errors import ParityError, ParityWarning
from gradparity._findings import Finding
from gradparity._options import Setup, Split
from gradparity._report.report import Report, describe_environment
from gradparity._shards.checksums import checksum
from gradparity._shards.compat import memory_of, plain_data
from gradparity._shards.holders import Place, Weight, read_holdings
from gradparity._tolerance.distance import fingerprint
from gradparity._tolerance.optimizers import read_settings, unwrapped
from gradparity._wording import counted, name_ranks, some

# With no rtol, any difference fails, and so many versions are enough to say where.
_MOST_VERSIONS = 16
_FINGERPRINT_WIDTH = 64
_NO_REPLICAS = (
    "No weight is held by two ranks, as under FSDP alone, so no weights were compared. Only "
    "check_parity or check_training can tell whether such a job trains rightly."
)


@dataclass
class _Bundle:
    """Tensors, numbers and settings by name."""

    values: dict[str, Any] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)
    """The weights that they belong to, which tell this bundle from others."""


class _Summary(NamedTuple):
    kind: str
    members: str
    place: Place
    checksum: str


class _Message(NamedTuple):
    summaries: Sequence[_Summary]
    patterns: frozenset[str]


class _Detail(NamedTuple):
    """Of one value. A number or a setting has its text in place of a fingerprint."""

    checksum: str
    fingerprint: Tensor | None


_Holder = tuple[int, int]
"""A rank, and the index of one of its bundles."""
_Versions = list[list[_Holder]]
"""The holders of one bundle, by their checksum."""


def assert_replicas_equal(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any = None,
    *,
    layouts: Mapping[str, Split] | None = None,
    rtol: float = 0.0,
    group: Any = None,
) -> Report:
    """Compares the weights and the optimizer between all ranks that should hold the same values.

    Every rank of `group` must call it, between two steps. It changes nothing, and sends no tensor.

    Args:
        model: The wrapped model, or a list of this rank's stages.
        optimizer: One or a list. Their settings and state are compared too.
        layouts: By name pattern, the plain tensors that are shards, each as `Split(group, dim)`.
        rtol: The difference that is allowed, relative to each tensor's norm.
        group: The ranks that take part, by default all.

    Raises:
        ParityError: Replicas differ. Every rank raises the same.
    """
    __tracebackhide__ = True
    stages = [model] if isinstance(model, nn.Module) else model
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in optimizers if each is not None]
    _require_usable(stages, optimizers, layouts or {}, rtol)
    with torch.no_grad():
        holdings = read_holdings(stages, layouts or {})
        bundles = _sort_into_bundles(holdings.weights, optimizers)
        summaries = [
            _Summary(kind, _digest(bundle.members), place, _checksum(bundle.values))
            for (kind, place), bundle in bundles.items()
        ]
        messages = _from_all(_Message(summaries, holdings.patterns), group)
        if unmatched := set(layouts or ()).difference(*(m.patterns for m in messages.values())):
            raise ValueError(
                f"In layouts, {some(sorted(unmatched))} matches no weight on any rank."
            )
        replicas = _find_replicas({rank: each.summaries for rank, each in messages.items()})
        differing = [versions for versions in replicas if len(versions) > 1]
        findings = _explain(differing, list(bundles.values()), rtol, group) if differing else []
    copies = [
        sum(map(len, versions))
        for versions in replicas
        if messages[versions[0][0][0]].summaries[versions[0][0][1]].kind == "weights"
    ]
    report = _report(findings, max(copies, default=1), len(messages), holdings.weights)
    if findings:
        raise ParityError(report)
    for name, text in report.caveats.items():
        warnings.warn(ParityWarning(name, text, can_be_waived=False), stacklevel=2)
    if not holdings.left_out:
        return report
    note = f"DDP ignores {some(holdings.left_out)}, which no layout places. They were left out."
    return replace(report, notes=[note])


def _require_usable(stages: Any, optimizers: Sequence[Any], layouts: Any, rtol: Any) -> None:
    __tracebackhide__ = True
    if not dist.is_initialized():
        raise RuntimeError(
            "assert_replicas_equal compares the ranks of a running job, but there is no process "
            "group. Call it on every rank, after init_process_group."
        )
    if not isinstance(stages, list | tuple) or not all(isinstance(s, nn.Module) for s in stages):
        raise TypeError(f"model must be an nn.Module or a list of them; got {stages!r}.")
    if not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(f"optimizer must be an optimizer or a list of them; got {optimizers!r}.")
    if not isinstance(rtol, int | float) or not 0 <= rtol < math.inf:
        raise ValueError(f"rtol must be a relative difference of 0 or more; got {rtol!r}.")
    splits = Setup(nn.Module(), layouts=layouts).layouts.values()
    if any(isinstance(split.axis, str) for split in splits):
        raise ValueError("Here a Split takes a process group, such as mesh.get_group('tp').")


def _sort_into_bundles(
    weights: Sequence[Weight], optimizers: Sequence[Any]
) -> dict[tuple[str, Place], _Bundle]:
    bundles: dict[tuple[str, Place], _Bundle] = defaultdict(_Bundle)

    def add(kind: str, place: Place, weight: Weight, values: Mapping[str, Any]) -> None:
        bundles[kind, place].members.append(weight.name)
        bundles[kind, place].values.update(values)

    for weight in weights:
        add("weights", weight.place, weight, {weight.name: weight.memory()})
    for number, optimizer in enumerate(optimizers):
        of = f" (optimizer {number})" if len(optimizers) > 1 else ""
        settings = read_settings(optimizer)
        # ZeRO's inner optimizer has only the weights whose state this rank keeps.
        inner = unwrapped(optimizer)
        held = {id(param) for each in inner.param_groups for param in each["params"]}
        for weight in weights:
            param = weight.slot.trained
            if id(param) in settings:
                items = settings[id(param)].values.items()
                values = {f"{key} of {weight.name}{of}": value for key, value in items}
                # The shards of a weight must be stepped alike too.
                add(f"settings{of}", _with_all_shards(weight.place), weight, values)
            if id(param) in held:
                held.remove(id(param))  # FSDP1 has one flat parameter for many names.
                state = inner.state.get(param, {}).items()
                values = {f"{key} of {weight.name}{of}": _state(value) for key, value in state}
                add(f"state{of}", weight.place, weight, values)
    return bundles


def _with_all_shards(place: Place) -> Place:
    return place if place.leaders is None else replace(place, position=())


def _state(value: Any) -> Any:
    """Tensors go in a list. Any other object would show its address, and is left out."""
    if isinstance(value, Tensor):
        return memory_of(value)
    if isinstance(value, list | tuple):
        return [part for each in value if isinstance(each, Tensor) for part in memory_of(each)]
    return value if isinstance(value, int | float | str | None) else None


def _checksum(values: Mapping[str, Any]) -> str:
    names = sorted(values)
    tensors = [tensor for name in names if type(values[name]) is list for tensor in values[name]]
    others = [(name, None if type(values[name]) is list else values[name]) for name in names]
    return _digest([checksum(tensors), others])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _from_all(value: Any, group: Any) -> dict[int, Any]:
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    values = [None] * len(ranks)
    dist.all_gather_object(values, value, group)
    return dict(zip(ranks, values, strict=True))


def _find_replicas(by_rank: Mapping[int, Sequence[_Summary]]) -> list[_Versions]:
    """One entry for each bundle that two ranks or more hold."""
    parents: dict[Any, Any] = {}

    def root(node: Any) -> Any:
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for rank, summaries in by_rank.items():
        for kind, members, place, _ in summaries:
            for leader in ["all"] if place.leaders is None else place.leaders:
                parents[root((kind, members, rank))] = root((kind, members, leader))
    sets: dict[Any, dict[str, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
    for rank, summaries in by_rank.items():
        for index, (kind, members, place, total) in enumerate(summaries):
            sets[root((kind, members, rank)), place.position][total].append((rank, index))
    found = [list(by_checksum.values()) for by_checksum in sets.values()]
    return [versions for versions in found if sum(map(len, versions)) > 1]


def _explain(
    differing: Sequence[_Versions], bundles: Sequence[_Bundle], rtol: float, group: Any
) -> list[Finding]:
    """The first holder of each version sends a checksum and a fingerprint for each value."""
    # The commonest version of each set comes first, as the one that the others are held to.
    differing = [sorted(versions, key=len, reverse=True) for versions in differing]
    if not rtol:
        differing = [versions[:_MOST_VERSIONS] for versions in differing[:_MOST_VERSIONS]]
    firsts = [holders[0] for versions in differing for holders in versions]
    of_this_rank = {
        index: _details(bundles[index]) for rank, index in firsts if rank == dist.get_rank()
    }
    details = _from_all(of_this_rank, group)
    by_name: dict[str, Finding] = {}
    for versions in differing:
        held = [details[holders[0][0]][holders[0][1]] for holders in versions]
        ranks = [[rank for rank, _ in holders] for holders in versions]
        for finding in _compare(held, ranks, rtol):
            known = by_name.setdefault(finding.name, finding)
            odd = tuple(sorted({*known.ranks, *finding.ranks}))
            by_name[finding.name] = replace(known, ranks=odd, error=max(known.error, finding.error))
    return list(by_name.values())


def _details(bundle: _Bundle) -> dict[str, _Detail]:
    return {
        name: _Detail(str(checksum(value)), _short_fingerprint(value))
        if type(value) is list
        else _Detail(repr(value), None)
        for name, value in bundle.values.items()
    }


def _short_fingerprint(parts: Iterable[Tensor]) -> Tensor:
    """Keeps the norm of a difference to within about a tenth."""
    prints = [fingerprint(plain_data(part).float()) for part in parts if part.numel()]
    whole = torch.cat(prints) if prints else torch.zeros(0, dtype=torch.float64, device="cpu")
    if len(whole) <= _FINGERPRINT_WIDTH:
        return whole
    whole = nn.functional.pad(whole, (0, -len(whole) % _FINGERPRINT_WIDTH))
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, whole.shape, generator=generator, device="cpu") * 2 - 1
    return (whole * signs).view(-1, _FINGERPRINT_WIDTH).sum(0)


def _compare(
    held: Sequence[Mapping[str, _Detail]], ranks: Sequence[Sequence[int]], rtol: float
) -> Iterator[Finding]:
    """`held` and `ranks` are by version of one bundle."""
    absent = _Detail("absent", None)
    for name in dict.fromkeys(name for details in held for name in details):
        holders: dict[str, list[int]] = defaultdict(list)
        details = {}
        for version, with_version in zip(held, ranks, strict=True):
            detail = version.get(name, absent)
            details[detail.checksum] = detail
            holders[detail.checksum] += with_version
        common, *others = sorted(holders, key=lambda total: -len(holders[total]))
        errors = {other: _difference(details[other], details[common]) for other in others}
        others = [other for other in others if not rtol or not errors[other] <= rtol]
        if not others:
            continue
        odd = [rank for other in others for rank in holders[other]]
        text = f"{name_ranks(odd)} and {name_ranks(holders[common])} hold different values"
        if details[common].fingerprint is None or details[others[0]].fingerprint is None:
            sides = [details[total] for total in (others[0], common)]
            shown = [each.checksum if each.fingerprint is None else "a tensor" for each in sides]
            text += f": {shown[0]} and {shown[1]}"
        if len(holders[others[0]]) == len(holders[common]):  # Neither is the odd one out.
            odd += holders[common]
        error = max(errors[other] for other in others)
        yield Finding(
            "replicas", 0, name, (*sorted(odd),), error, rtol, "replicas_differ", None, text
        )


def _difference(odd: _Detail, common: _Detail) -> float:
    if odd.fingerprint is None or common.fingerprint is None:
        return math.inf
    if odd.fingerprint.shape != common.fingerprint.shape:
        return math.inf
    error = float(
        (odd.fingerprint - common.fingerprint).norm() / (common.fingerprint.norm() or 1.0)
    )
    # A last bit can be lost in a fingerprint.
    return max(error, math.ulp(1.0)) if math.isfinite(error) else math.inf


def _report(findings: list[Finding], copies: int, ranks: int, weights: Sequence[Weight]) -> Report:
    device = weights[0].slot.trained.device if weights else torch.device("cpu")
    return Report(
        findings=findings,
        comparisons=[],
        losses=[],
        reference_losses=[],
        notes=[],
        sharpness=None,
        origin=None,
        inputs="those of the running job",
        steps=0,
        mesh={"ranks": ranks},
        environment=describe_environment(device),
        sharding=[],
        collectives=[],
        memory=[],
        caveats={} if copies > 1 or findings else {"no_replicas": _NO_REPLICAS},
        checked={"replicas": f"a weight is held by up to {counted(copies, 'rank')}"},
    )
