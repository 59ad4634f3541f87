"""Workarounds for XLA and probes of JAX's internals. Each says which versions need it."""
