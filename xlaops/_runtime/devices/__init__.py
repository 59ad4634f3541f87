"""Device names and scopes, and the profiler."""
