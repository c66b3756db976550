"""Cuts the inputs of `check_parity` into the batches of each rank, and joins them again."""
