"""Errors, settings, array conversion and the derivative helper that every op stands on."""
