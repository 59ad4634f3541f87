"""What surrounds the ops: Variables, compiled functions, devices, RNNs and strategies."""
