"""Helpers for particular systems, built on the public seams alone."""

__all__: list[str] = []
