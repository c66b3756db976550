"""The three assertions that teams write by hand, on two trainings that run freely.

The plain training is given every advantage: each rank's own batches and random state, and the same
reference wrapper. The ranks run gradparity's own loop, so both methods see the same set-up.
"""

from contextlib import ExitStack

import torch

import gradparity as gp
from gradparity._batches.inputs import read_inputs
from gradparity._drivers import loop as rank
from gradparity._events import mean_losses
from gradparity._launch.contract import Job
from gradparity._launch.devices import resolve_device
from gradparity._launch.isolation import Isolation
from gradparity._launch.launcher import launch
from gradparity._mesh import make_layout
from gradparity._randomness import derive_seed, seed_all
from gradparity._reference.built import build_reference
from gradparity._reference.passes import Start
from gradparity._reference.recipe import Recipe
from gradparity._shards.assemble import Gathered

METHODS = ("losses", "final parameters", "all ranks agree")
STEPS = 3


def alarms(arguments):
    """For each of `METHODS`, whether it fails on the set-up with these `check_parity` arguments."""
    options, device = arguments["options"], torch.device(resolve_device("auto"))
    recipe = Recipe(**{k: v for k, v in arguments.items() if k in Recipe.__dataclass_fields__})
    layout = make_layout(arguments.get("world_size"), arguments.get("mesh"), None)
    with Isolation(device)(), ExitStack() as cleanup:
        seed_all(derive_seed(options.seed, "inputs"), device)
        accumulate = arguments.get("accumulate", 1)
        feed = read_inputs(arguments["inputs"], STEPS, layout.dp_size, accumulate, None)
        _, *rounds = train_on_ranks(Job(layout, device.type, options, recipe.arguments()), feed)
        kind = arguments.get("reference", gp.Reference())
        plain = build_reference(recipe, kind, options, device, cleanup)
        losses = [plain_step(plain, kind, layout, feed, rounds, step) for step in range(STEPS)]
        expected = {name: value.clone() for name, value in plain.plain.values().items()}
    by_step = [list(mean_losses([event.loss for event in one]).values()) for one in rounds[::4]]
    last = [hook.params or update.params for update, hook in zip(*rounds[-2:], strict=True)]
    final = Gathered(dict(enumerate(last)), layout, plain.plain.first_names)
    replicas = [[replica.tensor for replica in full.replicas] for full in final.values()]
    return (
        differ([torch.tensor(by_step).mean(1)], [torch.tensor(losses)]),
        differ(map(final.tensors().get, expected), expected.values()),
        any(differ([other], [own[0]]) for own in replicas for other in own[1:]),
    )


def train_on_ranks(job, feed):
    batches = [
        [step.by_rank[job.layout.dp_rank(r)] for step in feed.steps]
        for r in range(job.layout.world_size)
    ]

    def work(launcher):
        with launcher.start(rank.train, [rank.RankWork(b, job.options) for b in batches]) as ranks:
            return [ranks.gather() for _ in range(1 + 4 * STEPS)]

    return launch(job, work)


def plain_step(plain, kind, layout, feed, rounds, step):
    random = {layout.dp_rank(r): s.random for r, s in reversed(list(enumerate(rounds[4 * step])))}
    batches = [batch.micro for batch in feed.steps[step].by_rank]
    batches = [[feed.steps[step].joins[0].whole]] if kind.batch == "global" else batches
    state = plain.plain.buffers(), plain.plain.attributes()
    starts = [Start(micro, random[i], *state) for i, micro in enumerate(batches)]
    done = plain.replayer.run(starts, plain.arithmetic)
    plain.plain.load_buffers(done.ends[0].buffers)
    plain.load_grads(done.grads, done.grads)
    plain.run_hook("after_backward", step, rounds[4 * step + 1][0].random)
    plain.update(random[0])
    plain.optimization.schedule()
    plain.run_hook("after_step", step, random[0])
    return sum(end.loss for end in done.ends) / len(done.ends)


def differ(got, want):
    try:
        for left, right in zip(got, want, strict=True):
            torch.testing.assert_close(left, right, check_device=False, check_dtype=False)
    except AssertionError:
        return True
    return False
