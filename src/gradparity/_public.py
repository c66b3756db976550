"""Every public name."""

from gradparity import _probes, _systems
from gradparity._api.check import check_parity
from gradparity._api.run_on_ranks import run_on_ranks
from gradparity._base.errors import HealthCheckError, ParityError, WorkerError
from gradparity._base.findings import Finding
from gradparity._base.mesh import Context
from gradparity._base.options import Options, Precision, Reference, Setup
from gradparity._probes import *  # noqa: F403
from gradparity._report.regression import assert_same_run
from gradparity._report.report import Report
from gradparity._systems import *  # noqa: F403

__all__ = [
    "Context",
    "Finding",
    "HealthCheckError",
    "Options",
    "ParityError",
    "Precision",
    "Reference",
    "Report",
    "Setup",
    "WorkerError",
    "assert_same_run",
    "check_parity",
    "run_on_ranks",
]
__all__ += _probes.__all__
__all__ += _systems.__all__
