"""Helpers for particular systems, built on the public seams alone."""
