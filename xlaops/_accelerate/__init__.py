"""`accelerate`: a driver, and a table of the patterns that it looks for."""
