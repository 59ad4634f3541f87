"""Variables, functions, devices, tensor arrays and the profiler."""
