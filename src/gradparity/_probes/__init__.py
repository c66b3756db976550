"""Hooks that record sharding, collectives and memory."""

__all__: list[str] = []
