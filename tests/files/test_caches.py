"""The caches that real programs need stay usable while the user's files are protected."""

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from kit.processes import write
from kit.programs import join, passes

COMMIT = "0" * 40


def test_a_compiled_model_from_the_hugging_face_cache(tmp_path, monkeypatch):
    cache = tmp_path / "hub"
    repository = cache / "models--local--tiny"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, use_cache=False, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    checkpoint = write(tmp_path / "project" / "last.pt", "a week of training")
    monkeypatch.chdir(checkpoint.parent)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))

    def train(ctx):
        join(ctx)
        model = transformers.LlamaForCausalLM.from_pretrained(
            "local/tiny", cache_dir=cache, local_files_only=True
        )
        # On a GPU, Triton compiles and caches kernels. On a CPU, that would take a minute.
        model.model.norm.compile(backend="inductor" if ctx.device.type == "cuda" else "aot_eager")
        wrapped = DistributedDataParallel(model.train().to(ctx.device))
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.randint(32, (2, 4, 8), generator=torch.Generator().manual_seed(0)):
            ids = batch.chunk(ctx.world_size)[ctx.rank].to(ctx.device)
            wrapped(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if ctx.rank == 0:
                torch.save(model.state_dict(), "last.pt")

    assert passes(train).steps == 2
    assert checkpoint.read_text() == "a week of training"
