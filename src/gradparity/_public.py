"""Every public name."""

from gradparity import _probes, _systems
from gradparity._base.errors import HealthCheckError, ParityError, WorkerError
from gradparity._base.mesh import Context
from gradparity._base.options import Options, Precision, Reference, Setup
from gradparity._probes import *  # noqa: F403
from gradparity._systems import *  # noqa: F403

__all__ = [
    "Context",
    "HealthCheckError",
    "Options",
    "ParityError",
    "Precision",
    "Reference",
    "Setup",
    "WorkerError",
]
__all__ += _probes.__all__
__all__ += _systems.__all__
