"""Multiplying and dividing slots."""
