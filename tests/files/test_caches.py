"""The caches that real programs need stay usable while the user's files are protected."""

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from kit.processes import run_python, write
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


def test_installed_files_are_looked_up_without_the_guard(tmp_path):
    """With nobody to answer, each call that is held fails."""
    script = """
        import os, pathlib, shutil, sys
        from gradparity._files import seccomp

        if (listener := seccomp.install()) is None:
            sys.exit(3)
        os.close(listener)
        assert pathlib.Path(shutil.__file__).exists() and os.path.lexists(shutil.__file__)
        assert not os.path.exists(__file__) and not os.path.exists(".")
        assert os.stat in os.supports_follow_symlinks

        class Accessor:
            stat = os.stat

        assert Accessor().stat(shutil.__file__).st_size
        os._exit(0)
    """
    code, output = run_python(write(tmp_path / "script.py", script), cwd=tmp_path)
    if code == 3:
        pytest.skip("this system cannot hold a call")
    assert code == 0, output
