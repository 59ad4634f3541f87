"""Compiled functions, libraries of them, and the arrays that their loops carry."""
