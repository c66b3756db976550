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
    parser.add_argument("--seconds", type=float, help="start no further check after this long")
    parser.add_argument("--out", type=Path, help="a file that gains a JSON line for each result")
    parser.add_argument("--skip-done", action="store_true", help="go on from what --out holds")
    parser.add_argument("--seed", type=int, default=0)


def _read_part(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise ValueError(text)
    return slice(number - 1, None, count)


def run_all(function, tasks, args):
    """Yields the records of each chosen task: the earlier ones, then those of `function`.

    `function(task, earlier)` yields a record for each check that `earlier` lacks.
    """
    chosen = [task for task in tasks if re.search(args.only, str(task))][args.part]
    if not chosen:
        sys.exit(f"Nothing matches --only {args.only!r} in this --part.")
    deadline = None if args.seconds is None else time.time() + args.seconds
    earlier = _read_records(args.out) if args.skip_done else {}
    yield from (record for task in chosen for record in earlier.get(str(task), ()))
    run = partial(_run_before, deadline, function)
    calls = [(task, earlier.get(str(task), [])) for task in chosen]
    late = 0
    with ExitStack() as stack:
        out = stack.enter_context(args.out.open("a", encoding="utf-8")) if args.out else None
        if args.jobs == 1:
            results = (run(*call) for call in calls)
        else:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
            pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            futures = [pool.submit(run, *call) for call in calls]
            results = (future.result() for future in as_completed(futures))
        for records, is_late in results:
            late += is_late
            for record in records:
                if out:
                    print(json.dumps(record), file=out, flush=True)
                yield record
    if late:
        print(f"{late} of {len(chosen)} were cut off by --seconds. Go on with --skip-done.")


def _read_records(path):
    if path is None:
        sys.exit("--skip-done reads the results from a file. Name it with --out.")
    by_task = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        record = json.loads(line)
        by_task.setdefault(record.get("task"), []).append(record)
    return by_task


def _run_before(deadline, function, task, earlier):
    """The task's new records, and whether time ran out first."""
    records, checks = [], function(task, earlier)
    while deadline is None or time.time() < deadline:
        if (record := next(checks, None)) is None:
            return records, False
        records.append(record | {"task": str(task)})
    return records, True


def print_table(corner, counts, columns):
    """`counts` maps each row's label to a Counter."""
    print(f"\n| {corner} | {' | '.join(columns)} |\n|" + " --- |" * (len(columns) + 1))
    for label, row in counts.items():
        print(f"| {label} | {' | '.join(str(row[column]) for column in columns)} |")


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start
