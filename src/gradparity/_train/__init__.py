"""One training step, run by the ranks and replayed by the reference."""
