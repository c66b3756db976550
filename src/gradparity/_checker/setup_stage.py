"""The `setup` stage: what the ranks start from. In a program, that is each model as it turns up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial

import torch
from torch import Tensor

from gradparity._checker.plan import Check, State
from gradparity._checker.scorecard import Mismatch, mismatch
from gradparity._diagnosis.diagnose import diagnose
from gradparity._events import Overrides, SetupDone
from gradparity._findings import Finding
from gradparity._randomness import derive_seed
from gradparity._reference import compat
from gradparity._reference.built import BuiltReference
from gradparity._reference.found import FirstValue, FoundReference, OwnUpdate
from gradparity._reference.recipe import build_model
from gradparity._shards.assemble import FullTensor, Gathered, same_bits
from gradparity._shards.compat import is_quantized, own_buffers, plain_data
from gradparity._shards.names import join
from gradparity._shards.quantized import quantized_again
from gradparity._shards.reader import ParamFacts
from gradparity._shards.shard import Shards
from gradparity._tolerance.compare import compare, eps, first_bound
from gradparity._tolerance.distance import gap
from gradparity._tolerance.values import exactly
from gradparity._wording import name_dtype, some


def check_setup(check: Check, reference: BuiltReference, events: Sequence[SetupDone]) -> State:
    plain = check.reference.plain
    _require_weights(check, reference)
    actual = check.gathered({**event.params, **event.buffers} for event in events)
    built = plain.values() | plain.buffers()
    _require_real_shards(actual, built)
    found = structure_findings(check, events, actual, built)
    expected = {name: tensor for name, tensor in built.items() if name not in found}
    _adopt_own_init(check, reference, actual, expected)
    _round_to_declared_storage(check, actual, expected)
    results = compare(actual, expected, partial(exactly, expected))
    check.card.score("setup", 0, results)
    failed = [result for result in results if not result.passed]
    found |= {f.name: f for f in diagnose("setup", 0, failed, actual, expected, check.evidence())}
    for name in {result.name for result in failed if not result.problem} & plain.params.keys():
        if detail := _quantized_otherwise(plain.params[name], actual.get(name)):
            found[name] = replace(found[name], cause="precision", factor=None, detail=detail)
    if found:
        in_order = dict.fromkeys([*built, *found])
        check.card.fail(Mismatch([found[name] for name in in_order if name in found]))
    params = check.gathered(event.params for event in events)
    if check.overrides.own_init or check.storage_eps or found:
        plain.load_params(params.tensors())
    return State(
        params=params,
        buffers=[event.buffers for event in events],
        attributes=[plain.attributes()] * check.layout.dp_size,
    )


def with_set_up(check: Check, events: Sequence[SetupDone]) -> Check:
    """Takes in what the ranks say of their set-up."""
    for event in events:
        for note in event.notes:
            check.card.note(note)
    given = {f.name: any(getattr(e.overrides, f.name) for e in events) for f in fields(Overrides)}
    storage = check.plan.precision.optimizer
    params = check.reference.plain.params
    is_stored_so = any(
        shard.data is not None and shard.data.dtype == storage and params[name].dtype != storage
        for event in events
        for name, shard in event.params.items()
        if name in params
    )
    return replace(
        check,
        overrides=Overrides(**given),
        units={name: dtype for event in events for name, dtype in event.units.items()},
        storage_eps=eps(storage) if is_stored_so else 0.0,
    )


def _quantized_otherwise(param: Tensor, actual: FullTensor | None) -> str:
    if actual is None or not actual.replicas:
        return ""
    if not is_quantized(param):
        only = "it is quantized on the ranks only: do that in ref_builder"
        return only if any(shard.memory for _, shard in actual.shards) else ""
    again = quantized_again(param)
    if again is None or same_bits(again, plain_data(param)):
        return ""
    twice = "it was quantized a second time, as by DDP's first broadcast: pass init_sync=False"
    return (
        twice if any(same_bits(r.tensor.to(again.device), again) for r in actual.replicas) else ""
    )


def _require_weights(check: Check, reference: BuiltReference) -> None:
    if reference.on_meta and not check.overrides.own_init:
        raise ValueError(
            f"ref_builder left tensors on the meta device ({some(reference.on_meta)}), so "
            "the reference has no weights. Initialise them in the wrapper and return "
            "Setup(model, own_init=True), or build real weights and move them to meta there."
        )


def _require_real_shards(actual: Gathered, names: Iterable[str]) -> None:
    """A replica that is declared a shard would be taken for padding, and never be compared."""
    for name in names:
        for rank, shard in actual.shards(name):
            local = shard.with_padding
            if local is None or not local.any() or not actual[name].replicas:
                continue
            if same_bits(local, actual[name].replicas[0].tensor.to(local.device)):
                raise ValueError(
                    f"Setup(layouts=...) says that {name} is cut, but rank {rank} holds all of it. "
                    "Cut it, or name it in no pattern."
                )


def _adopt_own_init(
    check: Check, reference: BuiltReference, actual: Gathered, expected: dict[str, Tensor]
) -> None:
    """With `own_init`, the ranks' first replica is what the others must equal."""
    if not check.overrides.own_init:
        return
    ranks = actual.tensors()
    constants = _constant_buffers(check, reference, actual, expected)
    chosen = [
        name
        for name, tensor in expected.items()
        if name in ranks and name not in constants
        if actual[name].replicas and ranks[name].shape == tensor.shape
    ]
    if check.card.exempt("own_init", "setup", 0, chosen, evidence=check.overrides.own_init):
        for name in chosen:
            expected[name].copy_(ranks[name])
    transient = check.reference.plain.transient_buffers()
    check.card.note(
        "The wrapper initialised the model, so these buffers, which no checkpoint restores, were "
        "taken on trust: {}.",
        (name for name in chosen if name in transient),
    )
    check.card.caveat(
        "equal_shards",
        "The ranks drew the same shard of {}, so its parts start as copies of each other. Seed the "
        "ranks apart, or initialise through the DTensor.",
        (name for name in chosen if _has_equal_shards(actual, name)),
    )


