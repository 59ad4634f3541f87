"""Variables: their storage, their writes, and their gradients."""
