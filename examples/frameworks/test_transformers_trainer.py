"""The Hugging Face Trainer and TRL's SFTTrainer with LoRA, unchanged. Nothing is downloaded."""

import importlib.util
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import gradparity as gp

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
pytest.importorskip("accelerate", reason="the Trainer needs accelerate")

WORDS = 64
ROWS = [[1 + (7 * row + 3 * at) % (WORDS - 1) for at in range(4 + row % 11)] for row in range(48)]


def build_model():
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def settings(ctx):
    """Eight rows in an update: at once on one process, and in two micro-batches on several."""
    micro_batches = 2 if ctx.world_size > 1 else 1
    return {
        "output_dir": str(ctx.folder),
        "per_device_train_batch_size": 8 // ctx.world_size // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "max_steps": 3,
        "save_steps": 1,
        "learning_rate": 1e-2,
        "use_cpu": ctx.device.type == "cpu",
        "report_to": "none",
        "disable_tqdm": True,
    }


def collate(rows):
    rows = [torch.tensor(row) for row in rows]
    return {"input_ids": pad_sequence(rows, True), "labels": pad_sequence(rows, True, -100)}


def train(ctx, **changes):
    arguments = transformers.TrainingArguments(**settings(ctx), **changes)
    trainer = transformers.Trainer(build_model(), arguments, collate, ROWS)
    trainer.train(resume_from_checkpoint=ctx.restarted or None)


def test_the_trainer_resumes_where_it_was_killed():
    assert gp.check_training(train, restart=gp.Restart(after=2)).steps == 3


def test_a_checkpoint_without_the_optimizer_is_caught():
    with pytest.raises(gp.ParityError, match="was lost in the restart"):
        gp.check_training(partial(train, save_only_model=True), restart=gp.Restart(after=2))


def fine_tune(ctx, **changes):
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="0"
    )
    trl.SFTTrainer(
        build_model(),
        trl.SFTConfig(**settings(ctx), bf16=False, **changes),
        train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"),
    ).train()


needs_trl = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("trl", "peft"))), reason="trl or peft is not installed"
)


@needs_trl
def test_lora_on_two_ranks_trains_like_one():
    report = gp.check_training(fine_tune)
    trained = {each.name for each in report.comparisons if each.stage == "grad"}
    assert trained and all("lora" in name for name in trained)
    # The frozen weights are compared too: they must not move.
    assert trained < {each.name for each in report.comparisons if each.stage == "update"}


@needs_trl
def test_a_loss_that_is_averaged_by_rank_is_caught():
    """Ranks with fewer tokens then count for too much."""
    with pytest.raises(gp.ParityError) as caught:
        gp.check_training(partial(fine_tune, average_tokens_across_devices=False))
    assert caught.value.report.findings[0].stage == "grad"
