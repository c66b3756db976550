"""Set-ups with known verdicts. The verdicts are model-labelled, from how each one was built."""

from catalogue import correct, faulty_gradients, faulty_state
from catalogue.entries import ENTRIES, Entry

__all__ = ["ENTRIES", "Entry", "correct", "faulty_gradients", "faulty_state"]
