"""Spoils one thing in each correct set-up of the catalogue, and counts the checks that still pass.

python benchmarks/mutants.py [--each 8] [--jobs 8] [--device cuda] [--only bf16] [--part 1/4]

A mutant that passes is `missed`, unless it is smaller than the noise that its own report states.
"""

import argparse
import random
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import common

from catalogue.mutants import VARIANTS, VERDICTS, Mutant, draw, run_mutant


def run_variant(variant, earlier, count, device, seed):
    control = earlier[0] if earlier else run_mutant(Mutant(variant), device, seed)
    if not earlier:
        yield control
    if control["outcome"] == "passed":  # or else every mutant would count as caught
        done = {record["pick"] for record in earlier}
        for mutant in draw(variant, count, seed):
            if mutant.pick not in done:
                yield run_mutant(mutant, device, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=8, help="mutants of a set-up at one rate")
    parser.add_argument("--programs", action="store_true", help="through check_training")
    common.add_run_arguments(parser)
    args = parser.parse_args()
    run = partial(run_variant, count=args.each, device=args.device, seed=args.seed)
    variants = random.Random(0).sample(VARIANTS, len(VARIANTS))  # so that any part is a fair one
    variants = [replace(variant, is_program=args.programs) for variant in variants]
    counts, total = defaultdict(Counter), Counter()
    for record in common.run_all(run, variants, args):
        counts[record["target"] or "nothing"][record["verdict"]] += 1
        total[record["verdict"]] += 1
        if record["verdict"] in ("missed", "false alarm", "stopped", "within noise"):
            print(record.pop("verdict"), record, flush=True)
    common.print_table("spoiled", counts | {"**all**": total}, VERDICTS)
    changed = sum(total[verdict] for verdict in ("caught", "stopped", "within noise", "missed"))
    print(f"\n{changed} mutants changed a bit, and {total['missed']} of them were missed.")
    sys.exit(bool(total["missed"] or total["false alarm"]))


if __name__ == "__main__":
    main()
