"""Scores gradparity, and the usual practice, on the catalogue of faulty and correct set-ups.

python benchmarks/verdicts.py [--seeds 6] [--only PATTERN] [--skip-usual]
"""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict

import common  # noqa: F401
import usual_practice

import gradparity as gp
from catalogue import ENTRIES


def first_finding(entry, seed):
    try:
        gp.check_parity(**entry.arguments(seed))
    except gp.ParityError as error:
        return error.report.findings[0]
    return None


def score(entry, seed, usual):
    finding = first_finding(entry, seed)
    counts = Counter(runs=1, gradparity=int(finding is not None))
    if finding is not None and entry.kind is not None:
        named = finding.cause != "unknown"
        counts["right"] = finding.cause == entry.cause and finding.stage == entry.stage
        counts["named"] = counts["right"] and named
        counts["wrong"] = named and not counts["right"]
    if bool(finding) != bool(entry.kind) or (finding and not counts["right"]):
        print(f"{entry.name}, seed {seed}: {finding or 'passed'}", file=sys.stderr)
    if usual:
        alarms = usual_practice.alarms(entry.arguments(seed))
        counts.update(dict(zip(usual_practice.METHODS, map(int, alarms), strict=True)))
    return counts


def print_table(rows, usual):
    columns = ["runs", "gradparity", *(usual_practice.METHODS if usual else ())]
    print("| set-ups |", " | ".join(columns), "|\n|" + " --- |" * (len(columns) + 1))
    for label, counts in rows.items():
        print(f"| {label} |", " | ".join(str(counts[column]) for column in columns), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6, help="for each correct set-up")
    parser.add_argument("--fault-seeds", type=int, default=1, help="for each faulty set-up")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression over names and kinds")
    parser.add_argument("--skip-usual", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    by_kind = defaultdict(Counter)
    for entry in ENTRIES:
        if re.search(args.only, f"{entry.name} {entry.kind or 'correct'}"):
            for seed in range(args.fault_seeds if entry.kind else args.seeds):
                counts = score(entry, args.first_seed + seed, not args.skip_usual)
                by_kind[entry.kind].update(counts)
    right = by_kind.pop(None, Counter())
    faults = sum(by_kind.values(), Counter())
    totals = {"**all faults: caught**": faults, "**correct: false alarms**": right}
    print_table(by_kind | totals, not args.skip_usual)
    print(
        f"\nStage and cause as labelled: {faults['right']} of {faults['runs']}, "
        f"{faults['right'] - faults['named']} of them `unknown`. A wrong cause: {faults['wrong']}."
    )
    sys.exit(faults["gradparity"] < faults["runs"] or faults["wrong"] or right["gradparity"])


if __name__ == "__main__":
    main()
