"""The program on one process, made to follow the ranks.

At the start of an update it takes the ranks' weights, before the optimizer their gradients, and
afterwards their new weights. So each stage starts from the same state on both sides, and rounding
does not grow from update to update.
"""

from __future__ import annotations

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradparity._diagnosis.failure import Evidence
from gradparity._errors import HealthCheckError
from gradparity._findings import Finding
from gradparity._launch.isolation import keeping_generators
from gradparity._launch.preloading import worth_preloading
from gradparity._mesh import Context
from gradparity._nested import children
from gradparity._parity.arithmetic import perturb
from gradparity._parity.recipe import Optimization
from gradparity._parity.reference import Stepper
from gradparity._parity.scorecard import Mismatch, Scorecard
from gradparity._parity.update_stage import Update, UpdateCheck
from gradparity._randomness import derive_seed, random_state, seed_all
from gradparity._shards.assemble import Gathered
from gradparity._shards.compat import is_dtensor
from gradparity._shards.names import Names
from gradparity._shards.plain import PlainModel
from gradparity._shards.reader import Slot
from gradparity._shards.shard import Shard, shard_of
from gradparity._tolerance.compare import compare, eps
from gradparity._tolerance.noise import Perturbation, Tensors
from gradparity._tolerance.updates import UpdateTolerance
from gradparity._training import compat
from gradparity._training.data import HandOver
from gradparity._training.events import (
    Finish,
    Follow,
    Lead,
    OwnBackward,
    Task,
    UpdateJudged,
    Waiting,
)
from gradparity._training.models import Changes, copied, load, parameters_of, whole
from gradparity._training.ranks import run_watched
from gradparity._training.watcher import Watcher, sampled_norm


def run_reference(ctx: Context, arguments: Mapping[str, Any], task: Task, emit: Any) -> None:
    emit(run_watched(arguments[task.function], ctx, task, _Follower(ctx.device, emit, task)))


