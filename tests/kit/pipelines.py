"""A small model in stages, and shorthands to check it."""

import torch
import torch.nn.functional as F
from torch import nn

import gradparity as gp

STAGES = [["embed", "blocks.0"], ["blocks.1", "head"]]


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(8, 16)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.blocks[1](self.blocks[0](self.embed(ids))))


def batch(step, rank, rows=8):
    return torch.randint(16, (rows,)), torch.randint(16, (rows,))


def criterion(logits, target):
    return F.cross_entropy(logits.float(), target)


def pipelined(wrapper=None, **options):
    return gp.pipelined(wrapper, criterion, **{"micro_batches": 4, "stages": STAGES} | options)


def check(wrapper, build=Model, inputs=batch, **options):
    def loss_fn(model, batch):
        return criterion(model(*batch[:-1]), batch[-1])

    options.setdefault("mesh", {"pp": 2})
    return gp.check_parity(build, wrapper, torch.optim.Adam, inputs, loss_fn=loss_fn, **options)
