"""Tensors in, findings out. Nothing here starts a process or runs a model."""