class _Follower(Watcher):
    def __init__(self, device: torch.device, emit: Any, task: Task) -> None:
        super().__init__(device, emit)
        self._task = task
        self._lead: Lead | None = None
        self._has_started = False
        self._pending: dict[str, Tensor] = {}
        """The ranks' values that have not been loaded, since their model is not known here yet."""
        self._changes = Changes()
        self._at_start: dict[str, Shard] = {}
        self._misfits: list[str] = []
        self._hand_over: HandOver | None = None
        self._norms_after_backward: dict[int, float] = {}
        self._answer: Follow | Finish | None = None
        self._judge = _UpdateJudge(device, task)

    def on_new_model(self) -> None:
        self._await_lead()
        self._take_new_models()

    def on_start(self) -> None:
        lead = self._await_lead()
        self._has_started = True
        if lead.state is None:
            return
        state = self.models.state()
        followed = {name: shard for name, shard in state.items() if self._changes.has_seen(name)}
        changed = self._changes.among(followed).keys() | (followed.keys() & self._pending.keys())
        if self._task.is_replay:
            changed = set()
        self._at_start = copied({name: shard for name, shard in state.items() if name in changed})
        self._take(state)

    @compat.never_a_frame
    def forward(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._hand_over is not None:
            args, kwargs = self._hand_over.replace_inputs(name, args, kwargs)
        if self._lead is None or not self._lead.reseeds:
            return call(*args, **kwargs)
        with keeping_generators(self.device):
            seed_all(derive_seed(self._task.seed, "another", self.step), self.device)
            return call(*args, **kwargs)

    def after_backward(self) -> None:
        if not self._task.is_replay:
            optimizers = self.optimizers()
            self._norms_after_backward = {id(o): sampled_norm(parameters_of(o)) for o in optimizers}

    def before_update(self, optimizer: Any, overflowed: bool) -> bool:
        lead = self._await_lead()
        self._take_new_models()
        report = None if lead.state is None else self._report(lead, optimizer, overflowed)
        is_alone = self.step < self._task.follows_from
        self._answer = follow = None if is_alone else self.emit.ask(report)
        if not isinstance(follow, Follow):
            return overflowed
        held = self.models.held_by(optimizer)
        load(self.models.state(), follow.before)
        _load_grads(held, follow.grads)
        self.is_paused = True
        with keeping_generators(self.device):
            self._judge.before_update(self.step, optimizer, held, follow)
        self.is_paused = False
        return follow.skips

    def after_update(self, optimizer: Any) -> None:
        answer, self._answer = self._answer, None
        self._lead, self._has_started, self._at_start, self._hand_over = None, False, {}, None
        if isinstance(answer, Finish):
            self._load(self.models.state(), answer.weights, answer.perturbation, answer.unit)
        elif isinstance(answer, Follow):
            state, after = (
                self.models.state(),
                Gathered(dict(enumerate(answer.after)), answer.layout),
            )
            judged = self._judge.after_update(self.step, state, after, answer)
            load(state, after.tensors())
            self._changes.among(
                {n: s for n, s in state.items() if n in after or n in answer.before}
            )
            self.emit(judged)

    def _await_lead(self) -> Lead:
        if self._lead is not None:
            return self._lead
        if self.step < self._task.follows_from:
            return Lead(namings={}, freezes_norms=False)
        lead: Lead = self.emit.ask(Waiting(self.step))
        self.models.namings.update(lead.namings)
        self._pending.update(lead.state or {})
        self._lead = replace(lead, state=None if lead.state is None else {})
        self._hand_over = None if lead.inputs is None else HandOver.of(lead.inputs)
        if lead.freezes_norms:
            compat.freeze_batch_norm()
        return self._lead

    def _take_new_models(self) -> None:
        """Before the start, the program may yet change a model, which is then loaded again."""
        if self._pending and self._lead is not None:
            state = self.models.state()
            if self._has_started:
                self._take({name: shard for name, shard in state.items() if name in self._pending})
            else:
                new = {n: s for n, s in state.items() if not self._changes.has_seen(n)}
                self._load(new, self._pending, self._lead.perturbation, self._lead.unit)

    def _take(self, state: Mapping[str, Shard]) -> None:
        assert self._lead is not None
        values = {name: self._pending.pop(name) for name in state if name in self._pending}
        weights = self.models.slots()
        self._misfits += [
            n for n, t in values.items() if n in weights and t.shape != state[n].shape
        ]
        self._load(state, values, self._lead.perturbation, self._lead.unit)
        self._changes.among({name: state[name] for name in values})

    def _load(
        self, state: Mapping[str, Shard], values: Tensors, change: Perturbation | None, unit: float
    ) -> None:
        for model in self.models.found if values else ():
            compat.drop_gathered_weights(model.root)
        load(state, values)
        if change is not None:
            weights = (
                state[name].data for name in self.models.slots() if name in state.keys() & values
            )
            perturb((data.data for data in weights if data is not None), change, unit)

    def _report(self, lead: Lead, optimizer: Any, overflowed: bool) -> OwnBackward:
        models = self.models
        state = {n: s for n, s in models.state().items() if self._changes.has_seen(n)}
        changed = self._changes.among(state).keys() | set(lead.changed_later)
        backward = self.backward(models.held_by(optimizer))
        return OwnBackward(
            known=[model.key for model in models.found],
            trained=models.trained_by(optimizer),
            facts=models.facts(optimizer),
            misfits=self._misfits,
            at_start=self._at_start,
            since_start={name: shard for name, shard in state.items() if name in changed},
            backward=backward,
            overflowed=overflowed,
            rescaled=self._rescaled(optimizer, set(backward.clipping.values())),
            coarsest=max(
                self._dtypes(slot.value() for slot in models.slots().values()),
                key=eps,
                default=None,
            ),
            imported=worth_preloading(sys.modules) if self.step == 0 else (),
        )

    def _rescaled(self, optimizer: Any, clipping: set[float]) -> float:
        before = self._norms_after_backward.get(id(optimizer))
        if not before or len(clipping) > 1:
            return 1.0
        return sampled_norm(parameters_of(optimizer)) / before / min(clipping, default=1.0)

    def _dtypes(self, state: Iterable[Shard]) -> set[torch.dtype]:
        dtypes = self.autocast | {shard.data.dtype for shard in state if shard.data is not None}
        for model in self.models.found:
            dtypes |= compat.mixed_precision_dtypes(model.root)
        if self.device.type == "cuda" and compat.uses_tf32():
            dtypes.add(torch.float16)  # TF32 has its mantissa.
        return dtypes


def _load_grads(held: Mapping[str, Slot], grads: Tensors) -> None:
    """A parameter with no gradient here gets one only if the ranks' is not zero."""
    for name, slot in held.items():
        param, value = slot.trained, grads.get(name)
        if value is not None and param.grad is not None and param.grad.is_sparse:
            param.grad = value.to(param.device).to_sparse(param.grad.sparse_dim())
            continue
        if param.grad is None and value is not None and slot.flat is None and value.any():
            param.grad = torch.zeros_like(param)
        if (own := slot.grad()).data is not None:
            load({name: own}, {name: own.data.new_zeros(own.shape) if value is None else value})


class _UpdateJudge:
    """Judges the `update` stage as `check_parity` does, which takes a step that can be repeated.

    So it steps a copy of the optimizer, on plain copies of the weights. One that is built around
    another, or around a model, cannot be copied so, and is judged by the step that it takes itself.
    """

    def __init__(self, device: torch.device, task: Task) -> None:
        self._device = device
        self._task = task
        self._check: UpdateCheck | None = None
        self._card = Scorecard(task.waived)
        self._findings: list[Finding] = []
        self._refusal: HealthCheckError | None = None
        self._before: dict[str, Tensor] | None = None
        self._has_moved = False

    def before_update(
        self, step: int, optimizer: Any, held: Mapping[str, Slot], follow: Follow
    ) -> None:
        had_gradient, self._card = self._card.had_gradient, Scorecard(self._task.waived)
        self._card.had_gradient = had_gradient | follow.grads.keys()
        values = {name: slot.value() for name, slot in held.items()}
        weights = {name: tensor.clone() for name, tensor in whole(values).items()}
        if _holds_others(optimizer):
            self._before = weights
            return
        stepper = _copy_for_stepping(optimizer, held, weights, self._device)
        with_gradient = [name for name, slot in held.items() if slot.grad().data is not None]

        def load_grads(model_rank: int, perturbation: Perturbation | None, unit: float) -> None:
            stepper.load_grads(follow.grads, with_gradient)
            if perturbation is not None:
                perturb(stepper.plain.grads().values(), perturbation, unit)

        check = self._check = replace(
            self._check or UpdateCheck(stepper=stepper, card=self._card, layout=follow.layout),
            stepper=stepper,
            card=self._card,
            layout=follow.layout,
            declared=self._task.declared_update,
            tolerances=follow.tolerances,
        )
        update = Update(
            step=step,
            before=Gathered({0: values}, follow.layout),
            after=Gathered(dict(enumerate(follow.after)), follow.layout),
            views=follow.optimizers,
            random=random_state(self._device),
            load_grads=load_grads,
            skipped=follow.skips,
        )
        self._attempt(lambda: check.check(update))
        check.remark_on_blunt_updates(are_weights_coarser=False)
        self._has_moved |= check.has_moved
        check.stepper = _copy_for_stepping(optimizer, {}, {}, self._device)  # frees the copies

    def after_update(
        self, step: int, state: Mapping[str, Shard], after: Gathered, follow: Follow
    ) -> UpdateJudged:
        before, self._before = self._before, None
        if before is not None:
            expected = whole({name: state[name] for name in before})
            declared = eps(self._task.declared_update)
            rule = UpdateTolerance(before, expected, None, declared, follow.tolerances)
            results, evidence = (
                compare(after, expected, rule),
                Evidence(follow.layout, before=before),
            )
            self._attempt(
                lambda: self._card.conclude("update", step, results, after, expected, evidence)
            )
            if not self._findings:
                self._card.score("update", step, results)
            self._card.exempt(
                "unseen_optimizer", "update", step, before, evidence=True, detail=_WRAPS
            )
            self._has_moved |= any(result.verdict.resolution is not None for result in results)
        return UpdateJudged(
            findings=self._findings,
            comparisons=self._card.comparisons,
            exemptions=self._card.exemptions(),
            caveats=self._card.caveats(),
            refusal=self._refusal,
            has_moved=self._has_moved,
        )

    def _attempt(self, judge: Callable[[], None]) -> None:
        try:
            judge()
        except Mismatch as mismatch:
            self._findings = mismatch.findings
        except HealthCheckError as error:
            self._refusal = error


_WRAPS = "the optimizer is built around another, so only its update was judged"
_DEEPEST_HOLDER = 2


def _holds_others(optimizer: Any) -> bool:
    """A copy of it would step those too, as that of torchtitan's `OptimizersContainer` would."""
    held = level = [v for k, v in vars(optimizer).items() if k not in ("state", "param_groups")]
    for _ in range(_DEEPEST_HOLDER):
        level = [inner for value in level for inner in (children(value) or {}).values()]
        held = held + level
    return any(isinstance(value, torch.optim.Optimizer | nn.Module) for value in held)


def _copy_for_stepping(
    optimizer: Any, held: Mapping[str, Slot], weights: Tensors, device: torch.device
) -> Stepper:
    params = {n: nn.Parameter(t, held[n].trained.requires_grad) for n, t in weights.items()}
    names_of = defaultdict(list)  # An FSDP1 flat parameter has several.
    for name, slot in held.items():
        names_of[id(slot.trained)].append(name)
    twin = compat.blank_copy(optimizer)
    twin.param_groups = [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        | {"params": [params[name] for param in group["params"] for name in names_of[id(param)]]}
        for group in optimizer.param_groups
    ]
    twin.state = defaultdict(dict)
    for name, slot in held.items():
        for key, value in optimizer.state.get(slot.trained, {}).items():
            twin.state[params[name]][key] = _plain_copy(key, value, slot)
    sparse = {
        name: grad.sparse_dim()
        for name, slot in held.items()
        if (grad := slot.trained.grad) is not None and grad.is_sparse
    }
    plain = PlainModel(compat.holder_of(params), Names(), device)
    return Stepper(device=device, plain=plain, optimization=Optimization([twin]), sparse=sparse)


def _plain_copy(key: str, value: Any, slot: Slot) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    shard = slot.alongside(value) if key != "step" and not value.is_sparse else None
    if shard is None and is_dtensor(value):
        shard = shard_of(value)
    return value.clone() if shard is None else whole({key: shard})[key].clone()
