"""Summing into slots, and reading them, whose gradient is such a sum."""
