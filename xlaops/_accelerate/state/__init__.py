"""Carrying the state that a model changes out of the trace that `accelerate` makes of it."""
