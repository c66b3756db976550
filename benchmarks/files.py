"""Times a small `check_training` in working directories of very different sizes.

    python benchmarks/files.py [--files 1000000] [--rounds 9]

The program reads one file and replaces a checkpoint, by relative paths. The large checkpoint is
a sparse file. Each time is the median of rounds that are taken in turns.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import torch
from common import timed

import gradparity as gp
from kit.programs import program


def read_and_save(ctx, model):
    Path("0").read_bytes()
    if ctx.rank == 0:
        torch.save(model.state_dict(), "ckpt.pt")


def fill(folder, files, checkpoint_bytes=0):
    folder.mkdir(exist_ok=True)
    for number in range(files):
        (folder / str(number)).touch()
    with open(folder / "ckpt.pt", "wb") as checkpoint:
        checkpoint.truncate(checkpoint_bytes)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        above = fill(Path(scratch, "above"), 10)
        many = fill(above / "data", args.files)
        folders = {
            "10 files": fill(Path(scratch, "few"), 10),
            f"{args.files:,} files in a folder below": above,
            f"{args.files:,} files": many,
            "A checkpoint of 100 GB": fill(Path(scratch, "large"), 10, 100 * 10**9),
        }
        times = {name: [] for name in folders}
        for _ in range(args.rounds + 1):
            for name, folder in folders.items():
                os.chdir(folder)
                times[name].append(timed(gp.check_training, program(between=read_and_save)))
        os.chdir("/")
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    print("| The working directory holds | A check | Against 10 files |\n| --- | --- | --- |")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.2f} s | {seconds / medians['10 files']:.2f}x |")


if __name__ == "__main__":
    main()
