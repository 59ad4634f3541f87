"""`python -m bench.publish` runs the benchmark once, and writes every figure of the README and the manual."""
