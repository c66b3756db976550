"""The `gradparity` command: `check_training` for a script, in place of torchrun."""

from __future__ import annotations

import argparse
import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from unittest import SkipTest

from gradparity._errors import HealthCheckError, WorkerError
from gradparity._launch.forking import start_fork_servers

if TYPE_CHECKING:
    from gradparity._mesh import Context
    from gradparity._report.report import Report

_STEPS = 5
_STEPS_AFTER_A_RESTART = 2
_FIELD = re.compile(r"\{(?:(folder)|ranks|(\d+)/ranks)\}")
_DESCRIPTION = (
    "Runs a training script on several ranks and on one process, and checks that both train "
    "alike. Type it where you would type torchrun. Your files are not changed."
)
_EPILOG = (
    "In the script's arguments, {ranks} is the number of ranks of each run, {32/ranks} is 32 "
    "divided by that, and {folder} is an empty folder for its output. The exit code is 0 for a "
    "pass, 1 for a failure, and 2 for anything else."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gradparity: {message}\n")


def main(words: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    given = parser.parse_args(words)
    _require_usable(parser, given)
    # They import torch while this process does.
    start_fork_servers(os.environ, given.nproc_per_node)
    try:
        report = _check(parser, given)
    except (HealthCheckError, WorkerError, SkipTest) as error:
        text = str(error)
        if isinstance(error, HealthCheckError):
            text = error.describe(waiver=f"--waive {error.name}")
        print(f"gradparity: {text}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 2
    except Exception:  # Python's own exit code would say that the script has failed the check.
        traceback.print_exc()
        return 2
    print(report)
    if given.report is not None:
        try:
            report.save(given.report)
        except OSError as error:
            parser.error(f"the report could not be saved: {error}")
    return 0 if report.passed else 1


def _make_parser() -> _Parser:
    parser = _Parser(
        prog="gradparity",
        usage="gradparity [options] script.py [its arguments]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    add = parser.add_argument
    count = partial(add, type=_count, metavar="N")
    count("--nproc-per-node", "--nproc_per_node", default=2, help="the number of ranks (2)")
    count("--steps", help=f"the updates to check (at most {_STEPS})")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="where it runs (auto)")
    count("--restart-after", help="kill the ranks after N updates, and start the script again")
    count("--restart-nproc", help="the number of ranks after that restart")
    add(
        "--waive",
        action="append",
        default=[],
        metavar="NAME",
        help="a known caveat or cause, such as other_data or 'replicas_differ:*ema*'; repeatable",
    )
    add("--report", type=Path, metavar="FILE", help="save the report as .html or .json")
    add("--timeout", type=_count, metavar="SECONDS", help="the longest wait for an update (120)")
    add("--writable", action="append", default=[], metavar="PATH", help="let it write there")
    add("--verbose", action="store_true", help="show what the runs print")
    add("-m", "--module", action="store_true", help="run a module, as python -m does")
    # People have this in their torchrun line, and a check is on one machine anyway.
    add("--standalone", action="store_true", help=argparse.SUPPRESS)
    add("script", nargs=argparse.PARSER, help="the script, and then its own arguments")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _require_usable(parser: _Parser, given: argparse.Namespace) -> None:
    """All that can be told before torch is imported."""
    script, *arguments = given.script
    if not given.module and not Path(script).is_file():
        parser.error(f"there is no script {script}")
    if given.restart_nproc and not given.restart_after:
        parser.error("--restart-nproc needs --restart-after")
    if given.steps and given.steps <= (given.restart_after or 0):
        parser.error("--steps must be larger than --restart-after")
    if given.report is not None:
        if given.report.suffix.lower() not in (".html", ".htm", ".json"):
            parser.error(f"--report must end in .html or .json, and {given.report} does not")
        if not given.report.parent.is_dir():
            parser.error(f"there is no folder {given.report.parent} for the report")
    for field in (found for argument in arguments for found in _FIELD.finditer(argument)):
        for ranks in (given.nproc_per_node, given.restart_nproc or 1):
            if field[2] and int(field[2]) % ranks:
                parser.error(f"{field[0]} is no whole number with {ranks} ranks")


def _check(parser: _Parser, given: argparse.Namespace) -> Report:
    from gradparity._check_training import describe_programs, run_programs
    from gradparity._options import Options, Restart

    restart = None
    if given.restart_after:
        restart = Restart(given.restart_after, world_size=given.restart_nproc)
    try:
        programs = describe_programs(
            partial(_run, given.script, given.module),
            given.steps or max(_STEPS, (given.restart_after or 0) + _STEPS_AFTER_A_RESTART),
            world_size=given.nproc_per_node,
            restart=restart,
            device=given.device,
            options=Options(
                waive=given.waive,
                writable=given.writable,
                verbose=given.verbose,
                timeout=given.timeout or Options.timeout,
            ),
            may_end_sooner=given.steps is None,
        )
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    return run_programs(programs)


def _run(words: Sequence[str], is_module: bool, ctx: Context) -> None:
    from gradparity._check_training import run_script

    def filled(field: re.Match[str]) -> str:
        if field[1]:
            return str(ctx.folder)
        return str(int(field[2]) // ctx.world_size if field[2] else ctx.world_size)

    arguments = [_FIELD.sub(filled, word) for word in words[1:]]
    if not is_module:
        run_script(words[0], *arguments)
        return
    sys.argv[1:] = arguments
    sys.path.insert(0, os.getcwd())
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)
