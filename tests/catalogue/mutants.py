"""Spoils one thing in a correct set-up, on one rank at one step, and measures by how much.

Only public seams of `Setup` are used. Each rank leaves its measurements in a file, since a check
that fails returns nothing from the ranks.
"""

import json
import math
import random
import tempfile
import warnings
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

import gradparity as gp
from catalogue.as_program import check_as_program
from catalogue.entries import ENTRIES
from gradparity._mesh import call_with_context
from gradparity._options import as_setup
from gradparity._shards.names import Names, join

STEPS = 3
TARGETS = ("loss", "gradient", "parameter", "buffer", "state")
SPOILS = ("nan", "zero", "doubled", "stale")
LEARNING_RATES = (None, 1e-4, 1e-7)  # `None` is the set-up's own
CORRECT = {entry.name: entry for entry in ENTRIES if entry.kind is None}

_STAGES = {"loss": "loss", "gradient": "grad", "buffer": "buffer"}  # the others are in `update`


@dataclass(frozen=True)
class Variant:
    """A correct set-up at one learning rate."""

    setup: str
    lr: float | None = None
    is_program: bool = False

    def __str__(self):
        text = f"{self.setup} lr={self.lr or 'own'}"
        return f"{text}, as a program" if self.is_program else text


@dataclass(frozen=True)
class Mutant:
    """With no `target` it is the control: the same seams are in place, and nothing is spoiled."""

    variant: Variant
    target: str | None = None
    spoil: str = ""
    step: int = 0
    rank: int = 0
    pick: int = 0
    """Chooses the tensor."""


VARIANTS = [Variant(name, lr) for name in CORRECT for lr in LEARNING_RATES]


def draw(variant, count, seed):
    """`count` mutants, spread evenly over what the set-up has."""
    rng = random.Random(f"{variant} {seed}")
    arguments = CORRECT[variant.setup].arguments()
    has_buffers = any(True for _ in arguments["ref_builder"]().buffers())
    targets = [target for target in TARGETS if target != "buffer" or has_buffers]
    if variant.is_program:  # whose loss is judged by its gradients alone
        targets.remove("loss")
    ranks = math.prod(arguments.get("mesh", {"dp": arguments.get("world_size", 2)}).values())
    mutants = []
    for target in islice(cycle(rng.sample(targets, len(targets))), count):
        spoil = rng.choice(SPOILS)
        has_past = spoil != "stale" or target in ("parameter", "buffer")
        step = rng.randrange(0 if has_past else 1, STEPS)
        mutants.append(
            Mutant(variant, target, spoil, step, rng.randrange(ranks), rng.getrandbits(30))
        )
    return mutants


