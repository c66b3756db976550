"""Programs with dropout that do more than call a model on rows. A wrong gradient fails in each."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from kit.programs import fails, is_split, mlp, own_part, passes, program, reconstruct, rows

pytestmark = [pytest.mark.cpu_only, pytest.mark.as_program]


def dropping(*more):
    return mlp(*more, nn.GELU(), nn.Dropout(0.2))


class KeepsALoss(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x)
        self.balance = hidden.square().mean()
        return self[1](hidden)


class SkipsLayers(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        for layer in self[1:]:
            x = x + layer(x) if torch.rand(()) < 0.5 else x
        return x


class OnLists(nn.Sequential):
    def forward(self, images):
        losses = [nn.Sequential.forward(self, image).square().mean() for image in images]
        return sum(losses) / len(losses)


def with_a_tied_head(model, batch):
    return F.mse_loss(model(batch) @ model.module[0].weight[:8], batch)


def on_a_list(model, batch):
    return model([row.expand(2 + int(row[0] > 0), 8) for row in batch])


def on_packed_rows(model, batch):
    lengths = 1 + (batch[:, 0] > 0).long()
    packed = pack_padded_sequence(batch.view(-1, 2, 4), lengths, True, enforce_sorted=False)
    return model(packed)[1].square().mean()


def cancelling(model, optimizer, loss):
    loss.backward()
    model.module[-1].weight.grad = None
    optimizer.step()


def sharpness_aware(model, optimizer, loss):
    loss.backward()
    moves = [(param, 0.05 * param.grad) for param in model.parameters()]
    for param, move in moves:
        param.data += move
    optimizer.zero_grad()
    reconstruct(model, model.batch).backward()
    for param, move in moves:
        param.data -= move
    optimizer.step()


def keeping_the_batch(model, batch):
    model.batch = batch
    return reconstruct(model, batch)


SHARPNESS_AWARE = {"loss": keeping_the_batch, "step": sharpness_aware}
# The parts of each program, and the caveats of its pass.
PROGRAMS = {
    "a head outside forward": ({"loss": with_a_tied_head}, []),
    "a loss that a layer keeps": (
        {
            "build": lambda: KeepsALoss(dropping(), dropping()),
            "loss": lambda model, batch: reconstruct(model, batch) + model.module.balance,
        },
        ["dropout_off"],
    ),
    "layers skipped at random": (
        {"build": lambda: SkipsLayers(*(nn.Linear(8, 8) for _ in range(7)))},
        [],
    ),
    "a list of images": ({"build": lambda: OnLists(*dropping()), "loss": on_a_list}, []),
    "packed sequences": ({"build": lambda: nn.GRU(4, 4), "loss": on_packed_rows}, []),
    "a cancelled gradient": ({"step": cancelling}, []),
    "two passes at other weights": (SHARPNESS_AWARE, ["dropout_off"]),
}


def wrapped(model, factor=1):
    if is_split():
        next(model.parameters()).register_hook(lambda grad: grad * factor)
    return DDP(model, find_unused_parameters=isinstance(model, SkipsLayers))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    parts, caveats = PROGRAMS[name]
    parts = {"build": dropping} | parts
    passes(program(**parts, wrap=wrapped), caveats=caveats)
    # A wrong first gradient leads the second pass to other weights.
    stage = "forward" if parts.get("step") is sharpness_aware else "grad"
    fails(program(**parts, wrap=lambda model: wrapped(model, 1.3)), stage, step=0)


def test_a_gradient_that_only_one_process_cancels():
    def step(model, optimizer, loss):
        loss.backward()
        if not is_split():
            model.module[-1].weight.grad = None
        optimizer.step()

    assert fails(program(dropping, step=step), "grad", "unexpected").name == "3.weight"


def test_two_passes_at_other_weights_through_batch_norm_are_refused():
    with pytest.raises(gp.HealthCheckError, match="the model changes between the calls"):
        gp.check_training(program(lambda: mlp(nn.BatchNorm1d(16)), **SHARPNESS_AWARE))


def test_an_average_that_takes_each_ranks_statistics():
    kept = []

    def between(ctx, model):
        kept[:] = kept or [torch.optim.swa_utils.AveragedModel(model.module, use_buffers=True)]
        kept[0].update_parameters(model.module)
        with torch.no_grad():
            kept[0].eval()(own_part(ctx, 9))

    passes(program(lambda: dropping(nn.BatchNorm1d(16)), between=between, steps=3))


def with_a_penalty(model, optimizer, loss):
    (loss + model.module[0].weight.square().mean()).backward()


def with_a_hidden_penalty(model, optimizer, loss):
    penalty = lambda value: value + model.module[0].weight.square().mean()  # noqa: E731
    checkpoint(penalty, loss, use_reentrant=True).backward()


def decaying_before(model, optimizer, loss):
    model.module[0].weight.grad = 0.1 * model.module[0].weight.detach()
    loss.backward()


def decaying_after(model, optimizer, loss):
    loss.backward()
    model.module[0].weight.grad.data += 0.1 * model.module[0].weight.data


@pytest.mark.parametrize(
    "backward", [with_a_penalty, with_a_hidden_penalty, decaying_before, decaying_after]
)
def test_what_only_one_process_adds_beyond_its_calls(backward):
    def step(model, optimizer, loss):
        if is_split():
            loss.backward()
        else:
            backward(model, optimizer, loss)
        optimizer.step()

    assert fails(program(dropping, step=step), "grad", step=0).name == "0.weight"


class CountsSomeRows(nn.Sequential):
    """Returns its loss, which is a mean over the rows that count."""

    def forward(self, x):
        errors = (super().forward(x) - x).square().mean(1)
        return errors[x[:, 0] != 0].mean()


def uneven_from(first, kind):
    """From that step on, one row of rank 0 does not count."""

    def batch(ctx, step):
        whole = rows(step)
        whole[0, 0] *= step < first
        return whole.chunk(ctx.world_size)[ctx.rank]

    return program(lambda: kind(*dropping()), batch=batch, loss=lambda model, x: model(x), steps=3)


def test_a_mean_of_unequal_means_that_begins_at_a_later_step():
    fails(uneven_from(2, CountsSomeRows), "grad", "depends_on_split", step=2)


class HidesItsLoss(CountsSomeRows):
    def forward(self, x):
        loss = super().forward(x)
        return loss - loss.detach() + 1


def test_equal_losses_do_not_show_that_the_weights_are_even():
    fails(uneven_from(1, HidesItsLoss), "grad", step=1)


class PassesBackMore(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.3


def test_a_wrong_gradient_of_the_input_does_not_hide_in_a_gradient_penalty():
    def with_gradient_penalty(model, batch):
        scores = model(batch.requires_grad_())
        (slopes,) = torch.autograd.grad(scores.sum(), batch, create_graph=True)
        return scores.mean() + (slopes.norm(dim=1) - 1).square().mean()

    def spoiled(model):
        if is_split():
            model.register_forward_pre_hook(lambda _, args: PassesBackMore.apply(*args))
        return DDP(model)

    passes(program(loss=with_gradient_penalty))
    fails(program(wrap=spoiled, loss=with_gradient_penalty), "grad", step=0)
