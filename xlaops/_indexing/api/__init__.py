"""The public scatters, gathers and segment ops: from arguments to a plan."""
