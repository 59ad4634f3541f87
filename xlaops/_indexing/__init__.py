"""Scatter, gather and segment ops on one scatter core."""
