"""The `after_backward` and `after_step` stages: the user's hook, run from the ranks' state."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradparity._checker.backward_stage import Backward
from gradparity._checker.gradients import with_zeros
from gradparity._checker.plan import Check, State
from gradparity._events import AfterBackwardDone, AfterStepDone
from gradparity._randomness import RandomState, derive_seed, drew_numbers, random_state, seed_all
from gradparity._reference import compat
from gradparity._reference.arithmetic import cast_params, perturb, restoring, rounding_unit
from gradparity._reference.model import ReferenceModel
from gradparity._reference.passes import End
from gradparity._shards.assemble import Gathered, same_bits
from gradparity._shards.quantized import widest_gaps
from gradparity._shards.shard import size_of
from gradparity._tolerance.compare import Result, Rule, compare, worst_of
from gradparity._tolerance.noise import Noise, Perturbation, Replays, Tensors
from gradparity._tolerance.quantized import QuantizedTolerance
from gradparity._tolerance.values import ValueTolerance, exactly

# A clipping factor is rounded as each norm, the total norm, the ratio and the product.
_FACTOR_ROUNDINGS = 4


@dataclass(frozen=True, kw_only=True)
class FinalGrads:
    """The gradients that the optimizer gets."""

    actual: Gathered | None
    """The ranks'; `None` if they cannot be seen, or overflowed."""
    reference_grads: Tensors
    """The reference's, where the ranks' cannot take their place."""
    with_gradient: frozenset[str]
    perturbed: Callable[[Perturbation], Tensors]
    """The reference's own again, from a perturbed pass."""
    repeat_hook: Callable[[], object]
    """Runs `after_backward` and the optimizers' hooks once more, for what they do to buffers."""

    def values(self, model_rank: int) -> Tensors:
        return (
            self.reference_grads
            if self.actual is None
            else self.actual.seen_from(model_rank).tensors()
        )


def check_after_backward(
    check: Check, state: State, backward: Backward, events: Sequence[AfterBackwardDone]
) -> FinalGrads:
    reference = check.reference
    step = events[0].step
    replay = backward.replay
    has_hook = reference.has_hook("after_backward")
    raw = backward.actual
    with_gradient = backward.with_gradient
    random = events[0].random

    def run_hook(grads: Tensors, perturbation: Perturbation | None = None) -> dict[str, Tensor]:
        reference.load_grads(grads, with_gradient)
        if perturbation is not None:
            perturb(reference.plain.grads().values(), perturbation)
        reference.run_hook("after_backward", step, random)
        return reference.plain.grads()

    def run_aside(grads: Tensors, perturbation: Perturbation | None = None) -> dict[str, Tensor]:
        with reference.aside():
            return run_hook(grads, perturbation)

    def from_perturbed_pass(perturbation: Perturbation) -> Tensors:
        return run_aside(replay.perturbed(perturbation).grads)

    # Without a hook nothing refers to these, and they are freed with `backward`.
    before_hook: Tensors = {}
    if has_hook:
        before_hook = (backward.reference_grads or {}) if raw is None else raw.tensors()
    overflowed = backward.overflowed

    def repeat_hook() -> None:
        run_hook(before_hook)
        if not overflowed:
            _repeat_step_hooks(reference)

    final = partial(FinalGrads, perturbed=from_perturbed_pass, repeat_hook=repeat_hook)
    if raw is None:
        hooked = run_hook(backward.reference_grads or {})
        _note_activity(check, "after_backward", hooked, backward.reference_grads or {})
        return final(actual=None, reference_grads=hooked, with_gradient=frozenset(hooked))
    if not has_hook and all(event.grads is None for event in events) and not backward.deferred:
        return final(actual=raw, reference_grads={}, with_gradient=with_gradient)

    actual = check.gathered((event.grads for event in events), otherwise=raw)
    if backward.deferred is not None:
        hooked = run_hook(backward.reference_grads or {})
        replays = Replays(
            perturbed=from_perturbed_pass,
            modelled=lambda: (run_aside(done.grads) for done in replay.modelled()),
            unit=replay.replays().unit,
        )
        _check_late_reduction(check, backward, actual, hooked, replays)
        return final(actual=actual, reference_grads={}, with_gradient=frozenset(hooked))

    by_replica = []
    model_ranks = check.model_ranks()
    for model_rank in model_ranks:
        before = raw.seen_from(model_rank).tensors()
        seen = actual.seen_from(model_rank)
        with reference.as_replica(model_rank):
            if len(model_ranks) > 1:
                reference.plain.load_params(state.params.seen_from(model_rank).tensors())
            hooked = run_hook(before)
            _note_activity(check, "after_backward", hooked, before)
            expected = with_zeros(check, hooked, seen)
            results = _compare(
                check, seen, expected, partial(run_aside, before), len(model_ranks) > 1
            )
            check.card.conclude("after_backward", step, results, seen, expected, check.evidence())
        by_replica.append(results)
    check.card.score("after_backward", step, worst_of(*reversed(by_replica)))
    return final(actual=actual, reference_grads={}, with_gradient=frozenset(hooked))