def run_mutant(mutant, device="auto", seed=0):
    """A record whose `verdict` is one of `VERDICTS`."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = _arguments(mutant, Path(folder), seed) | {"device": device}
        outcome, said, report = _check(arguments, mutant.variant.is_program)
        measured = {int(p.stem): json.loads(p.read_bytes()) for p in Path(folder).glob("*.json")}
    record = asdict(mutant) | asdict(mutant.variant) | {"outcome": outcome, "said": said}
    del record["variant"]
    if mutant.target is None:
        return record | {"verdict": "control" if outcome == "passed" else "false alarm"}
    own = measured.get(mutant.rank)
    if own is None or not own["changed"]:
        return record | {"verdict": "unchanged" if outcome == "passed" else "false alarm"}
    size = _relative_size(own, measured.values())
    record |= {"name": own["name"], "key": own["key"], "size": size}
    if outcome != "passed":
        return record | {"verdict": "caught" if outcome == "failed" else "stopped"}
    noise = _stated_noise(report, mutant, own)
    return record | {"noise": noise, "verdict": "within noise" if size <= noise else "missed"}


VERDICTS = ("caught", "stopped", "within noise", "missed", "unchanged", "control", "false alarm")
"""`stopped` is by a refusal or a crash. `within noise` passed, as its report says it could."""


def _check(arguments, is_program):
    try:
        # What a program does to its optimizer's state after one step shows in the next.
        longer = arguments | {"steps": STEPS + 1}
        report = check_as_program(**longer) if is_program else gp.check_parity(**arguments)
    except gp.ParityError as error:
        first = error.report.findings[0]
        return "failed", f"{first.stage}, step {first.step}, {first.name}, {first.cause}", None
    except gp.HealthCheckError as error:
        return "refused", error.name, None
    except gp.WorkerError as error:
        return "crashed", str(error).strip().splitlines()[0], None
    return "passed", " ".join(report.caveats), report


def _relative_size(own, everyone):
    """Against the whole tensor or, for a parameter, its whole update, as a report counts."""
    if not math.isfinite(own["error"]):
        return math.inf
    copies = sum(each["count"] for each in everyone) / own["whole"] if own["whole"] else 1
    squares = sum(each["squares"] for each in everyone) / max(copies, 1)
    return own["error"] / math.sqrt(squares) if squares else math.inf


def _stated_noise(report, mutant, own):
    stage = _STAGES.get(mutant.target, "update")
    stated = [
        c.tolerance if c.resolution is None and mutant.target != "parameter" else c.resolution
        for c in report.comparisons
        if (c.step, c.stage) == (mutant.step, stage)
        and (
            own["name"] in c.name and own["key"] in c.name if own["key"] else c.name == own["name"]
        )
    ]
    return min((noise for noise in stated if noise is not None), default=0.0)


def _arguments(mutant, folder, seed):
    arguments = CORRECT[mutant.variant.setup].arguments(seed)
    wrapper, optim, lr = arguments["dist_wrapper"], arguments["optim"], mutant.variant.lr
    loss_fn, accumulate = arguments["loss_fn"], arguments.get("accumulate", 1)

    def wrap(model, ctx):
        names = Names(model)
        sizes = {name: t.numel() for name, t in (*model.named_parameters(), *model.named_buffers())}
        setup = as_setup(call_with_context(wrapper, model, ctx), model)
        names.adopt(setup.model)
        if setup.optimizer is not None:
            _at_rate(setup.optimizer, lr)
        if ctx.world_size == 1:  # a program's reference
            return setup
        spoiler = _Spoiler(mutant, ctx, setup, names, sizes, folder)
        return spoiler.installed(setup.loss_fn or loss_fn, accumulate)

    changes = {"dist_wrapper": wrap, "optim": lambda params: _at_rate(optim(params), lr)}
    return arguments | changes | {"steps": STEPS}


def _at_rate(made, lr):
    optimizer = made[0] if isinstance(made, tuple) else made
    if lr is not None:
        for group in optimizer.param_groups:
            group["lr"] *= lr / group.get("initial_lr", group["lr"])
    return made


class _Spoiler:
    """One rank's part. All ranks measure the chosen tensor, and one of them spoils it."""

    def __init__(self, mutant, ctx, setup, names, sizes, folder):
        self._mutant, self._ctx, self._setup = mutant, ctx, setup
        self._names, self._sizes, self._folder = names, sizes, folder
        self._step = self._passes = 0
        self._earlier = None

    def installed(self, loss_fn, accumulate):
        setup = self._setup
        run_backward = setup.backward or torch.Tensor.backward

        def spoiled_loss(model, batch):
            loss = loss_fn(model, batch)
            is_last = self._passes % accumulate == accumulate - 1
            return self._spoil_loss(loss, accumulate) if is_last else loss

        def backward(loss):
            run_backward(loss)
            self._passes += 1
            if self._passes % accumulate == 0:
                self._spoil_gradient()

        def forward_backward(model, batch):
            loss = self._spoil_loss(setup.forward_backward(model, batch), 1)
            self._spoil_gradient()
            return loss

        if setup.forward_backward is None:
            return replace(setup, loss_fn=spoiled_loss, backward=backward, step=self._update)
        return replace(setup, forward_backward=forward_backward, step=self._update)

    def _spoil_loss(self, loss, accumulate):
        """Changes the value and leaves the gradient, which has mutants of its own."""
        if self._mutant.target != "loss":
            return loss
        value = loss.detach().clone()
        # The report compares the mean over all micro-batches and data ranks.
        self._spoil("loss", value, basis=value * accumulate * self._ctx.dp_size, whole=1)
        return loss + (value - loss.detach())

    def _spoil_gradient(self):
        if self._mutant.target == "gradient":
            name, param = self._choose("_parameters")
            if param.grad is not None:
                self._spoil(name, _local(param.grad))

    def _update(self, model, optimizer):
        target = self._mutant.target
        if target in ("parameter", "state", "buffer"):
            name, tensor = self._choose("_buffers" if target == "buffer" else "_parameters")
            before = _local(tensor).clone()
        own_step = self._setup.step
        outcome = own_step(model, optimizer) if own_step else optimizer.step()
        if target == "parameter":
            self._earlier = before
            self._spoil(name, _local(tensor), basis=_local(tensor).double() - before)
        elif target == "buffer":
            self._spoil(name, _local(tensor))
        elif target == "state":
            state = {k: v for k, v in optimizer.state.get(tensor, {}).items() if torch.is_tensor(v)}
            if state:
                key = random.Random(self._mutant.pick).choice(sorted(state))
                self._spoil(
                    name, _local(state[key]), key=key, whole=None if state[key].dim() else 1
                )
        self._step += 1
        return outcome

    def _choose(self, kind):
        found = {
            join(owner, leaf): tensor
            for _, owner, module in self._names.walk(self._setup.model)
            for leaf, tensor in getattr(module, kind).items()
            if tensor is not None
        }
        # Tied weights go by their first name. FSDP1's flat parameters have none in the plain model.
        names = sorted(found.keys() & self._sizes.keys() or found)
        name = names[self._mutant.pick % len(names)]
        return name, found[name]

    def _spoil(self, name, tensor, *, basis=None, key="", whole=None):
        mutant, right = self._mutant, tensor.clone()
        earlier, self._earlier = self._earlier, right
        if self._step != mutant.step:
            return
        if self._ctx.rank == mutant.rank:
            tensor.copy_(_spoiled(right, earlier, mutant.spoil))
        measured = {
            "name": name,
            "key": key,
            "changed": not torch.equal(tensor, right),
            "error": (tensor.double() - right.double()).norm().item(),
            "squares": (right if basis is None else basis).double().square().sum().item(),
            "count": right.numel(),
            "whole": whole or self._sizes.get(name),
        }
        # Renamed into place, since a check that fails kills its ranks at any moment.
        draft = self._folder / f"{self._ctx.rank}.draft"
        draft.write_text(json.dumps(measured))
        draft.replace(draft.with_suffix(".json"))


def _spoiled(right, earlier, spoil):
    if spoil == "stale":
        return right if earlier is None else earlier
    if spoil == "nan":
        return right * math.nan if right.is_floating_point() else right
    return right * {"zero": 0, "doubled": 2}[spoil]


def _local(tensor):
    """This rank's own elements, to be written to."""
    local = tensor.detach()
    local = local.to_local() if isinstance(local, DTensor) else local
    return getattr(local, "_tensor", local)  # torchao's weights for a float8 all-gather
