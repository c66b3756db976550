"""Runs the whole catalogue on kept ranks in several orders. No verdict may change.

    python benchmarks/kept_ranks.py [--orders 3] [--only PATTERN]

A failure retires its ranks. So each order alternates correct set-ups and faults, and a fault then
meets what the checks before it have left behind.
"""

import argparse
import itertools
import os
import random
import re
import sys
import warnings
from collections import Counter

import common  # noqa: F401

import gradparity as gp
from catalogue import ENTRIES, REPORTED
from gradparity._launch import local


def shuffled(entries, seed):
    entries = random.Random(seed).sample(entries, len(entries))
    correct, faults = ([e for e in entries if bool(e.kind) == bad] for bad in (False, True))
    pairs = zip(itertools.cycle(correct), itertools.cycle(faults))
    return [e for pair in itertools.islice(pairs, max(len(correct), len(faults))) for e in pair]


def outcome(entry):
    try:
        entry.check()
    except gp.ParityError as error:
        return error.report.findings[0].stage, error.report.findings[0].cause
    return None, None


def count_kept(counts):
    take = local._kept.take

    def counting(key):
        ranks = take(key)
        counts["began on kept ranks"] += ranks is not None
        return ranks

    local._kept.take = counting


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--orders", type=int, default=3)
    parser.add_argument("--first-order", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression over the names")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["GRADPARITY_REUSE_RANKS"] = "1"
    # Whole programs always get fresh ranks.
    entries = [e for e in (*ENTRIES, *REPORTED) if "train" not in e.describe()]
    entries, counts = [e for e in entries if re.search(args.only, e.name)], Counter()
    count_kept(counts)
    for order in range(args.first_order, args.first_order + args.orders):
        for entry in shuffled(entries, order):
            counts["checks"] += 1
            if (found := outcome(entry)) != (entry.stage, entry.cause):
                counts["changed"] += 1
                print(f"order {order}, {entry.name}: {found}", flush=True)
        print(f"{len(entries)} set-ups, up to order {order}: {dict(counts)}", flush=True)
    print(f"{counts['changed']} verdicts or causes changed")
    sys.exit(bool(counts["changed"]))


if __name__ == "__main__":
    main()
