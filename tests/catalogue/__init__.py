"""Set-ups with known verdicts. The verdicts are model-labelled, from how each one was built.

The `reported_*` files hold faults after public bug reports, each written anew with its fix. They
imitate what a report describes, on a small model, and run none of that project's code.
"""

from catalogue import (
    correct,
    faulty_gradients,
    faulty_state,
    reported_data_parallel,
    reported_model_parallel,
    reported_programs,
)
from catalogue.entries import ENTRIES, REPORTED, Entry

__all__ = [
    "ENTRIES",
    "REPORTED",
    "Entry",
    "correct",
    "faulty_gradients",
    "faulty_state",
    "reported_data_parallel",
    "reported_model_parallel",
    "reported_programs",
]
