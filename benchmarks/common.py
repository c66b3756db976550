"""What the benchmarks share. Importing this lets them import the catalogue from tests/."""

import json
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))


def add_run_arguments(parser):
    parser.add_argument("--jobs", type=int, default=1, help="checks at a time")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--only", default="", help="a regular expression over the names")
    parser.add_argument(
        "--part", default="1/1", type=_read_part, help="K/N: every Nth from the Kth"
    )
    parser.add_argument("--seconds", type=float, help="start nothing new after this long")
    parser.add_argument("--out", type=Path, help="a file that gains a JSON line for each result")
    parser.add_argument("--seed", type=int, default=0)


def _read_part(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise ValueError(text)
    return slice(number - 1, None, count)


def run_all(function, tasks, args):
    """Yields the records that `function` returns for each chosen task, as they come."""
    chosen = [task for task in tasks if re.search(args.only, str(task))][args.part]
    if not chosen:
        sys.exit(f"Nothing matches --only {args.only!r} in this --part.")
    deadline = None if args.seconds is None else time.time() + args.seconds
    run = partial(_run_before, deadline, function)
    late = 0
    with ExitStack() as stack:
        out = stack.enter_context(args.out.open("a", encoding="utf-8")) if args.out else None
        if args.jobs == 1:
            results = map(run, chosen)
        else:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
            pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = (done.result() for done in as_completed(pool.submit(run, t) for t in chosen))
        for records in results:
            late += records is None
            for record in records or ():
                if out:
                    print(json.dumps(record), file=out, flush=True)
                yield record
    if late:
        print(f"{late} of {len(chosen)} were not started within --seconds.")


def _run_before(deadline, function, task):
    return list(function(task)) if deadline is None or time.time() < deadline else None


def print_table(corner, counts, columns):
    """`counts` maps each row's label to a Counter."""
    print(f"\n| {corner} | {' | '.join(columns)} |\n|" + " --- |" * (len(columns) + 1))
    for label, row in counts.items():
        print(f"| {label} | {' | '.join(str(row[column]) for column in columns)} |")
