"""Private and version-dependent names of torch that recording needs."""
