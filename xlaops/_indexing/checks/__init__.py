"""What shapes and index values must satisfy."""
