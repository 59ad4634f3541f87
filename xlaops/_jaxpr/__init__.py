"""Tracing, walking, editing and pruning JAX's programs."""
