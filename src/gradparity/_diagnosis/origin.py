"""Finds the module where a wrong loss or gradient starts, from traces of both sides."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from torch import Tensor

from gradparity._diagnosis.alignment import counterpart, in_another_order
from gradparity._diagnosis.patterns import CLEAR_FACTOR
from gradparity._diagnosis.sites import FIRST_BOUND, Sides
from gradparity._diagnosis.trace import Site, Trace
from gradparity._findings import Finding, Origin
from gradparity._tolerance.compare import MARGIN
from gradparity._tolerance.distance import measure_whole
from gradparity._wording import some

# Fewer elements can fit a pattern by chance.
_MANY_ELEMENTS = 16
# A tensor that is nearer than this could fit a pattern by chance, in its last bits.
_CLEARLY_OFF = 1e-3
# Factors that are each known to a thousandth differ if they are this far apart.
_UNEVEN = 4e-3
_IN_FORWARD = ("forward", "loss")


class _Where(IntEnum):
    """Where a pass shows the fault to start. The lowest is the most telling."""

    FORWARD = 0
    BACKWARD = 1
    UNSURE = 2
    LOSS = 3


@dataclass(frozen=True)
class Pattern:
    """A cause that the tensor at the origin shows, and that the tensors after it no longer do."""

    cause: str
    detail: str
    factor: float | None = None


@dataclass(frozen=True)
class FaultStart:
    """Where one data rank's pass shows the fault to start. The lowest `order` of all wins."""

    order: tuple[_Where, int]
    origin: Origin
    pattern: Pattern | None = None
    is_in_loss: bool = False
    is_at_param: bool = False


def earliest_start(findings: Sequence[Finding], passes: Iterable[Sides]) -> FaultStart:
    starts = []
    for sides in passes:
        starts.append(_in_forward(findings[0], sides) or _after_forward(findings, sides))
        del sides  # or two passes' activations would be in memory at once
    return min(starts, key=lambda start: start.order)


def with_pattern(findings: Sequence[Finding], pattern: Pattern | None) -> list[Finding]:
    """Gives the origin's cause to the findings that show none of their own."""
    if pattern is None:
        return list(findings)
    explained = []
    for finding in findings:
        if finding.cause == "unknown":
            detail = "; ".join(filter(None, [finding.detail, pattern.detail]))
            finding = replace(finding, cause=pattern.cause, factor=pattern.factor, detail=detail)
        explained.append(finding)
    return explained


def origin_without_ranks(findings: Sequence[Finding], reference: Trace, obstacle: str) -> Origin:
    """The first wrong parameter in backward order, for when the ranks gave no trace."""
    wrong = {finding.name for finding in findings}
    name = next((x for x in _backward_order(reference) if x in wrong), findings[0].name)
    assert isinstance(name, str)
    origin = _at_param(name)
    return replace(
        origin, detail=f"{origin.detail} Nothing between modules was compared: {obstacle}."
    )


def _in_forward(finding: Finding, sides: Sides) -> FaultStart | None:
    """The first wrong output of a module, if there is one."""
    # A right loss casts doubt on a wrong output, though a coarse one may well have missed it.
    wrong = sides.wrong_values(all_doubtful=finding.stage not in _IN_FORWARD)
    site = next((site for site in wrong if site.side == "output"), None)
    if site is None:
        return None
    position = list(sides.reference.values).index(site)
    detail = f"The first module whose output differs is {_quoted(site.module)}{_when(site, sides)}."
    inputs = [s for s in wrong if s[:3] == ("input", site.module, site.call)]
    if any(s.side == "input" and not s.module for s in wrong):
        detail += " The model's own input differs already, so look at how the batch reaches it."
    elif inputs:
        detail += (
            " Its input differs already, so look at the code that calls it, in "
            f"{_quoted(_caller(site, sides.reference))}."
        )
    elif not sides.is_off(site, False, sides.values[site].as_sum):
        detail += " The ranks hold parts of a sum, which add up to the right output."
    before = [s for s in list(sides.reference.values)[:position] if s.side == "output"]
    skipped = [s.module for s in before if s not in sides.values and not sides.only_passes_on(s)]
    if skipped:
        detail += f" Before it, {_listed(dict.fromkeys(skipped))} could not be compared."
    pattern = _pattern(site, sides, is_grad=False)
    return FaultStart((_Where.FORWARD, position), Origin(site.module, detail), pattern)


