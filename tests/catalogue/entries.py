"""How a set-up enters the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import gradparity as gp
from catalogue import models

ADAM = partial(torch.optim.Adam, lr=1e-2)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


@dataclass(frozen=True)
class Entry:
    """`kind`, `stage` and `cause` are `None` for a correct set-up."""

    name: str
    describe: Callable[[], dict]
    kind: str | None = None
    stage: str | None = None
    cause: str | None = None

    def arguments(self, seed=0):
        """Those of `check_parity`. The seed changes the weights, the data and the masks."""
        arguments = self.describe()
        options = replace(arguments.get("options", gp.Options()), seed=seed)
        return arguments | {"options": options}


ENTRIES: list[Entry] = []


def correct(name, describe):
    ENTRIES.append(Entry(name, describe))


def faulty(kind, stage, cause):
    def register(describe):
        ENTRIES.append(Entry(describe.__name__, describe, kind, stage, cause))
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
