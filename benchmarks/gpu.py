"""What a check costs on a GPU, as ratios to baselines of the same run.

python benchmarks/gpu.py [0.1B] [1B] [3B] [densenet] [tensors]
"""

import argparse
import gc
import threading
import time
import warnings
from contextlib import contextmanager
from functools import partial

import psutil
import torch
from common import timed
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp

ADAMW = partial(torch.optim.AdamW, lr=1e-4)
STEPS, WORDS, TOKENS = 3, 32000, (4, 512)
# Width, layers, and the width inside the MLP.
LLAMAS = {"0.1B": (768, 8, 2048), "1B": (2048, 18, 5632), "3B": (3072, 25, 8192)}
REFERENCES = {
    "like for like": {"reference": gp.Reference(param_dtype=torch.bfloat16)},
    "against fp32": {"precision": torch.bfloat16},
}


def llama(size, device="cuda"):
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, inner = LLAMAS[size]
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        use_cache=False,
    )
    with torch.device(device):
        return LlamaForCausalLM(config)


def sharded(model):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=policy)
    return model


def faulty(model):
    def halve_gradient(module, args, output):
        output.register_hook(lambda grad: grad / 2)

    model.model.layers[3].mlp.register_forward_hook(halve_gradient)
    return sharded(model)


def language_loss(model, ids):
    return model(ids, labels=ids).loss


def train(model, ids, autocast=False):
    optimizer = ADAMW(model.parameters())
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = language_loss(model, ids.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


@contextmanager
def peaks():
    """In bytes: what torch allocates in this process, and what all take of the GPU and host."""
    found, is_over = {"caller": 0, "GPU": 0, "host": 0}, threading.Event()
    available = psutil.virtual_memory().available

    def sample():
        while not is_over.wait(0.05):
            free, total = torch.cuda.mem_get_info()
            found["GPU"] = max(found["GPU"], total - free)
            found["host"] = max(found["host"], available - psutil.virtual_memory().available)

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield found
    finally:
        is_over.set()
        sampler.join()
        found["caller"] = torch.cuda.max_memory_allocated()


def bare_seconds(size, ids):
    """Of both sides, each from building its model. The ranks' include their start."""
    ranks = partial(
        gp.run_on_ranks,
        lambda ctx: train(sharded(llama(size)), ids.chunk(2)[ctx.rank]),
        device="cuda",
    )
    plain = timed(lambda: train(llama(size), ids, autocast=True))
    torch.cuda.empty_cache()
    return timed(ranks) + plain


def check_llama(size, wrapper, ids, reference):
    """Returns the seconds, and the origin if the check fails."""
    arguments, start = (partial(llama, size), wrapper, ADAMW, ids, STEPS), time.perf_counter()
    try:
        gp.check_parity(*arguments, loss_fn=language_loss, device="cuda", **REFERENCES[reference])
    except gp.ParityError as error:
        return time.perf_counter() - start, error.report.origin
    return time.perf_counter() - start, None


def time_llama(size):
    ids = torch.randint(WORDS, TOKENS)
    weights = sum(param.nbytes for param in llama(size, "meta").parameters())
    with peaks() as peak:
        bare = bare_seconds(size, ids)
    print(
        f"Llama, {weights / 4e9:.2f}B parameters: bare ranks + bare plain model {bare:.1f} s. "
        f"The plain model's peak ÷ weights: {peak['caller'] / weights:.1f}"
    )
    runs = [(sharded, name) for name in REFERENCES] + [(faulty, "like for like")]
    for wrapper, reference in runs[:1] if size == "3B" else runs:
        with peaks() as peak:
            seconds, origin = check_llama(size, wrapper, ids, reference)
        assert (origin is None) == (wrapper is sharded), origin
        verdict = f"a failure at {origin.module}" if origin else "a pass"
        print(
            f"  {verdict}, {reference}: {seconds:.1f} s = {seconds / bare:.2f} x. Peak ÷ weights: "
            f"caller {peak['caller'] / weights:.1f}, whole GPU {peak['GPU'] / weights:.1f}",
            flush=True,
        )


def time_unrepeatable(name, set_up):
    """With torch's defaults, against the same check with kernels that repeat themselves."""
    torch.utils.deterministic.fill_uninitialized_memory = False
    builder, optim, inputs, loss_fn = set_up()
    seconds = {}
    for is_deterministic in (False, True):
        torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
        if repeats_itself(builder, inputs, loss_fn) != is_deterministic:
            print(f"{name}: no fair ratio, since it repeats itself in both modes or in neither")
        seconds[is_deterministic] = timed(
            gp.check_parity, builder, DDP, optim, inputs, loss_fn=loss_fn, device="cuda"
        )
    torch.use_deterministic_algorithms(False)
    usual, repeating = seconds.values()
    print(f"{name}: {usual:.1f} s ÷ {repeating:.1f} s = {usual / repeating:.2f}", flush=True)


def repeats_itself(builder, inputs, loss_fn):
    """Whether one rank's batch gives the same gradients twice."""
    model, batch = builder().cuda(), [part.chunk(2)[0].cuda() for part in inputs]
    twice = [torch.autograd.grad(loss_fn(model, batch), model.parameters()) for _ in range(2)]
    return all(map(torch.equal, *twice))


def densenet():
    """At this size, cuDNN picks kernels that do not repeat themselves."""
    from timm import create_model

    return (
        partial(create_model, "densenet121"),
        partial(torch.optim.SGD, lr=0.01, momentum=0.9),
        (torch.randn(8, 3, 64, 64), torch.randint(1000, (8,))),
        lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
    )


class ManyTensors(nn.Module):
    """Its backward begins with atomic adds, whose order varies."""

    def __init__(self, layers=1000, width=32, outputs=1 << 14):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.register_buffer("picks", torch.randint(width, (outputs,)))

    def forward(self, values):
        for layer in self.layers:
            values = values.add(layer(values), alpha=0.003)
        return values.index_select(1, self.picks)


def many_tensors():
    inputs = torch.randn(16, 32), torch.randn(16, 1 << 14)
    return ManyTensors, ADAMW, inputs, lambda model, batch: mse_loss(model(batch[0]), batch[1])


PARTS = {
    **{size: partial(time_llama, size) for size in LLAMAS},
    "densenet": partial(time_unrepeatable, "DenseNet-121", densenet),
    "tensors": partial(time_unrepeatable, "2,000 small tensors", many_tensors),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["0.1B", "1B", "densenet", "tensors"])
    parts = parser.parse_args().parts
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    bare_seconds("0.1B", torch.randint(WORDS, TOKENS))  # pays for the imports, on both sides
    for part in parts:
        PARTS[part]()
