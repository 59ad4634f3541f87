"""The ways to compute one pass of a pool and of its gradient."""
