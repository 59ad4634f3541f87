"""Embedding tables: bags, lookups, gradients that hold only rows, and the optimisers that apply them."""
