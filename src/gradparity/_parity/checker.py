"""Runs one check."""

from gradparity._launch.contract import Launcher
from gradparity._referee.match import Plan as Plan
from gradparity._referee.referee import Referee
from gradparity._report.report import Report
from gradparity._train.step import Recipe as Recipe


def run_check(plan: Plan, launcher: Launcher) -> Report:
    return Referee(plan, Recipe(**launcher.arguments), launcher.device, launcher).run()
