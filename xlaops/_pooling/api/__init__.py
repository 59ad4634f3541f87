"""The public pools: from arguments to a geometry."""
