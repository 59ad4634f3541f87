"""A file for each kind of step that `accelerate` can replace."""
