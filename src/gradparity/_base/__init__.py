"""Records, errors and compatibility: the layer that everything else may import."""
