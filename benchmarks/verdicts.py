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
from catalogue import ENTRIES, REPORTED

LEAST_NAMED = 0.9


def failure_of(entry, seed):
    try:
        entry.check(seed)
    except gp.ParityError as error:
        return error.report
    return None


def score(entry, seed, usual):
    report = failure_of(entry, seed)
    counts, finding = Counter(runs=1, gradparity=int(report is not None)), None
    if report is not None:
        finding = report.findings[0]
        is_as_labelled = (finding.stage, finding.cause) == (entry.stage, entry.cause)
        counts[
            "unknown" if finding.cause == "unknown" else "right" if is_as_labelled else "wrong"
        ] = 1
        if finding.cause == "unknown" and finding.stage in ("loss", "grad"):
            counts["near" if entry.is_near(report.origin) else "far"] = 1
    if bool(report) != bool(entry.kind) or (report and (not is_as_labelled or counts["far"])):
        print(f"{entry.name}, seed {seed}: {report or 'passed'}", file=sys.stderr)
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
    by_kind, reported = defaultdict(Counter), defaultdict(Counter)
    for entry in (*ENTRIES, *REPORTED):
        if re.search(args.only, f"{entry.name} {entry.kind or 'correct'}"):
            for seed in range(args.fault_seeds if entry.kind else args.seeds):
                # The usual practice knows no whole programs, restarts or hand-cut shards.
                usual = not (args.skip_usual or entry.report)
                counts = score(entry, args.first_seed + seed, usual)
                (reported if entry.report else by_kind)[entry.kind].update(counts)
    right, fixes = by_kind.pop(None, Counter()), reported.pop(None, Counter())
    own, theirs = (sum(rows.values(), Counter()) for rows in (by_kind, reported))
    totals = {"**all faults: caught**": own, "**correct: false alarms**": right}
    print_table(by_kind | totals, not args.skip_usual)
    faults = own + theirs
    print(
        f"\nAfter public bug reports: {theirs['gradparity']} of {theirs['runs']} caught, "
        f"{theirs['right']} with the right cause; {fixes['gradparity']} false alarms in "
        f"{fixes['runs']} runs of their fixes.\n"
        f"Of all {faults['runs']} faults, {faults['right']} get the right stage and cause "
        f"({faults['right'] / (faults['runs'] or 1):.0%}), {faults['wrong']} a wrong one, and "
        f"{faults['unknown']} `unknown`.\n"
        f"Of the {faults['near'] + faults['far']} that are `unknown` at `loss` or `grad`, "
        f"{faults['near']} have an origin within one module of the fault."
    )
    missed, alarms = faults["runs"] - faults["gradparity"], (right + fixes)["gradparity"]
    is_vague = not args.only and faults["right"] < LEAST_NAMED * faults["runs"]
    sys.exit(bool(missed or alarms or faults["wrong"] or faults["far"] or is_vague))


if __name__ == "__main__":
    main()
