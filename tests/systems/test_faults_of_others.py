"""Faults in torch, torchao and transformers that docs/torch-pitfalls.md describes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from catalogue.entries import ADAM
from kit.checks import check_mlp, failure, verdict

pytestmark = pytest.mark.cpu_only


@pytest.mark.filterwarnings("ignore:.*all_gather is deprecated")
@pytest.mark.skipif(torch.__version__[:4] != "2.13", reason="known for torch 2.13 only")
def test_all_gathers_backward_scrambles_a_transposed_gradient_on_gloo():
    def loss_fn(model, x, contiguous=False):
        from torch.distributed.nn.functional import all_gather

        output = model(x)
        if dist.is_initialized():
            output = torch.cat(all_gather(output))
        if contiguous:
            output.register_hook(torch.Tensor.contiguous)
        return (output.T * torch.arange(output.numel()).view(output.T.shape).cos()).square().mean()

    check = partial(check_mlp, DistributedDataParallel, reference=gp.Reference(batch="global"))
    assert verdict(failure(check, loss_fn=loss_fn))[0] == "grad"
    check(loss_fn=partial(loss_fn, contiguous=True))


def test_a_unit_for_berts_embeddings_unties_them_from_the_decoder():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config, ids = BertConfig(vocab_size=32, num_hidden_layers=1, **sizes), torch.randint(32, (4, 8))

    def check(kinds):
        def shard(model):
            for module in [m for m in model.modules() if type(m).__name__ in kinds] + [model]:
                fully_shard(module)

        batch = {"input_ids": ids, "labels": ids}
        return gp.check_parity(lambda: BertForMaskedLM(config), shard, ADAM, batch)

    suggested = BertForMaskedLM(config)._no_split_modules
    untied = ("setup", "bert.embeddings.word_embeddings.weight", "untied")
    assert verdict(failure(check, suggested)) == untied
    check({"BertLayer"})


def test_trainer_divides_gpt2s_loss_by_the_unshifted_labels(tmp_path):
    pytest.importorskip("accelerate")
    import transformers

    if not transformers.__version__.startswith("5.27."):
        pytest.skip("known for transformers 5.27 only")

    def trainers_share_of_the_mean(ctx, loss_type):
        sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "bos_token_id": 0, "eos_token_id": 0}
        plain = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=32, **sizes, **plain)
        )
        model.loss_type = loss_type or model.loss_type
        ids = torch.randint(32, (8, 9))  # 72 labels, of which 64 are targets
        mean = model(input_ids=ids, labels=ids).loss.item()
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=8, use_cpu=True, save_strategy="no"
        )
        rows = [{"input_ids": row, "labels": row} for row in ids]
        return (
            transformers.Trainer(model, settings, train_dataset=rows).train().training_loss / mean
        )

    def both(ctx):
        return [trainers_share_of_the_mean(ctx, kind) for kind in (None, "ForCausalLM")]

    assert gp.run_on_ranks(both, world_size=1) == [pytest.approx([64 / 72, 1], rel=1e-5)]


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="known for torch 2.11 and 2.13 only")
def test_fsdp2_divides_a_unit_on_one_rank_twice():
    def gradient(ctx):
        model = fully_shard(torch.nn.Linear(1, 1), mesh=ctx.mesh)
        model.set_gradient_divide_factor(2)
        model.set_force_sum_reduction_for_comms(True)
        model(torch.ones(1, 1)).sum().backward()
        return model.bias.grad.to_local().item()

    assert gp.run_on_ranks(gradient, world_size=1) == [0.25]


def test_torchaos_int8_subclass_leaves_the_matmul_as_it_is():
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
    from torchao.quantization import quantize_

    def changes_the_output(**config):
        model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(32, 64)
        before = model(x)
        quantize_(model, Int8MixedPrecisionTrainingConfig(**config))
        return not torch.equal(model(x), before)

    assert changes_the_output(module_swap=True) and not changes_the_output()
