"""The pytest plugin. It loads in every project that has gradparity, so it never imports torch."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from gradparity._listeners import listeners

_FORKING = "gradparity._launch.forking"
_CAVEAT = "caveat "
_LONGEST_FILE_STEM = 150


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradparity")
    group.addoption(
        "--gradparity-device",
        choices=("auto", "cpu", "cuda"),
        help="the device of checks that leave device='auto'",
    )
    group.addoption(
        "--gradparity-reports",
        metavar="FOLDER",
        help="save every check's report in FOLDER, as JSON and as HTML",
    )
    group.addoption(
        "--gradparity-reuse-ranks",
        action="store_true",
        help="keep check_parity's ranks for the next check; failures are confirmed on new ones",
    )
    group.addoption(
        "--gradparity-require-gpu",
        action="store_true",
        help="fail, rather than skip, a check that needs a GPU when there is none",
    )


def pytest_configure(config: pytest.Config) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if device := config.getoption("gradparity_device"):
        patch.setenv("GRADPARITY_DEVICE", device)
    if config.getoption("gradparity_require_gpu"):
        patch.setenv("GRADPARITY_REQUIRE_GPU", "1")
    if config.getoption("gradparity_reuse_ranks"):
        patch.setenv("GRADPARITY_REUSE_RANKS", "1")
    recorder = _Recorder(_reports_folder(config))
    listeners.append(recorder.hear)
    config.add_cleanup(lambda: listeners.remove(recorder.hear))
    config.pluginmanager.register(recorder)
    # Under torchrun, checks run on the ranks that exist.
    if not config.getoption("collectonly") and "TORCHELASTIC_RUN_ID" not in os.environ:
        config.pluginmanager.register(_Warmer())


def _reports_folder(config: pytest.Config) -> Path | None:
    name = config.getoption("gradparity_reports")
    if name is None:
        return None
    folder: Path = config.invocation_params.dir / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise pytest.UsageError(f"--gradparity-reports needs a folder: {error}") from None
    return folder


class _Warmer:
    """Lets the fork servers import torch while the first test file that names gradparity does.

    A suite that never names it starts no process, and opens no socket.
    """

    def __init__(self) -> None:
        self._is_warm = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if self._is_warm or not isinstance(collector, pytest.Module):
            return
        # Only a head start: if it fails here, a check that needs it will say why.
        with suppress(Exception, pytest.fail.Exception):
            if "gradparity._public" in sys.modules or b"gradparity" in collector.path.read_bytes():
                self._is_warm = True
                import_module(_FORKING).start_fork_servers(os.environ, 2)


class _Recorder:
    """Saves reports, and counts checks. The counts travel on test reports, so xdist sums them."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._test = "collection"
        self._saved = 0
        self._unreported: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()

    def hear(self, report: Any) -> None:
        self._unreported["passed" if report.passed else "failed"] += 1
        if report.passed and report.caveats:
            self._unreported.update(["with caveats", *(_CAVEAT + name for name in report.caveats)])
        if self._folder is not None and _is_first_rank():
            self._saved += 1
            stem = _file_stem(self._test) + (f"-{self._saved}" if self._saved > 1 else "")
            for suffix in (".json", ".html"):
                report.save(self._folder / f"{stem}{suffix}")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid
        self._saved = 0

    @pytest.hookimpl(hookwrapper=True)  # The newer `wrapper=True` would crash pluggy 1.0.
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        outcome = yield
        if self._unreported and outcome.excinfo is None:
            vars(outcome.get_result())["gradparity_checks"] = dict(self._unreported)
            self._unreported.clear()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._totals.update(getattr(report, "gradparity_checks", {}))
        if report.skipped and "This check needs a CUDA GPU" in str(report.longrepr):
            self._totals["skipped"] += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        passed, failed, skipped = (self._totals[key] for key in ("passed", "failed", "skipped"))
        parts = []
        if passed or failed:
            parts.append(f"parity held in {passed} of {_count(passed + failed, 'check')}")
        if with_caveats := self._totals["with caveats"]:
            names = sorted(key[len(_CAVEAT) :] for key in self._totals if key.startswith(_CAVEAT))
            parts.append(f"{with_caveats} passed with caveats ({', '.join(names)})")
        if skipped:
            parts.append(f"{_count(skipped, 'test')} skipped for want of a GPU")
        if self._folder is not None and (passed or failed):
            parts.append(f"reports in {self._folder}")
        if parts:
            terminalreporter.write_line(f"gradparity: {'; '.join(parts)}")


def _is_first_rank() -> bool:
    """Ranks that run pytest side by side get the same report, and would write the same file."""
    dist = sys.modules.get("torch.distributed")
    return dist is None or not dist.is_initialized() or dist.get_rank() == 0


def _file_stem(nodeid: str) -> str:
    """Readable, and with a digest, since different ids can read the same."""
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", nodeid).strip("-.")[-_LONGEST_FILE_STEM:]
    return f"{readable}-{hashlib.sha256(nodeid.encode(errors='replace')).hexdigest()[:6]}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
