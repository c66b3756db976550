"""Which part of which plain tensor a rank holds."""