def _repeat_step_hooks(reference: ReferenceModel) -> None:
    """torchtitan balances its experts' loads in one. The caller puts the optimizers back."""
    hooks = [(o, hook) for o in reference.optimization.optimizers for hook in compat.step_hooks(o)]
    if hooks:
        reference.save_optimizers(deep=True).restore()  # so that they change only copies
    for optimizer, hook in hooks:
        hook(optimizer, (optimizer,), {})


def _check_late_reduction(
    check: Check, backward: Backward, actual: Gathered, hooked: Tensors, replays: Replays
) -> None:
    """Gradients that were wrong after backward must be the plain model's after the hooks."""
    assert backward.deferred is not None and backward.reference_grads is not None
    card = check.card
    step = backward.replay.step
    expected = with_zeros(check, hooked, actual)
    has_hook = check.reference.has_hook("after_backward")
    roundings = _FACTOR_ROUNDINGS if has_hook else 1
    rule = ValueTolerance(
        Noise(expected, replays),
        backward.replay.coarsest_eps,
        check.tolerances,
        backward.replay.computed_eps,
        roundings,
    )
    results = compare(actual, expected, rule)
    is_mended = all(result.passed for result in results)
    if not card.exempt("late_reduction", "grad", step, backward.deferred.names, evidence=is_mended):
        card.fail(backward.deferred.failure())
        return
    card.score("after_backward", step, results)
    card.rate(results)
    if _differ(hooked, backward.reference_grads):
        card.active_hooks.add("after_backward")
        card.caveat(
            "unseen_gradients",
            "The ranks finish their reduction in the hook that also clips, or otherwise changes, "
            "the gradients, which can hide a common factor. Check once more without that change.",
        )


def check_written_weights(
    check: Check, state: State, events: Sequence[AfterBackwardDone]
) -> Gathered:
    """What a program has done to its weights since its pass began. Returns the ranks' weights."""
    written = check.reference.written_weights
    if not written and all(event.params is None for event in events):
        return state.params
    step = events[0].step
    plain = check.reference.plain
    actual = check.gathered((event.params for event in events), otherwise=state.params)
    plain.load_params(written)
    expected = plain.values()
    results = _compare(check, actual, expected, lambda _: expected, check.card.has_drift)
    left_alone = expected.keys() - written.keys()
    results = _exact_unless_averaged(actual, expected, results, left_alone, check.card.has_drift)
    evidence = check.evidence(before=state.params.tensors())
    check.card.conclude("after_backward", step, results, actual, expected, evidence)
    plain.load_params(actual.tensors())
    return actual


def check_after_step(
    check: Check, params: Gathered, backward: Backward, events: Sequence[AfterStepDone]
) -> Gathered:
    """`params` are the ranks' after their update. Returns those after their hook."""
    reference = check.reference
    plain = check.reference.plain
    step = events[0].step
    if not reference.has_hook("after_step") and all(event.params is None for event in events):
        return params
    actual = check.gathered((event.params for event in events), otherwise=params)
    by_replica = []
    model_ranks = check.model_ranks()
    for model_rank in model_ranks:
        before = params.seen_from(model_rank).tensors()
        seen = actual.seen_from(model_rank)
        again = partial(_after_step_again, check, step, events[0].random, before)
        with reference.as_replica(model_rank):
            if len(model_ranks) > 1:
                plain.load_params(before)
            reference.run_hook("after_step", step, events[0].random)
            expected = plain.values()
            _note_activity(check, "after_step", expected, before)
            rule = _rule(check, expected, partial(again, None))
            if gaps := _gaps_if_random(check, events[0].random):
                redraw = partial(_after_step_redrawn, check, step, before)
                rule = QuantizedTolerance(rule, before, expected, gaps, redraw)
            results = compare(seen, expected, rule, len(model_ranks) > 1)
            if not all(result.passed for result in results):
                results = _with_pooled_buffers(check, backward, seen, again, results)
            left_alone = set(expected)
            if reference.has_hook("after_step"):
                # Over shards, a hook that has changed nothing here may round otherwise.
                parted = [result.name for result in results if result.replicas > 1]
                left_alone = {n for n in parted if not _differ({n: expected[n]}, before)}
            results = _exact_unless_averaged(
                seen, expected, results, left_alone, len(model_ranks) > 1
            )
            evidence = check.evidence(before=before)
            check.card.conclude("after_step", step, results, seen, expected, evidence)
        by_replica.append(results)
    check.card.score("after_step", step, worst_of(*reversed(by_replica)))
    plain.load_params(actual.tensors())
    return actual


