"""Whether a difference is rounding. Nothing here starts a process or runs a model."""
