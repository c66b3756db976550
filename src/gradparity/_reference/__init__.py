"""Computes what is expected: on a model that is `built` for it, or `found` in a program."""
