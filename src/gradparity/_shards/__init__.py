"""How wrapped and sharded models map to plain named tensors."""