def _has_equal_shards(actual: Gathered, name: str) -> bool:
    """A constant, such as a norm's ones, is rightly the same in each shard."""
    by_place = {(s.box, s.span): s.data for _, s in actual.shards(name) if s.data is not None}
    varied = [t for t in by_place.values() if _is_varied(t)]
    return any(same_bits(left, right) for left, right in itertools.combinations(varied, 2))


def _is_varied(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and bool((tensor != tensor.flatten()[0]).any())


def _constant_buffers(
    check: Check, reference: BuiltReference, actual: Gathered, expected: Mapping[str, Tensor]
) -> set[str]:
    """The buffers that an initialisation must keep, since no seed or checkpoint changes them.

    One that a checkpoint may rightly fill, such as a norm's statistics, is built uniform.
    """
    plain = reference.plain
    computed = {
        name
        for name in plain.buffers().keys() & expected.keys()
        if expected[name].numel() and name in actual and actual[name].replicas
        if _is_varied(expected[name]) or (expected[name].any() and not actual.tensors()[name].any())
    }
    names = (plain.transient_buffers() & expected.keys() | computed) - set(reference.on_meta)
    changed = [
        name
        for name in names
        if not all(same_bits(r.tensor.cpu(), expected[name].cpu()) for r in actual[name].replicas)
    ]
    if not changed:
        return names
    seed = derive_seed(check.plan.options.seed, "another")
    other = dict(build_model(reference.recipe, seed, reference.device).named_buffers())
    return names - {
        n for n in changed if n in other and not same_bits(other[n].cpu(), expected[n].cpu())
    }


def _round_to_declared_storage(check: Check, actual: Gathered, expected: dict[str, Tensor]) -> None:
    storage = check.plan.precision.optimizer
    stored = [
        name
        for name, tensor in expected.items()
        if tensor.dtype != storage
        if any(s.data is not None and s.data.dtype == storage for _, s in actual.shards(name))
    ]
    if check.card.exempt("declared_precision", "setup", 0, stored, evidence=storage is not None):
        expected.update({name: expected[name].to(storage) for name in stored})


def structure_findings(
    check: Check, events: Sequence[SetupDone], actual: Gathered, values: Mapping[str, Tensor]
) -> dict[str, Finding]:
    """At most one finding for each tensor, for what differs other than its values."""
    found: dict[str, Finding] = {}

    def add(name: str, ranks: Iterable[int], cause: str, detail: str) -> None:
        known = found.get(name)
        if known is None or known.cause == cause:
            found[name] = Finding(
                stage="setup",
                step=0,
                name=name,
                ranks=tuple(sorted({*ranks, *(known.ranks if known else ())})),
                error=math.inf,
                tolerance=0.0,
                cause=cause,
                detail=detail,
            )

    expected = check.reference.facts()
    # Behind these the optimizer may rightly hold master copies. The update stage judges it.
    may_hold_copies = check.overrides.step or check.overrides.read_params
    for rank, event in enumerate(events):
        for name, cause, detail in _parameter_differences(expected, event.facts):
            is_copy = cause == "not_in_optimizer" and may_hold_copies
            if not check.card.exempt("unseen_optimizer", "setup", 0, [name], evidence=is_copy):
                add(name, [rank], cause, detail)
    for name, tensor in values.items():
        if name not in actual:
            detail = "no rank has it; if it was renamed, give Setup(rename=)"
            add(name, range(len(events)), "missing", detail)
        for rank, shard in actual.shards(name):
            stored = tensor.dtype if shard.data is None else shard.data.dtype
            if stored != check.plan.precision.optimizer and _is_coarser(stored, tensor.dtype):
                sides = f"{name_dtype(stored)} on the ranks and {name_dtype(tensor.dtype)}"
                add(name, [rank], "precision", f"it is stored in {sides} in the reference")
    for name in actual:
        if name not in values:
            add(name, actual[name].ranks, "unexpected", "the reference has no tensor of this name")
    return found


def _is_coarser(dtype: torch.dtype, than: torch.dtype) -> bool:
    both_float = dtype.is_floating_point and than.is_floating_point
    return both_float and torch.finfo(dtype).eps > torch.finfo(than).eps


def _parameter_differences(
    expected: Mapping[str, ParamFacts], actual: Mapping[str, ParamFacts]
) -> Iterator[tuple[str, str, str]]:
    holders: dict[str, str] = {}
    for alias, have in actual.items():
        wanted = expected.get(alias)
        if wanted is None:
            continue
        name = wanted.first_name
        partner = expected.get(have.first_name)
        if (holder := holders.setdefault(name, have.first_name)) != have.first_name:
            yield name, "untied", f"{holder} and {alias} are one parameter in the reference only"
        elif partner is not None and partner.first_name != name:
            yield name, "untied", f"{have.first_name} and {alias} are tied on the ranks only"
        elif have.requires_grad != wanted.requires_grad:
            side = "in the reference" if have.requires_grad else "on the ranks"
            yield name, "requires_grad", f"it is frozen {side} only"
        elif wanted.requires_grad and wanted.in_optimizer > have.in_optimizer:
            yield name, "not_in_optimizer", "the ranks' optimizer does not hold this parameter"


def require_process_group(check: Check, events: Sequence[SetupDone]) -> None:
    alone = [rank for rank, event in enumerate(events) if not event.has_group]
    if alone and len(events) > 1:
        detail = "they make an update without having joined a process group"
        step = events[0].step
        check.card.fail(mismatch("setup", step, "the program", alone, "no_process_group", detail))


def check_new_tensors(
    check: Check, events: Sequence[SetupDone], own: OwnUpdate, known: Container[str]
) -> list[Finding]:
    """Returns the findings on idle tensors, which stand only if something reads those."""
    step = events[0].step
    card = check.card
    plain = check.reference.plain
    # A dry run on a rank's own rows moves these, and training never reads them. A model that
    # comes to light later, such as an average, has them from the rank's trained one.
    statistics = {
        join(name, leaf)
        for module, name in plain.module_names.items()
        if isinstance(module, compat.BatchNorm) and (module.training or step)
        for leaf in own_buffers(module)
    }
    new = {
        name: tensor
        for name, tensor in (plain.values() | plain.buffers()).items()
        if name not in known and name not in statistics
    }
    by_rank = ({**event.params, **event.buffers} for event in events)
    actual = check.gathered({n: s for n, s in shards.items() if n in new} for shards in by_rank)
    if found := structure_findings(check, events, actual, new):
        card.fail(Mismatch([replace(finding, step=step) for finding in found.values()]))
    expected = actual.tensors()
    results = compare(actual, expected, partial(exactly, expected))
    failed = [result for result in results if not result.passed]
    findings = diagnose("setup", step, failed, actual, expected, check.evidence())
    findings += _other_first_values(check, events, own, {finding.name for finding in findings})
    unread = [each for each in findings if each.name in own.idle and not card.is_waived(each)]
    names = {finding.name for finding in unread}
    card.score("setup", step, [result for result in results if result.name not in names])
    card.fail(Mismatch([finding for finding in findings if finding not in unread]))
    return unread


@contextmanager
def unless_read(
    check: Check, findings: Sequence[Finding], latest: Callable[[], Sequence[Shards]]
) -> Iterator[None]:
    """Around the step. A weight that nothing reads may start apart, if the step overwrites it."""
    names = {finding.name for finding in findings}
    check.card.unshared |= names
    try:
        yield
    except Mismatch as failure:
        if findings and failure.findings[0].stage in ("forward", "grad"):
            raise Mismatch(findings) from None
        raise
    if not findings:
        return
    check.card.unshared -= names
    after = check.gathered(latest())
    reference = check.reference
    assert isinstance(reference, FoundReference)
    left = [f for f in findings if not _is_overwritten(check, after, f, reference.own.idle)]
    if reference.is_last:  # The program is stopped before it can overwrite them.
        text = "{} start apart. Check another update, to see whether they are overwritten."
        check.card.caveat("unseen_state", text, [finding.name for finding in left])
        return
    detail = "it starts so, and the first update has not mended that"
    check.card.fail(
        Mismatch([replace(f, stage="after_step", detail=f"{f.detail}; {detail}") for f in left])
    )


def _is_overwritten(check: Check, after: Gathered, finding: Finding, idle: Container[str]) -> bool:
    value, *others = (replica.tensor for replica in after[finding.name].replicas)
    if not all(_is_copy(other, value) for other in others):
        return False
    if finding.cause != "first_values":
        return True
    # The reference has had the ranks' value since, so only a copy of a trained weight is safe.
    trained = (p for name, p in check.reference.plain.params.items() if name not in idle)
    return any(_is_copy(value, param.detach()) for param in trained)


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """`average -= 1.0 * (average - weight)` leaves a rounding of what the average was."""
    if same_bits(copy, original):
        return True
    if copy.shape != original.shape or not original.is_floating_point():
        return False
    return gap({"": copy.to(original.device)}, {"": original}) <= first_bound(original.dtype)


def _other_first_values(
    check: Check, events: Sequence[SetupDone], own: OwnUpdate, known: Container[str]
) -> list[Finding]:
    findings = []
    for name, first in own.first_values.items():
        is_drawn = _is_drawn_otherwise(first, own, events)
        if check.card.exempt("drawn_otherwise", "setup", 0, [name], evidence=is_drawn):
            continue
        detail = "it is zero on the ranks only"
        if not first.is_zero_on_ranks:
            detail = "one process starts from other values, and no random draw explains that"
        ranks = first.ranks or tuple(range(len(events)))
        if name not in known:
            findings.append(
                Finding("setup", 0, name, ranks, first.error, 0.0, "first_values", None, detail)
            )
    return findings


def _is_drawn_otherwise(first: FirstValue, own: OwnUpdate, events: Sequence[SetupDone]) -> bool:
    if any(not first.draws <= event.draws for event in events):
        return True
    # Ranks that build a model on the meta device draw its weights anew.
    has_other_draws = any(
        draw.is_global and draw not in own.draws for event in events for draw in event.draws
    )
    return has_other_draws and any(draw.is_global for draw in first.draws)
