"""torchtitan's Trainer, unchanged. It needs a GPU, and this is for version 0.2.2 on torch 2.11."""

from dataclasses import replace
from functools import partial
from importlib.metadata import distributions

import pytest
import torch
from torch.utils.data import DistributedSampler

import gradparity as gp

pytestmark = pytest.mark.skipif(
    [each.version for each in distributions(name="torchtitan")][:1] != ["0.2.2"],
    reason="torchtitan 0.2.2 is not installed",
)

LENGTH, WORDS, GLOBAL_BATCH = 64, 2048, 8


def build_dataloader(dp_world_size, dp_rank, tokenizer, job_config):
    """torchtitan's own packs each rank's documents apart, so one process would get other rows."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    tokens = torch.randint(WORDS, (64, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    rows = [({"input": row[:-1]}, row[1:]) for row in tokens]
    sampler = DistributedSampler(rows, dp_world_size, dp_rank, shuffle=False)
    return StatefulDataLoader(rows, job_config.training.local_batch_size, sampler=sampler)


def train(ctx, tp=1, dtype="float32", fault=None):
    from torchtitan.config import JobConfig
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer

    spec = get_train_spec("llama3")
    register_train_spec(
        "llama3_on_rows",
        replace(spec, build_dataloader_fn=build_dataloader, build_tokenizer_fn=None),
    )
    config = JobConfig()
    config.job.dump_folder = str(ctx.folder)
    config.model.name, config.model.flavor = "llama3_on_rows", "debugmodel"
    config.training.seq_len, config.training.steps = LENGTH, 100
    config.training.local_batch_size, config.training.global_batch_size = 2, GLOBAL_BATCH
    config.training.mixed_precision_param = dtype
    config.lr_scheduler.warmup_steps = 2
    config.parallelism.tensor_parallel_degree = min(tp, ctx.world_size)
    trainer = Trainer(config)
    if fault is not None and ctx.world_size > 1:
        fault(trainer.model_parts[0])
    trainer.train()


def check(world_size=2, precision=None, **changes):
    program = partial(train, **changes)
    return gp.check_training(program, 3, world_size=world_size, device="cuda", precision=precision)


def test_fsdp2_trains_like_one_process():
    assert not check().caveats


def test_fsdp2_in_bfloat16_trains_like_one_process():
    assert check(dtype="bfloat16", precision=torch.bfloat16).steps == 3


def test_fsdp2_over_tensor_parallel_trains_like_one_process():
    assert not check(world_size=4, tp=2).caveats


def test_gradients_that_are_divided_twice_are_caught():
    def average_too(model):  # The loss is already divided by the tokens of all ranks.
        model.layers["2"].set_gradient_divide_factor(2.0)

    with pytest.raises(gp.ParityError) as caught:
        check(fault=average_too)
    wrong = {f.name: f for f in caught.value.report.findings}
    assert all(name.startswith("layers.2.") for name in wrong)
    assert {(f.stage, f.cause, round(f.factor, 3)) for f in wrong.values()} == {
        ("grad", "scaled", 0.5)
    }
