"""Prints the parameter whose gradient is furthest from the plain model's under tensor parallel.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 transformers_plans.py
"""

import tempfile

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
SIZES |= {"pad_token_id": 0, "tie_word_embeddings": False}
GEMMA_3N = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95], "laurel_rank": 4}
GEMMA_3N |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
# The model type, the micro-batches, and further settings.
CASES = [
    ("llama", 2, {}),
    ("qwen3", 2, {}),
    ("apertus", 1, {}),
    ("phi", 1, {"qk_layernorm": True}),
    ("glm4_moe", 1, {"use_qk_norm": True, "n_routed_experts": 2, "num_experts_per_tok": 1}),
    ("gemma3n_text", 1, GEMMA_3N),
]


def gradients(folder, batches, **loading):
    model = AutoModelForCausalLM.from_pretrained(folder, **loading).train()
    for ids in batches:
        model(ids, labels=ids).loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: getattr(grad, "full_tensor", grad.clone)() for name, grad in grads.items()}


dist.init_process_group("gloo")
for model_type, micro_batches, settings in CASES:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | settings)
    batches = torch.randint(1, 64, (micro_batches, 2, 12))
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)  # Only rank 0 saves.
        AutoModelForCausalLM.from_config(config).save_pretrained(folders[0])
        dist.barrier()
        plain = gradients(folders[0], batches)
        cut = gradients(folders[0], batches, distributed_config=DistributedConfig(tp_size=2))
        dist.barrier()
    # A gradient that is zero in theory, as that of a key's bias, is all rounding.
    sizable = [name for name, grad in plain.items() if grad.norm() > 1e-6]
    error, name = max((float((cut[n] - plain[n]).norm() / plain[n].norm()), n) for n in sizable)
    if dist.get_rank() == 0:
        print(f"{model_type}: {name} is off by {error:.2f}")
dist.destroy_process_group()
