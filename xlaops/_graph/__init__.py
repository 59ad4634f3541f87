"""`Edges`: reductions along a route of edges, and users' messages."""
