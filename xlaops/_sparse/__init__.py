"""Gathering rows and reducing them at once, and optimisers that touch only those rows."""
