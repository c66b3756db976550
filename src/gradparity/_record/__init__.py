"""Hooks that record sharding, collectives and memory."""
