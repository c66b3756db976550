"""How a set-up enters the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import gradparity as gp
from catalogue import models

ADAM = partial(torch.optim.Adam, lr=1e-2)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
LOSS = "the loss"


@dataclass(frozen=True)
class Entry:
    """`kind`, `stage` and `cause` are `None` for a correct set-up.

    `module` is where a wrong loss or gradient starts, or `LOSS`. `report` is the address of the
    public bug report that a fault is modelled on.
    """

    name: str
    describe: Callable[[], dict]
    kind: str | None = None
    stage: str | None = None
    cause: str | None = None
    module: str | None = None
    report: str | None = None

    def arguments(self, seed=0):
        """Those of the check. The seed changes the weights, the data and the masks."""
        arguments = self.describe()
        options = replace(arguments.get("options", gp.Options()), seed=seed)
        return arguments | {"options": options}

    def check(self, seed=0, steps=3):
        """A program, and a set-up with a restart, keep their own number of steps."""
        arguments = self.arguments(seed)
        if not {"train", "restart"} & arguments.keys():
            arguments["steps"] = steps
        return (gp.check_training if "train" in arguments else gp.check_parity)(**arguments)

    def is_near(self, origin):
        """Whether `origin` is this fault's module, its parent or one of its children."""
        if origin is None or self.module is None:
            return False
        if self.module == LOSS or origin.module is None:
            return self.module == LOSS and "look at the loss" in origin.detail
        pair = self.module, origin.module
        return pair[0] == pair[1] or any(a.rpartition(".")[0] == b for a, b in (pair, pair[::-1]))


ENTRIES: list[Entry] = []
REPORTED: list[Entry] = []
"""After public bug reports. Some are whole programs, which have no arguments of `check_parity`."""


def correct(name, describe):
    ENTRIES.append(Entry(name, describe))


def faulty(kind, stage, cause, module=None):
    def register(describe):
        ENTRIES.append(Entry(describe.__name__, describe, kind, stage, cause, module))
        return describe

    return register


def reported(thread, stage, cause, module=None):
    """Enters `describe(fixed)` twice: as the fault of a thread on GitHub, and as its fix."""

    def register(describe):
        name, report = describe.__name__, f"https://github.com/{thread}"
        fault = partial(describe, fixed=False)
        REPORTED.append(Entry(name, fault, "public bug reports", stage, cause, module, report))
        REPORTED.append(Entry(f"{name}_fixed", partial(describe, fixed=True), report=report))
        return describe

    return register


def setup(builder, wrapper, inputs, optim=ADAM, **rest):
    return dict(ref_builder=builder, dist_wrapper=wrapper, optim=optim, inputs=inputs, **rest)


def on_mlp(wrapper, builder=models.mlp, inputs=models.vectors, **rest):
    return setup(builder, wrapper, inputs, **{"loss_fn": models.squared} | rest)


def on_lm(wrapper, builder=models.Transformer, inputs=models.tokens, **rest):
    return setup(builder, wrapper, inputs, **{"loss_fn": models.next_token} | rest)


def on_images(wrapper, builder=models.conv_net, **rest):
    return setup(builder, wrapper, models.images, **{"loss_fn": models.classify} | rest)
