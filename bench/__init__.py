"""Benchmarks of xlaops beside plain JAX, TensorFlow and PyTorch. Run `python -m bench --help`."""
