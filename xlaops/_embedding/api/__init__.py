"""The public bag, edge and optimiser calls."""
