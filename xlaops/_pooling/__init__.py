"""Pooling ops of every rank on one window geometry."""
