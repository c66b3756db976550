"""Many mixed checks in one process: are the verdicts right, and does anything pile up?

python benchmarks/soak.py [--checks 1000] [--reuse-ranks]
"""

import argparse
import gc
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

import common  # noqa: F401
import psutil

import gradparity as gp
from catalogue import ENTRIES, models
from catalogue.entries import on_mlp
from gradparity._launch.local import stop_kept_ranks

CRASHES = {"raises": lambda model: 1 / 0, "dies": lambda model: os._exit(3)}


def is_right(entry, seed):
    crash = isinstance(entry, str)
    try:
        gp.check_parity(**on_mlp(CRASHES[entry]) if crash else entry.arguments(seed))
    except gp.WorkerError:
        return crash
    except gp.ParityError:
        return not crash and entry.kind is not None
    return not crash and entry.kind is None


def resources():
    stop_kept_ranks()  # Whether any are waiting depends on the last check.
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    folders = (Path(tempfile.gettempdir()), Path("/dev/shm"))
    return {
        "processes": len(family),
        "descriptors": sum(process.num_fds() for process in family),
        "threads": sum(process.num_threads() for process in family),
        "MiB": sum(process.memory_info().rss for process in family) >> 20,
        "folders": sum(len(list(folder.glob("gradparity*"))) for folder in folders),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=1000)
    parser.add_argument("--reuse-ranks", action="store_true")
    args = parser.parse_args()
    count, os.environ["GRADPARITY_REUSE_RANKS"] = args.checks, str(int(args.reuse_ranks))
    warnings.simplefilter("ignore")
    small = [entry for entry in ENTRIES if entry.describe()["inputs"] is models.vectors]
    kinds, wrong = [*small, *CRASHES], 0
    print(f"{sum(e.kind is None for e in small)} correct set-ups among {len(kinds)} kinds")
    # Each round runs every kind once, so the first one pays for all the imports and caches.
    for number in range(count):
        if number % len(kinds) == 0:
            random.Random(number).shuffle(kinds)
            print(f"after {number} checks: {resources()}", flush=True)
        entry = kinds[number % len(kinds)]
        if not is_right(entry, seed=1000 + number):
            wrong += 1
            print(f"wrong: {getattr(entry, 'name', entry)}, seed {1000 + number}", flush=True)
    print(f"after {count} checks: {resources()}\n{wrong} wrong verdicts")
    sys.exit(bool(wrong))