def _exact_unless_averaged(
    actual: Gathered,
    expected: Tensors,
    results: list[Result],
    left_alone: Container[str],
    first_replica_only: bool,
) -> list[Result]:
    """Where the plain model leaves a weight alone, only a mean of its copies may round it.

    The tolerance for that can be as large as a whole update. A mean needs several copies, and
    leaves them equal.
    """
    unaveraged = {}
    for result in results:
        name = result.name
        if name in left_alone and result.passed and result.verdict.error:
            held = sum(size_of(shard) for _, shard in actual[name].shards)
            if held == expected[name].numel() or result.replicas > 1:
                unaveraged[name] = expected[name]
    compared = compare(actual, unaveraged, partial(exactly, unaveraged), first_replica_only)
    exact = {result.name: result for result in compared}
    return [exact.get(result.name, result) for result in results]


def _after_step_again(
    check: Check,
    step: int,
    random: RandomState | None,
    before: Tensors,
    end: End | None,
    perturbation: Perturbation | None,
) -> Tensors:
    reference = check.reference
    plain = check.reference.plain
    with reference.aside(), restoring(plain.memory()):
        plain.load_params(before)
        if end is not None:
            plain.load_buffers(end.buffers)
            plain.load_attributes(end.attributes)
        if perturbation is not None:
            perturb(plain.values().values(), perturbation)
        reference.run_hook("after_step", step, random)
        return {name: value.clone() for name, value in plain.values().items()}


def _gaps_if_random(check: Check, random: RandomState | None) -> dict[str, float]:
    """A hook that writes to an int8 weight rounds it at random, as the optimizer does."""
    if random is None or not drew_numbers(random, random_state(check.reference.device)):
        return {}
    params = check.reference.plain.params
    return widest_gaps({name: params[name] for name in params if name not in check.tolerances})


def _after_step_redrawn(check: Check, step: int, before: Tensors, seed: int) -> Tensors:
    device = check.reference.device
    seed_all(derive_seed(seed, "redraw", step), device)
    return _after_step_again(check, step, random_state(device), before, None, None)


def _with_pooled_buffers(
    check: Check,
    backward: Backward,
    actual: Gathered,
    again: Callable[[End | None, Perturbation | None], Tensors],
    results: list[Result],
) -> list[Result]:
    """A hook may move a weight by counts that the ranks pool, as load balancing does."""
    if not check.reference.has_hook("after_step"):
        return results
    failed = [result.name for result in results if not result.passed]
    for description, end in backward.pooled_ends():
        pooled = _compare(
            check, actual, again(end, None), partial(again, end), check.card.has_drift
        )
        fits = all(result.passed for result in pooled)
        detail = f"the hook gives the same from the buffers of {description}"
        step = backward.replay.step
        if check.card.exempt(
            "joined_batch", "after_step", step, failed, evidence=fits, detail=detail
        ):
            return pooled
    return results


def _compare(
    check: Check,
    actual: Gathered,
    expected: Tensors,
    again: Callable[[Perturbation | None], Tensors],
    first_replica_only: bool,
) -> list[Result]:
    return compare(actual, expected, _rule(check, expected, again), first_replica_only)


def _rule(check: Check, expected: Tensors, again: Callable[[Perturbation | None], Tensors]) -> Rule:
    def in_float64() -> Iterator[Tensors]:
        """An fp32 norm of millions of elements is biased, and less so when taken in shards."""
        try:
            with cast_params(check.reference.plain, torch.float64):
                result = again(None)
        except RuntimeError:  # the hook mixes in tensors of its own
            return
        yield result

    unit = rounding_unit(*{tensor.dtype for tensor in expected.values()})
    noise = Noise(expected, Replays(again, in_float64, unit))
    return ValueTolerance(
        noise, check.storage_eps, check.tolerances, factor_roundings=_FACTOR_ROUNDINGS
    )


def _note_activity(check: Check, hook: str, after: Mapping[str, Tensor], before: Tensors) -> None:
    if hook not in check.card.active_hooks and _differ(after, before):
        check.card.active_hooks.add(hook)


def _differ(after: Mapping[str, Tensor], before: Tensors) -> bool:
    return any(n in before and not same_bits(t, before[n].to(t.device)) for n, t in after.items())
