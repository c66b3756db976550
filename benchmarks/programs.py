"""Times the command on the Hugging Face Trainer with distilgpt2, against running the program.

    python benchmarks/programs.py [--device cuda] [--steps 3]

The program runs under torchrun on two ranks, then on one, and is then checked. Each is timed as a
new process, imports included. It needs transformers and accelerate, and downloads the model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

MODEL = "distilbert/distilgpt2"
ROWS_IN_AN_UPDATE, TOKENS_IN_A_ROW = 8, 128


def train(folder: str, device: str, steps: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    shape = ROWS_IN_AN_UPDATE * steps, TOKENS_IN_A_ROW
    rows = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=ROWS_IN_AN_UPDATE // int(os.environ["WORLD_SIZE"]),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows]).train()


def timed(*command: str) -> float:
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def share_one_gpu() -> None:
    """NCCL refuses two ranks on one GPU unless they seem to be on different hosts."""
    os.environ.update(
        NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_NET="Socket", NCCL_RAS_ENABLE="0"
    )
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    device, steps = arguments.device, arguments.steps
    if arguments.train:
        import torch

        is_shared = torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"])
        if device == "cuda" and is_shared:
            share_one_gpu()
        with tempfile.TemporaryDirectory() as folder:
            return train(folder, device, steps)

    timed("-c", f"import transformers as t; t.AutoModelForCausalLM.from_pretrained({MODEL!r})")
    own = __file__, "--train", f"--device={device}", f"--steps={steps}"
    torchrun = "-m", "torch.distributed.run", "--master-addr=127.0.0.1"
    two, one = (timed(*torchrun, f"--nproc-per-node={n}", *own) for n in (2, 1))
    checking = timed("-m", "gradparity", f"--device={device}", *own)
    print("| torchrun, 2 ranks | torchrun, 1 rank | gradparity | Against both |")
    print("| --- | --- | --- | --- |")
    print(f"| {two:.1f} s | {one:.1f} s | {checking:.1f} s | {checking / (two + one):.2f}x |")
    return None


if __name__ == "__main__":
    main()
