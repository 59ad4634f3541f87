"""The minimum and maximum of each slot."""