def _after_forward(findings: Sequence[Finding], sides: Sides) -> FaultStart:
    if findings[0].stage == "forward":
        return _in_loss(findings[0], sides, "what is compiled, and at the wrappers' own casts")
    if findings[0].stage == "loss":
        return _in_loss(findings[0], sides, "the loss function and at how losses are combined")
    for trace in sides.ranks.values():
        names = [
            n for n in trace.recomputed_otherwise if n not in sides.reference.recomputed_otherwise
        ]
        if names:
            detail = (
                f"When a checkpoint runs {_quoted(names[0])} again in backward, its output is "
                "not what it was in forward."
            )
            later = _in_backward(findings, sides)
            return FaultStart((_Where.BACKWARD, -1), Origin(names[0], detail), later.pattern)
    start = _in_backward(findings, sides)
    outputs = {s: found.error for s, found in sides.values.items() if s.side == "output"}
    inexact = next((site for site, error in outputs.items() if error > FIRST_BOUND), None)
    if sides.is_cut or inexact is None or inexact == next(iter(outputs)):
        return start
    detail = (
        f"{start.origin.detail} Forward is exact up to the output of "
        f"{_quoted(inexact.module)}, which differs by no more than rounding could."
    )
    return replace(start, origin=replace(start.origin, detail=detail))


def _in_loss(finding: Finding, sides: Sides, what: str) -> FaultStart:
    """Blames `what`, for a pass in which no output was found wrong.

    Says so instead if an output could not be compared, or if rounding could hide the fault.
    """
    if unseen := sides.unseen_outputs():
        detail = f"No output was found wrong, but that of {_listed(unseen)} could not be compared."
        return FaultStart((_Where.UNSURE, 0), Origin(unseen[0] if sides.values else None, detail))
    errors = {s: min(m.error, m.as_sum) for s, m in sides.values.items() if s.side == "output"}
    inexact = [site for site, error in errors.items() if error > FIRST_BOUND]
    if not errors or (inexact and MARGIN * errors[inexact[-1]] > finding.error):
        detail = "No output is further off than rounding explains, but that could hide this fault."
        if not inexact or sides.is_cut:
            return FaultStart((_Where.UNSURE, 0), Origin(None, detail))
        module = inexact[0].module
        detail += f" The first that differs at all is that of {_quoted(module)}."
        return FaultStart((_Where.UNSURE, 0), Origin(module, detail))
    detail = f"Every module's output is right, so look at {what}."
    pattern = _uneven_weights(sides)
    return FaultStart((_Where.LOSS, 0), Origin(None, detail), pattern, is_in_loss=True)


def _uneven_weights(sides: Sides) -> Pattern | None:
    """Finds a mean of means, which scales the gradient of each rank's part by another factor."""
    site = next(site for site in reversed(sides.values) if site.side == "output")
    values = sides.pair(site, False)
    grads = sides.pair(site, True)
    if values is None or grads is None:
        return None
    rank_values, expected_value = values
    rank_grads, expected_grad = grads
    if rank_values.keys() != rank_grads.keys():
        return None
    factors = {}
    for rank, part in rank_values.items():
        expected = counterpart(part, expected_value, expected_grad)
        if expected is None or expected.numel() < _MANY_ELEMENTS:
            return None
        distance = measure_whole(rank_grads[rank], expected)
        if distance.residual > _CLEARLY_OFF * distance.size:
            return None
        if distance.size:
            factors[rank] = 1 + distance.offset
    if not factors or math.isclose(min(factors.values()), max(factors.values()), rel_tol=_UNEVEN):
        return None
    listed = some(f"{factor:.4g} on rank {rank}" for rank, factor in factors.items())
    return Pattern("depends_on_split", f"each rank's part counts by another factor ({listed})")


def _in_backward(findings: Sequence[Finding], sides: Sides) -> FaultStart:
    wrong_params = {finding.name for finding in findings}
    wrong = sides.wrong_grads(wrong_params)
    for position, item in enumerate(_backward_order(sides.reference)):
        if isinstance(item, str) and item in wrong_params:
            origin = _with_scale(_at_param(item), findings[0], sides)
            return FaultStart((_Where.BACKWARD, position), origin, is_at_param=True)
        if isinstance(item, Site) and item in wrong:
            return replace(_at_site(findings[0], item, sides), order=(_Where.BACKWARD, position))
    name = findings[0].name
    detail = f"In the reference, no module's output depends on {name}."
    return FaultStart((_Where.UNSURE, 0), Origin(name.rpartition(".")[0], detail), is_at_param=True)


def _backward_order(reference: Trace) -> Iterator[Site | str]:
    """The sites from last to first, and each parameter once its whole gradient is there."""
    first_use = {
        name: site for site in reversed(reference.values) for name in reference.params[site]
    }
    for site in reversed(reference.values):
        yield site
        yield from sorted({name for name in reference.params[site] if first_use[name] == site})


