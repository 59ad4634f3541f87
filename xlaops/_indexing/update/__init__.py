"""Overwriting slots."""
