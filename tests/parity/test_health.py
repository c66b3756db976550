"""Each refusal fires, and can be waived by its name."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.entries import on_mlp
from gradparity._options import HEALTH_CHECKS

pytestmark = pytest.mark.cpu_only


def drifting_loss():
    calls = itertools.count()
    return lambda model, x: models.squared(model, x + 1e-2 * next(calls))


def chaotic():
    class Wild(nn.Module):
        def forward(self, x):
            return (3e3 * x).sin()

    return nn.Sequential(
        nn.Linear(16, 16), Wild(), nn.Linear(16, 16), Wild(), nn.Linear(16, 4), Wild()
    )


def never_steps(model):
    return gp.Setup(DDP(model), step=lambda model, optimizer: False)


VACUOUS = {
    "nothing_compared": lambda: on_mlp(never_steps),
    "zero_gradients": lambda: on_mlp(DDP, loss_fn=lambda model, x: 0 * model(x).sum()),
    "non_finite_reference": lambda: on_mlp(DDP, loss_fn=lambda model, x: model(x).sqrt().sum()),
    "equal_data": lambda: on_mlp(DDP, inputs=torch.ones(8, 16)),
    "unrepeatable_reference": lambda: on_mlp(DDP, loss_fn=drifting_loss()),
    "no_movement": lambda: on_mlp(DDP, optim=partial(torch.optim.SGD, lr=0)),
    "too_noisy": lambda: on_mlp(
        partial(p.fsdp2, mp_policy=p.BF16), chaotic, precision=torch.bfloat16
    ),
}


@pytest.mark.parametrize("name", HEALTH_CHECKS)
def test_refusal_fires(name):
    with pytest.raises(gp.HealthCheckError, match=f"waive=\\['{name}'\\]") as caught:
        gp.check_parity(**VACUOUS[name]())
    assert caught.value.name == name
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("name", sorted(set(HEALTH_CHECKS) - {"unrepeatable_reference"}))
def test_waived_check_runs_to_its_end(name):
    assert len(gp.check_parity(**VACUOUS[name](), options=gp.Options(waive=[name])).losses) == 3


def test_waived_unrepeatable_reference_is_compared_all_the_same():
    options = gp.Options(waive=["unrepeatable_reference"])
    with pytest.raises(gp.ParityError):
        gp.check_parity(**VACUOUS["unrepeatable_reference"](), options=options)


def test_a_frozen_model_is_refused_at_once():
    with pytest.raises(gp.HealthCheckError, match="no parameter that trains"):
        gp.check_parity(**on_mlp(DDP, lambda: models.mlp().requires_grad_(False)))


def test_tolerances_that_hide_a_doubling_are_refused():
    with pytest.raises(gp.HealthCheckError, match="too_noisy"):
        gp.check_parity(**on_mlp(p.mean_times(2)), options=gp.Options(tolerances={"*": 10}))


def test_a_reference_that_begins_to_drift_later_is_refused_too():
    calls, first = itertools.count(1), []

    def loss_fn(model, x):
        first.append(next(model.parameters()).sum().item())
        has_stepped = first[-1] != first[0]
        return models.squared(model, x + 1e-2 * next(calls) * has_stepped)

    with pytest.raises(gp.HealthCheckError, match="unrepeatable_reference"):
        gp.check_parity(**on_mlp(DDP, loss_fn=loss_fn))