def _at_param(name: str) -> Origin:
    return Origin(
        name.rpartition(".")[0], f"In backward order, the first wrong gradient is {name}."
    )


def _with_scale(origin: Origin, finding: Finding, sides: Sides) -> Origin:
    if finding.cause != "scaled" or math.isclose(sides.grad_factor, 1, rel_tol=_CLEARLY_OFF):
        return origin
    detail = (
        f"{origin.detail} The ranks' backward starts with {sides.grad_factor:.4g} times the "
        "reference's gradient, which a later division would have to undo."
    )
    return replace(origin, detail=detail)


def _at_site(finding: Finding, site: Site, sides: Sides) -> FaultStart:
    module = _quoted(site.module)
    when = _when(site, sides)
    if site.side == "output" and _is_last(site, sides):
        start = _in_loss(finding, sides, "the loss and at how it is scaled")
        detail = f"The gradient is already wrong where backward starts{when}. {start.origin.detail}"
        return replace(start, origin=replace(start.origin, detail=detail))
    if site.side == "input":
        detail = f"In backward order, the first wrong gradient is what {module} passes back{when}."
    else:
        detail = (
            f"In backward order, the first wrong gradient is at the output of {module}{when}, so "
            f"look at the code that uses it, in {_quoted(_caller(site, sides.reference))}."
        )
    if not sides.is_off(site, True, sides.grads[site].as_sum):
        detail += " The ranks hold parts of a sum, which add up to the right gradient."
    pattern = _pattern(site, sides, is_grad=True)
    return FaultStart((_Where.BACKWARD, 0), Origin(site.module, detail), pattern)


def _is_last(site: Site, sides: Sides) -> bool:
    """Whether only containers stand between this site and the loss."""
    return all(sides.only_passes_on(s) and _is_last(s, sides) for s in sides.consumers[site])


def _pattern(site: Site, sides: Sides, is_grad: bool) -> Pattern | None:
    found = (sides.grads if is_grad else sides.values)[site]
    pair = sides.pair(site, is_grad)
    if pair is None:
        return None
    parts, expected = pair
    if expected.numel() < _MANY_ELEMENTS:
        return None
    distance = found.distance
    what = f"the {site.side} of {_quoted(site.module)}"
    what = f"it follows from the gradient at {what}" if is_grad else f"it follows from {what}"
    if not any(part.any() for part in parts.values()):
        return Pattern("missing", f"{what}, which is absent or zero on the ranks")
    is_near = found.error < _CLEARLY_OFF
    has_room = found.form == "split" and sum(map(Tensor.numel, parts.values())) >= expected.numel()
    if has_room and not is_near and not sides.is_off(site, is_grad, found.stray):
        return Pattern("localized", f"{what}, of which the ranks have one part in place of another")
    if found.form != "whole":
        return None
    if distance.is_factor(CLEAR_FACTOR**2):
        factor = 1 + distance.offset
        return Pattern("scaled", f"{what}, which is {factor:.6g} times the reference's", factor)
    if is_near:
        return None
    actual = next(iter(parts.values())) / (sides.grad_factor if is_grad else 1)
    for dim in range(expected.dim()):
        left = in_another_order(actual, expected, dim)
        if MARGIN * left < found.error and not sides.is_off(site, is_grad, left):
            return Pattern("permuted", f"{what}, which is in another order along dim {dim}")
    return None


def _caller(site: Site, reference: Trace) -> str:
    """The nearest module around it that is ever called, which a `ModuleList` is not."""
    name = site.module.rpartition(".")[0]
    while name and not reference.calls[name]:
        name = name.rpartition(".")[0]
    return name


def _when(site: Site, sides: Sides) -> str:
    """Which tensor, call and micro-batch the site is, in brackets. Empty if there is only one."""
    calls = sides.reference.calls[site.module]
    words = []
    per_forward = max(calls // sides.micro_batches, 1)
    is_matched = all(trace.calls[site.module] in (0, calls) for trace in sides.ranks.values())
    if site.place:
        words.append(f"{site.side} {site.place}")
    if per_forward > 1:
        words.append(f"call {site.call % per_forward}")
    micro_batch = site.call // per_forward
    if sides.micro_batches > 1 and is_matched and site.side == "output" and micro_batch > 0:
        words.append(f"micro-batch {micro_batch}")
    return f" ({', '.join(words)}, counting from 0)" if words else ""


def _listed(modules: Iterable[str]) -> str:
    return some(map(_quoted, modules))


def _quoted(module: str) -> str:
    return repr(module) if module else "the model itself"
