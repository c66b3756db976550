"""Helpers for particular systems, built on the public seams alone."""

from gradparity._systems.compiling import compiled
from gradparity._systems.fp8_hook import Fp8HookState, fp8_compress_hook
from gradparity._systems.pipeline import pipelined

__all__ = ["Fp8HookState", "compiled", "fp8_compress_hook", "pipelined"]
